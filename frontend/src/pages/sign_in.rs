//! Signing in: by password, by single sign-on, or by a one-time link.

use drover_model::access::{Credentials, GetSignInMethods, SignIn};
use leptos::prelude::*;
use leptos::task::spawn_local;

use crate::ui::{Problem, TextField};
use crate::{SessionChanged, api};

#[component]
pub fn SignInPage() -> impl IntoView {
    let SessionChanged(changed) = expect_context();
    let (name, password, error) =
        (RwSignal::new(String::new()), RwSignal::new(String::new()), RwSignal::new(None));
    let sign_in = move |credentials: Credentials| {
        spawn_local(async move {
            match api::call(SignIn { input: Credentials { cookie: Some(true), ..credentials } }).await {
                Ok(_) => changed.notify(),
                Err(refusal) => error.set(Some(refusal)),
            }
        });
    };
    let location = window().location();
    if let (Ok("/sign-in"), Some(code)) =
        (location.pathname().as_deref(), location.hash().unwrap_or_default().strip_prefix('#'))
    {
        sign_in(Credentials { code: Some(code.into()), ..Credentials::default() });
    }
    let submit = move |event: leptos::ev::SubmitEvent| {
        event.prevent_default();
        sign_in(Credentials {
            name: Some(name.get().trim().into()),
            password: Some(password.get()),
            ..Credentials::default()
        });
    };
    let methods = LocalResource::new(|| api::call(GetSignInMethods {}));
    let sso =
        move || {
            methods.get()?.ok()?.sso_url.map(
                |url| view! { <a class="button" rel="external" href=url>"Sign in with single sign-on"</a> },
            )
        };
    view! {
        <main class="narrow">
            <h1>"Sign in to Drover"</h1>
            <form class="panel padded" on:submit=submit>
                <TextField label="Name" value=name autocomplete="username" />
                <TextField label="Password" value=password kind="password" autocomplete="current-password" />
                <Problem error />
                <button class="primary">"Sign in"</button>
                {sso}
            </form>
            <p class="quiet">"No password yet? An admin sets one with " <code>"drover user edit NAME --password"</code> "."</p>
        </main>
    }
}
