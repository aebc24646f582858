//! A cron's life in the scheduler: its edits, its firings, and what comes of each run.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::crons::{CronRun, Overlap, RunState};
use drover_model::jobs::{ExecutionState, JobState};
use drover_model::queues::{QueueSpec, QueueState};
use drover_model::system::WebhookEvent;
use drover_model::timetable::{CORRECTION_MS, Cursor, Verdict};
use drover_model::{Error, Result, Timestamp};
use drover_schema::Slot;
use drover_store::clearance::Clearance;
use drover_store::crons::{CronRecord, FiredBy, Firing, Standing};
use drover_store::jobs::JobRecord;
use serde_json::json;

use super::state::Turn;
use super::{CronEdit, QueueSubmission};
use crate::audit::{Entry, describe_queue};
use crate::caller::Caller;
use crate::crons::{Crons, note_run};
use crate::plan::{Planner, seal_queue};
use crate::{new_id, now, webhooks};

const MAX_CRONS: usize = 100_000;
/// So that a minute at which thousands are due holds no command up for long.
const MAX_FIRED_PER_TURN: usize = 500;
const AT_ONCE: Option<Timestamp> = Some(Timestamp(0));

/// What tells a host which slot the scheduler's instruction is for.
pub fn slot(crons: &Crons, firing: &Firing) -> Slot {
    Slot {
        cron_id: firing.cron_id.clone(),
        version: firing.version as i32,
        scheduled_ms: firing.scheduled_at.0,
        ticket: None,
        on_request: Some(firing.by == FiredBy::Request),
        exclusive: crons.by_id.get(&firing.cron_id).map(|cron| cron.timetable.overlap != Overlap::Allow),
    }
}

pub fn run_of(firing: &Firing, state: RunState) -> CronRun {
    let manual = firing.by == FiredBy::Request;
    CronRun {
        scheduled_at: firing.scheduled_at,
        version: firing.version,
        manual,
        state,
        ..CronRun::default()
    }
}

fn inherit_approval(cron: &CronRecord, clearance: &mut Clearance) {
    if clearance.approval.is_some() && cron.clearance.vouches_for(clearance) {
        clearance.approval.clone_from(&cron.clearance.approval);
    }
}

fn host_outcome(state: ExecutionState) -> RunState {
    match state {
        ExecutionState::Succeeded => RunState::Succeeded,
        ExecutionState::Cancelled => RunState::Cancelled,
        ExecutionState::Skipped => RunState::Skipped,
        _ => RunState::Failed,
    }
}

fn duration_ms(start: Timestamp, end: Option<Timestamp>) -> Option<u64> {
    end.map(|end| (end.0 - start.0).max(0) as u64)
}

