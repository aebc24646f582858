//! The one stream of state changes. It wakes waiting calls and feeds live views, and never waits for either.

use std::collections::HashMap;
use std::sync::Arc;

use drover_model::jobs::JobState;
use drover_model::system::{Event, EventKind};
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

/// A viewer that falls this many commits behind is told to resync.
const BACKLOG: usize = 1024;

pub struct Notice {
    pub event: Event,
    /// Whoever can see one of these may hear of it.
    pub host_ids: Vec<String>,
}

impl Notice {
    pub fn host(id: &str, name: &str, state: &str) -> Self {
        let event =
            Event { kind: EventKind::Host, job_id: None, host: Some(name.into()), state: Some(state.into()) };
        Self { event, host_ids: vec![id.into()] }
    }
}

pub struct Hub {
    notices: broadcast::Sender<Arc<Vec<Notice>>>,
    /// By job. Many calls wait at once, and each must wake only for its own.
    endings: Mutex<HashMap<String, watch::Sender<bool>>>,
}

impl Default for Hub {
    fn default() -> Self {
        Self { notices: broadcast::Sender::new(BACKLOG), endings: Mutex::default() }
    }
}

impl Hub {
    pub fn publish(&self, notices: Vec<Notice>) {
        let is_ending = |event: &Event| {
            event.kind == EventKind::Job
                && event.state.as_ref().is_some_and(|state| state.parse().is_ok_and(JobState::is_final))
        };
        for id in notices
            .iter()
            .filter(|notice| is_ending(&notice.event))
            .filter_map(|notice| notice.event.job_id.as_ref())
        {
            if let Some(ending) = self.endings.lock().get(id) {
                ending.send_replace(true);
            }
        }
        if !notices.is_empty() {
            let _ = self.notices.send(notices.into());
        }
    }

    /// Wakes all who wait for a job that is not among the open ones: a commit that seemed to fail may have ended it.
    pub fn resync(&self, is_open: impl Fn(&str) -> bool) {
        self.endings
            .lock()
            .iter()
            .filter(|(id, _)| !is_open(id))
            .for_each(|(_, ending)| _ = ending.send_replace(true));
        self.publish(vec![Notice { event: Event::default(), host_ids: Vec::new() }]);
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Vec<Notice>>> {
        self.notices.subscribe()
    }

    /// Call this before reading the job's state, so that no ending falls in between.
    pub fn ending_of(&self, job_id: &str) -> Ending<'_> {
        let receiver = self.endings.lock().entry(job_id.into()).or_default().subscribe();
        Ending { hub: self, job_id: job_id.into(), receiver: Some(receiver) }
    }
}

pub struct Ending<'a> {
    hub: &'a Hub,
    job_id: String,
    receiver: Option<watch::Receiver<bool>>,
}

impl Ending<'_> {
    pub async fn happened(&mut self) {
        if let Some(receiver) = &mut self.receiver {
            let _ = receiver.wait_for(|has_ended| *has_ended).await;
        }
    }
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let mut endings = self.hub.endings.lock();
        self.receiver = None;
        if endings.get(&self.job_id).is_some_and(watch::Sender::is_closed) {
            endings.remove(&self.job_id);
        }
    }
}
