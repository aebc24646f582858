//! Fields, and the values that are typed into them.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::sync::Arc;

use drover_model::{Error, Page, Result};
use leptos::prelude::*;

use super::{Part, View, block, dynamic, span, target};
use crate::{address, api};

/// By name. All are text until they are read.
#[derive(Clone, Copy, Default)]
pub struct Values {
    texts: StoredValue<BTreeMap<String, ArcRwSignal<String>>>,
    is_in_address: bool,
}

impl Values {
    pub fn in_address() -> Self {
        Self { is_in_address: true, ..Self::default() }
    }

    fn signal(self, name: &str) -> ArcRwSignal<String> {
        self.texts.try_update_value(|texts| texts.entry(name.into()).or_default().clone()).unwrap_or_default()
    }

    pub fn set(self, name: &str, text: &str) {
        self.signal(name).set(text.into());
        if self.is_in_address {
            address::set(name, text);
        }
    }

    /// Just as it was typed.
    pub fn exact(self, name: &str) -> String {
        self.signal(name).get()
    }

    pub fn text(self, name: &str) -> String {
        self.exact(name).trim().into()
    }

    pub fn optional(self, name: &str) -> Option<String> {
        Some(self.text(name)).filter(|text| !text.is_empty())
    }

    pub fn flag(self, name: &str) -> bool {
        self.exact(name) == "true"
    }

    pub fn word<T: FromStr>(self, name: &str) -> Option<T> {
        self.text(name).parse().ok()
    }

    /// With commas between them.
    pub fn names(self, name: &str) -> Option<BTreeSet<String>> {
        Some(
            self.optional(name)?
                .split([',', '，'])
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .map(Into::into)
                .collect(),
        )
    }

    pub fn number(self, name: &str) -> Result<Option<u32>> {
        self.optional(name)
            .map(|text| text.parse().map_err(|_| Error::invalid(format!("`{text}` is not a whole number"))))
            .transpose()
    }

    pub fn seconds(self, name: &str) -> Result<Option<u32>> {
        self.optional(name)
            .map(|text| drover_model::duration::parse(&text).map_err(Error::invalid))
            .transpose()
    }

    /// KEY=VALUE on each line.
    pub fn pairs(self, name: &str) -> Result<Option<BTreeMap<String, String>>> {
        let mut pairs = BTreeMap::new();
        for line in self.exact(name).lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (key, value) = line
                .split_once('=')
                .ok_or_else(|| Error::invalid(format!("`{line}` should be KEY=VALUE")))?;
            if pairs.insert(key.trim().to_owned(), value.trim().to_owned()).is_some() {
                return Err(Error::invalid(format!("`{}` is given twice", key.trim())));
            }
        }
        Ok(Some(pairs).filter(|pairs| !pairs.is_empty()))
    }
}

/// The name for something new. The API would replace what has it already, which someone who adds one does not expect.
pub fn new_name<T>(
    values: Values,
    what: &str,
    known: Option<Arc<Page<T>>>,
    name_of: fn(&T) -> &String,
) -> Result<String> {
    let name = values.text("name");
    drover_model::names::identifier(what, &name)?;
    let known = known.ok_or_else(|| Error::conflict("the names in use are still being read"))?;
    if known.items.iter().any(|one| name_of(one).eq_ignore_ascii_case(&name)) {
        return Err(Error::conflict(format!("`{name}` exists already; change that one instead")));
    }
    Ok(name)
}

pub fn pair_texts<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> Vec<String> {
    pairs.into_iter().map(|(key, value)| format!("{key}={value}")).collect()
}

pub fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

#[derive(Clone)]
enum Kind {
    /// The input's type, and the suggestions for it.
    Line(&'static str, Vec<String>),
    Area,
    /// Each value with its label.
    Choice(Vec<(String, String)>),
    Check,
    /// Its value is the digest, once the file has been uploaded.
    File,
    Target,
}

#[derive(Clone)]
pub struct Field {
    name: String,
    label: String,
    kind: Kind,
    hint: String,
    example: String,
    first: Option<String>,
    autocomplete: &'static str,
}

impl Field {
    fn new(name: &str, label: &str, kind: Kind) -> Self {
        Self {
            name: name.into(),
            label: label.into(),
            kind,
            hint: String::new(),
            example: String::new(),
            first: None,
            autocomplete: "off",
        }
    }

