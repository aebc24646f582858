//! A step's life: what holds it back, the jobs that it becomes, and what comes of them.

use std::sync::Arc;

use drover_model::jobs::{ExecutionState, JobSpec};
use drover_model::queues::{LostAs, StepState, StepTarget};
use drover_model::rights::Rule;
use drover_model::system::{Event, EventKind, WebhookEvent};
use drover_model::{Error, ErrorKind, Result, names};
use drover_store::jobs::{JobRecord, StepLink};
use drover_store::queues::HostResult;

use super::open_queue::{MAX_VARIABLE_BYTES, OpenQueue, lost_hosts, other_key, settled};
use super::state::{OpenJob, Turn};
use crate::audit::Entry;
use crate::fleet::{Host, Hosts};
use crate::plan::{Planner, Submission};
use crate::{new_id, now};

const DEFAULT_BACKOFF_S: u32 = 5;
/// Doubling stops here.
const LONGEST_BACKOFF_S: u32 = 3600;
/// Of all of one job's hosts together.
const MAX_EXCERPT_BYTES: usize = 4 << 20;

/// Keeps the output for the steps that need this one, as `$(…)` would give it, if a variable can hold all of it.
pub fn keep_excerpt(job: &mut OpenJob, position: u32) {
    let limit = MAX_VARIABLE_BYTES.min(MAX_EXCERPT_BYTES / job.executions.len());
    let execution = &mut job.executions[position as usize];
    if job.row.record.step.as_ref().is_some_and(|link| link.is_needed)
        && execution.status.streams[0].total <= limit as u64
    {
        let text = match execution.status.code_page {
            None => String::from_utf8(execution.output[0].clone()).ok(),
            page => Some(crate::decode(&execution.output[0], page).replace("\r\n", "\n")),
        };
        let text = text.filter(|text| !text.contains('\0') && text.len() <= limit);
        execution.status.excerpt = text.map(|text| text.trim_end_matches('\n').into());
    }
}

