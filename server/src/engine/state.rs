//! What the engine holds in memory, and its loop.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use drover_model::batch::Rollout;
use drover_model::jobs::{Counts, PING};
use drover_model::rights::Rights;
use drover_schema::Instruct;
use drover_store::executions::{ExecutionFilter, ExecutionRow};
use drover_store::jobs::JobRow;
use drover_store::{Leadership, Result, StoreError};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::changes::Changes;
use super::open_queue::OpenQueue;
use super::{Message, Report, Request};
use crate::app::App;
use crate::crons::Crons;
use crate::definitions::Definitions;
use crate::directory::Directory;
use crate::fleet::Hosts;
use crate::keys::Keys;
use crate::storage::NO_ROOM;

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
/// A longer gap between turns means that this process was frozen or stuck, which is not ready time.
const LONGEST_TURN: Duration = Duration::from_secs(2);
/// A result with more must not use up the disk's reserve.
const SHORT_OUTPUT_BYTES: usize = 16 << 10;
const MAX_MESSAGES_PER_TURN: usize = 1024;
const MAX_OUTPUT_BYTES_PER_TURN: u64 = 32 << 20;

/// A job's id and a position in it.
pub type Key = (Arc<str>, u32);

pub struct OpenJob {
    pub row: JobRow,
    pub rollout: Rollout,
    pub counts: Counts,
    pub executions: Vec<ExecutionRow>,
    /// It has passed its limit on failures.
    pub is_stopped: bool,
    /// The owner's, with the version of the directory that they came from.
    pub rights: Option<(i64, Rights)>,
    /// Whether each approval rule holds for it, with the versions of the directory and the fleet that say so.
    pub held_by: Option<((i64, u64), HashMap<String, bool>)>,
}

impl OpenJob {
    pub fn new(row: JobRow, executions: Vec<ExecutionRow>) -> drover_model::Result<Self> {
        let spec = &row.record.spec;
        let rollout =
            Rollout::new(spec.batch.as_deref(), spec.max_failures.as_deref(), executions.len() as u32)?;
        let counts = executions.iter().map(|execution| execution.state).collect();
        Ok(Self { row, rollout, counts, executions, is_stopped: false, rights: None, held_by: None })
    }

    pub fn is_ping(&self) -> bool {
        self.row.record.spec.module == PING
    }

    pub fn params_bytes(&self) -> usize {
        self.row.params.values().map(String::len).sum()
    }
}

/// A host's executions that have had their turn and not ended.
#[derive(Default)]
pub struct HostWork {
    pub open: BTreeSet<Key>,
    /// Those that the agent has said are in its journal.
    pub journalled: HashSet<Key>,
    /// When it last reported on any.
    pub last_news_ms: i64,
}

#[derive(Default)]
pub struct Work {
    pub jobs: HashMap<Arc<str>, OpenJob>,
    pub by_host: HashMap<String, HostWork>,
    /// The executions whose result waits for a Processor, with when their host last offered it.
    pub processing: HashMap<Key, i64>,
    pub queues: HashMap<Arc<str>, OpenQueue>,
    /// By `QUEUE/STEP`: the queues that wait for it.
    pub watchers: HashMap<String, BTreeSet<Arc<str>>>,
    /// The access under which crons were last assigned to hosts.
    pub access_version: Option<i64>,
    /// The versions of the directory and the fleet when every host's settings were last looked at.
    pub settings_as_of: Option<(i64, u64)>,
    /// On the ready clock.
    pub loaded_ms: i64,
    /// When crons were last looked at.
    pub wall_clock: drover_model::Timestamp,
    pub params_bytes: usize,
    /// As of the start of the turn.
    pub lacks_room: bool,
    /// Hosts whose journal has advanced. Stored with the next sweep rather than with each result.
    pub stale_contacts: HashSet<String>,
}

impl Work {
    pub fn insert(&mut self, job: OpenJob) -> Arc<str> {
        let id: Arc<str> = job.row.record.id.as_str().into();
        for execution in job
            .executions
            .iter()
            .take(job.row.status.released as usize)
            .filter(|execution| !execution.state.is_final())
        {
            self.by_host
                .entry(execution.host_id.clone())
                .or_default()
                .open
                .insert((id.clone(), execution.position));
        }
        self.params_bytes += job.params_bytes();
        self.jobs.insert(id.clone(), job);
        id
    }
}

