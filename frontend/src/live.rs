//! One event stream for the whole dashboard. Pages read again when it says that their subject changed.

use std::time::Duration;

use drover_model::system::{Event, EventKind, WatchEvents};
use leptos::prelude::*;

use crate::{SessionChanged, api};

/// Events that come within this time cause one read.
const GATHERING_TIME: Duration = Duration::from_millis(60);
const CLOCK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Subject {
    changed: Trigger,
    is_due: StoredValue<bool>,
}

impl Subject {
    fn new() -> Self {
        Self { changed: Trigger::new(), is_due: StoredValue::new(false) }
    }

    pub fn track(self) {
        self.changed.track();
    }

    fn touch(self) {
        if self.is_due.try_update_value(|is_due| std::mem::replace(is_due, true)) == Some(false) {
            set_timeout(
                move || {
                    _ = self.is_due.try_update_value(|is_due| *is_due = false).map(|()| self.changed.notify())
                },
                GATHERING_TIME,
            );
        }
    }
}

#[derive(Clone, Copy)]
pub struct Live {
    pub hosts: Subject,
    pub jobs: Subject,
    /// Ticks, so that relative times stay true.
    pub clock: Trigger,
    pub is_down: RwSignal<bool>,
}

impl Live {
    pub fn provide() -> Self {
        let live = Self {
            hosts: Subject::new(),
            jobs: Subject::new(),
            clock: Trigger::new(),
            is_down: RwSignal::new(false),
        };
        let SessionChanged(session) = expect_context();
        provide_context(live);
        api::listen(&WatchEvents::default(), move |event: Option<Event>| {
            live.is_down.try_set(event.is_none());
            match event.map(|event| event.kind) {
                None => session.notify(),
                Some(EventKind::Resync) => [live.hosts, live.jobs].into_iter().for_each(Subject::touch),
                Some(EventKind::Host) => live.hosts.touch(),
                Some(EventKind::Job | EventKind::Execution) => live.jobs.touch(),
                Some(EventKind::Output | EventKind::Queue | EventKind::Step) => {}
            }
            true
        });
        if let Ok(ticking) = set_interval_with_handle(move || live.clock.notify(), CLOCK_INTERVAL) {
            on_cleanup(move || ticking.clear());
        }
        live
    }
}
