//! Times and lengths of time.

use std::time::Duration;

use drover_model::Timestamp;
pub use drover_model::duration::text as duration;
use js_sys::{Date, Object, Reflect};
use leptos::prelude::*;
use wasm_bindgen::prelude::*;

use super::View;

thread_local! {
    static CLOCK: ArcTrigger = {
        let clock = ArcTrigger::new();
        let ticking = clock.clone();
        set_interval(move || ticking.notify(), Duration::from_secs(5));
        clock
    };
}

/// Whatever reads it is rendered again as time passes.
pub fn now() -> Timestamp {
    CLOCK.with(Track::track);
    Timestamp(Date::now() as i64)
}

fn date(at: Timestamp) -> Date {
    Date::new(&(at.0 as f64).into())
}

/// Past or future.
pub fn ago(at: Timestamp) -> View {
    let seconds = (now().0 - at.0) / 1000;
    let unit =
        [(86_400, "d"), (3600, "h"), (60, "min")].into_iter().find(|(length, _)| seconds.abs() >= *length);
    let relative = match unit.map(|(length, name)| format!("{} {name}", seconds.abs() / length)) {
        Some(span) if seconds > 0 => format!("{span} ago"),
        Some(span) => format!("in {span}"),
        None => if seconds < -1 { "within a minute" } else { "just now" }.into(),
    };
    view! { <time datetime=at.to_string() title=String::from(date(at).to_string())>{relative}</time> }
        .into_any()
}

/// In the browser's zone.
pub fn clock(at: Timestamp) -> String {
    format!("{:02}:{:02}", date(at).get_hours(), date(at).get_minutes())
}

#[wasm_bindgen]
extern "C" {
    type ThrowingDate;
    /// It throws for a zone that the browser does not know.
    #[wasm_bindgen(method, catch, js_name = toLocaleString)]
    fn to_locale_string(this: &ThrowingDate, locale: &str, options: &Object) -> Result<String, JsValue>;
}

pub fn in_zone(at: Timestamp, zone: &str) -> String {
    let options = Object::new();
    for (name, value) in [("dateStyle", "full"), ("timeStyle", "long"), ("timeZone", zone)] {
        let _ = Reflect::set(&options, &name.into(), &value.into());
    }
    date(at)
        .unchecked_into::<ThrowingDate>()
        .to_locale_string("en-GB", &options)
        .unwrap_or_else(|_| at.to_string())
}

pub fn zones() -> Vec<String> {
    #[wasm_bindgen]
    extern "C" {
        #[wasm_bindgen(js_namespace = Intl, js_name = supportedValuesOf)]
        fn supported_values_of(key: &str) -> Vec<String>;
    }
    supported_values_of("timeZone")
}

pub fn took(ms: u64) -> String {
    match ms {
        ..1000 => format!("{ms} ms"),
        1000..60_000 => format!("{}.{} s", ms / 1000, ms / 100 % 10),
        60_000..3_600_000 => format!("{} min {} s", ms / 60_000, ms / 1000 % 60),
        _ => format!("{} h {} min", ms / 3_600_000, ms / 60_000 % 60),
    }
}

/// So far, if it has not ended.
pub fn between(start: Timestamp, end: Option<Timestamp>) -> String {
    took((end.unwrap_or_else(now).0 - start.0).max(0) as u64)
}