impl Turn<'_> {
    pub fn set_step(&mut self, id: &Arc<str>, slot: usize, state: StepState, note: Option<String>) {
        let queue = self.queue(id);
        queue.set(slot, state);
        queue.steps[slot].note = note;
        let (step, host) =
            (Some(queue.spec(slot).id.clone()), queue.subject(slot).map(|(_, name)| name.clone()));
        self.announce_queue(
            id,
            Event { kind: EventKind::Step, step, host, state: Some(state.to_string()), ..Event::default() },
        );
        self.changes.steps.insert((id.clone(), slot));
        if state.is_final() && !self.work.watchers.is_empty() {
            let key = format!("{id}/{}", self.queue(id).spec(slot).id);
            for watcher in self.work.watchers.remove(&key).unwrap_or_default() {
                self.open_queue_id(&watcher).inspect(|watcher| self.note_other(watcher, key.clone(), state));
            }
        }
    }

    /// Its parked steps are looked at when it is next advanced, so a long chain of queues needs no deep stack.
    pub fn note_other(&mut self, id: &Arc<str>, key: String, state: StepState) {
        let queue = self.queue(id);
        queue.row.status.others.insert(key, state == StepState::Succeeded);
        queue.has_news_of_others = true;
        self.changes.queues.insert(id.clone());
        self.changes.queues_to_advance.insert(id.clone());
    }

    /// For a step whose needs allow it to run.
    pub fn admit_step(&mut self, id: &Arc<str>, slot: usize) {
        let queue = self.queue(id);
        let (spec, known) = (queue.spec(slot), &queue.row.status.others);
        let others = || spec.waits_for.iter().flatten().map(|other| (other, known.get(&other_key(other))));
        if let Some((other, _)) = others().find(|(_, has_succeeded)| *has_succeeded == Some(&false)) {
            let note = format!("step `{}` of the queue {} did not succeed", other.step, other.queue);
            self.set_step(id, slot, StepState::Failed, Some(note));
        } else if others().any(|(_, has_succeeded)| has_succeeded.is_none()) {
            queue.parked.push(slot);
        } else if spec.confirm == Some(true) && queue.steps[slot].confirmed_by.is_none() {
            self.set_step(id, slot, StepState::Waiting, None);
            self.tell_of_queue(id, WebhookEvent::ApprovalWaiting, Some(slot));
        } else {
            queue.ready.push_back(slot);
        }
    }

    pub fn confirm_step(
        &mut self,
        id: &Arc<str>,
        step: &str,
        subject: Option<&str>,
        actor: &str,
    ) -> Result<()> {
        let queue = self.queue(id);
        let is_meant = |slot: &usize| {
            queue.steps[*slot].state == StepState::Waiting
                && queue.spec(*slot).id.eq_ignore_ascii_case(step)
                && subject.is_none_or(|wanted| {
                    queue.subject(*slot).is_some_and(|(_, name)| name.eq_ignore_ascii_case(wanted))
                })
        };
        let slots: Vec<usize> = (0..queue.steps.len()).filter(is_meant).collect();
        if slots.is_empty() {
            return Err(Error::conflict(format!("no step `{}` is waiting", names::shorten(step, 80))));
        }
        for slot in slots {
            self.queue(id).steps[slot].confirmed_by = Some(actor.into());
            self.set_step(id, slot, StepState::Pending, None);
            self.admit_step(id, slot);
        }
        Ok(())
    }

    pub fn start_step(&mut self, id: &Arc<str>, slot: usize) {
        let step = &mut self.queue(id).steps[slot];
        step.started_at.get_or_insert(now());
        let has_results = !step.results.is_empty();
        if self.queue(id).spec(slot).module().is_none() {
            return self.set_step(id, slot, StepState::Succeeded, None);
        }
        let started = self.plan_step(id, slot).and_then(|planned| {
            planned
                .map(|submission| (submission.job.record.id.clone(), submission))
                .map(|(job_id, submission)| self.submit(submission).map(|()| job_id))
                .transpose()
        });
        match started {
            Ok(Some(job_id)) => {
                self.queue(id).steps[slot].job_ids.push(job_id);
                self.set_step(id, slot, StepState::Running, None);
            }
            Ok(None) if has_results => self.set_step(id, slot, StepState::Succeeded, None),
            Ok(None) => self.set_step(
                id,
                slot,
                StepState::Skipped,
                Some("the step that it targets has no such hosts".into()),
            ),
            Err(error) if error.kind == ErrorKind::TooMany => self.retry_step(id, slot, 1),
            Err(error) => {
                let queue = &self.work.queues[id];
                let details =
                    serde_json::json!({"queue_id": id, "step": queue.spec(slot).id, "why": error.message});
                let entry = Entry::for_owner("job.create", &queue.row.status.owner, &queue.row.record.reason);
                self.changes.entries.push(entry.refused().details(details));
                self.set_step(id, slot, StepState::Failed, Some(error.message));
            }
        }
    }

    /// Checks the step against its owner's rights and the approval rules as they are now. `None` if it has no hosts.
    fn plan_step(&mut self, id: &Arc<str>, slot: usize) -> Result<Option<Submission>> {
        let queue = self.work.queues.get_mut(id).expect("open");
        let rights = self.directory.rights_of(&queue.row.status.owner);
        let planner = Planner { hosts: self.hosts, directory: self.directory, rights: &rights };
        let (target, hosts) = hosts_of(queue, slot, self.hosts, planner)?;
        if hosts.is_empty() {
            return Ok(None);
        }
        let (record, step) = (queue.row.record.clone(), queue.spec(slot));
        let spec =
            JobSpec { reason: record.reason.clone(), ..planner.job_of_step(step, target, &record.values)? };
        let link = StepLink {
            queue_id: record.id.clone(),
            step: step.id.clone(),
            slot,
            granted_as: queue.row.status.clearance.granted_as.clone(),
            is_needed: !queue.progress.graph.needed_by[queue.progress.lane_and_step(slot).1].is_empty(),
        };
        let mut plan = planner.job_on(spec, link.granted_as.as_deref(), &hosts)?;
        let clearance = &mut queue.row.status.clearance;
        let mut wider = (!clearance.includes(&plan.clearance)).then(|| (**clearance).clone());
        wider.iter_mut().for_each(|wider| wider.merge(&plan.clearance));
        let as_of = (self.directory.version, self.hosts.generation);
        let unmet = match queue.unmet_rules.take().filter(|(known, _)| *known == as_of && wider.is_none()) {
            Some((_, unmet)) => unmet,
            // No approval answers for what it did not show.
            None => {
                let rules = planner
                    .rules_over(wider.as_ref().unwrap_or(clearance))
                    .into_iter()
                    .map(|rule| rule.rule.name.clone());
                rules.filter(|name| wider.is_some() || !clearance.approved_rules().contains(name)).collect()
            }
        };
        let covers_step = |rule: &&Rule| {
            unmet.contains(&rule.rule.name)
                && hosts.iter().any(|host| rule.covers(&plan.spec.module, host.candidate()))
        };
        if let Some(Rule { rule, .. }) = self.directory.rules.iter().find(covers_step) {
            return Err(Error::forbidden(format!(
                "the approval rule `{}` has come to cover this; resume the queue to ask for approval",
                rule.name
            )));
        }
        match wider {
            Some(wider) => {
                *clearance = wider.into();
                self.changes.queues.insert(id.clone());
            }
            None => queue.unmet_rules = Some((as_of, unmet)),
        }
        // A rule that this does not name stops each execution as it is sent.
        plan.clearance.approval = clearance.approval.clone();
        let owner = queue.row.status.owner.clone();
        let entry = Entry::for_owner("job.create", &owner, &record.reason);
        let record = JobRecord {
            id: new_id(),
            owner,
            step: Some(link),
            firing: record.firing.clone(),
            ..JobRecord::default()
        };
        Ok(Some(plan.into_submission(self.keys, record, entry)))
    }

    /// Takes the results of a step's job that has ended, or that a late result has changed.
    pub fn take_attempt(&mut self, job_id: &str) {
        let job = &self.work.jobs[job_id];
        let Some((id, slot)) = job
            .row
            .record
            .step
            .as_ref()
            .and_then(|link| Some((self.open_queue_id(&link.queue_id)?, link.slot)))
        else {
            return;
        };
        let step = &mut self.work.queues.get_mut(&id).expect("open").steps[slot];
        if !matches!(step.state, StepState::Running | StepState::Lost)
            || step.job_ids.last().is_none_or(|last| last != job_id)
        {
            return;
        }
        let (verdicts, mut is_retry_asked) = (std::mem::take(&mut step.verdicts), false);
        for execution in &job.executions {
            let mut result = HostResult::of(execution);
            result.has_run |= step.results.get(&execution.host_id).is_some_and(|earlier| earlier.has_run);
            if let Some(verdict) =
                verdicts.get(&execution.host_id).filter(|_| result.state == ExecutionState::Lost)
            {
                (result.state, is_retry_asked) =
                    (settled(Some(*verdict)), is_retry_asked || *verdict == LostAs::Retry);
            }
            step.results.insert(execution.host_id.clone(), result);
        }
        let (is_cancelled, was_lost, is_lost) =
            (job.row.status.is_cancelled, step.state == StepState::Lost, lost_hosts(step).next().is_some());
        if is_retry_asked && !is_cancelled && !is_lost {
            return self.retry_step(&id, slot, 0);
        }
        self.judge_step(&id, slot, !is_cancelled && verdicts.is_empty());
        let queue = self.queue(&id);
        // The warning of a restore is about its other steps too.
        let is_restored = queue.row.status.note.as_deref() == Some(crate::restore::NOTE);
        if was_lost && !is_restored && queue.steps.iter().all(|step| step.state != StepState::Lost) {
            queue.row.status.note = Some("paused for a result that has since arrived".into());
            self.changes.queues.insert(id);
        }
    }

    pub fn judge_step(&mut self, id: &Arc<str>, slot: usize, may_retry: bool) {
        let queue = self.queue(id);
        let (step, spec) = (&queue.steps[slot], queue.spec(slot));
        let mut unsuccessful: Vec<_> =
            step.results.values().filter(|result| result.state != ExecutionState::Succeeded).collect();
        if unsuccessful.iter().any(|result| result.state != ExecutionState::Skipped) {
            unsuccessful.retain(|result| result.state != ExecutionState::Skipped);
        }
        let cause = unsuccessful
            .first()
            .and_then(|result| result.error.as_ref())
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        let failed = names::some_of(unsuccessful.iter().map(|result| &result.host), 5);
        let lost = names::some_of(lost_hosts(step), 5);
        if failed.is_empty() {
            self.set_step(id, slot, StepState::Succeeded, None);
        } else if queue.row.status.is_stopped {
            self.set_step(id, slot, StepState::Cancelled, None);
        } else if !lost.is_empty() {
            let note = format!("it is not known what happened on {lost}");
            let pause_note = format!("paused at step `{}`: {note}", spec.id);
            self.set_step(id, slot, StepState::Lost, Some(note));
            self.pause_queue(id, pause_note);
        } else if may_retry && step.retries < spec.retries.unwrap_or_default() {
            let first_s = spec.backoff_s.unwrap_or(DEFAULT_BACKOFF_S);
            let pause_s =
                first_s.saturating_mul(1 << step.retries.min(20)).min(LONGEST_BACKOFF_S.max(first_s));
            queue.steps[slot].retries += 1;
            self.retry_step(id, slot, pause_s);
        } else {
            self.set_step(
                id,
                slot,
                StepState::Failed,
                Some(format!("it did not succeed on {failed}{cause}")),
            );
        }
    }

    pub fn retry_step(&mut self, id: &Arc<str>, slot: usize, pause_s: u32) {
        let at_ms = self.now_ms + i64::from(pause_s) * 1000;
        let queue = self.queue(id);
        queue.steps[slot].retry_at_ms = at_ms;
        queue.retries.insert((at_ms, slot));
        self.set_step(id, slot, StepState::Retrying, Some(format!("trying again after {pause_s} s")));
    }
}

