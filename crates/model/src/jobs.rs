//! Jobs and their executions.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::names::{self, shorten};
use crate::{Error, Page, Result, Timestamp};

pub const SHELL: &str = "shell";
pub const PING: &str = "ping";
pub const REBOOT: &str = "reboot";
pub const PUT: &str = "put";
pub const GET: &str = "get";
pub const UPDATE: &str = "agent-update";
pub const BUILT_IN: [&str; 6] = [SHELL, PING, REBOOT, PUT, GET, UPDATE];
pub const DEFAULT_TIMEOUT_S: u32 = 3600;
pub const MAX_DURATION_S: u32 = 30 * 24 * 3600;
/// Linux refuses an argument or a variable of 128 KiB.
const MAX_VALUE_BYTES: usize = 100 << 10;
const MAX_PARAMS_BYTES: usize = 1 << 20;
const MAX_PARAMS: usize = 256;

words! {
    pub enum ExecutionState {
        Pending = "pending",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        TimedOut = "timed_out",
        Cancelled = "cancelled",
        Skipped = "skipped",
        Unreachable = "unreachable",
        Lost = "lost",
    }
}

words! {
    pub enum JobState {
        Running = "running",
        AwaitingApproval = "awaiting_approval",
        Paused = "paused",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

words! {
    pub enum Stream {
        Stdout = "stdout",
        Stderr = "stderr",
    }
}

impl ExecutionState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl JobState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

inputs! {
    /// One module call on a target.
    pub struct JobSpec {
        /// Such as `web-1`, `web-* and env=prod` or `*`.
        #[schemars(example = &"*")]
        pub target: String,
        /// `shell`, `ping`, `reboot`, `put`, `get`, `agent-update`, or one that has been published.
        #[schemars(example = &"ping")]
        pub module: String,
        /// `shell` takes `command` or `script`; any other reaches it as `DROVER_PARAM_<NAME>`.
        pub params: Option<BTreeMap<String, String>>,
        /// Counted on each host from the command's start. The default is 3600.
        pub timeout_s: Option<u32>,
        /// How long to wait for a host that is offline at its turn.
        pub deliver_within_s: Option<u32>,
        /// The default is the agent's own user.
        pub run_as: Option<String>,
        /// Batch sizes, such as `1,10%,50%`. The last repeats.
        pub batch: Option<String>,
        /// A pause between batches.
        pub batch_wait_s: Option<u32>,
        /// Such as `2` or `10%`. With batches the default is `0`.
        pub max_failures: Option<String>,
        /// From a variable to the name of the secret that it is to hold.
        pub secrets: Option<BTreeMap<String, String>>,
        /// Why, for the audit log and for approvers.
        pub reason: Option<String>,
    }

    pub struct Retry {
        /// A lost execution may have run, so it is left out unless this is true.
        pub include_lost: Option<bool>,
    }

    pub struct Consent {
        /// The `approval.fingerprint` of the work as you saw it. If that differs now, nothing is approved.
        pub fingerprint: Option<String>,
    }
}

outputs! {
    /// How many executions are in each state. States with none are left out.
    #[schemars(inline)]
    pub struct Counts(#[schemars(with = "BTreeMap<String, u32>")] pub BTreeMap<ExecutionState, u32>);

    /// One module call on the hosts that its target matched when it started.
    pub struct Job {
        pub id: String,
        pub state: JobState,
        /// Null if the job includes hosts that you cannot see.
        pub target: Option<String>,
        pub module: String,
        /// The start of the command or script.
        pub summary: String,
        /// Null in lists.
        pub params: Option<BTreeMap<String, String>>,
        pub timeout_s: u32,
        pub deliver_within_s: Option<u32>,
        pub run_as: Option<String>,
        pub batch: Option<String>,
        pub batch_wait_s: Option<u32>,
        pub max_failures: Option<String>,
        pub secrets: Option<BTreeMap<String, String>>,
        /// Of a published module. More than one while a version is on trial.
        pub module_versions: Vec<String>,
        pub reason: Option<String>,
        pub owner: String,
        /// Why the job paused or stopped.
        pub note: Option<String>,
        pub retry_of: Option<String>,
        /// The queue and step, or the cron and slot, that started it.
        pub queue_id: Option<String>,
        pub step: Option<String>,
        pub cron_id: Option<String>,
        pub scheduled_at: Option<Timestamp>,
        pub approval: Option<Approval>,
        pub created_at: Timestamp,
        pub ended_at: Option<Timestamp>,
        pub total: u32,
        pub counts: Counts,
        /// The first page of executions. Null in lists.
        pub executions: Option<Page<Execution>>,
    }

    pub struct Approval {
        /// The rules that ask for it.
        pub rules: Vec<String>,
        /// A digest of the hosts, module, parameters and options. The approval is for these alone.
        pub fingerprint: String,
        pub approver: Option<String>,
        pub approved_at: Option<Timestamp>,
    }

    /// One job on one host.
    pub struct Execution {
        pub id: String,
        pub job_id: String,
        pub host: String,
        pub host_id: String,
        pub state: ExecutionState,
        pub exit_code: Option<i32>,
        /// Why it has no exit code, or ended as it did.
        pub error: Option<String>,
        /// The user that it ran as.
        pub user: Option<String>,
        /// As text, once it has ended. The output routes give the bytes, also while it runs.
        pub stdout: String,
        pub stderr: String,
        /// From a Windows host: what the bytes are in. Null is UTF-8.
        pub code_page: Option<u16>,
        /// What a module other than `shell` returned, if that is a JSON object or array.
        pub result: Option<serde_json::Value>,
        /// Of a published module.
        pub module_version: Option<String>,
        /// All that the command wrote, kept or not.
        pub stdout_bytes: u64,
        pub stderr_bytes: u64,
        /// Whether bytes in the middle of a stream were dropped.
        pub truncated: bool,
        pub dropped_bytes: u64,
        pub started_at: Option<Timestamp>,
        pub ended_at: Option<Timestamp>,
        pub duration_ms: Option<u64>,
    }

    /// What a job would do.
    pub struct Preview {
        pub total: u32,
        /// In the order in which they would get their turn.
        pub hosts: Vec<String>,
        pub offline: Vec<String>,
        pub batches: Vec<u32>,
        /// The approval rules that would hold it.
        pub approval_rules: Vec<String>,
    }

    /// Bytes that follow one another in one host's stream. Those of a Windows console have been turned into UTF-8.
    pub struct OutputChunk {
        pub host: String,
        pub stream: Stream,
        /// Past the end of the chunk before if the bytes in between were dropped.
        pub offset: u64,
        pub base64: String,
        /// Marks the last chunk, which is empty: the job, or the host that was asked for, has ended.
        pub ended: bool,
    }

    /// The kept bytes of a stream: all of them, or the first and the last.
    pub struct Output {
        pub base64: String,
        pub dropped_bytes: u64,
        /// Where in the kept bytes the dropped ones were.
        pub dropped_at: Option<u64>,
    }
}

impl Counts {
    pub fn of(&self, state: ExecutionState) -> u32 {
        self.0.get(&state).copied().unwrap_or_default()
    }

    pub fn total(&self) -> u32 {
        self.0.values().sum()
    }

    pub fn ended(&self) -> u32 {
        self.total() - self.of(ExecutionState::Pending) - self.of(ExecutionState::Running)
    }

    pub fn shift(&mut self, from: ExecutionState, to: ExecutionState) {
        *self.0.entry(to).or_default() += 1;
        self.0.entry(from).and_modify(|count| *count -= 1);
        self.0.retain(|_, count| *count > 0);
    }

    /// The state of a job all of whose executions have ended.
    pub fn outcome(&self, was_cancelled: bool) -> JobState {
        match self.of(ExecutionState::Succeeded) == self.total() {
            true => JobState::Succeeded,
            false if was_cancelled => JobState::Cancelled,
            false => JobState::Failed,
        }
    }
}

impl FromIterator<ExecutionState> for Counts {
    fn from_iter<I: IntoIterator<Item = ExecutionState>>(states: I) -> Self {
        let mut counts = BTreeMap::new();
        states.into_iter().for_each(|state| *counts.entry(state).or_default() += 1);
        Self(counts)
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.pad(
            &self.0.iter().map(|(state, count)| format!("{count} {state}")).collect::<Vec<_>>().join(", "),
        )
    }
}

/// Marks the place in a stream's text where bytes were dropped.
pub fn gap_marker(dropped_bytes: u64) -> String {
    format!("\n[… {dropped_bytes} bytes dropped …]\n")
}

/// Puts a followed stream together. A stream that is opened again starts over, and this drops the repeats.
#[derive(Default)]
pub struct Follower(BTreeMap<(String, Stream), u64>);

impl Follower {
    /// The bytes of the chunk that are new, after a marker if some were dropped before them.
    pub fn take(&mut self, chunk: &OutputChunk) -> Vec<u8> {
        let bytes = BASE64_STANDARD.decode(&chunk.base64).unwrap_or_default();
        let seen = self.0.entry((chunk.host.clone(), chunk.stream)).or_default();
        let marker = if chunk.offset > *seen { gap_marker(chunk.offset - *seen) } else { String::new() };
        let fresh = bytes.get(seen.saturating_sub(chunk.offset) as usize..).unwrap_or_default();
        *seen = (*seen).max(chunk.offset + bytes.len() as u64);
        [marker.as_bytes(), fresh].concat()
    }
}

impl JobSpec {
    /// Checks all but the target and the batches, which need the fleet.
    pub fn validate(&self) -> Result<()> {
        names::within("timeout_s", self.timeout_s, 1..=MAX_DURATION_S)?;
        names::within("deliver_within_s", self.deliver_within_s, 0..=MAX_DURATION_S)?;
        names::within("batch_wait_s", self.batch_wait_s, 0..=MAX_DURATION_S)?;
        self.run_as.as_deref().map(names::account).transpose()?;
        names::text("the reason", self.reason.as_deref())?;
        for (variable, name) in self.secrets.iter().flatten() {
            names::variable(variable).and(names::identifier("a secret's name", name))?;
        }
        let nothing = BTreeMap::new();
        let params = self.params.as_ref().unwrap_or(&nothing);
        match self.module.as_str() {
            module @ (PING | REBOOT | PUT | GET | UPDATE) if !self.secret_names().is_empty() => {
                return Err(Error::invalid(format!("`{module}` takes no secrets")));
            }
            SHELL => validate_shell(params)?,
            module @ (PING | REBOOT) if !params.is_empty() => {
                return Err(Error::invalid(format!("`{module}` takes no parameters")));
            }
            module @ (PUT | GET) => crate::files::validate(module, params)?,
            UPDATE => crate::releases::validate_update(params)?,
            module => names::module(module)?,
        }
        validate_params(params)
    }

    pub fn secret_names(&self) -> BTreeSet<String> {
        self.secrets.iter().flatten().map(|(_, name)| name.to_lowercase()).collect()
    }

    pub fn summary(&self) -> String {
        let text = self.params.as_ref().and_then(|params| {
            ["command", "script", "path"]
                .iter()
                .chain((self.module == UPDATE).then_some(&"version"))
                .find_map(|name| params.get(*name))
        });
        shorten(text.map_or("", |text| text.trim()), 200)
    }

    pub fn params_bytes(&self) -> usize {
        self.params.iter().flatten().map(|(name, value)| name.len() + value.len()).sum()
    }
}

fn validate_shell(params: &BTreeMap<String, String>) -> Result<()> {
    match (params.get("command"), params.get("script")) {
        (Some(text), None) | (None, Some(text)) if !text.trim().is_empty() => Ok(()),
        _ => Err(Error::invalid("`shell` takes either `command` or `script`, which cannot be empty")),
    }
}

fn validate_params(params: &BTreeMap<String, String>) -> Result<()> {
    if params.len() > MAX_PARAMS || params.values().map(String::len).sum::<usize>() > MAX_PARAMS_BYTES {
        return Err(Error::too_large(format!(
            "a job takes up to {MAX_PARAMS} parameters and {MAX_PARAMS_BYTES} bytes of them"
        )));
    }
    let mut variables = BTreeSet::new();
    for (name, value) in params {
        names::parameter(name)?;
        if !variables.insert(name.to_uppercase()) {
            return Err(Error::invalid(format!(
                "two parameters would both be DROVER_PARAM_{}",
                name.to_uppercase()
            )));
        }
        if value.contains('\0') {
            return Err(Error::invalid(format!(
                "`{name}` holds a NUL character; was it saved as UTF-16 instead of UTF-8?"
            )));
        }
        if name != "script" && value.len() > MAX_VALUE_BYTES {
            return Err(Error::too_large(format!(
                "`{name}` is longer than {MAX_VALUE_BYTES} bytes; only `script` may be"
            )));
        }
    }
    Ok(())
}

operations! {
    /// Starts a job.
    CreateJob "createJob" Post "/jobs" "job.create" {
        pub input: JobSpec,
        /// Hold the reply until the job ends, for at most this many seconds (up to 3600).
        pub wait: Option<u32>,
        /// A repeat of the request with the same key returns the first job and starts nothing.
        pub idempotency_key: Option<String>,
    } -> Job;

    /// A dry run: checks a job and shows its hosts and batches. Nothing runs.
    PreviewJob "previewJob" Post "/job-preview" "job.preview" { pub input: JobSpec } -> Preview;

    /// Lists jobs, newest first.
    ListJobs "jobs" Get "/jobs" "job.list" {
        pub state: Option<JobState>,
        pub owner: Option<String>,
        /// Only jobs that include the host of this name.
        pub host: Option<String>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Job>;

    /// Shows a job.
    GetJob "job" Get "/jobs/{id}" "job.read" {
        pub id: String,
        /// Hold the reply until the job ends, for at most this many seconds (up to 3600).
        pub wait: Option<u32>,
        /// Leave out the parameters and executions.
        pub brief: Option<bool>,
    } -> Job;

    /// Lists a job's executions, by host name. A page with much output ends early.
    ListExecutions "executions" Get "/jobs/{id}/executions" "execution.list" {
        pub id: String,
        pub state: Option<ExecutionState>,
        /// Leave out the output.
        pub brief: Option<bool>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Execution>;

    /// Gives an execution's output as the command wrote it, also while it runs.
    GetOutput "executionOutput" Get "/jobs/{id}/executions/{host}/{stream}" "output.download" {
        pub id: String,
        pub host: String,
        pub stream: Stream,
    } -> Output;

    /// Streams a job's output from its start, and goes on until the job ends.
    FollowOutput "output" Get "/jobs/{id}/output" "output.follow" { pub id: String, pub host: Option<String> } -> OutputChunk;

    /// Ends a job's running commands, and starts no more.
    CancelJob "cancelJob" Post "/jobs/{id}/cancel" "job.cancel" { pub id: String, pub wait: Option<u32> } -> Job;

    /// Sends a job to no more hosts until it is resumed. Running commands go on.
    PauseJob "pauseJob" Post "/jobs/{id}/pause" "job.pause" { pub id: String } -> Job;

    /// Lets a paused job go on.
    ResumeJob "resumeJob" Post "/jobs/{id}/resume" "job.resume" { pub id: String, pub wait: Option<u32> } -> Job;

    /// Starts a new job, like an ended one, on the hosts where that did not succeed.
    RetryJob "retryJob" Post "/jobs/{id}/retry" "job.retry" {
        pub id: String,
        pub input: Option<Retry>,
        pub wait: Option<u32>,
        pub idempotency_key: Option<String>,
    } -> Job;

    /// Approves someone else's job, which then starts.
    ApproveJob "approveJob" Post "/jobs/{id}/approve" "job.approve" {
        pub id: String,
        pub input: Option<Consent>,
        pub wait: Option<u32>,
    } -> Job;

    /// Rejects a job that awaits approval. It ends cancelled.
    RejectJob "rejectJob" Post "/jobs/{id}/reject" "job.reject" { pub id: String } -> Job;
}