    pub fn line(name: &str, label: &str) -> Self {
        Self::suggesting(name, label, Vec::new())
    }

    pub fn suggesting(name: &str, label: &str, suggestions: Vec<String>) -> Self {
        Self::new(name, label, Kind::Line("text", suggestions))
    }

    pub fn password(name: &str, label: &str) -> Self {
        Self::new(name, label, Kind::Line("password", Vec::new())).autocomplete("new-password")
    }

    pub fn date(name: &str, label: &str) -> Self {
        Self::new(name, label, Kind::Line("date", Vec::new()))
    }

    pub fn area(name: &str, label: &str) -> Self {
        Self::new(name, label, Kind::Area)
    }

    /// `none` labels a first option that is empty.
    pub fn choice<T: ToString>(
        name: &str,
        label: &str,
        none: Option<&str>,
        options: impl IntoIterator<Item = T>,
    ) -> Self {
        let options = options.into_iter().map(|option| (option.to_string(), option.to_string()));
        Self::new(
            name,
            label,
            Kind::Choice(none.map(|none| (String::new(), none.into())).into_iter().chain(options).collect()),
        )
    }

    /// A filter on one of the API's words.
    pub fn state<T: ToString>(states: impl IntoIterator<Item = T>) -> Self {
        let states = states.into_iter().map(|state| (state.to_string(), state.to_string().replace('_', " ")));
        Self::new(
            "state",
            "State",
            Kind::Choice([(String::new(), "any".into())].into_iter().chain(states).collect()),
        )
    }

    pub fn check(name: &str, label: &str) -> Self {
        Self::new(name, label, Kind::Check)
    }

    pub fn file(name: &str, label: &str) -> Self {
        Self::new(name, label, Kind::File)
    }

    pub fn target(name: &str, label: &str) -> Self {
        Self::new(name, label, Kind::Target).example("web-* and env=prod")
    }

    pub fn hint(self, hint: &str) -> Self {
        Self { hint: hint.into(), ..self }
    }

    pub fn example(self, example: &str) -> Self {
        Self { example: example.into(), ..self }
    }

    pub fn value(self, first: impl ToString) -> Self {
        Self { first: Some(first.to_string()), ..self }
    }

    pub fn autocomplete(self, autocomplete: &'static str) -> Self {
        Self { autocomplete, ..self }
    }

