//! The one stream of state changes. It wakes waiting calls and feeds live views, and never waits for either.

use std::collections::HashMap;
use std::sync::Arc;

use drover_model::system::{Event, EventKind};
use drover_store::clearance::Clearance;
use drover_store::executions::ExecutionRow;
use drover_store::jobs::JobRow;
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

/// A viewer that falls this many commits behind is told to resync.
const BACKLOG: usize = 1024;

pub struct Notice {
    pub event: Event,
    /// Whoever can see one of these may hear of it.
    pub host_ids: Vec<String>,
    /// Of a queue: whoever can read all of this may hear of it.
    pub clearance: Option<Arc<Clearance>>,
}

impl Notice {
    pub fn new(event: Event, host_ids: Vec<String>) -> Self {
        Self { event, host_ids, clearance: None }
    }

    pub fn hint(kind: EventKind) -> Self {
        Self::new(Event { kind, ..Event::default() }, Vec::new())
    }

    pub fn host(id: &str, name: &str, state: &str) -> Self {
        let event = Event {
            kind: EventKind::Host,
            host: Some(name.into()),
            state: Some(state.into()),
            ..Event::default()
        };
        Self::new(event, vec![id.into()])
    }
}

/// A small job that has just ended, with all of its output, so that those who wait need not read it back.
pub type EndedJob = Arc<(JobRow, Vec<ExecutionRow>)>;

#[derive(Clone)]
struct End(Option<EndedJob>);

pub struct Hub {
    notices: broadcast::Sender<Arc<Vec<Notice>>>,
    /// By job or queue. Many calls wait at once, and each must wake only for its own.
    endings: Mutex<HashMap<String, watch::Sender<Option<End>>>>,
}

impl Default for Hub {
    fn default() -> Self {
        Self { notices: broadcast::Sender::new(BACKLOG), endings: Mutex::default() }
    }
}

impl Hub {
    pub fn publish(&self, notices: Vec<Notice>) {
        if !notices.is_empty() {
            let _ = self.notices.send(notices.into());
        }
    }

    pub fn hint(&self, kind: EventKind) {
        self.publish(vec![Notice::hint(kind)]);
    }

    pub fn is_awaited(&self, id: &str) -> bool {
        self.endings.lock().contains_key(id)
    }

    /// Wakes those who wait for this work.
    pub fn end(&self, id: &str, job: Option<EndedJob>) {
        if let Some(ending) = self.endings.lock().get(id) {
            ending.send_replace(Some(End(job)));
        }
    }

    /// Wakes all who wait for work that is not open: a commit that seemed to fail may have ended it.
    pub fn resync(&self, is_open: impl Fn(&str) -> bool) {
        self.endings
            .lock()
            .iter()
            .filter(|(id, _)| !is_open(id))
            .for_each(|(_, ending)| _ = ending.send_replace(Some(End(None))));
        self.hint(EventKind::Resync);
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
    receiver: Option<watch::Receiver<Option<End>>>,
}

impl Ending<'_> {
    pub async fn happened(&mut self) -> Option<EndedJob> {
        self.receiver.as_mut()?.wait_for(Option::is_some).await.ok()?.clone()?.0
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
