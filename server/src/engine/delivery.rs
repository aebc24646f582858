//! An execution's life: whether and when it is sent, and the state in which it ends.

use std::collections::HashMap;

use drover_model::access::Permission;
use drover_model::jobs::{DEFAULT_TIMEOUT_S, ExecutionState, JobState, REBOOT};
use drover_model::modules::{Judgement, both_errors};
use drover_model::names::shorten;
use drover_model::rights::{Rule, Work};
use drover_model::system::{Event, EventKind};
use drover_schema::{Captured, Ending, Instruct, Progress, Reinstruct, StoredStream};
use drover_store::executions::{ExecutionRow, StreamSizes};

use super::state::{Key, OpenJob, Turn};
use crate::audit::describe_end;
use crate::events::Notice;
use crate::keys::sha256;
use crate::now;

/// How long a host may be away before work that has no time for delivery gives it up.
pub const AWAY_MS: i64 = 15_000;
/// How long past its timeout an execution stays open. The agent needs up to 10 s to end a command.
const GRACE_MS: i64 = 20_000;

impl OpenJob {
    fn timeout_ms(&self) -> i64 {
        i64::from(self.row.record.spec.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S)) * 1000
    }
}

impl Turn<'_> {
    pub fn execution(&mut self, (id, position): &Key) -> &mut ExecutionRow {
        &mut self.job(id).executions[*position as usize]
    }

    /// Sends, holds or gives up an execution that has certainly not run. Leaves any other alone.
    pub fn tend(&mut self, key: &Key) {
        use ExecutionState::{Cancelled, Skipped, Unreachable};
        let job = self.work.jobs.get_mut(&key.0).expect("open");
        let (execution, spec, status) =
            (&job.executions[key.1 as usize], &job.row.record.spec, &job.row.status);
        if execution.state.is_final() || execution.status.sent_ms.is_some() {
            return;
        }
        if status.is_cancelled {
            return self.give_up(key, Cancelled, "cancelled before it was sent");
        }
        if job.is_stopped {
            return self.give_up(key, Skipped, "too many other hosts failed");
        }
        if status.state != JobState::Running {
            return;
        }
        let Some(host) = self.hosts.by_id.get(&execution.host_id).filter(|host| !host.record.revoked) else {
            return self.give_up(key, Unreachable, "the host has been revoked or removed");
        };
        let left_ms = match spec.deliver_within_s.filter(|seconds| *seconds > 0) {
            Some(seconds) => status.turn_ms + i64::from(seconds) * 1000 - self.now_ms,
            None => host.contact.away_since_ms.map_or(AWAY_MS, |since| since + AWAY_MS - self.now_ms),
        };
        if left_ms <= 0 {
            let is_held = self.work.lacks_room && host.link.is_some();
            return self.give_up(
                key,
                Unreachable,
                if is_held { crate::storage::NO_ROOM } else { "the host is offline" },
            );
        }
        let Some(link) = host.link.as_ref().filter(|_| !self.work.lacks_room) else { return };

        job.rights.take_if(|(version, _)| *version != self.directory.version);
        let (_, rights) = job
            .rights
            .get_or_insert_with(|| (self.directory.version, self.directory.rights_of(&job.row.record.owner)));
        if !rights.may(
            Permission::Run,
            Work {
                host: host.candidate(),
                kind: job.row.record.kind(),
                run_as: execution.status.user.as_deref(),
                secrets: &spec.secret_names(),
            },
        ) {
            return self.give_up(key, Skipped, "the job's owner may no longer run this here");
        }
        let approved = status.approval.as_ref().map_or(&[][..], |approval| &approval.rules);
        let hosts = || {
            job.executions.iter().filter_map(|other| Some(self.hosts.by_id.get(&other.host_id)?.candidate()))
        };
        let as_of = (self.directory.version, self.hosts.generation);
        job.held_by.take_if(|(known, _)| *known != as_of);
        let (_, held_by) = job.held_by.get_or_insert((as_of, HashMap::new()));
        if let Some(Rule { rule, .. }) = self.directory.rules.iter().find(|rule| {
            !approved.contains(&rule.rule.name)
                && rule.covers(&spec.module, host.candidate())
                && *held_by.entry(rule.rule.name.clone()).or_insert_with(|| rule.holds(&spec.module, hosts()))
        }) {
            return self.give_up(
                key,
                Skipped,
                &format!("the approval rule `{}` has come to cover this", rule.name),
            );
        }
        let instruct = Instruct {
            instruct: Some(spec.module.clone()),
            id: Some(execution.id()),
            param: Some((*job.row.params).clone()),
            job_id: Some(key.0.to_string()),
            timeout_ms: Some(job.timeout_ms()),
            run_as: execution.status.user.clone(),
            deadline_ms: Some(link.agent_clock_ms().saturating_add(left_ms)),
            variables: job.row.record.step.as_ref().and_then(|link| {
                Some(self.work.queues.get(&*link.queue_id)?.variables(link.slot, &execution.host_id))
            }),
            slot: job.row.record.firing.as_ref().map(|firing| super::crons::slot(self.crons, firing)),
            ..Instruct::default()
        };
        let stock = &self.directory.stock;
        let instruct = match stock.equip(
            self.keys,
            spec,
            stock.version(&spec.module, execution.status.module_version.as_ref()),
            host,
            instruct,
        ) {
            Ok(instruct) => instruct,
            Err(error) => return self.give_up(key, ExecutionState::Failed, &format!("not started: {error}")),
        };
        let boot_id = host.boot_id().filter(|_| spec.module == REBOOT).cloned();
        if spec.module == REBOOT && boot_id.is_none() {
            return self.give_up(
                key,
                Skipped,
                "the host reports no boot id, so a reboot could not be confirmed",
            );
        }
        let code_page = stock.code_page(&spec.module, host);
        self.execution(key).status.code_page = code_page;
        self.execution(key).status.boot_id = boot_id;
        self.execution(key).status.sent_ms = Some(self.now_ms);
        self.changes.executions.insert(key.clone());
        self.instruct(key, instruct);
    }

    fn instruct(&mut self, key: &Key, instruct: Instruct) {
        let host_id = self.execution(key).host_id.clone();
        self.configure(&host_id);
        if let Some(link) = self.hosts.by_id.get(&host_id).and_then(|host| host.link.as_ref()) {
            self.changes
                .instructs
                .entry(host_id)
                .or_insert_with(|| (link.link.clone(), Vec::with_capacity(1)))
                .1
                .push(instruct);
        }
    }

    /// Asks the host to end an execution that was sent. If it is offline, it is asked when it returns.
    pub fn recall(&mut self, key: &Key) {
        let execution = self.execution(key);
        if execution.state.is_final() || execution.status.sent_ms.is_none() {
            return;
        }
        if execution.status.awaits_boot {
            return self.give_up(
                key,
                ExecutionState::Cancelled,
                "no longer waiting; the host may still reboot",
            );
        }
        let (id, host_id) = (Some(execution.id()), execution.host_id.clone());
        // Cancels travel first, so one that is still waiting for this turn's commit is taken back instead.
        let unsent = self.changes.instructs.get_mut(&host_id).map(|(_, instructs)| instructs);
        if unsent.is_some_and(|unsent| {
            unsent.extract_if(.., |instruct| instruct.id == id && instruct.cancel.is_none()).count() > 0
        }) {
            return self.unsend(key);
        }
        self.instruct(key, Instruct { id, cancel: Some(true), ..Instruct::default() });
    }

    /// For an execution that was marked as sent and certainly did not run.
    pub fn unsend(&mut self, key: &Key) {
        self.execution(key).status.sent_ms = None;
        self.changes.executions.insert(key.clone());
    }

    /// Declares lost what should have been answered by now. `is_busy`: other commands run on its host.
    pub fn check_overdue(&mut self, key: &Key, last_news_ms: i64, is_busy: bool) {
        let timeout_ms = self.job(&key.0).timeout_ms();
        let ExecutionRow { host_id, state, status, .. } = &self.work.jobs[&key.0].executions[key.1 as usize];
        let Some(sent_ms) = status.sent_ms.filter(|_| !state.is_final()) else { return };
        if status.awaits_boot {
            return self.check_reboot(key, sent_ms + timeout_ms);
        }
        let is_overdue = |since_ms: i64| self.now_ms > since_ms + timeout_ms + GRACE_MS;
        let is_lost = match self.hosts.by_id.get(host_id).and_then(|host| host.contact.away_since_ms) {
            Some(away_since_ms) => is_overdue(sent_ms) && self.now_ms >= away_since_ms + AWAY_MS,
            // On a host that is working through its queue, a command's time has not begun.
            None if *state == ExecutionState::Pending => !is_busy && is_overdue(sent_ms.max(last_news_ms)),
            None => is_overdue(sent_ms) && self.now_ms > last_news_ms + GRACE_MS,
        };
        if is_lost && !self.work.processing.contains_key(key) {
            self.give_up(
                key,
                ExecutionState::Lost,
                "the host did not answer in time; the command may have run",
            );
        }
    }

    /// The execution that `id` names, if it was sent to this host.
    pub fn sent_to(&mut self, host_id: &str, id: &str) -> Option<Key> {
        let (job_id, position) = ExecutionRow::parse_id(id)?;
        let (job_id, job) = self.work.jobs.get_key_value(job_id)?;
        let execution = job.executions.get(position as usize)?;
        if let Some(work) = self.work.by_host.get_mut(host_id) {
            work.last_news_ms = self.now_ms;
        }
        (execution.host_id == host_id && execution.status.sent_ms.is_some())
            .then(|| (job_id.clone(), position))
    }

    pub fn take_journalled(&mut self, host_id: &str, ids: &[String]) {
        for id in ids {
            if let (Some(key), Some(work)) = (self.sent_to(host_id, id), self.work.by_host.get_mut(host_id))
                && work.open.contains(&key)
            {
                work.journalled.insert(key);
            }
        }
    }

    pub fn take_progress(&mut self, host_id: &str, reports: Vec<Progress>) {
        for Progress { id, age_ms, output_bytes, journal_seq, .. } in reports {
            self.note_journal(host_id, journal_seq);
            let Some(key) = self.sent_to(host_id, &id) else { continue };
            let now_ms = self.now_ms;
            let execution = self.execution(&key);
            if execution.state == ExecutionState::Pending {
                execution.status.started_at = Some(ago(age_ms));
                execution.status.sent_ms = execution.status.sent_ms.max(Some(now_ms - age_ms.max(0)));
                self.set_execution_state(&key, ExecutionState::Running);
            }
            if output_bytes > 0 {
                self.announce(&key, EventKind::Output);
            }
        }
    }

    /// `stored` describes the streams, if they are in the database already.
    pub fn take_result(
        &mut self,
        host_id: &str,
        result: Reinstruct,
        stored: Option<Vec<StoredStream>>,
        Judgement { records, failure }: Judgement,
    ) {
        self.note_journal(host_id, result.journal_seq.unwrap_or_default());
        let Some(key) = self.sent_to(host_id, result.execution_id()) else {
            return tracing::debug!(
                "no open execution {} is waiting for this host's result",
                result.execution_id()
            );
        };
        let state = match (result.ending.unwrap_or(Ending::LOST), result.exit_code) {
            (Ending::EXITED, Some(0)) if failure.is_none() => ExecutionState::Succeeded,
            (Ending::EXITED | Ending::NOT_STARTED, _) => ExecutionState::Failed,
            (Ending::TIMED_OUT, _) => ExecutionState::TimedOut,
            (Ending::CANCELLED, _) => ExecutionState::Cancelled,
            (Ending::EXPIRED, _) => ExecutionState::Unreachable,
            (Ending::SKIPPED, _) => ExecutionState::Skipped,
            _ => ExecutionState::Lost,
        };
        let execution = self.execution(&key);
        if execution.state.is_final()
            && (execution.state != ExecutionState::Lost || state == ExecutionState::Lost)
        {
            return;
        }
        if execution.status.boot_id.is_some() && super::reboots::may_follow(state, &result) {
            return self.await_boot(&key);
        }
        let Reinstruct { stdout, stderr, memo, exit_code, error, user, costtime, age_ms, .. } = result;
        let error = both_errors(error, failure);
        let memo = memo.filter(|memo| !memo.is_empty()).map(|memo| Captured {
            total: memo.len() as i64,
            head: memo.into(),
            tail: Vec::new(),
        });
        for (stream, captured) in [stdout.or(memo), stderr].into_iter().enumerate() {
            let Captured { head, tail, total } = captured.unwrap_or_default();
            let (head_bytes, tail_bytes) = (head.len() as u64, tail.len() as u64);
            execution.status.streams[stream] = StreamSizes {
                head: head_bytes,
                tail: tail_bytes,
                total: (total.max(0) as u64).max(head_bytes + tail_bytes),
            };
            execution.output[stream] = [head, tail].concat();
        }
        for (sizes, stored) in execution.status.streams.iter_mut().zip(stored.iter().flatten()) {
            let (head, tail) = (stored.head as u64, stored.tail as u64);
            *sizes = StreamSizes { head, tail, total: (stored.total.max(0) as u64).max(head + tail) };
        }
        let has_run = user.is_some() || exit_code.is_some();
        let (status, ended_at) = (&mut execution.status, ago(age_ms.unwrap_or_default()));
        (status.exit_code, status.error, status.ended_at) =
            (exit_code, error.map(|error| shorten(&error, 4000)), Some(ended_at));
        status.user = user.map(|user| shorten(&user, 256)).or(status.user.take());
        // Thrift fills in a missing `costtime` with 0, also for what never ran.
        status.duration_ms = costtime.filter(|_| has_run).map(|ms| ms.max(0) as u64);
        status.started_at = status
            .started_at
            .or(status.duration_ms.map(|ms| drover_model::Timestamp(ended_at.0 - ms as i64)));
        self.changes.output_bytes +=
            self.execution(&key).output.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
        self.keep_records(&key, ended_at, records);
        super::steps::keep_excerpt(self.job(&key.0), key.1);
        self.finish_with(&key, state, stored.unwrap_or_default());
    }

    pub fn give_up(&mut self, key: &Key, state: ExecutionState, why: &str) {
        let status = &mut self.execution(key).status;
        (status.error, status.ended_at) = (Some(why.into()), Some(now()));
        self.finish(key, state);
    }

    pub fn finish(&mut self, key: &Key, state: ExecutionState) {
        self.finish_with(key, state, Vec::new());
    }

    fn finish_with(&mut self, key: &Key, state: ExecutionState, stored: Vec<StoredStream>) {
        self.set_execution_state(key, state);
        self.work.processing.remove(key);
        let OpenJob { row, executions, counts, .. } = self.work.jobs.get_mut(&key.0).expect("open");
        let ExecutionRow { status, output, .. } = &mut executions[key.1 as usize];
        if row.status.state.is_final() {
            (row.status.counts, row.status.note) =
                (counts.clone(), Some("a result arrived after the job had ended".into()));
            self.changes.jobs.insert(key.0.clone());
            self.changes.revised.insert(key.0.clone());
        }
        let digests = [0, 1].map(|stream| {
            stored.get(stream).map_or_else(|| sha256(&output[stream]), |stored| stored.sha256.clone())
        });
        let has_output = status.streams.iter().any(|sizes| sizes.total > 0);
        status.output_digest =
            has_output.then(|| digests.iter().flat_map(|digest| digest.chars().take(16)).collect());
        let execution = &executions[key.1 as usize];
        self.changes.entries.push(describe_end(row, execution, digests));
        self.changes.to_advance.insert(key.0.clone());
        if let Some(work) = self.work.by_host.get_mut(&execution.host_id) {
            work.open.remove(key);
            work.journalled.remove(key);
        }
    }

    pub fn set_execution_state(&mut self, key: &Key, state: ExecutionState) {
        let before = std::mem::replace(&mut self.execution(key).state, state);
        self.job(&key.0).counts.shift(before, state);
        self.changes.executions.insert(key.clone());
        self.announce(key, EventKind::Execution);
    }

    fn announce(&mut self, key: &Key, kind: EventKind) {
        let ExecutionRow { job_id, host, host_id, state, .. } = self.execution(key);
        let event = Event {
            kind,
            job_id: Some(job_id.clone()),
            host: Some(host.clone()),
            state: Some(state.to_string()),
            ..Event::default()
        };
        let notice = Notice::new(event, vec![host_id.clone()]);
        self.changes.notices.push(notice);
    }
}

/// Hosts give ages rather than times, so that a wrong clock on one does not enter the record.
fn ago(age_ms: i64) -> drover_model::Timestamp {
    drover_model::Timestamp(now().0.saturating_sub(age_ms.max(0)).max(0))
}