/// The hosts of a step's next job, and a target that says which they are.
fn hosts_of<'a>(
    queue: &OpenQueue,
    slot: usize,
    fleet: &'a Hosts,
    planner: Planner,
) -> Result<(String, Vec<&'a Host>)> {
    let among = |slot: usize, is_wanted: &dyn Fn(&HostResult) -> bool| {
        fleet.with_ids(
            queue.steps[slot].results.iter().filter(|(_, result)| is_wanted(result)).map(|(id, _)| id),
        )
    };
    let hosts = match &queue.spec(slot).target {
        _ if !queue.steps[slot].results.is_empty() => {
            among(slot, &|result| result.state != ExecutionState::Succeeded)?
        }
        None => fleet.with_ids(queue.subject(slot).map(|(id, _)| id))?,
        Some(StepTarget::Step(wanted)) => {
            let step = queue.progress.lane_and_step(slot).1;
            let source = slot - step + queue.progress.graph.hosts_from[step].expect("it targets a step");
            among(source, &|result| {
                wanted.states.as_ref().map_or(result.has_run, |states| states.contains(&result.state))
            })?
        }
        Some(StepTarget::Hosts(text)) => {
            let pinned = queue.row.status.clearance.pins.get(text);
            return Ok((
                text.clone(),
                pinned.map_or_else(|| fleet.resolve(planner.rights, text), |ids| fleet.with_ids(ids))?,
            ));
        }
    };
    Ok((hosts.iter().map(|host| &*host.record.name).collect::<Vec<_>>().join(","), hosts))
}