impl Turn<'_> {
    /// After the open jobs and queues are loaded.
    pub fn load_crons(
        &mut self,
        records: Vec<CronRecord>,
        standings: Vec<(String, String, Standing)>,
    ) -> Result<()> {
        *self.crons = Crons::default();
        for record in records {
            let id = self.crons.put(record.into())?.record.id.clone();
            self.crons.set_due(&id, AT_ONCE);
        }
        for (cron_id, host_id, standing) in standings {
            match self.crons.by_id.get_mut(&cron_id) {
                Some(cron) if host_id.is_empty() => cron.own = standing,
                Some(cron) => {
                    if self.crons.on_agents.contains(&cron_id) {
                        self.crons.by_host.note(&host_id, &cron_id);
                    }
                    cron.hosts.insert(host_id, standing);
                }
                None => {}
            }
        }
        let jobs = self.work.jobs.values().map(|job| &job.row.record).filter(|record| record.step.is_none());
        let queues = self.work.queues.values().map(|queue| (&queue.row.record.id, &queue.row.record.firing));
        for (id, firing) in jobs.map(|record| (&record.id, &record.firing)).chain(queues) {
            if let Some((firing, cron)) =
                firing.as_ref().and_then(|firing| Some((firing, self.crons.by_id.get_mut(&firing.cron_id)?)))
            {
                cron.open.insert(id.clone(), firing.by.clone());
            }
        }
        Ok(())
    }

    /// The old version deals with every slot up to a moment, and the new one with every slot after it.
    pub fn edit_cron(&mut self, CronEdit { mut record, is_removal, entry }: CronEdit) -> Result<()> {
        let id = &record.id.clone();
        let old = self.crons.by_id.get(id).map(|cron| cron.record.clone());
        if old.as_ref().map_or(0, |old| old.version) + 1 != record.version {
            return Err(Error::conflict("the cron has been changed meanwhile; look at it again"));
        }
        if self.crons.find(record.name()).is_some_and(|other| other.record.id != *id) {
            return Err(Error::conflict(format!("there is a cron named {} already", record.name())));
        }
        if old.is_none() && self.crons.by_id.len() >= MAX_CRONS {
            return Err(Error::too_many(format!("there are at most {MAX_CRONS} crons")));
        }
        self.changes.entries.push(entry);
        let (now, is_on_agents) = (now(), record.spec.is_on_agents());
        let timing = |record: &CronRecord| {
            (
                record.spec.rule.clone(),
                record.spec.zone.clone(),
                record.spec.is_on_agents(),
                record.is_active(),
            )
        };
        let mut reached = now;
        if let Some(old) = &old {
            if self.crons.by_id[id].is_fired_by_scheduler() {
                reached = self.fire(id, now, is_removal || timing(old) != timing(&record));
            }
            let is_handover = old.spec.is_on_agents() && old.is_active();
            record.handed_over_at =
                if is_handover { Some(now) } else { old.handed_over_at }.filter(|_| !is_on_agents);
        }
        let record = Arc::new(record);
        self.changes.crons.push((record.clone(), is_removal));
        self.changes.standings.insert((id.clone(), String::new()));
        if let Some(cron) = self.crons.by_id.get(id).filter(|_| self.crons.on_agents.contains(id)) {
            self.changes.hosts_to_assign.extend(cron.hosts.keys().cloned());
            // A host must hear of a handover before the scheduler's first run reaches it.
            for host_id in cron.hosts.keys().filter(|_| record.handed_over_at == Some(now)) {
                self.hosts
                    .by_id
                    .get_mut(host_id)
                    .and_then(|host| host.link.as_mut())
                    .into_iter()
                    .for_each(|link| link.assigning = None);
            }
        }
        if is_removal {
            let hosts = self.crons.remove(id).into_iter().flat_map(|cron| cron.hosts.into_keys());
            self.changes.standings.extend(hosts.map(|host_id| (id.clone(), host_id)));
            return Ok(());
        }
        let own = &mut self.crons.put(record.clone())?.own;
        own.handled = if own.handled.0 > now.0 + CORRECTION_MS { reached } else { own.handled.max(reached) };
        let reached = own.handled;
        self.crons.set_due(id, AT_ONCE);
        if old.is_none() {
            self.assign_new(id, reached)
        } else {
            self.assign(id, reached)
        }
        let awaited = |record: &CronRecord| {
            record.clearance.approval.clone().filter(|_| record.clearance.awaits_approval())
        };
        if awaited(&record).is_some() && awaited(&record) != old.as_deref().and_then(awaited) {
            self.tell_of_cron(id, WebhookEvent::ApprovalWaiting, None);
        }
        Ok(())
    }

    pub fn fire_due_crons(&mut self) {
        let now = now();
        if std::mem::replace(&mut self.work.wall_clock, now).0 > now.0 + CORRECTION_MS {
            self.crons
                .by_id
                .keys()
                .cloned()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|id| self.crons.set_due(id, AT_ONCE));
        }
        for _ in 0..MAX_FIRED_PER_TURN {
            let Some((_, id)) = self.crons.first_due().filter(|(at, _)| *at <= now).cloned() else { return };
            self.crons.set_due(&id, None);
            if self.crons.by_id[&id].is_fired_by_scheduler() {
                self.fire(&id, now, false);
            }
        }
    }

    /// Deals with the slots that are due, and returns how far that is. `is_last`: none may be left waiting.
    fn fire(&mut self, id: &String, now: Timestamp, is_last: bool) -> Timestamp {
        let cron = self.crons.by_id.get_mut(id).expect("it is known");
        let mut cursor = Cursor { handled: cron.own.handled, is_backlogged: cron.is_backlogged };
        if cursor.follow_correction(now) {
            let details = json!({"cron_id": id, "had_reached": cron.own.handled});
            self.changes.entries.push(Caller::system().entry("cron.rewind").details(details));
            cron.own.last_run = None;
            self.changes.standings.insert((id.clone(), String::new()));
        }
        // What a host has fired by itself holds up that host alone.
        let open: Vec<&String> =
            cron.open.iter().filter(|(_, by)| !matches!(by, FiredBy::Host(_))).map(|(id, _)| id).collect();
        let awaits_approval = open.iter().any(|id| {
            self.work
                .jobs
                .get(id.as_str())
                .is_some_and(|job| job.row.status.state == JobState::AwaitingApproval)
                || self
                    .work
                    .queues
                    .get(id.as_str())
                    .is_some_and(|queue| queue.row.status.state == QueueState::AwaitingApproval)
        });
        let mut verdicts = cron.timetable.take(&mut cursor, now, !open.is_empty());
        if is_last {
            verdicts.extend(cron.timetable.close(&mut cursor, now));
        }
        (cron.own.handled, cron.is_backlogged) = (cursor.handled, cursor.is_backlogged);
        let (record, due_at) = (cron.record.clone(), cron.timetable.next_due(cursor, now));
        self.crons.set_due(id, due_at);
        for (scheduled_at, verdict) in verdicts {
            let firing =
                Firing { cron_id: id.clone(), version: record.version, scheduled_at, by: FiredBy::Scheduler };
            let (state, note) = match verdict {
                Verdict::Run | Verdict::Skipped if awaits_approval => {
                    (RunState::Missed, Some("an earlier run awaits approval".into()))
                }
                Verdict::Run => {
                    self.start_run(&record, firing.clone())
                        .unwrap_or_else(|error| self.refuse_run(&record, &firing, error));
                    continue;
                }
                Verdict::Skipped => (RunState::Skipped, verdict.note()),
                Verdict::Missed | Verdict::MissedUntil(_) => (RunState::Missed, verdict.note()),
            };
            self.record_run(&firing, CronRun { note, ..run_of(&firing, state) });
        }
        cursor.handled
    }

    /// With the owner's rights of today. What the cron's approval does not answer for waits for one of its own.
    fn start_run(&mut self, cron: &CronRecord, firing: Firing) -> Result<()> {
        let rights = self.directory.rights_of(&cron.owner);
        if !rights.has_somewhere(drover_model::access::Permission::Run) {
            return Err(Error::forbidden(format!(
                "its owner, {}, may no longer run anything",
                cron.owner.name
            )));
        }
        if let Some(module) = &cron.tasker {
            self.start_tasker(module, firing);
            return Ok(());
        }
        if let Some(spec) = &cron.spec.job {
            let mut plan = Planner { hosts: self.hosts, directory: self.directory, rights: &rights }
                .job(spec.clone())?;
            inherit_approval(cron, &mut plan.clearance);
            let record = JobRecord {
                id: new_id(),
                owner: cron.owner.clone(),
                firing: Some(firing),
                ..JobRecord::default()
            };
            return self.submit(plan.into_submission(
                self.keys,
                record,
                Entry::for_owner("job.create", &cron.owner, &None),
            ));
        }
        self.start_queue(cron, cron.spec.queue.clone().unwrap_or_default(), firing)
    }

    pub fn refuse_run(&mut self, cron: &CronRecord, firing: &Firing, error: Error) {
        let details = json!({"cron_id": cron.id, "scheduled_at": firing.scheduled_at, "why": error.message});
        self.changes
            .entries
            .push(Entry::for_owner("cron.fire", &cron.owner, &None).refused().details(details));
        self.record_run(firing, CronRun { note: Some(error.message), ..run_of(firing, RunState::Failed) });
    }

    pub fn start_queue(&mut self, cron: &CronRecord, spec: QueueSpec, firing: Firing) -> Result<()> {
        let (source, rights) = (self.definitions.latest_source(spec)?, self.directory.rights_of(&cron.owner));
        let planner = Planner { hosts: self.hosts, directory: self.directory, rights: &rights };
        let mut queue = planner.queue(source, cron.owner.clone())?;
        Arc::make_mut(&mut queue.record).firing = Some(firing);
        if queue.record.definition.as_ref().map(|(_, version)| *version) == cron.definition_version {
            inherit_approval(cron, Arc::make_mut(&mut queue.status.clearance));
        }
        seal_queue(self.keys, &mut queue);
        let entry = describe_queue(
            Entry::for_owner("queue.create", &cron.owner, &queue.record.reason),
            self.hosts,
            &queue,
        );
        self.submit_queue(QueueSubmission { queue, steps: None, entry })
    }

    /// For a run that no timetable has let through. Each host judges for itself what it has fired.
    pub fn refuse_overlap(&self, firing: Option<&Firing>) -> Result<()> {
        let cron = firing
            .and_then(|firing| self.crons.by_id.get(&firing.cron_id))
            .filter(|cron| cron.timetable.overlap != Overlap::Allow);
        match cron.iter().flat_map(|cron| &cron.open).find(|(_, by)| !matches!(by, FiredBy::Host(_))) {
            Some((id, _)) => {
                Err(Error::conflict(format!("the cron's run {id} has not ended, and it allows no overlap")))
            }
            None => Ok(()),
        }
    }

    /// For a job that has begun or ended.
    pub fn note_cron_job(&mut self, id: &str) {
        let job = &self.work.jobs[id];
        let (record, status) = (job.row.record.clone(), &job.row.status);
        let Some(firing) = record.firing.as_ref().filter(|_| record.step.is_none()) else { return };
        let state = match status.state {
            // Also after a late result, which leaves the state of the job as it was.
            state if state.is_final() && job.counts.outcome(false) == JobState::Succeeded => {
                RunState::Succeeded
            }
            JobState::Cancelled => RunState::Cancelled,
            JobState::Failed => RunState::Failed,
            _ => RunState::Running,
        };
        let mut run = CronRun {
            job_id: Some(id.into()),
            duration_ms: duration_ms(record.created_at, status.ended_at),
            ..run_of(firing, state)
        };
        let mut hosts = BTreeMap::new();
        if let FiredBy::Host(_) = firing.by {
            (run.host, run.duration_ms) =
                (Some(job.executions[0].host.clone()), job.executions[0].status.duration_ms);
        } else if state != RunState::Running {
            hosts.extend(
                job.executions
                    .iter()
                    .map(|one| (one.host_id.clone(), (host_outcome(one.state), one.status.duration_ms))),
            );
        }
        self.note_hosts(firing, &run, hosts);
        self.record_run(firing, run);
    }

    /// For a queue that has begun or ended.
    pub fn note_cron_queue(&mut self, id: &str) {
        let queue = &self.work.queues[id];
        let (record, status) = (queue.row.record.clone(), &queue.row.status);
        let Some(firing) = &record.firing else { return };
        let state = match status.state {
            QueueState::Succeeded => RunState::Succeeded,
            QueueState::Cancelled => RunState::Cancelled,
            QueueState::Failed => RunState::Failed,
            _ => RunState::Running,
        };
        let run = CronRun {
            queue_id: Some(id.into()),
            duration_ms: duration_ms(record.created_at, status.ended_at),
            ..run_of(firing, state)
        };
        let mut hosts = BTreeMap::new();
        for (host_id, result) in
            queue.steps.iter().flat_map(|step| &step.results).filter(|_| state != RunState::Running)
        {
            let (outcome, _) = hosts.entry(host_id.clone()).or_insert((RunState::Succeeded, run.duration_ms));
            if *outcome == RunState::Succeeded {
                *outcome = host_outcome(result.state);
            }
        }
        self.note_hosts(firing, &run, hosts);
        self.record_run(firing, run);
    }

    /// How a run that the scheduler started went on each host.
    fn note_hosts(
        &mut self,
        firing: &Firing,
        run: &CronRun,
        hosts: BTreeMap<String, (RunState, Option<u64>)>,
    ) {
        let Some(cron) = self.crons.by_id.get_mut(&firing.cron_id).filter(|_| !hosts.is_empty()) else {
            return;
        };
        let is_stale = |id: &String, standing: &mut Standing| {
            !hosts.contains_key(id)
                && standing.held_version.is_none()
                && firing.by == FiredBy::Scheduler
                && cron.record.handed_over_at.is_none()
                && !cron.record.spec.is_on_agents()
        };
        let stale: Vec<String> = cron.hosts.extract_if(.., is_stale).map(|(id, _)| id).collect();
        self.changes
            .standings
            .extend(stale.into_iter().chain(hosts.keys().cloned()).map(|id| (firing.cron_id.clone(), id)));
        for (host_id, (state, duration_ms)) in hosts {
            if self.crons.on_agents.contains(&firing.cron_id) {
                self.crons.by_host.note(&host_id, &firing.cron_id);
            }
            note_run(cron.hosts.entry(host_id).or_default(), &CronRun { state, duration_ms, ..run.clone() });
        }
    }

    pub fn record_run(&mut self, firing: &Firing, run: CronRun) {
        let (id, work_id) =
            (&firing.cron_id, run.job_id.clone().or(run.queue_id.clone()).unwrap_or_default());
        self.changes.cron_runs.insert(firing.key(&work_id), run.clone());
        let Some(cron) = self.crons.by_id.get_mut(id) else { return };
        if run.state == RunState::Running {
            cron.open.insert(work_id, firing.by.clone());
        } else {
            cron.open.remove(&work_id);
        }
        // It is in the history, but a host whose clock is so wrong must not set where the cron stands.
        if run.scheduled_at.0 > now().0 + CORRECTION_MS {
            return;
        }
        let host_id = if let FiredBy::Host(id) = &firing.by { Some(id) } else { None };
        self.changes
            .standings
            .extend([None, host_id].map(|host_id| (id.clone(), host_id.cloned().unwrap_or_default())));
        let mut standing = &mut cron.own;
        if let Some(host_id) = host_id {
            note_run(standing, &run);
            self.crons.by_host.note(host_id, id);
            standing = cron.hosts.entry(host_id.clone()).or_default();
            standing.handled = standing.handled.max(run.scheduled_at);
            cron.check_at = cron.check_at.min(now().plus_seconds(1));
        }
        let (was_failing, was_overdue) = (standing.is_failing, standing.is_overdue);
        note_run(standing, &run);
        if !run.manual && run.scheduled_at >= standing.handled || run.state == RunState::Missed {
            standing.is_overdue = run.state == RunState::Missed;
        }
        let news = [
            (WebhookEvent::CronFailing, standing.is_failing && !was_failing),
            (WebhookEvent::CronOverdue, standing.is_overdue && !was_overdue),
        ];
        if cron.is_backlogged && run.state != RunState::Running {
            self.crons.set_due(id, AT_ONCE);
        }
        for (event, _) in news.into_iter().filter(|(_, is_news)| *is_news) {
            self.tell_of_cron(id, event, Some(&run));
        }
    }

    pub fn tell_of_cron(&mut self, id: &str, event: WebhookEvent, run: Option<&CronRun>) {
        let record = &self.crons.by_id[id].record;
        let data = || json!({"cron_id": id, "name": record.name(), "owner": record.owner.name, "run": run});
        self.changes.deliveries.extend(webhooks::deliveries(self.directory, event, data));
    }
}
