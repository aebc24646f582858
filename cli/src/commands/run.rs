//! `drover run` and `drover call`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use drover_model::jobs::{CreateJob, Job, JobSpec, Preview, PreviewJob, SHELL};
use drover_model::{Result, names};

use super::{key_or_fresh, pair, seconds, unique};
use crate::client::Client;
use crate::{Outcome, print, watch};

#[derive(Args)]
pub struct Run {
    /// Such as web-1, 'web-* and env=prod' or '*'
    target: String,
    /// Run this file instead of a command; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    script: Option<PathBuf>,
    /// [default: by a script's #! line or its ending; else /bin/sh, or on Windows cmd for a command and powershell for a script]
    #[arg(long, value_parser = ["powershell", "pwsh", "cmd"])]
    shell: Option<String>,
    /// Reaches the command as DROVER_PARAM_<KEY>
    #[arg(long = "param", value_name = "KEY=VALUE", value_parser = pair)]
    params: Vec<(String, String)>,
    #[command(flatten)]
    options: JobOptions,
    /// Joined by spaces, as ssh does
    #[arg(last = true, required_unless_present = "script")]
    command: Vec<String>,
}

#[derive(Args)]
pub struct Call {
    target: String,
    /// ping, reboot, or one from `drover module list`; `drover module show` gives its parameters
    module: String,
    #[arg(value_name = "KEY=VALUE", value_parser = pair)]
    params: Vec<(String, String)>,
    #[command(flatten)]
    options: JobOptions,
}

#[derive(Args)]
pub struct JobOptions {
    #[command(flatten)]
    start: Start,
    /// Show the hosts and batches, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    tuning: Tuning,
}

/// How a job runs.
#[derive(Args, Default, PartialEq)]
pub struct Tuning {
    /// End the command on a host after this long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    timeout: Option<u32>,
    /// Wait this long for a host that is offline
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    deliver_within: Option<u32>,
    /// [default: the agent's own user]
    #[arg(long, value_name = "USER")]
    run_as: Option<String>,
    /// Growing batch sizes, such as 1,10%,50%
    #[arg(long, value_name = "SIZES")]
    batch: Option<String>,
    /// Pause between batches
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    batch_wait: Option<u32>,
    /// Stop once more hosts than this have failed [default with --batch: 0]
    #[arg(long, value_name = "N|N%")]
    max_failures: Option<String>,
    /// Give the command a stored secret, in this variable
    #[arg(long = "secret", value_name = "VARIABLE=NAME", value_parser = pair)]
    secrets: Vec<(String, String)>,
}

impl Tuning {
    /// What is not given stays as it is in `job`.
    pub fn applied_to(self, job: JobSpec) -> Result<JobSpec> {
        Ok(JobSpec {
            secrets: Some(unique(self.secrets)?).filter(|secrets| !secrets.is_empty()).or(job.secrets),
            timeout_s: self.timeout.or(job.timeout_s),
            deliver_within_s: self.deliver_within.or(job.deliver_within_s),
            run_as: self.run_as.or(job.run_as),
            batch: self.batch.or(job.batch),
            batch_wait_s: self.batch_wait.or(job.batch_wait_s),
            max_failures: self.max_failures.or(job.max_failures),
            ..job
        })
    }
}

/// How to start a job and see it through.
#[derive(Args)]
pub struct Start {
    /// Print the job's id, and do not wait
    #[arg(long = "async")]
    is_async: bool,
    /// Print each host's lines as they come, instead of grouping them at the end
    #[arg(long, short)]
    follow: bool,
    /// Running this again with the same key starts nothing new
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

impl Start {
    pub fn run<O: drover_model::Operation<Output = Job>>(
        self,
        client: &Client,
        operation: impl FnOnce(Option<u32>, Option<String>) -> O,
    ) -> Outcome {
        let key = key_or_fresh(self.idempotency_key);
        let job = client.call_patiently(
            &operation(watch::WAIT_S.filter(|_| !self.is_async && !self.follow), key),
            false,
        )?;
        if self.is_async {
            client.show(&job, |job| job.id.clone())
        } else {
            watch::to_end(client, job, self.follow)
        }
    }
}

impl Run {
    pub fn run(self, client: &Client) -> Outcome {
        let program = match (&self.script, self.shell.as_deref()) {
            (Some(path), shell) => super::script_param(path, shell)?,
            (None, Some(shell)) => ("script".into(), format!("#!{shell}\n{}", self.command.join(" "))),
            (None, None) => ("command".into(), self.command.join(" ")),
        };
        self.options.submit(
            client,
            self.target,
            SHELL.into(),
            unique(self.params.into_iter().chain([program]))?,
        )
    }
}

impl Call {
    pub fn run(self, client: &Client) -> Outcome {
        self.options.submit(client, self.target, self.module, unique(self.params)?)
    }
}

impl JobOptions {
    pub fn submit(
        self,
        client: &Client,
        target: String,
        module: String,
        params: BTreeMap<String, String>,
    ) -> Outcome {
        let Self { start, dry_run, tuning } = self;
        let input = tuning.applied_to(JobSpec {
            target,
            module,
            params: Some(params),
            reason: client.reason.clone(),
            ..JobSpec::default()
        })?;
        input.validate()?;
        if dry_run {
            return client.call_and_show(PreviewJob { input }, describe_preview);
        }
        start.run(client, |wait, idempotency_key| CreateJob { input, wait, idempotency_key })
    }
}

/// The hosts go to standard output, one on a line, and the rest to the person.
fn describe_preview(preview: &Preview) -> String {
    let batches = if preview.batches.len() > 1 {
        format!(", in batches of {}", names::some_of(preview.batches.iter().map(u32::to_string), 20))
    } else {
        String::new()
    };
    print::note(&format!("This would run on {}{batches}.", names::count(preview.total, "host")));
    for (what, names) in
        [("Offline now", &preview.offline), ("It would wait for approval, under", &preview.approval_rules)]
    {
        if !names.is_empty() {
            print::note(&format!("{what}: {}", names::some_of(names, 20)));
        }
    }
    preview.hosts.join("\n")
}
