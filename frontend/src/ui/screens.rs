//! What stands in for content. Each says what to do next.

use drover_model::{Error, ErrorKind};
use leptos::prelude::*;

use super::{Part, View, block, link_button};
use crate::address;

fn screen(icon: &'static str, title: &str, text: &str, next_step: View) -> View {
    let top = view! { <i aria-hidden="true">{icon}</i><h2>{title.to_owned()}</h2> }.into_any();
    block("screen", parts![top, text!["quiet"; text], next_step])
}

pub fn loading() -> View {
    view! { <div class="loading" role="status" aria-label="Loading"><span /><span /><span /></div> }
        .into_any()
}

pub fn empty(title: &str, text: &str, next_step: impl Part) -> View {
    screen("∅", title, text, next_step.view())
}

/// `filters` are the parameters that narrow the list. With none of them set, it is `otherwise`.
pub fn no_matches(filters: &[&'static str], otherwise: impl FnOnce() -> View) -> View {
    if filters.iter().all(|name| address::param(name).get().is_none()) {
        return otherwise();
    }
    let cleared = address::with(&filters.iter().map(|name| (*name, "")).collect::<Vec<_>>());
    screen(
        "≠",
        "Nothing matches",
        "No item fits this filter.",
        link_button("button", &cleared, "Clear the filter"),
    )
}

/// A message of the API as a sentence.
pub fn sentence(message: &str) -> String {
    let (first, rest) = message.split_at_checked(1).unwrap_or(("", message));
    format!("{}{}.", first.to_uppercase(), rest.trim_end_matches('.'))
}

pub fn failure(error: Error) -> View {
    let (icon, title, advice, next_step) = match error.kind {
        ErrorKind::Forbidden => {
            ("⊘", "You may not see this", "Ask an admin for a grant.", Some(("/account", "See your rights")))
        }
        ErrorKind::Unauthenticated => ("⊘", "Your session has ended", "Reload the page to sign in.", None),
        ErrorKind::NotFound => (
            "?",
            "Not found",
            "It may have been removed, or be on hosts that you cannot see.",
            Some(("/", "Go home")),
        ),
        ErrorKind::Unavailable => (
            "↻",
            "The scheduler is out of reach",
            "Running commands go on. This page keeps trying.",
            Some(("/cluster", "See the cluster")),
        ),
        _ => ("!", "That did not work", "", None),
    };
    screen(
        icon,
        title,
        &format!("{} {advice}", sentence(&error.message)),
        next_step.map(|(href, label)| link_button("button", href, label)).view(),
    )
}
