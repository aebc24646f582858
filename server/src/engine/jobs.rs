//! A job's life: its start, its batches, what people do to it, and its end.

use std::sync::Arc;

use drover_model::batch::Step;
use drover_model::jobs::{ExecutionState, JobState};
use drover_model::system::{Event, EventKind, WebhookEvent};
use drover_model::{Error, Result, names};
use drover_store::crons::FiredBy;
use serde_json::json;

use super::Control;
use super::state::{OpenJob, Turn};
use crate::audit::Entry;
use crate::caller::Caller;
use crate::events::Notice;
use crate::plan::Submission;
use crate::{now, webhooks};

const MAX_OPEN_JOBS: usize = 100_000;
const MAX_OPEN_PARAMS_BYTES: usize = 128 << 20;

impl Turn<'_> {
    pub fn job(&mut self, id: &str) -> &mut OpenJob {
        self.work.jobs.get_mut(id).expect("a job stays in memory until the turn in which it ends is over")
    }

    pub fn submit(&mut self, submission: Submission) -> Result<()> {
        crate::storage::require_room(self.work.lacks_room)?;
        if self.work.jobs.len() >= MAX_OPEN_JOBS || self.work.params_bytes >= MAX_OPEN_PARAMS_BYTES {
            return Err(Error::too_many("too many jobs are open; wait for some to end, or cancel them"));
        }
        let record = &submission.job.record;
        self.refuse_overlap(
            record.firing.as_ref().filter(|firing| firing.by == FiredBy::Request && record.step.is_none()),
        )?;
        self.open_job(submission)
    }

    pub fn open_job(&mut self, Submission { job, executions, entry }: Submission) -> Result<()> {
        let (state, total) = (job.status.state, executions.len() as u32);
        let id = self.work.insert(OpenJob::new(job, executions)?);
        self.changes.new_jobs.insert(id.clone());
        self.changes.executions.extend((0..total).map(|position| (id.clone(), position)));
        self.changes.entries.push(entry);
        self.set_state(&id, state);
        self.note_cron_job(&id);
        if state == JobState::AwaitingApproval {
            self.tell_webhooks(&id, WebhookEvent::ApprovalWaiting);
        }
        Ok(())
    }

    pub fn control(&mut self, id: &str, control: Control, entry: Entry) -> Result<()> {
        use JobState::{AwaitingApproval, Paused, Running};
        // So that it acts on the job as earlier messages of this turn have left it.
        self.advance_work();
        let open = self.work.jobs.get_key_value(id).filter(|(_, job)| !job.row.status.state.is_final());
        let (id, job) = open.ok_or_else(|| Error::conflict("the job has ended"))?;
        let (id, state, is_cancelled) = (id.clone(), job.row.status.state, job.row.status.is_cancelled);
        match (control, state) {
            (Control::Cancel, _) => self.cancel(&id, format!("cancelled by {}", entry.actor())),
            (_, _) if is_cancelled => return Err(Error::conflict("the job is being cancelled")),
            (Control::Reject, AwaitingApproval) => self.cancel(&id, format!("rejected by {}", entry.actor())),
            (Control::Pause, Running) => self.pause(&id, format!("paused by {}", entry.actor())),
            (Control::Resume, Paused) => self.resume(&id),
            (Control::Approve { approver }, AwaitingApproval) => {
                let approval = self.job(&id).row.status.approval.get_or_insert_default();
                (approval.approver, approval.approved_at) = (Some(approver), Some(now()));
                self.set_state(&id, Running);
            }
            (_, state) => {
                return Err(Error::conflict(format!("the job is {}", state.as_str().replace('_', " "))));
            }
        }
        self.changes.entries.push(entry);
        Ok(())
    }

    pub fn resume(&mut self, id: &Arc<str>) {
        let now_ms = self.now_ms;
        let OpenJob { row, counts, .. } = self.job(id);
        (row.status.note, row.status.turn_ms, row.status.accepted_lost) =
            (None, now_ms, counts.of(ExecutionState::Lost));
        let released = row.status.released;
        self.set_state(id, JobState::Running);
        (0..released).for_each(|position| self.tend(&(id.clone(), position)));
    }

    pub fn cancel(&mut self, id: &Arc<str>, note: String) {
        let job = self.job(id);
        (job.row.status.is_cancelled, job.row.status.note) = (true, Some(note));
        let total = job.executions.len() as u32;
        self.set_state(id, JobState::Running);
        for key in (0..total).map(|position| (id.clone(), position)) {
            self.recall(&key);
            self.tend(&key);
        }
    }

    /// Skips all that has not been sent.
    pub fn stop_job(&mut self, id: &Arc<str>) {
        let job = self.job(id);
        (job.is_stopped, job.row.status.note) =
            (true, Some("stopped: more hosts failed than `max_failures` allows".into()));
        let total = job.executions.len() as u32;
        self.set_state(id, JobState::Running);
        (0..total).for_each(|position| self.tend(&(id.clone(), position)));
    }

    fn pause(&mut self, id: &Arc<str>, note: String) {
        self.job(id).row.status.note = Some(note);
        self.set_state(id, JobState::Paused);
    }

    fn set_state(&mut self, id: &Arc<str>, state: JobState) {
        let job = self.job(id);
        job.row.status.state = state;
        let host_ids = job.executions.iter().map(|execution| execution.host_id.clone()).collect();
        let event = Event {
            kind: EventKind::Job,
            job_id: Some(id.to_string()),
            state: Some(state.to_string()),
            ..Event::default()
        };
        self.changes.notices.push(Notice::new(event, host_ids));
        self.changes.jobs.insert(id.clone());
        self.changes.to_advance.insert(id.clone());
    }

    /// Until nothing is left to do: a job's end moves its queue, which starts more jobs.
    pub fn advance_work(&mut self) {
        loop {
            if let Some(id) = self.changes.to_advance.pop_first() {
                self.advance(&id);
            } else if let Some(id) = self.changes.queues_to_advance.pop_first() {
                self.advance_queue(&id);
            } else {
                return;
            }
        }
    }

    /// Takes one step. Whatever that changes puts the job in line for another.
    fn advance(&mut self, id: &Arc<str>) {
        if self.changes.revised.remove(id) {
            self.take_attempt(id);
            self.note_cron_job(id);
        }
        let job = self.job(id);
        let (status, total) = (&job.row.status, job.counts.total());
        if status.state.is_final() {
            return;
        }
        if job.counts.ended() == total {
            return self.end(id);
        }
        if status.state == JobState::AwaitingApproval || status.is_cancelled || job.is_stopped {
            return;
        }
        match job.rollout.next(&job.counts, status.released, status.accepted_lost) {
            Step::Stop => self.stop_job(id),
            Step::Pause if status.state == JobState::Running => {
                let lost = job.executions.iter().filter(|execution| execution.state == ExecutionState::Lost);
                let note = format!(
                    "paused: it is not known what happened on {}",
                    names::some_of(lost.map(|lost| &lost.host), 5)
                );
                self.changes
                    .entries
                    .push(Caller::system().entry("job.pause").job(id).details(json!({"note": note})));
                if let Some(link) = self.job(id).row.record.step.clone() {
                    self.pause_queue(&link.queue_id, format!("step `{}` is {note}", link.step));
                }
                self.pause(id, note);
            }
            Step::Release(end) if status.state == JobState::Running => self.release(id, end),
            _ => {}
        }
    }

    fn release(&mut self, id: &Arc<str>, end: u32) {
        let now_ms = self.now_ms;
        let row = &mut self.job(id).row;
        let start = row.status.released;
        let pause_ms =
            if start == 0 { 0 } else { i64::from(row.record.spec.batch_wait_s.unwrap_or_default()) * 1000 };
        let is_news = row.status.next_turn_ms.is_none();
        let is_due = *row.status.next_turn_ms.get_or_insert(now_ms + pause_ms) <= now_ms;
        if is_due {
            (row.status.released, row.status.turn_ms, row.status.next_turn_ms) = (end, now_ms, None);
            for position in start..end {
                let host_id = self.job(id).executions[position as usize].host_id.clone();
                self.work.by_host.entry(host_id).or_default().open.insert((id.clone(), position));
                self.tend(&(id.clone(), position));
            }
        }
        if is_due || is_news {
            self.changes.jobs.insert(id.clone());
        }
    }

    fn end(&mut self, id: &Arc<str>) {
        let OpenJob { row, counts, .. } = self.job(id);
        let state = counts.outcome(row.status.is_cancelled);
        if row.status.state == JobState::Paused || state == JobState::Succeeded {
            row.status.note = None;
        }
        (row.status.counts, row.status.ended_at) = (counts.clone(), Some(now()));
        let entry = Entry::for_work("job.end", row)
            .outcome(state.as_str())
            .details(json!({"counts": counts, "note": row.status.note}));
        self.changes.entries.push(entry);
        self.changes.ended.push(id.clone());
        self.set_state(id, state);
        self.tell_webhooks(id, WebhookEvent::JobEnded);
        if state == JobState::Failed {
            self.tell_webhooks(id, WebhookEvent::JobFailed);
        }
        self.take_attempt(id);
        self.note_cron_job(id);
    }

    /// Commands and output stay out of it, since the receiver is under no grant.
    fn tell_webhooks(&mut self, id: &str, event: WebhookEvent) {
        let OpenJob { row, counts, .. } = &self.work.jobs[id];
        let (spec, status) = (&row.record.spec, &row.status);
        let job = || {
            json!({
                "job_id": id, "state": status.state, "target": names::shorten(&spec.target, 1000), "module": spec.module,
                "owner": row.record.owner.name, "reason": spec.reason, "total": counts.total(), "counts": counts, "note": status.note,
                "queue_id": row.record.step.as_ref().map(|link| &link.queue_id), "cron_id": row.record.firing.as_ref().map(|firing| &firing.cron_id),
            })
        };
        self.changes.deliveries.extend(webhooks::deliveries(self.directory, event, job));
    }
}
