//! Calls and event streams of the REST API.

use std::rc::Rc;
use std::time::Duration;

use drover_model::files::{File, UploadFile};
use drover_model::{Error, HttpRequest, Operation, Result, http_request};
use gloo_net::http::RequestBuilder;
use leptos::prelude::*;
use leptos::task::spawn_local;
use serde::de::DeserializeOwned;
use wasm_bindgen::prelude::*;
use web_sys::{EventSource, MessageEvent};

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

type Reader = Box<dyn FnOnce(&[u8]) -> Result<()>>;

/// A request, and what to do with its answer.
pub struct Call {
    pub request: HttpRequest,
    then: Reader,
}

pub fn call<O: Operation>(operation: O) -> Call {
    Call { request: http_request(&operation, None), then: Box::new(|_| Ok(())) }
}

pub fn call_then<O: Operation>(operation: O, then: impl FnOnce(O::Output) + 'static) -> Call {
    Call { then: Box::new(|bytes| read(bytes).map(then)), ..call(operation) }
}

pub fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::internal(format!("the answer cannot be read: {error}")))
}

impl Call {
    pub fn send(self, done: impl FnOnce(Result<()>) + 'static) {
        fetch(self.request, None, Box::new(|answer| done(answer.and_then(|bytes| (self.then)(&bytes)))));
    }
}

/// So that a second click, or a retry after a lost reply, starts nothing twice.
pub fn fresh_key() -> Option<String> {
    Some(format!("dashboard {} {}", js_sys::Date::now(), js_sys::Math::random()))
}

pub fn upload(file: web_sys::File, done: impl FnOnce(Result<File>) + 'static) {
    fetch(
        http_request(&UploadFile::default(), None),
        Some(file.into()),
        Box::new(|answer| done(answer.and_then(|bytes| read(&bytes)))),
    );
}

pub fn fetch(request: HttpRequest, raw_body: Option<JsValue>, done: Box<dyn FnOnce(Result<Vec<u8>>)>) {
    let HttpRequest { method, path_and_query, idempotency_key, body } = request;
    let mut builder = RequestBuilder::new(&path_and_query)
        .method(method.as_str().parse().expect("a known method"))
        .header("X-Drover-CSRF", "1");
    if let Some(key) = idempotency_key {
        builder = builder.header("Idempotency-Key", &key);
    }
    let answer = async move {
        let unreachable = |_| Error::unavailable("the scheduler does not answer");
        let request = if let Some(body) = raw_body.or(body.map(Into::into)) {
            builder.body(body)
        } else {
            builder.build()
        };
        let response = request.map_err(unreachable)?.send().await.map_err(unreachable)?;
        let bytes = response.binary().await.map_err(unreachable)?;
        if response.ok() { Ok(bytes) } else { Err(Error::from_response(response.status(), &bytes)) }
    };
    spawn_local(async move { done(answer.await) });
}

/// For a link that downloads.
pub fn href<O: Operation>(operation: &O) -> String {
    http_request(operation, None).path_and_query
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

/// Passes each event to `take`, or `None` when the stream breaks, and reconnects. It ends when `take` returns
/// false, or with the component that called this. A hidden tab lets go of its streams, as a browser has only six.
pub fn listen<O: Operation>(operation: &O, take: impl Fn(Option<O::Output>) -> bool + 'static) {
    let take = move |data: Option<String>| match data.map(|data| read(data.as_bytes())).transpose() {
        Ok(item) => take(item),
        // From a newer scheduler.
        Err(_) => true,
    };
    keep_open(href(operation), Rc::new(take));
}

fn keep_open(path: String, take: Rc<dyn Fn(Option<String>) -> bool>) {
    let held = StoredValue::new_local(None);
    connect(path.clone(), held, take.clone());
    let listener =
        window_event_listener_untyped("visibilitychange", move |_| connect(path.clone(), held, take.clone()));
    on_cleanup(|| listener.remove());
}

fn connect(
    path: String,
    held: StoredValue<Option<Connection>, LocalStorage>,
    take: Rc<dyn Fn(Option<String>) -> bool>,
) {
    let is_wanted = held.try_set_value(None).is_none() && !document().hidden();
    let Some(source) = is_wanted.then(|| EventSource::new(&path).ok()).flatten() else { return };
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
