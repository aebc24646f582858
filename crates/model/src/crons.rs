//! Crons, their runs, and the crontabs that hosts already have.

use crate::jobs::{Approval, BUILT_IN, Consent, JobSpec, SHELL};
use crate::queues::QueueSpec;
use crate::schedule::Schedule;
use crate::target::Target;
use crate::timetable::{Timetable, splay_delay_ms};
use crate::{Error, Page, Result, Timestamp, names};

pub const DEFAULT_LATENESS_S: u32 = 60;
const MAX_DELAY_S: u32 = 7 * 24 * 3600;
/// All of a host's crons travel in one message.
const MAX_AGENT_PARAMS_BYTES: usize = 128 << 10;

words! {
    /// Who fires a cron. In `agent` mode each host does, with or without a scheduler.
    pub enum CronMode {
        Scheduler = "scheduler",
        Agent = "agent",
    }
}

words! {
    /// What becomes of a slot while the run before has not ended.
    pub enum Overlap {
        Skip = "skip",
        Queue = "queue",
        Allow = "allow",
    }
}

words! {
    pub enum CronState {
        Active = "active",
        Paused = "paused",
        AwaitingApproval = "awaiting_approval",
    }
}

words! {
    /// `running` also covers a run that is paused or awaits approval.
    pub enum RunState {
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
        Skipped = "skipped",
        Missed = "missed",
    }
}

inputs! {
    /// A rule that starts a job or a queue.
    pub struct CronSpec {
        /// Unique. The default is made from its id.
        pub name: Option<String>,
        /// Five crontab fields, six with the seconds first, or a word such as `@daily`.
        #[schemars(example = &"30 2 * * *")]
        pub rule: String,
        /// An IANA zone. The default is UTC.
        pub zone: Option<String>,
        pub mode: Option<CronMode>,
        /// Give either this or `queue`.
        pub job: Option<JobSpec>,
        /// In scheduler mode only.
        pub queue: Option<QueueSpec>,
        pub overlap: Option<Overlap>,
        /// A slot that cannot start within this time, and before the next, is missed. The default is 60.
        pub lateness_s: Option<u32>,
        /// Run slots that would be missed, one after another.
        pub catch_up: Option<bool>,
        /// Start each run a fixed time after its slot, somewhere within this.
        pub splay_s: Option<u32>,
        pub paused: Option<bool>,
    }

    /// What is left out stays. Any change but one of `paused` alone makes you the owner.
    pub struct CronChange {
        pub name: Option<String>,
        pub rule: Option<String>,
        pub zone: Option<String>,
        pub mode: Option<CronMode>,
        /// Replaces the job or queue.
        pub job: Option<JobSpec>,
        /// Replaces the job or queue.
        pub queue: Option<QueueSpec>,
        pub overlap: Option<Overlap>,
        pub lateness_s: Option<u32>,
        pub catch_up: Option<bool>,
        pub splay_s: Option<u32>,
        pub paused: Option<bool>,
        /// Change nothing unless the cron is still at this version.
        pub version: Option<u32>,
    }

    pub struct CronImport {
        /// The hosts that the crons are for.
        pub target: String,
        /// A crontab. Without it, the hosts' own are read.
        pub text: Option<String>,
        /// `text` has a column for the user, as /etc/crontab does.
        pub system: Option<bool>,
        /// Whose crontab `text` is. The default is the agent's own user.
        pub run_as: Option<String>,
        /// For lines under no `CRON_TZ`. The default is each host's own zone.
        pub zone: Option<String>,
        /// The default is `agent`.
        pub mode: Option<CronMode>,
    }
}

