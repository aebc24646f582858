//! Signing in: by password, by single sign-on, or by a one-time link.

use drover_model::access::{Credentials, GetSignInMethods, SignIn};
use leptos::prelude::*;

use crate::pages::prelude::*;
use crate::ui::View;

pub fn page() -> View {
    let (values, attempt, location) = (Values::default(), Attempt::default(), window().location());
    let sign_in = move |credentials| {
        attempt.make(Ok(call(SignIn { input: Credentials { cookie: Some(true), ..credentials } })), || ())
    };
    if let (Ok("/sign-in"), Some(code)) =
        (location.pathname().as_deref(), location.hash().unwrap_or_default().strip_prefix('#'))
    {
        sign_in(Credentials { code: Some(code.into()), ..Credentials::default() });
    }
    let methods = load(live::ONCE, || GetSignInMethods {});
    let sso = |url: String| {
        view! { <a class="button" rel="external" href=url>"Sign in with single sign-on"</a> }.into_any()
    };
    let fields = parts![
        Field::line("name", "Name").autocomplete("username").show(values),
        Field::password("password", "Password").autocomplete("current-password").show(values),
        attempt.problem(),
        attempt.button("Sign in", "primary", || None),
        dynamic(move || methods.get().and_then(|methods| methods.sso_url.clone()).map(sso).view()),
    ];
    let submit = move || {
        sign_in(Credentials {
            name: Some(values.text("name")),
            password: Some(values.exact("password")),
            ..Credentials::default()
        })
    };
    let parts = parts![
        heading(None, "Sign in to Drover", "", Vec::new()),
        form("card padded stack", fields, submit),
        text!["quiet small"; "No password yet? An admin sets one under Access, or with ", code("drover user edit NAME --password"), "."],
    ];
    view! { <main class="alone stack">{parts}</main> }.into_any()
}
