//! The engine: one task that owns every open job.
//!
//! Each turn it takes all waiting messages, decides in memory, commits what changed in one transaction,
//! and only then tells agents and callers. If a commit fails it starts over from the database, by the
//! code that runs at every start.

mod changes;
mod delivery;
mod jobs;
mod links;
mod state;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use drover_link::{Call, Link};
use drover_model::{Error, Result};
use drover_schema::{Hello, Progress, Reinstruct};
use drover_store::StoreError;
use drover_store::executions::ExecutionRow;
use drover_store::jobs::JobRow;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use self::state::State;
use crate::app::App;
use crate::audit::Entry;

const INBOX_MESSAGES: usize = 1024;
const RECOVERY_PAUSE: Duration = Duration::from_millis(500);

pub struct Submission {
    pub job: JobRow,
    pub executions: Vec<ExecutionRow>,
    pub entry: Entry,
}

pub enum Control {
    Cancel,
    Pause,
    Resume,
    Approve { approver: String },
    Reject,
}

pub enum Request {
    Submit(Box<Submission>),
    Control {
        job_id: String,
        control: Control,
        entry: Box<Entry>,
    },
    Connect {
        host_id: String,
        link: Link,
        hello: Box<Hello>,
    },
    /// The host's record now says that it is revoked.
    Cut {
        host_id: String,
    },
}

/// What is heard from a host.
pub enum Report {
    Journalled(Vec<String>),
    Progress(Vec<Progress>),
    /// The call is answered once the result is committed.
    Result(Box<Reinstruct>, Option<Call>),
    Facts(BTreeMap<String, String>),
    Disconnected(Link),
}

pub enum Message {
    Request(Request, oneshot::Sender<Result<()>>),
    Report(String, Report),
}

pub struct Engine {
    inbox: mpsc::Sender<Message>,
    is_ready: AtomicBool,
    ready_ms: AtomicI64,
}

impl Engine {
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (inbox, messages) = mpsc::channel(INBOX_MESSAGES);
        (Self { inbox, is_ready: false.into(), ready_ms: 0.into() }, messages)
    }

    /// Returns once the request is committed.
    pub async fn ask(&self, request: Request) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        let _ = self.inbox.send(Message::Request(request, reply)).await;
        replied.await.unwrap_or_else(|_| Err(Error::unavailable("the scheduler is stopping")))
    }

    pub async fn report(&self, host_id: &str, report: Report) {
        let _ = self.inbox.send(Message::Report(host_id.into(), report)).await;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// A clock that runs only while a scheduler is ready, so an outage counts against no host.
    pub fn ready_ms(&self) -> i64 {
        self.ready_ms.load(Ordering::Relaxed)
    }
}

/// Loads the open jobs, and returns the task that runs them.
pub async fn start(
    app: App,
    mut inbox: mpsc::Receiver<Message>,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let mut state = State::load(&app).await?;
    Ok(async move {
        loop {
            let Err(failure) = state.run(&mut inbox).await;
            app.engine.is_ready.store(false, Ordering::Relaxed);
            state = recover(&app, &mut inbox, failure).await?;
        }
    })
}

/// Refuses work until the database takes writes again.
async fn recover(
    app: &App,
    inbox: &mut mpsc::Receiver<Message>,
    mut failure: StoreError,
) -> anyhow::Result<State> {
    if !matches!(failure, StoreError::Deposed) {
        tracing::error!("the database failed: {failure}; taking no work until it is back");
    }
    while !matches!(failure, StoreError::Deposed) {
        let (error, until) = (Error::from(failure), Instant::now() + RECOVERY_PAUSE);
        while let Ok(Some(message)) = timeout_at(until, inbox.recv()).await {
            match message {
                Message::Request(_, reply) => _ = reply.send(Err(error.clone())),
                Message::Report(_, Report::Result(_, Some(call))) => call.fail(&error.message),
                // Every link is made anew afterwards, which tells all of it again.
                Message::Report(..) => {}
            }
            if Instant::now() >= until {
                break;
            }
        }
        match State::load(app).await {
            Ok(state) => {
                tracing::info!("the database is back");
                return Ok(state);
            }
            Err(again) => failure = again,
        }
    }
    Err(failure.into())
}
