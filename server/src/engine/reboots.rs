//! `reboot` succeeds only when its host is back with another boot id. Its command proves nothing by itself.

use drover_model::Timestamp;
use drover_model::jobs::ExecutionState;
use drover_schema::Reinstruct;

use super::state::{Key, Turn};
use crate::now;

/// Whether a reboot may follow from a command that ended so. Going down kills it, or its keeper.
pub fn may_follow(state: ExecutionState, result: &Reinstruct) -> bool {
    matches!(state, ExecutionState::Succeeded | ExecutionState::Lost)
        || result.exit_code.is_some_and(|code| code > 128)
}

impl Turn<'_> {
    pub fn await_boot(&mut self, key: &Key) {
        let is_cancelled = self.job(&key.0).row.status.is_cancelled;
        let execution = self.execution(key);
        execution.status.awaits_boot = true;
        execution.status.started_at.get_or_insert(now());
        if execution.state == ExecutionState::Pending {
            self.set_execution_state(key, ExecutionState::Running);
        }
        self.changes.executions.insert(key.clone());
        self.confirm_reboot(key);
        if is_cancelled {
            self.recall(key);
        }
    }

    pub fn confirm_reboot(&mut self, key: &Key) {
        let execution = &mut self.work.jobs.get_mut(&key.0).expect("open").executions[key.1 as usize];
        let (status, host) = (&mut execution.status, self.hosts.by_id.get(&execution.host_id));
        let boot_id = host.filter(|host| host.link.is_some()).and_then(|host| host.boot_id());
        if status.awaits_boot && boot_id.is_some_and(|id| Some(id) != status.boot_id.as_ref()) {
            let since = |start: Timestamp| (now().0 - start.0).max(0) as u64;
            (status.exit_code, status.error, status.ended_at) = (Some(0), None, Some(now()));
            (status.awaits_boot, status.duration_ms) = (false, status.started_at.map(since));
            self.finish(key, ExecutionState::Succeeded);
        }
    }

    pub fn check_reboot(&mut self, key: &Key, deadline_ms: i64) {
        let host_id = self.execution(key).host_id.clone();
        if self.now_ms > deadline_ms {
            let is_online = self.hosts.by_id.get(&host_id).is_some_and(|host| host.link.is_some());
            let why = if is_online { "the host has not rebooted" } else { "the host has not come back" };
            self.give_up(key, ExecutionState::TimedOut, why);
        }
    }
}
