//! Buttons, tabs and filters.

use std::sync::Arc;

use leptos::prelude::*;
use wasm_bindgen::JsValue;

use super::{Dialog, Field, Part, Values, View, anchor, block, dialog, dynamic, keyed};
use crate::address;

pub struct Button {
    label: String,
    class: &'static str,
    why_not: Option<String>,
    act: Arc<dyn Fn() + Send + Sync>,
}

pub fn button(label: &str, act: impl Fn() + Send + Sync + 'static) -> Button {
    Button { label: label.into(), class: "", why_not: None, act: Arc::new(act) }
}

/// One that opens a dialog.
pub fn asking(label: &str, make: impl Fn() -> Dialog + Send + Sync + 'static) -> Button {
    button(label, move || make().open())
}

pub fn copy(label: &str, text: impl Fn() -> drover_model::Result<String> + Send + Sync + 'static) -> Button {
    button(label, move || match (text(), window().navigator().clipboard()) {
        (Err(error), _) => dialog::toast(&super::screens::sentence(&error.message)),
        // A page over plain HTTP has none, unless it is on loopback.
        (Ok(_), clipboard) if JsValue::is_undefined(&clipboard) => {
            dialog::toast("This browser allows no copying here.")
        }
        (Ok(text), clipboard) => {
            let _ = clipboard.write_text(&text);
            dialog::toast("Copied.");
        }
    })
}

impl Button {
    pub fn class(self, class: &'static str) -> Self {
        Self { class, ..self }
    }

    /// It then stays visible and in reach of the keyboard, and says why. The first reason is the one given.
    pub fn unless(self, why_not: Option<String>) -> Self {
        Self { why_not: self.why_not.or(why_not), ..self }
    }

    pub fn only_if(self, is_possible: bool, why_not: &str) -> Self {
        self.unless((!is_possible).then(|| why_not.into()))
    }
}

impl Part for Button {
    fn view(self) -> View {
        let Self { label, class, why_not, act } = self;
        let (title, is_disabled) = (why_not.clone(), why_not.as_ref().map(|_| "true"));
        let click = move |_| why_not.as_deref().map_or_else(|| act(), dialog::toast);
        view! { <button type="button" class=class title=title aria-disabled=is_disabled on:click=click>{label}</button> }.into_any()
    }
}

/// A label, and what draws its section.
pub type Tab<S> = (&'static str, fn(S) -> View);

/// Each tab is a label and a function of the page's state; the first is the default.
pub fn tabs<S: Clone + Send + Sync + 'static>(state: S, tabs: &'static [Tab<S>]) -> View {
    tabbed(tabs.iter().map(|(label, _)| *label).collect(), Arc::new(move |at| tabs[at].1(state.clone())))
}

fn tabbed(labels: Vec<&'static str>, render: Arc<dyn Fn(usize) -> View + Send + Sync>) -> View {
    let (ids, tab) = (
        labels.iter().map(|label| label.to_lowercase().replace(' ', "-")).collect::<Vec<_>>(),
        address::param("tab"),
    );
    let hrefs: Vec<String> = ids
        .iter()
        .enumerate()
        .map(|(at, id)| address::to(&untrack(address::path), &[("tab", if at == 0 { "" } else { id })]))
        .collect();
    let current =
        Memo::new(move |_| ids.iter().position(|id| Some(id) == tab.get().as_ref()).unwrap_or_default());
    let links = dynamic(move || {
        labels
            .iter()
            .enumerate()
            .map(|(at, label)| anchor("", &hrefs[at], at == current.get(), label.view()))
            .collect::<Vec<_>>()
            .view()
    });
    let body = keyed(move || current.get().to_string(), move || render(current.get()));
    stack![view! { <nav class="tabs" aria-label="Sections">{links}</nav> }.into_any(), body]
}

/// Fields whose values are the address's parameters of the same names.
pub fn filter_bar(fields: Vec<Field>) -> View {
    let values = Values::in_address();
    block("filters", fields.into_iter().map(|field| field.show(values)).collect())
}
