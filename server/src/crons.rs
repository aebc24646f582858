//! Every cron and how it stands, in memory. The engine changes these, and the API reads them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use drover_model::crons::{CronRun, RunState};
use drover_model::target::Target;
use drover_model::timetable::Timetable;
use drover_model::{Result, Timestamp};
use drover_store::crons::{CronRecord, FiredBy, Standing};

const KEPT_DURATIONS: usize = 20;

pub struct LiveCron {
    pub record: Arc<CronRecord>,
    pub timetable: Timetable,
    /// Of its job.
    pub target: Option<Target>,
    pub own: Standing,
    /// By host id.
    pub hosts: BTreeMap<String, Standing>,
    /// Its jobs and queues that have not ended.
    pub open: HashMap<String, FiredBy>,
    pub is_backlogged: bool,
    due_at: Option<Timestamp>,
    /// In agent mode: no host can be overdue before this.
    pub check_at: Timestamp,
}

#[derive(Default)]
pub struct Crons {
    pub by_id: HashMap<String, LiveCron>,
    /// Names are in lower case.
    pub ids_by_name: BTreeMap<String, String>,
    /// Those that hosts fire, or once did.
    pub on_agents: BTreeSet<String>,
    pub by_host: HostIndex,
    due: BTreeSet<(Timestamp, String)>,
}

/// By host: the crons that may have been given to it, and some that no longer are.
#[derive(Default)]
pub struct HostIndex(HashMap<String, BTreeSet<String>>);

impl HostIndex {
    pub fn note(&mut self, host_id: &str, cron_id: &str) {
        if !self.0.get(host_id).is_some_and(|ids| ids.contains(cron_id)) {
            self.0.entry(host_id.into()).or_default().insert(cron_id.into());
        }
    }

    pub fn count(&self, host_id: &str) -> usize {
        self.0.get(host_id).map_or(0, BTreeSet::len)
    }

    pub fn forget(&mut self, host_id: &str, cron_id: &str) {
        if self.0.get_mut(host_id).is_some_and(|ids| ids.remove(cron_id) && ids.is_empty()) {
            self.0.remove(host_id);
        }
    }
}

impl Crons {
    pub fn find(&self, id_or_name: &str) -> Option<&LiveCron> {
        self.by_id
            .get(id_or_name)
            .or_else(|| self.by_id.get(self.ids_by_name.get(&id_or_name.to_lowercase())?))
    }

    /// The ids of those in `on_agents` that have a standing for this host, oldest first.
    pub fn given_to(&mut self, host_id: &str) -> Vec<String> {
        let Some(ids) = self.by_host.0.get_mut(host_id) else { return Vec::new() };
        ids.retain(|id| self.on_agents.contains(id) && self.by_id[id].hosts.contains_key(host_id));
        ids.iter().cloned().collect()
    }

    /// A cron that is there already keeps how it stands.
    pub fn put(&mut self, record: Arc<CronRecord>) -> Result<&mut LiveCron> {
        let (id, timetable) = (record.id.clone(), record.spec.timetable(&record.id, "")?);
        let target = record.spec.job.as_ref().map(|job| job.target.parse()).transpose()?;
        let old = self.remove(&id).map(|old| (old.own, old.hosts, old.open, old.is_backlogged));
        let (own, hosts, open, is_backlogged) = old.unwrap_or_default();
        self.ids_by_name.insert(record.name().to_lowercase(), id.clone());
        self.on_agents
            .extend((record.spec.is_on_agents() || record.handed_over_at.is_some()).then(|| id.clone()));
        let cron = LiveCron {
            record,
            timetable,
            target,
            own,
            hosts,
            open,
            is_backlogged,
            due_at: None,
            check_at: Timestamp(0),
        };
        Ok(self.by_id.entry(id).or_insert(cron))
    }

    pub fn remove(&mut self, id: &str) -> Option<LiveCron> {
        self.set_due(id, None);
        self.on_agents.remove(id);
        self.by_id.remove(id).inspect(|cron| _ = self.ids_by_name.remove(&cron.record.name().to_lowercase()))
    }

    /// When the scheduler should next look at it.
    pub fn set_due(&mut self, id: &str, at: Option<Timestamp>) {
        let Some(cron) = self.by_id.get_mut(id) else { return };
        if let Some(before) = std::mem::replace(&mut cron.due_at, at) {
            self.due.remove(&(before, id.into()));
        }
        self.due.extend(at.map(|at| (at, id.into())));
    }

    pub fn first_due(&self) -> Option<&(Timestamp, String)> {
        self.due.first()
    }
}

impl LiveCron {
    pub fn is_fired_by_scheduler(&self) -> bool {
        self.record.is_active() && !self.record.spec.is_on_agents()
    }

    pub fn assigned(&self) -> impl Iterator<Item = &Standing> {
        self.hosts.values().filter(|standing| standing.assigned_after.is_some())
    }
}

/// Takes account of a run that has begun or ended.
pub fn note_run(standing: &mut Standing, run: &CronRun) {
    if standing.last_run.as_ref().is_none_or(|last| last.scheduled_at <= run.scheduled_at) {
        standing.last_run = Some(run.clone());
    }
    if matches!(run.state, RunState::Succeeded | RunState::Failed) {
        standing.is_failing = run.state == RunState::Failed;
        standing.durations_ms.extend(run.duration_ms);
        standing.durations_ms.drain(..standing.durations_ms.len().saturating_sub(KEPT_DURATIONS));
    }
}
