//! A queue's life: its start, its lanes, what people do to it, and its end.

use std::sync::Arc;

use drover_model::batch::Step;
use drover_model::jobs::{ExecutionState, JobState};
use drover_model::queues::{LostAs, QueueState, StepState};
use drover_model::system::{Event, EventKind, WebhookEvent};
use drover_model::{Error, Result};
use drover_store::crons::FiredBy;
use serde_json::json;

use super::open_queue::{OpenQueue, others, require_verdict, settle_lost, states_of};
use super::state::Turn;
use super::{QueueControl, QueueSubmission};
use crate::audit::Entry;
use crate::caller::Caller;
use crate::events::Notice;
use crate::{now, webhooks};

const DEFAULT_MAX_PARALLEL: u32 = 1000;
const MAX_OPEN_STEPS: usize = 1_000_000;

impl Turn<'_> {
    pub fn queue(&mut self, id: &str) -> &mut OpenQueue {
        self.work.queues.get_mut(id).expect("a queue stays in memory until the turn in which it ends is over")
    }

    pub fn open_queue_id(&self, id: &str) -> Option<Arc<str>> {
        let open = self.work.queues.get_key_value(id).filter(|(_, queue)| !queue.row.status.state.is_final());
        open.map(|(id, _)| id.clone())
    }

    pub fn submit_queue(&mut self, QueueSubmission { queue, steps, entry }: QueueSubmission) -> Result<()> {
        let (id, is_new, slots): (Arc<str>, _, _) =
            (queue.record.id.as_str().into(), steps.is_none(), queue.slots());
        crate::storage::require_room(self.work.lacks_room && !queue.status.is_stopped)?;
        if self.work.queues.contains_key(&id) {
            return Err(Error::conflict("the queue has not ended"));
        }
        if self.work.queues.values().map(|open| open.steps.len()).sum::<usize>() + slots > MAX_OPEN_STEPS {
            return Err(Error::too_many("too many queues are open; wait for some to end, or stop them"));
        }
        self.refuse_overlap(
            queue.record.firing.as_ref().filter(|firing| firing.by == FiredBy::Request || !is_new),
        )?;
        let (state, is_stopped) = (queue.status.state, queue.status.is_stopped);
        self.work.queues.insert(
            id.clone(),
            OpenQueue::new(queue, steps.unwrap_or_else(|| vec![Default::default(); slots]))?,
        );
        if is_new {
            self.changes.new_queues.insert(id.clone());
        } else {
            self.changes.steps.extend((0..slots).map(|slot| (id.clone(), slot)));
        }
        let actor = entry.actor().to_owned();
        self.changes.entries.push(entry);
        self.set_queue_state(&id, state);
        self.watch_others(&id);
        self.note_cron_queue(&id);
        if is_stopped {
            self.stop_queue(&id, &actor);
        } else if state == QueueState::AwaitingApproval {
            self.tell_of_queue(&id, WebhookEvent::ApprovalWaiting, None);
        }
        Ok(())
    }

    /// Notes the steps of other open queues that have ended, and asks to hear of the rest.
    pub fn watch_others(&mut self, id: &Arc<str>) {
        let spec = self.queue(id).row.spec.clone();
        for (queue_id, wanted) in others(&spec) {
            let Some(theirs) = self.work.queues.get(queue_id) else { continue };
            for (key, state) in states_of(&theirs.row, &theirs.steps, wanted) {
                match state.is_final() {
                    true => self.note_other(id, key, state),
                    false => _ = self.work.watchers.entry(key).or_default().insert(id.clone()),
                }
            }
        }
        self.changes.queues_to_advance.insert(id.clone());
    }

    pub fn control_queue(&mut self, id: &str, control: QueueControl, entry: Entry) -> Result<()> {
        self.advance_work();
        let id = &self.open_queue_id(id).ok_or_else(|| Error::conflict("the queue has ended"))?;
        let status = &mut self.queue(id).row.status;
        match (control, status.state) {
            (QueueControl::Stop, _) => self.stop_queue(id, entry.actor()),
            (_, _) if status.is_stopped => return Err(Error::conflict("the queue is being stopped")),
            (QueueControl::Resume(lost), QueueState::Paused) => self.resume_queue(id, lost)?,
            (QueueControl::Approve { fingerprint }, QueueState::AwaitingApproval) => {
                let approval = Arc::make_mut(&mut status.clearance).approval.get_or_insert_default();
                if approval.fingerprint != fingerprint {
                    return Err(Error::conflict("the queue is not the one that was shown for approval"));
                }
                (approval.approver, approval.approved_at) = (Some(entry.actor().into()), Some(now()));
                self.set_queue_state(id, QueueState::Running);
            }
            (QueueControl::Confirm { step, subject }, _) => {
                self.confirm_step(id, &step, subject.as_deref(), entry.actor())?
            }
            (_, state) => {
                return Err(Error::conflict(format!("the queue is {}", state.as_str().replace('_', " "))));
            }
        }
        self.changes.entries.push(entry);
        Ok(())
    }

    /// The open job of each running step.
    fn running_jobs(&self, id: &str) -> Vec<(Arc<str>, JobState)> {
        let running = self.work.queues[id].steps.iter().filter(|step| step.state == StepState::Running);
        let jobs = running.filter_map(|step| self.work.jobs.get_key_value(&**step.job_ids.last()?));
        jobs.map(|(id, job)| (id.clone(), job.row.status.state)).collect()
    }

    fn stop_queue(&mut self, id: &Arc<str>, actor: &str) {
        let queue = self.queue(id);
        (queue.row.status.is_stopped, queue.row.status.note) = (true, Some(format!("stopped by {actor}")));
        queue.parked.clear();
        let is_idle = |slot: &usize| {
            !queue.steps[*slot].state.is_final() && queue.steps[*slot].state != StepState::Running
        };
        for slot in (0..queue.steps.len()).filter(is_idle).collect::<Vec<_>>() {
            let step = &self.queue(id).steps[slot];
            let note = step.note.clone().filter(|_| step.state == StepState::Lost);
            self.set_step(id, slot, StepState::Cancelled, note);
        }
        for (job_id, _) in self.running_jobs(id) {
            self.cancel(&job_id, format!("its queue was stopped by {actor}"));
        }
        self.set_queue_state(id, QueueState::Running);
    }

    pub fn pause_queue(&mut self, id: &str, note: String) {
        let Some(id) = self.open_queue_id(id) else { return };
        let status = &mut self.queue(&id).row.status;
        if status.state == QueueState::Running && !status.is_stopped {
            let entry = Caller::system().entry("queue.pause").details(json!({"queue_id": id, "note": note}));
            status.note = Some(note);
            self.changes.entries.push(entry);
            self.set_queue_state(&id, QueueState::Paused);
            self.tell_of_queue(&id, WebhookEvent::ApprovalWaiting, None);
        }
    }

    fn resume_queue(&mut self, id: &Arc<str>, lost: Option<LostAs>) -> Result<()> {
        let paused: Vec<_> = self
            .running_jobs(id)
            .into_iter()
            .filter(|(_, state)| *state == JobState::Paused)
            .map(|(id, _)| id)
            .collect();
        let executions = paused.iter().flat_map(|job_id| &self.work.jobs[job_id].executions);
        require_verdict(
            executions.filter(|one| one.state == ExecutionState::Lost).map(|one| &one.host),
            lost,
        )?;
        let queue = self.queue(id);
        settle_lost(&mut queue.steps, lost)?;
        queue.row.status.note = None;
        for slot in (0..queue.steps.len())
            .filter(|slot| queue.steps[*slot].state == StepState::Lost)
            .collect::<Vec<_>>()
        {
            match lost {
                Some(LostAs::Retry) => self.retry_step(id, slot, 0),
                _ => self.judge_step(id, slot, false),
            }
        }
        for job_id in &paused {
            let job = &self.work.jobs[job_id];
            let step = &mut self.work.queues.get_mut(id).expect("open").steps
                [job.row.record.step.as_ref().expect("a step").slot];
            for (execution, verdict) in job
                .executions
                .iter()
                .filter(|one| one.state == ExecutionState::Lost)
                .zip(lost.into_iter().cycle())
            {
                step.verdicts.entry(execution.host_id.clone()).or_insert(verdict);
            }
            self.changes.steps.insert((id.clone(), job.row.record.step.as_ref().expect("a step").slot));
            // A host that is to be tried again has not succeeded yet, so the rollout must not pass it.
            match lost.is_some_and(|lost| lost != LostAs::Succeeded) && job.rollout.is_over_limit(&job.counts)
            {
                true => self.stop_job(job_id),
                false => self.resume(job_id),
            }
        }
        self.set_queue_state(id, QueueState::Running);
        Ok(())
    }

    fn set_queue_state(&mut self, id: &Arc<str>, state: QueueState) {
        self.queue(id).row.status.state = state;
        self.announce_queue(
            id,
            Event { kind: EventKind::Queue, state: Some(state.to_string()), ..Event::default() },
        );
        self.changes.queues.insert(id.clone());
    }

    /// Also puts the queue in line to be advanced.
    pub fn announce_queue(&mut self, id: &Arc<str>, event: Event) {
        let (event, clearance) =
            (Event { queue_id: Some(id.to_string()), ..event }, self.queue(id).row.status.clearance.clone());
        self.changes.notices.push(Notice { event, host_ids: Vec::new(), clearance: Some(clearance) });
        self.changes.queues_to_advance.insert(id.clone());
    }

    /// Does what is due. Whatever that changes puts the queue in line again.
    pub fn advance_queue(&mut self, id: &Arc<str>) {
        let now_ms = self.now_ms;
        let queue = self.queue(id);
        let status = &queue.row.status;
        if queue.open_steps == 0 && !status.state.is_final() {
            return self.end_queue(id);
        }
        if status.state != QueueState::Running || status.is_stopped {
            return;
        }
        let max_parallel = queue.row.spec.max_parallel.unwrap_or(DEFAULT_MAX_PARALLEL) as usize;
        while queue.retries.first().is_some_and(|(at_ms, _)| *at_ms <= now_ms) {
            queue.ready.extend(queue.retries.pop_first().map(|(_, slot)| slot));
        }
        match queue.rollout.next(&queue.lanes, queue.row.status.released, 0) {
            Step::Release(end) => self.release_lanes(id, end),
            Step::Stop => self.skip_other_lanes(id),
            Step::Wait | Step::Pause => {}
        }
        if std::mem::take(&mut self.queue(id).has_news_of_others) {
            std::mem::take(&mut self.queue(id).parked).into_iter().for_each(|slot| self.admit_step(id, slot));
        }
        while let Some((slot, is_to_run)) = self.queue(id).progress.next_due() {
            if is_to_run {
                self.admit_step(id, slot)
            } else {
                self.set_step(id, slot, StepState::Skipped, None)
            }
        }
        // The next sweep comes back to it.
        while !self.work.lacks_room
            && self.queue(id).running_steps < max_parallel
            && let Some(slot) = self.queue(id).ready.pop_front()
        {
            self.start_step(id, slot);
        }
    }

    fn release_lanes(&mut self, id: &Arc<str>, end: u32) {
        let now_ms = self.now_ms;
        let queue = self.queue(id);
        let lanes = queue.row.status.released as usize..end as usize;
        let is_first = lanes.start == 0 || lanes.clone().all(|lane| queue.progress.outcome(lane).is_some());
        let pause_s =
            queue.row.spec.for_each.as_ref().and_then(|each| each.batch_wait_s).filter(|_| !is_first);
        let is_news = queue.row.status.next_turn_ms.is_none();
        let is_due = *queue
            .row
            .status
            .next_turn_ms
            .get_or_insert(now_ms + i64::from(pause_s.unwrap_or_default()) * 1000)
            <= now_ms;
        if is_due {
            (queue.row.status.released, queue.row.status.next_turn_ms) = (end, None);
            lanes.for_each(|lane| queue.release(lane));
            self.changes.queues_to_advance.insert(id.clone());
        }
        if is_due || is_news {
            self.changes.queues.insert(id.clone());
        }
    }

    /// The lanes that have begun go on to their end, so that no host is left half done.
    fn skip_other_lanes(&mut self, id: &Arc<str>) {
        let queue = self.queue(id);
        let others = queue.progress.slots(queue.row.status.released as usize).start..queue.steps.len();
        let pending: Vec<usize> =
            others.filter(|slot| queue.steps[*slot].state == StepState::Pending).collect();
        if !pending.is_empty() {
            queue.row.status.note = Some("stopped: more hosts failed than `max_failures` allows".into());
            self.changes.queues.insert(id.clone());
        }
        for slot in pending {
            self.queue(id).steps[slot].is_held_back = true;
            self.set_step(id, slot, StepState::Skipped, None);
        }
    }

    fn end_queue(&mut self, id: &Arc<str>) {
        let OpenQueue { row, steps, .. } = self.queue(id);
        let has = |state| steps.iter().any(|step| step.state == state);
        let state = match (has(StepState::Cancelled), has(StepState::Failed)) {
            (true, _) => QueueState::Cancelled,
            (_, true) => QueueState::Failed,
            _ => QueueState::Succeeded,
        };
        if row.status.state == QueueState::Paused || state == QueueState::Succeeded {
            row.status.note = None;
        }
        row.status.ended_at = Some(now());
        let details = json!({"queue_id": id, "name": row.record.name, "note": row.status.note});
        let entry = Entry::for_owner("queue.end", &row.status.owner, &row.record.reason)
            .outcome(state.as_str())
            .details(details);
        self.changes.entries.push(entry);
        self.changes.ended_queues.push(id.clone());
        self.set_queue_state(id, state);
        self.tell_of_queue(id, WebhookEvent::QueueEnded, None);
        if state == QueueState::Failed {
            self.tell_of_queue(id, WebhookEvent::QueueFailed, None);
        }
        self.note_cron_queue(id);
    }

    /// `slot` is a step that waits for a person.
    pub fn tell_of_queue(&mut self, id: &str, event: WebhookEvent, slot: Option<usize>) {
        let queue = &self.work.queues[id];
        let (record, status) = (&queue.row.record, &queue.row.status);
        let data = || {
            json!({
                "queue_id": id, "name": record.name, "state": status.state, "owner": status.owner.name, "reason": record.reason,
                "note": status.note, "cron_id": record.firing.as_ref().map(|firing| &firing.cron_id),
                "step": slot.map(|slot| &queue.spec(slot).id), "subject": slot.and_then(|slot| Some(&queue.subject(slot)?.1)),
            })
        };
        self.changes.deliveries.extend(webhooks::deliveries(self.directory, event, data));
    }
}
