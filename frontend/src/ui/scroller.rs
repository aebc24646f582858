//! A list of any length, of which only the rows in view exist.

use std::ops::Range;
use std::sync::Arc;

use leptos::html;
use leptos::prelude::*;

use super::{Part, View, dynamic};

/// Beyond each end of the view.
const SPARE_ROWS: usize = 12;
/// What is rendered changes only this often, so most frames of a scroll need no work.
const STEP_ROWS: usize = 6;

#[derive(Clone, Copy)]
pub struct Scroller {
    row_px: usize,
    count: Signal<usize>,
    element: NodeRef<html::Div>,
    /// Whether it stays at its end as rows are added.
    follows: StoredValue<bool>,
    top_row: RwSignal<usize>,
    pub visible: Memo<Range<usize>>,
}

impl Scroller {
    /// The style sheet must give each row this height.
    pub fn new(row_px: usize, count: Signal<usize>) -> Self {
        let top_row = RwSignal::new(0);
        let visible = Memo::new(move |_| {
            let in_view =
                window().inner_height().ok().and_then(|px| px.as_f64()).unwrap_or_default() as usize / row_px;
            let end = count.get().min(top_row.get() / STEP_ROWS * STEP_ROWS + in_view + SPARE_ROWS);
            end.saturating_sub(in_view + 2 * SPARE_ROWS)..end
        });
        Self { row_px, count, element: NodeRef::new(), follows: StoredValue::new(false), top_row, visible }
    }

    /// `None` is the end, where it then stays until the reader scrolls up.
    pub fn go_to(self, row: Option<usize>) {
        self.follows.try_set_value(row.is_none());
        let Some(element) = self.element.try_get_untracked().flatten() else { return };
        let count = self.count.get_untracked();
        // The height may not have been rendered yet.
        let _ = element.first_element_child().map(|rows| {
            wasm_bindgen::JsCast::unchecked_into::<web_sys::HtmlElement>(rows)
                .style()
                .set_property("height", &format!("{}px", count * self.row_px))
        });
        element.set_scroll_top((row.map_or(count, |row| row.saturating_sub(3)) * self.row_px) as i32);
        self.top_row.set(element.scroll_top() as usize / self.row_px);
    }

    /// `can_follow`: reaching the end makes it stay there.
    pub fn show(
        self,
        class: &'static str,
        role: &'static str,
        label: String,
        can_follow: bool,
        render: impl Fn(usize) -> View + Send + Sync + 'static,
    ) -> View {
        self.erased(class, role, label, can_follow, Arc::new(render))
    }

    fn erased(
        self,
        class: &'static str,
        role: &'static str,
        label: String,
        can_follow: bool,
        render: Arc<dyn Fn(usize) -> View + Send + Sync>,
    ) -> View {
        let Self { row_px, count, element, follows, top_row, visible } = self;
        Effect::new(move || {
            count.track();
            follows.get_value().then(|| self.go_to(None));
        });
        let scrolled = move |element: web_sys::HtmlDivElement| {
            let (top, before) = (element.scroll_top(), top_row.try_get_untracked());
            let is_at_end = element.scroll_height() - top - element.client_height() < row_px as i32;
            // Rows that were added since the last scroll to the end are no reason to stop.
            follows.try_update_value(|follows| {
                *follows = can_follow && (is_at_end || *follows && Some(top as usize / row_px) >= before)
            });
            top_row.try_set(top as usize / row_px);
        };
        let rows = dynamic(move || visible.get().map(|row| render(row)).collect::<Vec<_>>().view());
        view! {
            <div class=format!("scroller {class}") role=role aria-label=label tabindex="0" node_ref=element on:scroll:target=move |event| scrolled(event.target())>
                <div style:height=move || format!("{}px", count.get() * row_px) style:padding-top=move || format!("{}px", visible.get().start * row_px)>{rows}</div>
            </div>
        }
        .into_any()
    }
}
