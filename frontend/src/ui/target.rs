//! A box for a target, which completes the word being typed and shows the hosts that match.

use drover_model::names::{count, some_of};
use drover_model::overview::GetHostIndex;
use drover_model::target::Target;
use leptos::prelude::*;

use super::{Part, View, block, dynamic, screens, span};
use crate::live::{self, HOSTS};

const MAX_SUGGESTIONS: usize = 8;

/// Where the last word starts.
fn last_word(text: &str) -> usize {
    text.rfind([' ', ',', '(']).map_or(0, |at| at + 1)
}

pub fn input(
    id: String,
    example: String,
    text: Signal<String>,
    set: Callback<String>,
    shows_matches: bool,
) -> View {
    let (is_open, was_used, chosen) =
        (RwSignal::new(false), RwSignal::new(false), RwSignal::new(None::<usize>));
    let everything = live::load_if(HOSTS, move || was_used.get().then(GetHostIndex::default));
    let suggestions = Memo::new(move |_| {
        let (text, index) =
            (text.get().to_lowercase(), everything.get().filter(|_| is_open.get()).unwrap_or_default());
        let word = &text[last_word(&text)..];
        let known = index
            .terms
            .iter()
            .map(String::as_str)
            .chain(["is:online", "is:offline"])
            .chain(index.names.iter().map(String::as_str));
        let fitting = known.filter(|known| {
            known.len() > word.len() && known.to_lowercase().starts_with(word) && !word.is_empty()
        });
        fitting.take(MAX_SUGGESTIONS).map(String::from).collect::<Vec<_>>()
    });
    let complete = move |at: usize| {
        let text = text.get_untracked();
        suggestions
            .get_untracked()
            .get(at)
            .inspect(|word| set.run(format!("{}{word}", &text[..last_word(&text)])));
        is_open.set(false);
        chosen.set(None);
    };
    let press = move |event: leptos::ev::KeyboardEvent| {
        let count = suggestions.read_untracked().len();
        match (event.key().as_str(), chosen.get_untracked()) {
            _ if count == 0 => return,
            ("ArrowDown", at) => chosen.set(Some(at.map_or(0, |at| (at + 1) % count))),
            ("ArrowUp", at) => chosen.set(Some((at.unwrap_or_default() + count - 1) % count)),
            ("Enter" | "Tab", Some(at)) => complete(at),
            ("Escape", _) => is_open.set(false),
            _ => return,
        }
        event.prevent_default();
    };
    let (list_id, for_options, for_chosen) = (format!("{id}-list"), id.clone(), id.clone());
    let options = dynamic(move || {
        let option = |(at, word): (usize, String)| {
            let pick = move |event: leptos::ev::MouseEvent| {
                event.prevent_default();
                complete(at);
            };
            view! { <li id=format!("{for_options}-{at}") role="option" aria-selected=(chosen.get() == Some(at)).to_string() on:mousedown=pick>{word}</li> }.into_any()
        };
        suggestions.get().into_iter().enumerate().map(option).collect::<Vec<_>>().view()
    });
    let typed = move |text: String| {
        set.run(text);
        is_open.set(true);
        chosen.set(None);
    };
    let control = view! {
        <input id=id class="code" role="combobox" placeholder=example autocomplete="off" spellcheck="false" autocapitalize="off"
            aria-autocomplete="list" aria-controls=list_id.clone() aria-expanded=move || (!suggestions.read().is_empty()).to_string()
            aria-activedescendant=move || chosen.get().map(|at| format!("{for_chosen}-{at}")) prop:value=text
            on:input:target=move |event| typed(event.target().value()) on:keydown=press
            on:focus=move |_| was_used.set(true) on:blur=move |_| _ = is_open.try_set(false) />
        <ul id=list_id class="options" role="listbox" aria-label="Completions" hidden=move || suggestions.read().is_empty()>{options}</ul>
    };
    parts![block("combo", parts![control.into_any()]), shows_matches.then(|| matches(text))].view()
}

fn matches(text: Signal<String>) -> View {
    let parsed = Memo::new(move |_| {
        Some(text.get())
            .filter(|text| !text.trim().is_empty())
            .map(|text| text.parse::<Target>().map(|_| text))
    });
    let found = live::load_if(HOSTS, move || {
        Some(GetHostIndex { target: Some(parsed.get()?.ok()?), runnable: Some(true), brief: None })
    });
    let note = dynamic(move || match (parsed.get(), found.get()) {
        (None, _) => {
            span("quiet", "Names, patterns, labels and facts, joined with and, or, not. * is every host.")
        }
        (Some(Err(error)), _) => span("bad", screens::sentence(&error.message)),
        (_, None) => span("quiet", "…"),
        (_, Some(index)) if index.names.is_empty() => span("warn", "No host matches."),
        (_, Some(index)) => {
            let offline = (index.offline > 0).then(|| span("warn", format!(" ({} offline)", index.offline)));
            parts![
                span("strong", count(index.names.len(), "host")),
                offline,
                span("quiet", format!(": {}", some_of(&index.names, 8)))
            ]
            .view()
        }
    });
    view! { <small role="status" aria-label="Matching hosts">{note}</small> }.into_any()
}