outputs! {
    pub struct Cron {
        pub id: String,
        pub name: String,
        pub state: CronState,
        /// Rises with each change.
        pub version: u32,
        pub rule: String,
        pub zone: String,
        pub mode: CronMode,
        pub job: Option<JobSpec>,
        pub queue: Option<QueueSpec>,
        /// The module whose Tasker it fires, in place of a job or queue.
        pub tasker: Option<String>,
        pub overlap: Overlap,
        pub lateness_s: u32,
        pub catch_up: bool,
        pub splay_s: u32,
        pub paused: bool,
        /// Whose rights it runs with.
        pub owner: String,
        pub approval: Option<Approval>,
        /// The hosts that its approval is for. Null in lists.
        pub hosts_approved: Option<Vec<String>>,
        pub created_at: Timestamp,
        pub updated_at: Timestamp,
        /// The next slot.
        pub next_at: Option<Timestamp>,
        pub last_run: Option<CronRun>,
        /// Its last run that ended failed; in agent mode, on any host.
        pub failing: bool,
        /// Its last slot was missed, or a host has not reported on one.
        pub overdue: bool,
        /// In agent mode: how many hosts should have it, and how many of them have this version.
        pub hosts_assigned: Option<u32>,
        pub hosts_current: Option<u32>,
    }

    /// What became of one slot; in agent mode, on one host.
    pub struct CronRun {
        pub scheduled_at: Timestamp,
        pub state: RunState,
        /// In agent mode.
        pub host: Option<String>,
        pub job_id: Option<String>,
        pub queue_id: Option<String>,
        /// The cron's version.
        pub version: u32,
        /// A person or a program asked for it.
        pub manual: bool,
        pub duration_ms: Option<u64>,
        /// Why it did not run.
        pub note: Option<String>,
    }

    /// How a cron stands on one host.
    pub struct CronHost {
        pub host: String,
        pub host_id: String,
        /// In agent mode: whether the host should have it, and the version that it last said it has.
        pub assigned: bool,
        pub version: Option<u32>,
        /// Whether the host has what it should. Always true in scheduler mode, once the host has let go of it.
        pub current: bool,
        /// Why a host that matches is not assigned.
        pub note: Option<String>,
        pub last_run: Option<CronRun>,
        pub next_at: Option<Timestamp>,
        /// Of the latest runs here, oldest first.
        pub durations_ms: Vec<u64>,
        pub failing: bool,
        pub overdue: bool,
    }

    pub struct Firings {
        pub items: Vec<Timestamp>,
        /// The rule, in English.
        pub words: String,
    }

    pub struct Crontabs {
        pub items: Vec<Crontab>,
        /// Of a Windows host.
        #[serde(default)]
        pub tasks: Vec<ScheduledTask>,
    }

    /// A job of Windows's Task Scheduler. Drover only lists these.
    pub struct ScheduledTask {
        pub name: String,
        pub enabled: bool,
        pub user: Option<String>,
        pub triggers: Vec<String>,
        pub actions: Vec<String>,
        /// Why it could not be read.
        pub error: Option<String>,
    }

    /// A file of the host's own cron daemon.
    pub struct Crontab {
        pub path: String,
        /// Null for a system crontab, whose lines name their user.
        pub user: Option<String>,
        pub text: String,
        /// Why it could not be read.
        pub error: Option<String>,
    }

    pub struct Imported {
        /// New and paused.
        pub created: Vec<Cron>,
        /// From an earlier import, now with more hosts.
        pub extended: Vec<Cron>,
        /// From an earlier import, and left alone.
        pub unchanged: Vec<Cron>,
        pub rejected: Vec<RejectedLine>,
    }

    /// A line, a file or a host that an import could not take.
    pub struct RejectedLine {
        pub host: Option<String>,
        pub path: Option<String>,
        pub line: Option<u32>,
        pub why: String,
    }
}

impl CronSpec {
    pub fn is_on_agents(&self) -> bool {
        self.mode == Some(CronMode::Agent)
    }

    /// `host_id` is empty for the scheduler's own.
    pub fn timetable(&self, cron_id: &str, host_id: &str) -> Result<Timetable> {
        Ok(Timetable {
            schedule: Schedule::new(&self.rule, self.zone.as_deref())?,
            overlap: self.overlap.unwrap_or_default(),
            lateness_ms: i64::from(self.lateness_s.unwrap_or(DEFAULT_LATENESS_S)) * 1000,
            catches_up: self.catch_up.unwrap_or_default(),
            delay_ms: splay_delay_ms(self.splay_s.unwrap_or_default(), cron_id, host_id),
        })
    }

    /// Checks all but the job or queue itself.
    pub fn validate(&self) -> Result<()> {
        self.name.as_deref().map(|name| names::identifier("a cron's name", name)).transpose()?;
        let schedule = Schedule::new(&self.rule, self.zone.as_deref())?;
        names::within("lateness_s", self.lateness_s, 1..=MAX_DELAY_S)?;
        names::within("splay_s", self.splay_s, 0..=MAX_DELAY_S)?;
        let problem = match (&self.job, &self.queue, self.is_on_agents()) {
            (Some(_), Some(_), _) | (None, None, _) => "a cron takes either `job` or `queue`",
            (_, _, false) if schedule.is_at_boot() => "`@reboot` works in agent mode only",
            (_, _, false) => return Ok(()),
            (Some(job), _, _) => return validate_on_agents(job),
            _ => "a queue needs the scheduler, so its cron cannot be in agent mode",
        };
        Err(Error::invalid(problem))
    }

