//! What the engine holds in memory.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use drover_model::batch::Rollout;
use drover_model::jobs::{Counts, PING};
use drover_model::rights::Rights;
use drover_store::executions::{ExecutionFilter, ExecutionRow};
use drover_store::jobs::JobRow;
use drover_store::{Leadership, Result, StoreError};
use tokio::time::Instant;

use super::changes::Changes;
use super::open_queue::OpenQueue;
use crate::app::App;
use crate::crons::Crons;
use crate::definitions::Definitions;
use crate::directory::Directory;
use crate::fleet::Hosts;
use crate::keys::Keys;

/// A longer gap between turns means that this process was frozen or stuck, which is not ready time.
const LONGEST_TURN: Duration = Duration::from_secs(2);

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
    /// Hosts whose new crons can wait for the next sweep.
    pub hosts_to_assign_later: HashSet<String>,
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
}
