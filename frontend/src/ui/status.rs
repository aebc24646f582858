//! Every state as a word, an icon and a colour. Only what is running moves.

use drover_model::jobs::Counts;
use leptos::prelude::*;

use super::{View, span};

/// The icon and the class.
pub fn look(state: &str) -> (&'static str, &'static str) {
    match state {
        "succeeded" | "ok" | "delivered" | "verified" | "applied" => ("✓", "good"),
        "online" | "active" | "ready" => ("●", "good"),
        "running" => ("◐", "busy"),
        "retrying" => ("↻", "warn"),
        "failed" | "timed_out" | "failing" | "refused" | "down" | "broken" => ("✕", "bad"),
        "lost" => ("?", "bad"),
        "revoked" | "disabled" => ("⊘", "bad"),
        "unreachable" | "offline" | "not_ready" => ("○", "warn"),
        "overdue" | "missed" | "conflict" | "mismatched" => ("!", "warn"),
        "paused" | "awaiting_approval" | "waiting" | "draining" => ("II", "warn"),
        "pending" | "draft" => ("○", "idle"),
        _ => ("–", "idle"),
    }
}

pub fn labelled(state: &str, label: String) -> View {
    let (icon, tone) = look(state);
    view! { <span class=format!("status {tone}")><i aria-hidden="true">{icon}</i>{label}</span> }.into_any()
}

pub fn status(state: &str) -> View {
    labelled(state, state.replace('_', " "))
}

pub fn counted(state: &str, count: u32) -> View {
    labelled(state, format!("{count} {}", state.replace('_', " ")))
}

pub fn counts(counts: &Counts) -> View {
    span(
        "row counts",
        counts.0.iter().map(|(state, count)| counted(state.as_str(), *count)).collect::<Vec<_>>(),
    )
}

/// A change of it is read out.
pub fn announced(label: &'static str, state: &str) -> View {
    view! { <span class="pill" role="status" aria-label=label>{status(state)}</span> }.into_any()
}

/// One cell of a map or a grid.
pub fn square(state: &str, about: &str, href: String) -> View {
    let ((icon, tone), label) = (look(state), format!("{about}: {}", state.replace('_', " ")));
    view! { <a class=format!("square {tone}") href=href title=label.clone() aria-label=label>{icon}</a> }
        .into_any()
}