    pub fn changed(&self, change: CronChange) -> Self {
        let old = self.clone();
        let is_replaced = change.job.is_some() || change.queue.is_some();
        let (job, queue) = if is_replaced { (change.job, change.queue) } else { (old.job, old.queue) };
        Self {
            name: change.name.or(old.name),
            rule: change.rule.unwrap_or(old.rule),
            zone: change.zone.or(old.zone),
            mode: change.mode.or(old.mode),
            job,
            queue,
            overlap: change.overlap.or(old.overlap),
            lateness_s: change.lateness_s.or(old.lateness_s),
            catch_up: change.catch_up.or(old.catch_up),
            splay_s: change.splay_s.or(old.splay_s),
            paused: change.paused.or(old.paused),
        }
    }
}

fn validate_on_agents(job: &JobSpec) -> Result<()> {
    let needs_scheduler = job.batch.is_some()
        || job.batch_wait_s.is_some()
        || job.max_failures.is_some()
        || job.deliver_within_s.is_some();
    let problem = if job.module != SHELL && BUILT_IN.contains(&job.module.as_str()) {
        "only `shell` and published modules run in agent mode".into()
    } else if needs_scheduler {
        "in agent mode each host acts alone, so there are no batches, `max_failures` or `deliver_within_s`; use `splay_s`".into()
    } else if job.target.parse::<Target>()?.terms().iter().any(|term| matches!(term, Target::Online(_))) {
        "in agent mode a host keeps its crons while offline, so the target cannot use `is:`".into()
    } else if job.params_bytes() > MAX_AGENT_PARAMS_BYTES {
        format!("in agent mode the script and parameters are at most {MAX_AGENT_PARAMS_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}

operations! {
    /// Adds a cron. It runs with your rights.
    CreateCron "createCron" Post "/crons" "cron.create" { pub input: CronSpec } -> Cron;

    /// Lists, by name, the crons all of whose hosts you can see.
    ListCrons "crons" Get "/crons" "cron.list" {
        /// Only crons on at least one of these hosts.
        pub target: Option<String>,
        pub state: Option<CronState>,
        /// Only those that are failing or overdue.
        pub troubled: Option<bool>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Cron>;

    /// Shows a cron. Its name serves for its id, here and below.
    GetCron "cron" Get "/crons/{id}" "cron.read" { pub id: String } -> Cron;

    /// Edits, pauses or resumes a cron.
    UpdateCron "updateCron" Patch "/crons/{id}" "cron.update" { pub id: String, pub input: CronChange } -> Cron;

    /// Removes a cron. Its jobs stay, and a run that has started goes on.
    RemoveCron "removeCron" Delete "/crons/{id}" "cron.remove" {
        pub id: String,
        /// Refuse unless the cron is on every one of these hosts.
        pub target: Option<String>,
    } -> Cron;

    /// Starts a cron's job or queue now, with your rights.
    RunCron "runCron" Post "/crons/{id}/run" "cron.run" { pub id: String, pub idempotency_key: Option<String> } -> CronRun;

    /// Approves someone else's cron as it stands, for the hosts that it has now.
    ApproveCron "approveCron" Post "/crons/{id}/approve" "cron.approve" { pub id: String, pub input: Option<Consent> } -> Cron;

    /// Lists a cron's runs, newest first.
    ListCronRuns "cronRuns" Get "/crons/{id}/runs" "cron.runs" {
        pub id: String,
        /// Only what this host fired, in agent mode.
        pub host: Option<String>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<CronRun>;

    /// Shows how a cron stands on each host.
    ListCronHosts "cronHosts" Get "/crons/{id}/hosts" "cron.hosts" {
        pub id: String,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<CronHost>;

    /// Gives the next times at which a rule fires.
    PreviewCron "cronPreview" Get "/cron-preview" "cron.preview" {
        pub rule: String,
        pub zone: Option<String>,
        /// The default is now.
        pub after: Option<Timestamp>,
        /// Up to 1,000. The default is 5.
        pub count: Option<u32>,
    } -> Firings;

    /// Reads a host's system and user crontabs. It takes the right to run a shell there as root.
    ListCrontabs "crontabs" Get "/hosts/{name}/crontabs" "crontab.read" { pub name: String } -> Crontabs;

    /// Turns a crontab, or the hosts' own, into paused crons. Doing it again adds only what is new.
    ImportCrons "importCrons" Post "/cron-imports" "cron.import" { pub input: CronImport } -> Imported;
}
