//! Many hosts, jobs or executions in one answer.

use crate::Timestamp;
use crate::jobs::ExecutionState;

/// How many groups come with their output, and how much of each stream's end.
pub const GROUPS_WITH_OUTPUT: usize = 50;
pub const GROUP_OUTPUT_BYTES: usize = 32 << 10;

outputs! {
    /// The hosts that a target matches.
    pub struct HostIndex {
        /// In the order of `/hosts`, whose `cursor` may be any of these in lower case.
        pub names: Vec<String>,
        pub total: u32,
        /// Of those: how many are offline and not revoked, how many are revoked, and which have a conflict.
        pub offline: u32,
        pub revoked: u32,
        pub conflicts: Vec<String>,
        /// Up to 1,000 labels and facts that they have, written as in a target.
        pub terms: Vec<String>,
    }

    pub struct Activity {
        /// Oldest first. The last is the present one.
        pub hours: Vec<ActivityHour>,
    }

    /// The jobs that were started in one hour, by how they stand now.
    pub struct ActivityHour {
        pub start: Timestamp,
        pub succeeded: u32,
        pub failed: u32,
        pub cancelled: u32,
        pub open: u32,
    }

    pub struct Outcomes {
        /// What has failed comes first, and what has not ended last; then the largest first.
        pub groups: Vec<OutcomeGroup>,
    }

    /// Hosts on which a job stands alike: the same state, exit code, error and output.
    pub struct OutcomeGroup {
        pub state: ExecutionState,
        pub exit_code: Option<i32>,
        pub error: Option<String>,
        pub hosts: Vec<String>,
        /// The longest that it took on one of them.
        pub duration_ms: Option<u64>,
        /// Whether you may read their output.
        pub readable: bool,
        /// The last 32 KiB of each. Null if you may not read it, and after the first 50 groups, the largest excepted.
        pub stdout: Option<String>,
        pub stderr: Option<String>,
        /// Whether there is more than these hold.
        pub truncated: bool,
    }
}

impl Outcomes {
    /// The group that the others are odd beside: of those that ran to an exit code, the first of the largest.
    pub fn usual(&self) -> Option<usize> {
        let ran = self.groups.iter().enumerate().rev().filter(|(_, group)| group.exit_code.is_some());
        ran.max_by_key(|(_, group)| (group.hosts.len(), group.state == ExecutionState::Succeeded))
            .map(|(at, _)| at)
    }
}

operations! {
    /// Names all the hosts that a target matches, and what they could be told apart by.
    GetHostIndex "hostIndex" Get "/host-index" "host.index" {
        pub target: Option<String>,
        /// Only those that a job would go to, which leaves out a revoked host unless the target names it.
        pub runnable: Option<bool>,
        /// Leave out the names and the terms.
        pub brief: Option<bool>,
    } -> HostIndex;

    /// Counts the jobs of each of the last 24 hours, among those that you can see.
    GetActivity "activity" Get "/activity" "job.activity" {} -> Activity;

    /// Groups a job's hosts by identical results.
    GetOutcomes "outcomes" Get "/jobs/{id}/outcomes" "job.outcomes" { pub id: String } -> Outcomes;
}
