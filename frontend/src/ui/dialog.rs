//! The one dialog, for confirmations and short forms, and the one line of passing news.

use std::sync::Arc;
use std::time::Duration;

use drover_model::Result;
use leptos::html;
use leptos::prelude::*;

use super::form::{Attempt, form};
use super::{Field, Part, Values, View, block, button, controls, dynamic, keyed, listing};
use crate::address;
use crate::api::Call;

const TOAST_TIME: Duration = Duration::from_secs(5);

type Submit = Arc<dyn Fn(Values) -> Result<Call> + Send + Sync>;

#[derive(Clone)]
pub struct Dialog {
    title: String,
    text: String,
    body: Option<Arc<dyn Fn() -> View + Send + Sync>>,
    fields: Vec<Field>,
    /// The button's label and class.
    submit: Option<(String, &'static str, Submit)>,
    asks_reason: bool,
}

thread_local! {
    /// Each with a number that rises, so that what has replaced it is not closed in its place.
    static OPEN: ArcRwSignal<(u32, Option<Dialog>)> = ArcRwSignal::default();
    static TOAST: ArcRwSignal<(u32, String)> = ArcRwSignal::default();
}

impl Dialog {
    pub fn new(title: &str, text: &str) -> Self {
        Self {
            title: title.into(),
            text: text.into(),
            body: None,
            fields: Vec::new(),
            submit: None,
            asks_reason: true,
        }
    }

    /// For a secret that is given only once.
    pub fn reveal(title: &str, text: &str, secret: String) {
        Self::new(title, text).body(move || Self::secret(secret.clone())).open();
    }

    pub fn secret(text: String) -> View {
        stack![listing(&text), row![controls::copy("Copy", move || Ok(text.clone()))]]
    }

    pub fn body(self, body: impl Fn() -> View + Send + Sync + 'static) -> Self {
        Self { body: Some(Arc::new(body)), ..self }
    }

    pub fn fields(self, fields: Vec<Field>) -> Self {
        Self { fields, ..self }
    }

    pub fn without_reason(self) -> Self {
        Self { asks_reason: false, ..self }
    }

    pub fn submit(self, verb: &str, submit: impl Fn(Values) -> Result<Call> + Send + Sync + 'static) -> Self {
        Self { submit: Some((verb.into(), "primary", Arc::new(submit))), ..self }
    }

    pub fn dangerous(self) -> Self {
        Self { submit: self.submit.map(|(verb, _, submit)| (verb, "primary danger", submit)), ..self }
    }

    pub fn open(self) {
        OPEN.with(|open| open.update(|open| *open = (open.0 + 1, Some(self))));
    }

    fn show(self, serial: u32) -> View {
        let Self { title, text, body, mut fields, submit, asks_reason } = self;
        let (values, attempt) = (Values::default(), Attempt::default());
        fields.extend(
            (asks_reason && submit.is_some())
                .then(|| Field::line("reason", "Reason").hint("Optional, for the audit log.")),
        );
        let back = button(if submit.is_some() { "Back" } else { "Close" }, move || close(serial));
        let buttons = block(
            "row end",
            parts![back, submit.as_ref().map(|(verb, class, _)| attempt.button(verb, class, || None))],
        );
        let fields: Vec<View> = fields.into_iter().map(|field| field.show(values)).collect();
        let title = view! { <h2 id="dialog-title">{title}</h2> }.into_any();
        let parts = parts![
            title,
            (!text.is_empty()).then(|| text!["quiet"; text]),
            body.map(|body| body()),
            fields,
            attempt.problem(),
            buttons
        ];
        let submit = move || {
            let with_reason = |mut call: Call| {
                if let Some(reason) = values.optional("reason") {
                    let path = &mut call.request.path_and_query;
                    *path += &format!(
                        "{}reason={}",
                        if path.contains('?') { '&' } else { '?' },
                        address::encode(&reason)
                    );
                }
                call
            };
            submit.iter().for_each(|(.., submit)| {
                attempt.make(submit(values).map(with_reason), move || close(serial))
            });
        };
        modal("dialog-title", form("stack", parts, submit), move || close(serial))
    }
}

fn close(serial: u32) {
    OPEN.with(|open| open.maybe_update(|open| open.0 == serial && open.1.take().is_some()));
}

/// The browser keeps the focus inside it. `title_id` names the element that labels it.
pub fn modal(title_id: &'static str, content: View, closed: impl Fn() + 'static) -> View {
    let (element, opener) =
        (NodeRef::<html::Dialog>::new(), StoredValue::new_local(document().active_element()));
    element.on_load(|dialog| _ = dialog.show_modal());
    on_cleanup(move || {
        let opener = opener
            .try_get_value()
            .flatten()
            .and_then(|opener| wasm_bindgen::JsCast::dyn_into::<web_sys::HtmlElement>(opener).ok());
        request_animation_frame(move || opener.into_iter().for_each(|opener| _ = opener.focus()));
    });
    let closed: Box<dyn Fn()> = Box::new(closed);
    view! { <dialog node_ref=element aria-labelledby=title_id on:close=move |_: leptos::ev::Event| closed()>{content}</dialog> }.into_any()
}

pub fn toast(text: &str) {
    let toast = TOAST.with(Clone::clone);
    let serial = toast.with_untracked(|(serial, _)| serial + 1);
    toast.set((serial, text.into()));
    set_timeout(
        move || toast.maybe_update(|toast| toast.0 == serial && !std::mem::take(&mut toast.1).is_empty()),
        TOAST_TIME,
    );
}

/// Once, at the root.
pub fn outlet() -> View {
    let (open, toast) = (|| OPEN.with(Get::get), || TOAST.with(Get::get).1);
    Effect::new(move || {
        address::path();
        close(untrack(open).0);
    });
    let dialog = keyed(
        move || format!("{} {}", open().0, open().1.is_some()),
        move || open().1.map(|dialog| dialog.show(open().0)).view(),
    );
    let news = dynamic(move || {
        Some(toast()).filter(|text| !text.is_empty()).map(|text| text!["toast"; text]).view()
    });
    parts![dialog, view! { <div aria-live="polite">{news}</div> }.into_any()].view()
}
