//! The parts that every page is made of.

use drover_model::{Error, ErrorKind, Timestamp};
use leptos::prelude::*;
use leptos_router::NavigateOptions;

use crate::live::Live;

pub fn replacing() -> NavigateOptions {
    NavigateOptions { replace: true, ..NavigateOptions::default() }
}

pub fn link(path: &str, key: &str, value: &str) -> String {
    format!("{path}?{key}={}", js_sys::encode_uri_component(value))
}

/// Any state of a host, job or execution: a word, an icon and a colour.
#[component]
pub fn Status(state: &'static str, #[prop(optional)] count: Option<u32>) -> impl IntoView {
    let (icon, tone) = match state {
        "succeeded" => ("✓", "good"),
        "online" => ("●", "good"),
        "running" => ("●", "busy"),
        "failed" | "timed_out" => ("✕", "bad"),
        "lost" => ("?", "bad"),
        "unreachable" | "offline" => ("○", "warn"),
        "paused" | "awaiting_approval" => ("‖", "warn"),
        "pending" => ("○", ""),
        _ => ("–", ""),
    };
    view! {
        <span class=format!("status {tone}")>
            <i aria-hidden="true">{icon}</i>
            {count.map(|count| format!("{count} "))}
            {state.replace('_', " ")}
        </span>
    }
}

pub fn counts(counts: &drover_model::jobs::Counts) -> impl IntoView + use<> {
    view! { <span class="row">{counts.0.iter().map(|(state, count)| view! { <Status state=state.as_str() count=*count /> }).collect_view()}</span> }
}

#[component]
pub fn Ago(at: Timestamp) -> impl IntoView {
    let clock = expect_context::<Live>().clock;
    let relative = move || {
        clock.track();
        let seconds = (js_sys::Date::now() as i64 - at.0) / 1000;
        let unit =
            [(86_400, "d"), (3600, "h"), (60, "min")].into_iter().find(|(length, _)| seconds >= *length);
        unit.map_or("just now".into(), |(length, name)| format!("{} {name} ago", seconds / length))
    };
    let exact = String::from(js_sys::Date::new(&(at.0 as f64).into()).to_string());
    view! { <time datetime=at.to_string() title=exact>{relative}</time> }
}

#[component]
pub fn Empty(title: &'static str, children: Children) -> impl IntoView {
    view! { <div class="panel padded empty"><h2>{title}</h2>{children()}</div> }
}

pub fn loading() -> AnyView {
    view! { <p class="quiet" role="status">"Loading…"</p> }.into_any()
}

pub fn failure(error: Error) -> AnyView {
    let (title, next_step) = match error.kind {
        ErrorKind::Forbidden => ("You may not see this", "Ask an admin for a grant."),
        ErrorKind::Unauthenticated => ("Your session has ended", "Reload the page to sign in."),
        ErrorKind::NotFound => ("Not found", "It may have been removed, or be on hosts that you cannot see."),
        ErrorKind::Unavailable => {
            ("The scheduler is out of reach", "Commands that are running go on without it.")
        }
        _ => ("That did not work", ""),
    };
    view! { <Empty title><p class="error">{error.message}</p><p class="quiet">{next_step}</p></Empty> }
        .into_any()
}

#[component]
pub fn Problem(#[prop(into)] error: Signal<Option<Error>>) -> impl IntoView {
    move || error.get().map(|error| view! { <p class="error" role="alert">{error.message}</p> })
}

#[component]
pub fn TextField(
    label: &'static str,
    value: RwSignal<String>,
    #[prop(optional)] placeholder: &'static str,
    #[prop(default = "text")] kind: &'static str,
    #[prop(default = "off")] autocomplete: &'static str,
) -> impl IntoView {
    view! { <label>{label}<input type=kind placeholder=placeholder autocomplete=autocomplete spellcheck="false" bind:value=value /></label> }
}

/// The link to a list's next page.
pub fn more(href: Option<String>) -> impl IntoView {
    href.map(|href| view! { <p><a href=href>"Next page"</a></p> })
}
