//! The design system. Each part is a function to one type of view, which keeps the download small.

use leptos::prelude::*;

/// A list of views from texts, views and options of them.
macro_rules! parts {
    ($($part:expr),* $(,)?) => { vec![$($crate::ui::Part::view($part)),*] };
}
/// One below another.
macro_rules! stack {
    ($($part:tt)*) => { $crate::ui::block("stack", parts![$($part)*]) };
}
/// Side by side, wrapping.
macro_rules! row {
    ($($part:tt)*) => { $crate::ui::block("row", parts![$($part)*]) };
}
/// Running text.
macro_rules! text {
    ($class:literal; $($part:tt)*) => { $crate::ui::paragraph($class, parts![$($part)*]) };
}

pub mod charts;
pub mod controls;
pub mod dialog;
pub mod form;
pub mod graph;
pub mod log;
pub mod screens;
mod scroller;
pub mod status;
pub mod target;
pub mod time;

pub use self::controls::{Button, button, filter_bar, tabs};
pub use self::dialog::Dialog;
pub use self::form::{Field, Values};
pub use self::scroller::Scroller;
pub use self::status::status;
pub use self::time::ago;
use crate::address;

pub type View = AnyView;

pub trait Part {
    fn view(self) -> View;
}

impl Part for View {
    fn view(self) -> View {
        self
    }
}

impl Part for Vec<View> {
    fn view(self) -> View {
        self.into_any()
    }
}

impl Part for String {
    fn view(self) -> View {
        self.into_any()
    }
}

impl Part for &str {
    fn view(self) -> View {
        self.to_owned().view()
    }
}

impl Part for &String {
    fn view(self) -> View {
        self.clone().view()
    }
}

impl Part for u32 {
    fn view(self) -> View {
        self.to_string().view()
    }
}

impl<T: Part> Part for Option<T> {
    fn view(self) -> View {
        self.map_or_else(|| ().into_any(), Part::view)
    }
}

type Shared<T> = std::sync::Arc<dyn Fn() -> T + Send + Sync>;

/// Renders again, in place, when a signal that it has read changes.
pub fn dynamic(render: impl Fn() -> View + Send + Sync + 'static) -> View {
    fn erased(render: Shared<View>) -> View {
        (move || render()).into_any()
    }
    erased(std::sync::Arc::new(render))
}

/// Renders from nothing when the key changes, and at no other time.
pub fn keyed(
    key: impl Fn() -> String + Send + Sync + 'static,
    render: impl Fn() -> View + Send + Sync + 'static,
) -> View {
    each(move || vec![key()], move |_| render())
}

/// A view for each key, which stays as it is for as long as the key does.
pub fn each(
    keys: impl Fn() -> Vec<String> + Send + Sync + 'static,
    render: impl Fn(String) -> View + Send + Sync + 'static,
) -> View {
    fn erased(
        keys: Shared<Vec<String>>,
        render: std::sync::Arc<dyn Fn(String) -> View + Send + Sync>,
    ) -> View {
        view! { <For each=move || keys() key=String::clone children=move |key| untrack(|| render(key)) /> }
            .into_any()
    }
    erased(std::sync::Arc::new(keys), std::sync::Arc::new(render))
}

pub fn block(class: &'static str, parts: Vec<View>) -> View {
    view! { <div class=class>{parts}</div> }.into_any()
}

pub fn paragraph(class: &'static str, parts: Vec<View>) -> View {
    view! { <p class=class>{parts}</p> }.into_any()
}

pub fn span(class: &str, part: impl Part) -> View {
    fn erased(class: String, part: View) -> View {
        view! { <span class=class>{part}</span> }.into_any()
    }
    erased(class.into(), part.view())
}

pub fn quiet(part: impl Part) -> View {
    span("quiet", part)
}

pub fn code(part: impl Part) -> View {
    span("code", part)
}

/// A text of several lines.
pub fn listing(text: &str) -> View {
    view! { <pre class="listing">{text.to_owned()}</pre> }.into_any()
}

pub fn alert(text: &str) -> View {
    view! { <p class="notice bad" role="alert">{text.to_owned()}</p> }.into_any()
}

pub fn link(href: &str, part: impl Part) -> View {
    anchor("", href, false, part.view())
}

pub fn link_button(class: &'static str, href: &str, label: &str) -> View {
    anchor(class, href, false, label.view())
}

