//! The dashboard. It is an ordinary client of the public API, and knows no private route.

mod api;
mod live;
mod pages;
mod ui;

use drover_model::ErrorKind;
use drover_model::access::{GetMe, SignOut};
use leptos::prelude::*;
use leptos::task::spawn_local;
use leptos_router::components::{A, Redirect, Route, Router, Routes};
use leptos_router::path;

use self::live::Live;
use self::pages::{HostsPage, JobPage, JobsPage, RunPage, SignInPage};
use self::ui::{Empty, failure};

#[wasm_bindgen::prelude::wasm_bindgen(start)]
pub fn start() {
    mount_to_body(Dashboard);
}

/// Notified when the session may have begun or ended.
#[derive(Clone, Copy)]
struct SessionChanged(Trigger);

#[component]
fn Dashboard() -> impl IntoView {
    let changed = Trigger::new();
    provide_context(SessionChanged(changed));
    let me = LocalResource::new(move || {
        changed.track();
        api::call(GetMe {})
    });
    // A scheduler that is away for a moment signs nobody out.
    let user = Memo::new(move |before: Option<&Option<Result<String, drover_model::Error>>>| {
        match (me.get(), before) {
            (Some(Err(error)), Some(known @ Some(Ok(_)))) if error.kind != ErrorKind::Unauthenticated => {
                known.clone()
            }
            (now, _) => now.map(|me| me.map(|me| me.user.name)),
        }
    });
    view! {
        <Router>
            {move || match user.get() {
                None => ().into_any(),
                Some(Ok(name)) => view! { <SignedIn name /> }.into_any(),
                Some(Err(error)) if error.kind == ErrorKind::Unauthenticated => view! { <SignInPage /> }.into_any(),
                Some(Err(error)) => view! { <main>{failure(error)}</main> }.into_any(),
            }}
        </Router>
    }
}

#[component]
fn SignedIn(name: String) -> impl IntoView {
    let (live, SessionChanged(changed)) = (Live::provide(), expect_context());
    let sign_out = move |_| {
        spawn_local(async move {
            let _ = api::call(SignOut {}).await;
            changed.notify();
        });
    };
    let not_found =
        || view! { <Empty title="There is no such page"><A href="/hosts">"Go to the hosts"</A></Empty> };
    view! {
        <header class="top">
            <span class="brand">"Drover"</span>
            <nav aria-label="Pages">
                <A href="/hosts">"Hosts"</A>
                <A href="/run">"Run"</A>
                <A href="/jobs">"Jobs"</A>
            </nav>
            <span class="quiet">{name}</span>
            <button on:click=sign_out>"Sign out"</button>
        </header>
        <Show when=move || live.is_down.get()>
            <p class="banner" role="alert">"Live updates have stopped, so this page may be out of date. Reconnecting…"</p>
        </Show>
        <main>
            <Routes fallback=not_found>
                <Route path=path!("/") view=|| view! { <Redirect path="/hosts" options=ui::replacing() /> } />
                <Route path=path!("/sign-in") view=|| view! { <Redirect path="/hosts" options=ui::replacing() /> } />
                <Route path=path!("/hosts") view=HostsPage />
                <Route path=path!("/run") view=RunPage />
                <Route path=path!("/jobs") view=JobsPage />
                <Route path=path!("/jobs/:id") view=JobPage />
            </Routes>
        </main>
    }
}
