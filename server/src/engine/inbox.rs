//! The engine's loop, and what it does with each message.

use std::convert::Infallible;
use std::time::Duration;

use drover_schema::Instruct;
use drover_store::Result;
use drover_store::executions::ExecutionRow;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::state::State;
use super::{Message, Report, Request};
use crate::storage::NO_ROOM;

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const OVERTAKING_TIME: Duration = Duration::from_millis(250);
/// A result with more must not use up the disk's reserve.
const SHORT_OUTPUT_BYTES: usize = 16 << 10;
const MAX_MESSAGES_PER_TURN: usize = 1024;
const MAX_OUTPUT_BYTES_PER_TURN: u64 = 32 << 20;

pub struct Inbox {
    queue: mpsc::Receiver<Message>,
    /// It came during a commit, and could not be taken before that ended.
    held: Option<Message>,
    /// For the turn that is being decided.
    taken: usize,
}

impl Inbox {
    pub fn new(queue: mpsc::Receiver<Message>) -> Self {
        Self { queue, held: None, taken: 0 }
    }

    pub async fn next_by(&mut self, deadline: Instant) -> Option<Message> {
        match self.held.take() {
            None => timeout_at(deadline, self.queue.recv()).await.ok().flatten(),
            held => held,
        }
    }

    fn next_now(&mut self) -> Option<Message> {
        self.held.take().or_else(|| self.queue.try_recv().ok())
    }
}

impl State {
    /// Runs until the database fails. By then, all who waited on the failed turn have been told.
    pub async fn run(&mut self, inbox: &mut Inbox) -> Result<Infallible> {
        let mut next_sweep = Instant::now();
        inbox.taken = 0;
        loop {
            let cron_due_in_ms =
                self.app.crons.read().first_due().map(|(at, _)| (at.0 - crate::now().0).max(0));
            let cron_due = cron_due_in_ms.map(|ms| Instant::now() + Duration::from_millis(ms as u64));
            let mut first = match inbox.taken {
                0 => inbox.next_by(cron_due.map_or(next_sweep, |due| due.min(next_sweep))).await,
                _ => None,
            };
            self.work.lacks_room = self.app.store.lacks_room();
            let mut outcome = Ok(());
            while outcome.is_ok()
                && self.has_room(inbox)
                && let Some(message) = first.take().or_else(|| inbox.next_now())
            {
                outcome = self.take(message).await;
                inbox.taken += 1;
            }
            inbox.taken = 0;
            if Instant::now() >= next_sweep {
                let began = Instant::now();
                self.decide(|turn| turn.sweep());
                let is_idle = self.work.jobs.is_empty() && self.work.queues.is_empty();
                // It goes through all open executions, and gets at most a twentieth of the time if they are many.
                let pause = if is_idle { 4 * SWEEP_INTERVAL } else { 20 * began.elapsed() };
                next_sweep = Instant::now() + pause.clamp(SWEEP_INTERVAL, 4 * SWEEP_INTERVAL);
            }
            self.decide(|turn| {
                turn.advance_work();
                turn.fire_due_crons();
                turn.advance_work();
                turn.plan_cron_sets();
            });
            self.commit(outcome, inbox).await?;
        }
    }

    fn has_room(&self, inbox: &Inbox) -> bool {
        inbox.taken < MAX_MESSAGES_PER_TURN && self.changes.output_bytes < MAX_OUTPUT_BYTES_PER_TURN
    }

    /// Begins the next turn while this one is committed, for as long as the messages allow that.
    pub async fn take_results_during<T>(&mut self, commit: impl Future<Output = T>, inbox: &mut Inbox) -> T {
        let (mut commit, began) = (std::pin::pin!(commit), Instant::now());
        loop {
            tokio::select! {
                biased;
                outcome = &mut commit => return outcome,
                Some(message) = inbox.queue.recv(), if inbox.held.is_none() && self.has_room(inbox) => {
                    // Deciding runs the ready clock, which a stalled database must not do.
                    if began.elapsed() < OVERTAKING_TIME && self.can_overtake(&message) {
                        self.take(message).await.expect("it reads nothing from the database");
                        inbox.taken += 1;
                    } else {
                        inbox.held = Some(message);
                    }
                }
            }
        }
    }

    /// Whether it needs nothing from the database, and touches nothing that leaves memory with the commit.
    fn can_overtake(&self, message: &Message) -> bool {
        match message {
            Message::Report(_, Report::Journalled(_)) => true,
            Message::Report(_, Report::Result(result, _)) => ExecutionRow::parse_id(result.execution_id())
                .and_then(|(job_id, _)| self.work.jobs.get(job_id))
                .is_some_and(|job| !job.row.status.state.is_final()),
            _ => false,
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