/// A link within the page leaves the view where it is.
pub fn anchor(class: &'static str, href: &str, is_current: bool, part: View) -> View {
    let stays = href.split('?').next() == Some(&untrack(address::path)) && !href.contains("cursor=");
    view! { <a class=class href=href.to_owned() data-noscroll=stays aria-current=is_current.then_some("page")>{part}</a> }.into_any()
}

pub fn download(href: String, name: String, label: &'static str) -> View {
    view! { <a class="button small" href=href download=name>{label}</a> }.into_any()
}

pub fn tags<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> View {
    span("tags", texts.into_iter().map(|text| span("tag", text.as_ref())).collect::<Vec<_>>())
}

/// `above` is the label and address of the page that this one belongs to.
pub fn heading(above: Option<(&str, &str)>, title: &str, beside: impl Part, actions: Vec<View>) -> View {
    fn erased(above: View, title: String, beside: View, actions: Vec<View>) -> View {
        document().set_title(&format!("{title} · Drover"));
        block(
            "heading",
            parts![
                above,
                row![
                    view! { <h1>{title}</h1> }.into_any(),
                    span("grow", beside),
                    block("row actions", actions)
                ]
            ],
        )
    }
    erased(
        above.map(|(label, href)| anchor("above", href, false, label.view())).view(),
        title.into(),
        beside.view(),
        actions,
    )
}

pub fn card(title: impl Part, actions: Vec<View>, body: impl Part) -> View {
    fn erased(title: View, actions: Vec<View>, body: View) -> View {
        view! { <section class="card"><div class="card-top"><h2>{title}</h2>{block("row actions", actions)}</div>{body}</section> }.into_any()
    }
    erased(title.view(), actions, body.view())
}

pub fn padded(parts: Vec<View>) -> View {
    block("padded stack", parts)
}

/// An empty header is that of a column of actions. On a phone each row becomes a block of labelled lines.
pub fn table(headers: &[&str], rows: Vec<Vec<View>>) -> View {
    let header = |text: &&str| {
        view! { <th scope="col">{if text.is_empty() { span("unseen", "Actions") } else { text.view() }}</th> }
            .into_any()
    };
    let cell =
        |(header, part): (&&str, View)| view! { <td data-label=header.to_string()>{part}</td> }.into_any();
    let line = |cells: Vec<View>| view! { <tr>{cells}</tr> }.into_any();
    let rows: Vec<View> =
        rows.into_iter().map(|cells| line(headers.iter().zip(cells).map(cell).collect())).collect();
    view! { <div class="table"><table><thead>{line(headers.iter().map(header).collect())}</thead><tbody>{rows}</tbody></table></div> }.into_any()
}

/// Leaves out what has no value.
pub fn facts(facts: Vec<(&str, Option<View>)>) -> View {
    let fact = |(name, value): (&str, Option<View>)| {
        Some(view! { <div><dt>{name.to_owned()}</dt><dd>{value?}</dd></div> }.into_any())
    };
    view! { <dl class="facts">{facts.into_iter().filter_map(fact).collect::<Vec<_>>()}</dl> }.into_any()
}

pub fn some(part: impl Part) -> Option<View> {
    Some(part.view())
}

pub fn fold(summary: &str, is_open: bool, parts: Vec<View>) -> View {
    view! { <details open=is_open><summary>{summary.to_owned()}</summary>{block("stack", parts)}</details> }
        .into_any()
}

/// One page of a list as a table, or `empty` if it has no rows.
pub fn list<T>(
    page: &drover_model::Page<T>,
    headers: &[&str],
    row: impl Fn(&T) -> Vec<View>,
    empty: impl FnOnce() -> View,
) -> View {
    paged(headers, page.items.iter().map(row).collect(), &page.next).unwrap_or_else(empty)
}

fn paged(headers: &[&str], rows: Vec<Vec<View>>, next: &Option<String>) -> Option<View> {
    let first = address::param("cursor")
        .get()
        .map(|_| link_button("button small", &address::with(&[]), "First page"));
    let next = next
        .as_ref()
        .map(|next| link_button("button small", &address::with(&[("cursor", next)]), "Next page"));
    let pager = (first.is_some() || next.is_some()).then(|| block("row pager", parts![first, next]));
    (!rows.is_empty() || pager.is_some()).then(|| parts![table(headers, rows), pager].view())
}