/// One step of deciding. It touches only memory, and notes in `changes` what to store and whom to tell.
pub struct Turn<'a> {
    pub work: &'a mut Work,
    pub changes: &'a mut Changes,
    pub hosts: &'a mut Hosts,
    pub crons: &'a mut Crons,
    pub directory: &'a Directory,
    pub definitions: &'a Definitions,
    pub keys: &'a Keys,
    pub now_ms: i64,
}

pub struct State {
    pub app: App,
    pub leadership: Leadership,
    pub work: Work,
    pub changes: Changes,
    pub ready: Duration,
    pub stored_ready: Duration,
    last_turn: Instant,
}

pub fn damaged(error: drover_model::Error) -> StoreError {
    StoreError::Record(error.message)
}

impl State {
    pub async fn load(app: &App) -> Result<Self> {
        let ready = Duration::from_millis(app.store.ready_ms().await?.max(app.engine.ready_ms()) as u64);
        let leadership = app.cluster.leadership()?;
        // A database that only reads is not back yet.
        app.store.begin_as(leadership, Some(ready.as_millis() as i64 + 1)).await?.commit().await?;
        let (work, changes) = (Work::default(), Changes::default());
        let mut state = Self {
            app: app.clone(),
            leadership,
            work,
            changes,
            ready,
            stored_ready: ready,
            last_turn: Instant::now(),
        };
        state.work.lacks_room = app.store.lacks_room();
        let mut reader = app.store.read().await?;
        let contacts = reader.hosts().await?;
        for row in reader.open_jobs().await? {
            let executions = reader.executions(&row.record.id, ExecutionFilter::default()).await?;
            state.work.insert(OpenJob::new(row, executions).map_err(damaged)?);
        }
        for row in reader.open_queues().await? {
            let (id, steps) = (row.record.id.as_str().into(), reader.steps(&row).await?);
            state.work.queues.insert(id, OpenQueue::new(row, steps).map_err(damaged)?);
        }
        let (crons, standings) = (reader.documents().await?, reader.standings().await?);
        state.last_turn = Instant::now();
        state
            .decide(|turn| {
                turn.work.loaded_ms = turn.now_ms;
                turn.load_crons(crons, standings)?;
                turn.give_up_taskers();
                turn.start_links_over(contacts);
                turn.changes.to_advance.extend(turn.work.jobs.keys().cloned());
                turn.work
                    .queues
                    .keys()
                    .cloned()
                    .collect::<Vec<_>>()
                    .iter()
                    .for_each(|id| turn.watch_others(id));
                turn.advance_work();
                Ok(())
            })
            .map_err(damaged)?;
        app.engine.is_ready.store(true, Ordering::Relaxed);
        app.events.resync(|id| state.work.jobs.contains_key(id) || state.work.queues.contains_key(id));
        Ok(state)
    }

    pub fn decide<T>(&mut self, step: impl FnOnce(&mut Turn) -> T) -> T {
        let now = Instant::now();
        self.ready += (now - std::mem::replace(&mut self.last_turn, now)).min(LONGEST_TURN);
        let now_ms = self.ready.as_millis() as i64;
        self.app.engine.ready_ms.store(now_ms, Ordering::Relaxed);
        let (directory, mut hosts) = (self.app.directory(), self.app.fleet.write());
        step(&mut Turn {
            work: &mut self.work,
            changes: &mut self.changes,
            hosts: &mut hosts,
            crons: &mut self.app.crons.write(),
            directory: &directory,
            definitions: &self.app.definitions,
            keys: &self.app.keys,
            now_ms,
        })
    }