    pub fn show(self, values: Values) -> View {
        let Self { name, label, kind, hint, example, first, autocomplete } = self;
        let (id, signal) = (format!("field-{}", js_sys::Math::random().to_bits()), values.signal(&name));
        let first_option = if let Kind::Choice(options) = &kind {
            options.first().map(|(value, _)| value.clone())
        } else {
            None
        };
        if let Some(first) = first.or(first_option).filter(|_| signal.with_untracked(String::is_empty)) {
            signal.set(first);
        }
        let name = StoredValue::new(name);
        if values.is_in_address {
            let param = address::param(&name.get_value());
            Effect::new(move || signal.set(param.get().unwrap_or_default()));
        }
        let (get, set) = (
            move || name.try_get_value().map(|name| values.exact(&name)).unwrap_or_default(),
            move |text: &str| _ = name.try_with_value(|name| values.set(name, text)),
        );
        let described_by = (!hint.is_empty()).then(|| format!("{id}-hint"));
        let hint = described_by.clone().map(|id| view! { <small id=id>{hint}</small> }.into_any());
        let caption = view! { <label for=id.clone()>{label}</label> }.into_any();
        let option = |value: String, label: String, is_chosen: bool| {
            view! { <option value=value prop:selected=is_chosen>{label}</option> }.into_any()
        };
        let control = match kind {
            Kind::Line(kind, suggestions) => {
                let list = (!suggestions.is_empty()).then(|| format!("{id}-list"));
                let options: Vec<View> = suggestions.into_iter().map(|text| option(text, String::new(), false)).collect();
                let datalist = list.clone().map(|id| view! { <datalist id=id>{options}</datalist> }.into_any());
                let input = view! {
                    <input id=id type=kind list=list placeholder=example autocomplete=autocomplete spellcheck="false" autocapitalize="off"
                        aria-describedby=described_by prop:value=get on:input:target=move |event| set(&event.target().value()) />
                };
                parts![input.into_any(), datalist].view()
            }
            Kind::Area => view! {
                <textarea id=id placeholder=example spellcheck="false" autocapitalize="off" rows="3"
                    aria-describedby=described_by prop:value=get on:input:target=move |event| set(&event.target().value()) />
            }
            .into_any(),
            Kind::Choice(options) => {
                let options = dynamic(move || options.iter().map(|(value, label)| option(value.clone(), label.clone(), *value == get())).collect::<Vec<_>>().view());
                view! { <select id=id aria-describedby=described_by on:change:target=move |event| set(&event.target().value())>{options}</select> }.into_any()
            }
            Kind::Check => {
                let input = view! {
                    <input id=id type="checkbox" aria-describedby=described_by prop:checked=move || get() == "true"
                        on:change:target=move |event| set(if event.target().checked() { "true" } else { "" }) />
                };
                return block("field check", parts![input.into_any(), caption, hint]);
            }
            Kind::File => file_input(id, Box::new(set)),
            Kind::Target => target::input(id, example, Signal::derive(get), Callback::new(move |text: String| set(&text)), !values.is_in_address),
        };
        block("field", parts![caption, control, hint])
    }
}

fn file_input(id: String, set: Box<dyn Fn(&str)>) -> View {
    let (note, chosen, set) =
        (RwSignal::new(String::new()), StoredValue::new(0), std::rc::Rc::<dyn Fn(&str)>::from(set));
    let choose = move |input: web_sys::HtmlInputElement| {
        let (serial, set) = (chosen.get_value() + 1, set.clone());
        chosen.set_value(serial);
        set("");
        let Some(file) = input.files().and_then(|files| files.get(0)) else { return note.set(String::new()) };
        note.set("Uploading…".into());
        api::upload(file, move |outcome| {
            if chosen.try_get_value() == Some(serial) {
                note.set(outcome.map_or_else(
                    |error| super::screens::sentence(&error.message),
                    |file| {
                        set(&file.digest);
                        format!("Uploaded {} bytes.", file.size)
                    },
                ));
            }
        });
    };
    let input = view! { <input id=id type="file" on:change:target=move |event| choose(event.target()) /> };
    parts![input.into_any(), dynamic(move || span("small quiet", note.get()))].view()
}

/// Side by side, as many as fit.
pub fn grid(values: Values, fields: Vec<Field>) -> View {
    block("fields", fields.into_iter().map(|field| field.show(values)).collect())
}

pub fn form(class: &'static str, parts: Vec<View>, submit: impl Fn() + 'static) -> View {
    fn erased(class: &'static str, parts: Vec<View>, submit: Box<dyn Fn()>) -> View {
        let submit = move |event: leptos::ev::SubmitEvent| {
            event.prevent_default();
            submit();
        };
        view! { <form class=class on:submit=submit novalidate>{parts}</form> }.into_any()
    }
    erased(class, parts, Box::new(submit))
}

fn submit_button(label: &str, class: &'static str, is_busy: bool) -> View {
    view! { <button class=class aria-busy=is_busy.then_some("true")>{label.to_owned()}</button> }.into_any()
}

/// A form's call: at most one on its way, and why the last one failed.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    is_busy: RwSignal<bool>,
    problem: RwSignal<Option<Error>>,
}

impl Attempt {
    pub fn make(self, call: Result<api::Call>, succeeded: impl FnOnce() + 'static) {
        match call {
            _ if self.is_busy.get_untracked() => {}
            Err(error) => self.problem.set(Some(error)),
            Ok(call) => {
                self.is_busy.set(true);
                call.send(move |outcome| {
                    self.is_busy.try_set(false);
                    self.problem.try_set(outcome.map(|()| succeeded()).err());
                    crate::live::refresh_all();
                });
            }
        }
    }

    /// For a check that needed no call.
    pub fn report(self, outcome: Result<()>) {
        self.problem.try_set(outcome.err());
    }

    pub fn problem(self) -> View {
        dynamic(move || {
            self.problem.get().map(|error| super::alert(&super::screens::sentence(&error.message))).view()
        })
    }

    /// With a reason not to, it stays visible and gives that.
    pub fn button(self, label: &str, class: &'static str, why_not: fn() -> Option<String>) -> View {
        let label = label.to_owned();
        dynamic(move || match why_not() {
            None => submit_button(&label, class, self.is_busy.get()),
            why_not => super::button(&label, || ()).class(class).unless(why_not).view(),
        })
    }
}
