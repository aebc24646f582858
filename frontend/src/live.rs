//! What a page has read from the API. It is read again when the one event stream says that it has changed.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use drover_model::system::{Event, EventKind, WatchEvents};
use drover_model::{ErrorKind, HttpRequest, Operation, Result, http_request};
use leptos::prelude::*;

use crate::api;
use crate::ui::{View, dynamic, screens};

/// Between two reads of one thing. A slow read waits twice its own time, so a busy fleet cannot swamp the scheduler.
const LEAST_PAUSE_MS: f64 = 80.0;
const RETRY_PAUSE_MS: f64 = 2000.0;

type Answer = Arc<dyn Any + Send + Sync>;

/// The events after which something is read again. With none, it is read only once.
#[derive(Clone)]
pub struct On {
    kinds: &'static [EventKind],
    /// A job's or a queue's.
    id: Option<String>,
}

pub const ONCE: On = On { kinds: &[], id: None };
pub const HOSTS: On = On { kinds: &[EventKind::Host, EventKind::Config], id: None };
pub const JOBS: On = On { kinds: &[EventKind::Job, EventKind::Execution], id: None };
pub const QUEUES: On = On { kinds: &[EventKind::Queue, EventKind::Step], id: None };
pub const VERSIONS: On =
    On { kinds: &[EventKind::Host, EventKind::Config, EventKind::Job, EventKind::Execution], id: None };
pub const CRONS: On = On { kinds: &[EventKind::Cron], id: None };
pub const CONFIG: On = On { kinds: &[EventKind::Config], id: None };
pub const AUDIT: On = On { kinds: &[EventKind::Audit], id: None };
pub const CLUSTER: On = On { kinds: &[EventKind::Cluster, EventKind::Host], id: None };

impl On {
    pub fn of(self, id: &str) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    fn matches(&self, event: &Event) -> bool {
        self.kinds.contains(&event.kind)
            && (self.id.is_none() || [&event.job_id, &event.queue_id].contains(&&self.id))
    }
}

struct Loader {
    on: On,
    request: RefCell<Option<HttpRequest>>,
    /// Rises with each new request, so that the answer to an older one is dropped.
    serial: Cell<u32>,
    is_busy: Cell<bool>,
    is_stale: Cell<bool>,
    /// Each refusal is an audit entry, so events do not repeat the request.
    is_refused: Cell<bool>,
    last_body: RefCell<Vec<u8>>,
    read: fn(&[u8]) -> Result<Answer>,
    answer: RwSignal<Option<Result<Answer>>>,
}

thread_local! {
    static LOADERS: RefCell<Vec<Weak<Loader>>> = const { RefCell::new(Vec::new()) };
}

fn refresh(is_concerned: impl Fn(&Loader) -> bool) {
    LOADERS.with_borrow_mut(|loaders| loaders.retain(|loader| loader.strong_count() > 0));
    let loaders: Vec<Rc<Loader>> =
        LOADERS.with_borrow(|loaders| loaders.iter().filter_map(Weak::upgrade).collect());
    loaders.iter().filter(|loader| is_concerned(loader)).for_each(Loader::fetch);
}

pub fn refresh_all() {
    refresh(|loader| !loader.on.kinds.is_empty());
}

/// `is_down` is set while the stream is broken.
pub fn follow_events(is_down: RwSignal<bool>) {
    api::listen(&WatchEvents { hints: Some(true), ..WatchEvents::default() }, move |event: Option<Event>| {
        if is_down.try_get_untracked() == Some(event.is_some()) {
            is_down.set(event.is_none());
        }
        match event {
            Some(event) if event.kind == EventKind::Resync => refresh_all(),
            Some(event) => refresh(|loader| !loader.is_refused.get() && loader.on.matches(&event)),
            // The session may have ended, and the cluster's health is worth knowing now.
            None => refresh(|loader| [CONFIG.kinds, CLUSTER.kinds].contains(&loader.on.kinds)),
        }
        true
    });
}

