//! The dashboard. It is an ordinary client of the public API, and knows no private route.

#[macro_use]
mod ui;
mod address;
mod api;
mod live;
mod pages;
mod palette;
mod session;
mod shell;

use leptos::prelude::*;
use leptos_router::components::Router;

#[wasm_bindgen::prelude::wasm_bindgen(start)]
pub fn start() {
    mount_to_body(|| view! { <Router>{shell::dashboard()}</Router> });
}
