//! The page's address. Filters, tabs and selections all live in it, so each is a link.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use leptos::prelude::*;
use leptos_router::NavigateOptions;
use leptos_router::hooks::{use_location, use_navigate};
use leptos_router::location::{BrowserUrl, Location, LocationProvider};

type Navigate = Rc<dyn Fn(&str, NavigateOptions)>;

thread_local! {
    /// Not a context, since a reply from the API arrives under no component.
    static ROUTER: OnceCell<(Location, Navigate)> = const { OnceCell::new() };
}

pub fn start() {
    ROUTER.with(|router| _ = router.set((use_location(), Rc::new(use_navigate()))));
    // The router leaves the address bar alone until it is told that the page is there.
    let browser = expect_context::<BrowserUrl>();
    Effect::new(move || {
        browser.as_url().track();
        browser.ready_to_complete();
    });
}

fn router() -> (Location, Navigate) {
    ROUTER.with(|router| router.get().expect("the dashboard has started").clone())
}

pub fn path() -> String {
    router().0.pathname.get()
}

/// Not the router's `query`, which decodes twice.
fn params() -> BTreeMap<String, String> {
    form_urlencoded::parse(router().0.search.get().trim_start_matches('?').as_bytes()).into_owned().collect()
}

/// `None` if it is absent or empty.
pub fn param(name: &str) -> Memo<Option<String>> {
    let name = name.to_owned();
    Memo::new(move |_| params().remove(&name).filter(|value| !value.is_empty()))
}

pub fn encode(text: &str) -> String {
    js_sys::encode_uri_component(text).into()
}

/// Leaves out the parameters that are empty.
pub fn to(path: &str, params: &[(&str, &str)]) -> String {
    let given = params.iter().filter(|(_, value)| !value.is_empty());
    let query: Vec<String> =
        given.map(|(name, value)| format!("{}={}", encode(name), encode(value))).collect();
    if query.is_empty() { path.into() } else { format!("{path}?{}", query.join("&")) }
}

/// This page with some parameters changed, and from the start of its list.
pub fn with(changes: &[(&str, &str)]) -> String {
    let query = params();
    let is_kept = |name: &str| name != "cursor" && changes.iter().all(|(changed, _)| *changed != name);
    let kept = query.iter().map(|(name, value)| (&**name, &**value)).filter(|(name, _)| is_kept(name));
    to(&path(), &kept.chain(changes.iter().copied()).collect::<Vec<_>>())
}

pub fn go(href: &str) {
    router().1(href, NavigateOptions::default());
}

/// Adds no step to the browser's history.
pub fn replace(href: &str) {
    router().1(href, NavigateOptions { replace: true, scroll: false, ..NavigateOptions::default() });
}

pub fn set(name: &str, value: &str) {
    replace(&untrack(|| with(&[(name, value)])));
}
