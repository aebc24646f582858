//! What is around every page: the navigation, the banner and who is signed in.

use drover_model::ErrorKind;
use drover_model::access::{Permission, SignOut};
use leptos::prelude::*;

use crate::pages::{self, SECTIONS};
use crate::ui::{Part, View, anchor, block, button, dialog, dynamic, keyed, link, screens, span};
use crate::{address, api, live, palette, session};

const THEME: &str = "drover-theme";

pub fn dashboard() -> View {
    address::start();
    apply_theme();
    let me = session::start();
    let stage = move || me.outcome().map(|me| me.map(|me| me.user.id.clone()).map_err(|error| error.kind));
    let render = move || match me.outcome() {
        None => None::<View>.view(),
        Some(Ok(_)) => signed_in(),
        Some(Err(error)) if error.kind == ErrorKind::Unauthenticated => pages::sign_in::page(),
        Some(Err(error)) => view! { <main class="alone">{screens::failure(error)}</main> }.into_any(),
    };
    keyed(move || format!("{:?}", stage()), render)
}

fn stored_theme() -> Option<String> {
    window().local_storage().ok()??.get_item(THEME).ok()?
}

fn apply_theme() {
    let _ = document()
        .document_element()
        .map(|root| root.set_attribute("data-theme", &stored_theme().unwrap_or_default()));
}

/// From the system's own to light, then dark, and back.
fn next_theme() {
    let next = match stored_theme().as_deref() {
        Some("light") => "dark",
        Some("dark") => "system",
        _ => "light",
    };
    let _ = window().local_storage().ok().flatten().map(|storage| storage.set_item(THEME, next));
    apply_theme();
    dialog::toast(&format!("Theme: {next}."));
}

fn navigation() -> View {
    let path = address::path();
    let is_current = |href: &str| path.split('/').nth(1) == href.split('/').nth(1);
    let section = |(title, pages): &(&str, &[(&str, &str)])| {
        let links: Vec<View> =
            pages.iter().map(|(label, href)| anchor("", href, is_current(href), label.view())).collect();
        block("nav-section", parts![(!title.is_empty()).then(|| span("nav-title", *title)), links])
    };
    SECTIONS.iter().map(section).collect::<Vec<_>>().view()
}

fn signed_in() -> View {
    let (is_down, is_menu_open, is_palette_open) =
        (RwSignal::new(false), RwSignal::new(false), RwSignal::new(false));
    let content = NodeRef::<leptos::html::Main>::new();
    Effect::new(move |earlier: Option<()>| {
        address::path();
        is_menu_open.set(false);
        // So that the keyboard, and a screen reader, start at the new page.
        earlier.and(content.get_untracked()).map(|content| content.focus());
    });
    let sees_events = || session::lacks(Permission::View).is_none();
    let stream = keyed(
        move || sees_events().to_string(),
        move || sees_events().then(|| live::follow_events(is_down)).and(None::<View>).view(),
    );
    let sign_out = button("Sign out", || api::call(SignOut {}).send(|_| live::refresh_all())).class("small");
    let account = block(
        "account",
        parts![
            dynamic(|| link("/account", &session::me().user.name)),
            row![button("Theme", next_theme).class("small"), sign_out]
        ],
    );
    let banner = dynamic(move || {
        is_down
            .get()
            .then(|| {
                crate::ui::alert("Live updates have stopped, so this page may be out of date. Reconnecting…")
            })
            .view()
    });
    let page = keyed(address::path, || pages::at(&address::path()));
    view! {
        <a class="skip" href="#content" on:click=move |event| { event.prevent_default(); content.get_untracked().map(|content| content.focus()); }>"Skip to the content"</a>
        <header class="side" class:open=is_menu_open>
            <a class="brand" href="/">"Drover"</a>
            <button class="search" aria-keyshortcuts="Control+K Meta+K" on:click=move |_| is_palette_open.set(true)>"Go to…"<kbd aria-hidden="true">"Ctrl K"</kbd></button>
            <button class="menu" aria-expanded=move || is_menu_open.get().to_string() on:click=move |_| is_menu_open.update(|is_open| *is_open = !*is_open)>"Menu"</button>
            <nav aria-label="Pages">{dynamic(navigation)}</nav>
            {account}
        </header>
        <main id="content" class="stack" tabindex="-1" node_ref=content>{parts![block("banner", parts![banner]), page, stream, palette::palette(is_palette_open), dialog::outlet()]}</main>
    }
    .into_any()
}
