//! Calls and event streams of the REST API.

use std::rc::Rc;
use std::time::Duration;

use drover_model::{Error, HttpRequest, Operation, Result, http_request};
use gloo_net::http::RequestBuilder;
use leptos::prelude::*;
use wasm_bindgen::prelude::*;
use web_sys::{EventSource, MessageEvent};

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

pub async fn call<O: Operation>(operation: O) -> Result<O::Output> {
    let HttpRequest { method, path_and_query, idempotency_key, body } = http_request(&operation, None);
    let mut request = RequestBuilder::new(&path_and_query)
        .method(method.as_str().parse().expect("a known method"))
        .header("X-Drover-CSRF", "1");
    if let Some(key) = idempotency_key {
        request = request.header("Idempotency-Key", &key);
    }
    let unreachable = |_| Error::unavailable("the scheduler does not answer");
    let request = if let Some(body) = body { request.body(body) } else { request.build() };
    let response = request.map_err(unreachable)?.send().await.map_err(unreachable)?;
    let bytes = response.binary().await.map_err(unreachable)?;
    if !response.ok() {
        return Err(Error::from_response(response.status(), &bytes));
    }
    serde_json::from_slice(&bytes)
        .map_err(|error| Error::internal(format!("the answer cannot be read: {error}")))
}

struct Connection {
    source: EventSource,
    _handlers: [Closure<dyn FnMut(JsValue)>; 2],
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.source.close();
    }
}

/// Passes each event to `take`, or `None` when the stream breaks, and reconnects. It ends when `take`
/// returns false, or with the component that called this.
pub fn listen<O: Operation>(operation: &O, take: impl Fn(Option<O::Output>) -> bool + 'static) {
    let path = http_request(operation, None).path_and_query;
    connect(
        path,
        StoredValue::new_local(None),
        Rc::new(move |data| take(data.and_then(|data| serde_json::from_str(&data).ok()))),
    );
}

fn connect(
    path: String,
    held: StoredValue<Option<Connection>, LocalStorage>,
    take: Rc<dyn Fn(Option<String>) -> bool>,
) {
    let Some(source) = (!held.is_disposed()).then(|| EventSource::new(&path).ok()).flatten() else { return };
    let (for_message, for_error, take_message) = (source.clone(), source.clone(), take.clone());
    let on_message = Closure::new(move |event: JsValue| {
        if !take_message(event.unchecked_into::<MessageEvent>().data().as_string()) {
            for_message.close();
        }
    });
    // The browser would retry by itself, but not after an error status.
    let on_error = Closure::new(move |_| {
        for_error.close();
        let (path, take) = (path.clone(), take.clone());
        if take(None) {
            set_timeout(move || connect(path, held, take), RECONNECT_PAUSE);
        }
    });
    source.set_onmessage(Some(on_message.as_ref().unchecked_ref()));
    source.set_onerror(Some(on_error.as_ref().unchecked_ref()));
    held.set_value(Some(Connection { source, _handlers: [on_message, on_error] }));
}