    /// Runs until the database fails. By then, all who waited on the failed turn have been told.
    pub async fn run(&mut self, inbox: &mut mpsc::Receiver<Message>) -> Result<Infallible> {
        let mut next_sweep = Instant::now();
        loop {
            let cron_due_in_ms =
                self.app.crons.read().first_due().map(|(at, _)| (at.0 - crate::now().0).max(0));
            let cron_due = cron_due_in_ms.map(|ms| Instant::now() + Duration::from_millis(ms as u64));
            let mut next = timeout_at(cron_due.map_or(next_sweep, |due| due.min(next_sweep)), inbox.recv())
                .await
                .ok()
                .flatten();
            self.work.lacks_room = self.app.store.lacks_room();
            let (mut taken, mut outcome) = (0, Ok(()));
            while let Some(message) = next.take() {
                outcome = self.take(message).await;
                taken += 1;
                if outcome.is_ok()
                    && taken < MAX_MESSAGES_PER_TURN
                    && self.changes.output_bytes < MAX_OUTPUT_BYTES_PER_TURN
                {
                    next = inbox.try_recv().ok();
                }
            }
            if Instant::now() >= next_sweep {
                self.decide(|turn| turn.sweep());
                next_sweep = Instant::now()
                    + if self.work.jobs.is_empty() && self.work.queues.is_empty() {
                        4 * SWEEP_INTERVAL
                    } else {
                        SWEEP_INTERVAL
                    };
            }
            self.decide(|turn| {
                turn.advance_work();
                turn.fire_due_crons();
                turn.advance_work();
                turn.plan_cron_sets();
            });
            self.commit(outcome).await?;
        }
    }

    async fn take(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Request(mut request, reply) => {
                if let Request::SubmitQueue(submission) = &mut request
                    && let Err(failure) = self.look_up_others(&mut submission.queue).await
                {
                    self.changes.replies.push((reply, Ok(())));
                    return Err(failure);
                }
                let outcome = self.decide(|turn| match request {
                    Request::Submit(submission) => turn.submit(*submission),
                    Request::Control { job_id, control, entry } => turn.control(&job_id, control, *entry),
                    Request::SubmitQueue(submission) => turn.submit_queue(*submission),
                    Request::ControlQueue { queue_id, control, entry } => {
                        turn.control_queue(&queue_id, control, *entry)
                    }
                    Request::EditCron(edit) => turn.edit_cron(*edit),
                    Request::Connect { host_id, link, hello } => turn.connect(&host_id, *link, *hello),
                    Request::Cut { host_id } => turn.cut(&host_id),
                });
                self.changes.replies.push((reply, outcome));
            }
            // The host keeps it, and offers it again.
            Message::Report(_, Report::Result(result, Some(call)))
                if self.work.lacks_room && result.kept_bytes() > SHORT_OUTPUT_BYTES =>
            {
                call.fail(NO_ROOM)
            }
            Message::Report(host_id, Report::Result(result, call)) => {
                if let Some(slot) = result.ins.as_ref().and_then(Instruct::own_slot) {
                    self.adopt(&host_id, result.execution_id(), slot, Some(&result)).await?;
                }
                self.reopen_for(&host_id, result.execution_id()).await?;
                self.decide(|turn| turn.receive_result(&host_id, result, call));
            }
            Message::Report(host_id, Report::Judged(result, call, judgement)) => {
                self.changes.results_to_confirm.extend(call);
                self.reopen_for(&host_id, result.execution_id()).await?;
                self.decide(|turn| turn.take_result(&host_id, *result, None, judgement));
            }
            Message::Report(host_id, Report::Stored(stored, call)) => {
                self.changes.results_to_confirm.push(call);
                self.reopen_for(&host_id, stored.result.execution_id()).await?;
                self.decide(|turn| turn.receive_stored(&host_id, *stored));
            }
            Message::Tasked(firing, answer) => self.decide(|turn| turn.take_tasked(firing, answer)),
            Message::Report(host_id, Report::Journalled(ids)) => {
                self.decide(|turn| turn.take_journalled(&host_id, &ids))
            }
            Message::Report(host_id, Report::Progress(progress)) => {
                for (id, slot) in progress.iter().filter_map(|one| Some((&one.id, one.slot.as_ref()?))) {
                    self.adopt(&host_id, id, slot, None).await?;
                }
                self.decide(|turn| turn.take_progress(&host_id, progress))
            }
            Message::Report(host_id, Report::Facts(facts)) => {
                self.decide(|turn| turn.take_facts(&host_id, facts))
            }
            Message::Report(host_id, Report::CronsHeld(held)) => {
                self.decide(|turn| turn.take_held_crons(&host_id, held))
            }
            Message::Report(host_id, Report::Disconnected(link)) => {
                self.decide(|turn| turn.disconnect(&host_id, &link))
            }
        }
        Ok(())
    }
}