impl Loader {
    fn fetch(self: &Rc<Self>) {
        let Some(request) = self.request.borrow().clone() else { return };
        self.is_stale.set(self.is_busy.replace(true));
        if self.is_stale.get() {
            return;
        }
        let (loader, serial, began) = (Rc::downgrade(self), self.serial.get(), js_sys::Date::now());
        let current = move || loader.upgrade().filter(|loader| loader.serial.get() == serial);
        let done = move |outcome: Result<Vec<u8>>| {
            let Some(loader) = current() else { return };
            let failure = outcome.as_ref().err().map(|error| error.kind);
            let is_away = failure == Some(ErrorKind::Unavailable);
            loader.is_refused.set(matches!(failure, Some(ErrorKind::Forbidden | ErrorKind::NotFound)));
            loader.take(outcome, is_away);
            let pause_ms = if is_away {
                RETRY_PAUSE_MS
            } else {
                (2.0 * (js_sys::Date::now() - began)).clamp(LEAST_PAUSE_MS, RETRY_PAUSE_MS)
            };
            let resume = move || {
                if let Some(loader) = current() {
                    loader.is_busy.set(false);
                    (is_away || loader.is_stale.get()).then(|| loader.fetch());
                }
            };
            set_timeout(resume, Duration::from_millis(pause_ms as u64));
        };
        api::fetch(request, None, Box::new(done));
    }

    fn take(&self, outcome: Result<Vec<u8>>, is_away: bool) {
        let mut last_body = self.last_body.borrow_mut();
        // What was last known stays on the page while the scheduler is away.
        if outcome.as_ref().map_or(is_away && !last_body.is_empty(), |body| *body == *last_body) {
            return;
        }
        self.answer.try_set(Some(outcome.as_ref().map_err(Clone::clone).and_then(|body| (self.read)(body))));
        *last_body = outcome.unwrap_or_default();
    }
}

pub struct Remote<T>(RwSignal<Option<Result<Answer>>>, PhantomData<fn() -> T>);

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Remote<T> {}

pub fn load<O: Operation<Output: Sync>>(on: On, make: impl Fn() -> O + 'static) -> Remote<O::Output> {
    load_if(on, move || Some(make()))
}

/// It is read anew whenever `make` gives another request.
pub fn load_if<O: Operation<Output: Sync>>(
    on: On,
    make: impl Fn() -> Option<O> + 'static,
) -> Remote<O::Output> {
    let request = Box::new(move || make().map(|operation| http_request(&operation, None)));
    Remote(start(on, request, |body| Ok(Arc::new(api::read::<O::Output>(body)?))), PhantomData)
}

fn start(
    on: On,
    make: Box<dyn Fn() -> Option<HttpRequest>>,
    read: fn(&[u8]) -> Result<Answer>,
) -> RwSignal<Option<Result<Answer>>> {
    let answer = RwSignal::new(None);
    let loader = Rc::new(Loader {
        on,
        request: None.into(),
        serial: 0.into(),
        is_busy: false.into(),
        is_stale: false.into(),
        is_refused: false.into(),
        last_body: RefCell::default(),
        read,
        answer,
    });
    LOADERS.with_borrow_mut(|loaders| loaders.push(Rc::downgrade(&loader)));
    Effect::new(move || {
        let request = make();
        if loader.request.replace(request.clone()) != request {
            loader.serial.update(|serial| serial + 1);
            loader.is_busy.set(false);
            loader.last_body.take();
            request.is_none().then(|| answer.set(None));
            loader.fetch();
        }
    });
    answer
}

impl<T: Send + Sync + 'static> Remote<T> {
    /// `None` until the first answer.
    pub fn outcome(self) -> Option<Result<Arc<T>>> {
        Some(self.0.try_get().flatten()?.map(|answer| answer.downcast().expect("it was read as this type")))
    }

    pub fn get(self) -> Option<Arc<T>> {
        self.outcome()?.ok()
    }

    /// Until there is an answer, a screen says why not.
    pub fn show(self, render: impl Fn(&T) -> View + Send + Sync + 'static) -> View {
        dynamic(move || {
            self.outcome().map_or_else(screens::loading, |outcome| {
                outcome.map_or_else(screens::failure, |answer| render(&answer))
            })
        })
    }

    /// Renders once, with the first answer, so that later ones disturb nothing that it has made.
    pub fn once_loaded(self, render: impl Fn(Arc<T>) -> View + Send + Sync + 'static) -> View {
        let stage = move || self.outcome().map(|outcome| outcome.err().map(|error| error.message));
        crate::ui::keyed(
            move || format!("{:?}", stage()),
            move || {
                self.outcome()
                    .map_or_else(screens::loading, |outcome| outcome.map_or_else(screens::failure, &render))
            },
        )
    }
}
