//! The engine: one task that owns every open job and queue, and fires the crons.
//!
//! Each turn it takes all waiting messages, decides in memory, commits what changed in one transaction,
//! and only then tells agents and callers. During a large commit it already takes the next results. If a commit fails it starts over from the database, by the
//! code that runs at every start.

mod assignments;
mod changes;
mod crons;
mod delivery;
mod inbox;
mod jobs;
mod links;
mod lookups;
mod open_queue;
mod processing;
mod queues;
mod reboots;
mod rows;
mod settings;
mod state;
mod steps;
mod taskers;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use drover_link::{Call, Link};
use drover_model::modules::Judgement;
use drover_model::queues::LostAs;
use drover_model::{Error, Result};
use drover_schema::{Hello, Progress, Reinstruct, StoredResult};
use drover_store::StoreError;
use drover_store::crons::CronRecord;
use drover_store::crons::Firing;
use drover_store::queues::{QueueRow, StepStatus};
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use self::inbox::Inbox;
pub use self::open_queue::{MAX_VARIABLE_BYTES, others, reopen_steps};
pub use self::settings::SentSettings;
use self::state::State;
use crate::app::App;
use crate::audit::Entry;
use crate::fleet::HostLink;
use crate::plan::Submission;

const INBOX_MESSAGES: usize = 1024;
const RECOVERY_PAUSE: Duration = Duration::from_millis(500);

pub enum Control {
    Cancel,
    Pause,
    Resume,
    Approve { approver: String },
    Reject,
}

pub enum QueueControl {
    Stop,
    Resume(Option<LostAs>),
    Approve { fingerprint: String },
    Confirm { step: String, subject: Option<String> },
}

pub struct QueueSubmission {
    pub queue: QueueRow,
    /// For a queue that had ended. A new one has none.
    pub steps: Option<Vec<StepStatus>>,
    pub entry: Entry,
}

/// The cron must still be at the version before this one's. A new one is version 1.
pub struct CronEdit {
    pub record: CronRecord,
    pub is_removal: bool,
    pub entry: Entry,
}

pub enum Request {
    SubmitQueue(Box<QueueSubmission>),
    ControlQueue {
        queue_id: String,
        control: QueueControl,
        entry: Box<Entry>,
    },
    EditCron(Box<CronEdit>),
    Submit(Box<Submission>),
    Control {
        job_id: String,
        control: Control,
        entry: Box<Entry>,
    },
    Connect {
        host_id: String,
        link: Box<HostLink>,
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
    /// Another scheduler has stored its output.
    Stored(Box<StoredResult>, Call),
    /// A result again, with what its Processor has made of it.
    Judged(Box<Reinstruct>, Option<Call>, Judgement),
    Facts(BTreeMap<String, String>),
    /// The version of each cron that it now has. `None` if it could not store them.
    CronsHeld(Option<HashMap<String, u32>>),
    Disconnected(Link),
}

pub enum Message {
    Request(Request, oneshot::Sender<Result<()>>),
    Report(String, Report),
    /// What a Tasker has returned, or how it failed.
    Tasked(Firing, Result<String, String>),
}

pub struct Engine {
    /// Each term has its own, so that nothing said to one engine reaches the next.
    inbox: RwLock<mpsc::Sender<Message>>,
    is_ready: AtomicBool,
    ready_ms: AtomicI64,
}

impl Default for Engine {
    fn default() -> Self {
        Self { inbox: mpsc::channel(1).0.into(), is_ready: false.into(), ready_ms: 0.into() }
    }
}

impl Engine {
    async fn send(&self, message: Message) {
        let inbox = self.inbox.read().clone();
        let _ = inbox.send(message).await;
    }

    /// Returns once the request is committed.
    pub async fn ask(&self, request: Request) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        self.send(Message::Request(request, reply)).await;
        replied.await.unwrap_or_else(|_| {
            Err(Error::unavailable(
                "the scheduler is stopping or no longer leads, and this may not have been recorded",
            ))
        })
    }

    pub async fn report(&self, host_id: &str, report: Report) {
        self.send(Message::Report(host_id.into(), report)).await;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// A clock that runs only while a scheduler is ready, so an outage counts against no host.
    pub fn ready_ms(&self) -> i64 {
        self.ready_ms.load(Ordering::Relaxed)
    }
}

/// Loads the open work, and returns the task that runs them.
pub async fn start(app: App) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let (sender, queue) = mpsc::channel(INBOX_MESSAGES);
    let mut inbox = Inbox::new(queue);
    *app.engine.inbox.write() = sender;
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
async fn recover(app: &App, inbox: &mut Inbox, mut failure: StoreError) -> anyhow::Result<State> {
    if !matches!(failure, StoreError::Deposed) {
        tracing::error!("the database failed: {failure}; taking no work until it is back");
    }
    while !matches!(failure, StoreError::Deposed) {
        let (error, until) = (Error::from(failure), Instant::now() + RECOVERY_PAUSE);
        while let Some(message) = inbox.next_by(until).await {
            match message {
                Message::Request(_, reply) => _ = reply.send(Err(error.clone())),
                Message::Report(
                    _,
                    Report::Result(_, Some(call))
                    | Report::Judged(_, Some(call), _)
                    | Report::Stored(_, call),
                ) => call.fail(&error.message),
                // Every link is made anew afterwards, which tells all of it again.
                Message::Report(..) | Message::Tasked(..) => {}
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
