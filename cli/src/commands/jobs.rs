//! `drover job`.

use clap::Subcommand;
use drover_model::jobs::{
    ApproveJob, CancelJob, Consent, ExecutionState, GetJob, GetOutput, Job, JobState, ListExecutions,
    ListJobs, PauseJob, RejectJob, ResumeJob, Retry, RetryJob, Stream,
};
use drover_model::overview::{GetOutcomes, OutcomeGroup};
use drover_model::{Page, Result, names};

use super::run::Start;
use crate::client::Client;
use crate::{Outcome, print, watch};

#[derive(Subcommand)]
pub enum Command {
    /// List jobs, newest first
    List {
        /// Such as running, failed or awaiting_approval
        #[arg(long)]
        state: Option<JobState>,
        #[arg(long, value_name = "USER")]
        owner: Option<String>,
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        #[arg(long, default_value = "20")]
        limit: u32,
    },
    /// Show what a job runs, and how it stands on each host
    Show { id: String },
    /// Print a job's output
    Logs {
        id: String,
        /// Print this host's bytes alone, as the command wrote them
        host: Option<String>,
        /// Go on until the job ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Wait for a job to end, and print its results
    Wait { id: String },
    /// Send a job to no more hosts for now
    Pause { id: String },
    /// Let a paused job go on
    Resume { id: String },
    /// End a job's running commands, and start no more
    Cancel { id: String },
    /// Run an ended job again on the hosts where it did not succeed
    Retry {
        id: String,
        /// Also where it is not known whether it ran
        #[arg(long)]
        include_lost: bool,
        #[command(flatten)]
        start: Start,
    },
    /// Approve someone else's job
    Approve {
        id: String,
        /// Approve only if the job is still as `job show` gave it
        #[arg(long)]
        fingerprint: Option<String>,
    },
    /// List the groups of hosts on which a job had identical results
    Outcomes { id: String },
    /// Reject a job that awaits approval
    Reject { id: String },
}

fn get(client: &Client, id: &str) -> Result<Job> {
    client.call(&GetJob { id: id.into(), ..GetJob::default() })
}

fn standing(job: &Job) -> String {
    format!("{}: {} ({})", job.id, job.state, job.counts)
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        match self {
            Self::List { state, owner, host, limit } => {
                let jobs = client.call(&ListJobs { state, owner, host, cursor: None, limit: Some(limit) })?;
                client.show_table(
                    &jobs,
                    ["id", "state", "started", "owner", "target", "hosts", "what"],
                    |job| {
                        let (target, what) = (
                            job.target.as_deref().unwrap_or("…"),
                            if job.summary.is_empty() { &job.module } else { &job.summary },
                        );
                        let (state, started) = (job.state.to_string(), print::time(job.created_at));
                        [
                            job.id.clone(),
                            state,
                            started,
                            job.owner.clone(),
                            names::shorten(target, 30),
                            job.counts.to_string(),
                            names::shorten(what, 40),
                        ]
                    },
                )
            }
            Self::Show { id } => show(client, &get(client, &id)?),
            Self::Logs { id, host, follow } => logs(client, &id, host, follow),
            Self::Wait { id } => watch::to_end(
                client,
                client.call_patiently(&GetJob { id, wait: watch::WAIT_S, brief: None }, false)?,
                false,
            ),
            Self::Pause { id } => client.call_and_show(PauseJob { id }, standing),
            Self::Resume { id } => client.call_and_show(ResumeJob { id, wait: None }, standing),
            Self::Cancel { id } => client.call_and_show(CancelJob { id, wait: Some(10) }, standing),
            Self::Retry { id, include_lost, start } => {
                let lost = get(client, &id)?.counts.of(ExecutionState::Lost);
                if lost > 0 && !include_lost {
                    print::note(&format!(
                        "Leaving out {} where it may have run; --include-lost runs it there too.",
                        names::count(lost, "lost host")
                    ));
                }
                start.run(client, |wait, idempotency_key| RetryJob {
                    id,
                    input: Some(Retry { include_lost: Some(include_lost) }),
                    wait,
                    idempotency_key,
                })
            }
            Self::Approve { id, fingerprint } => client
                .call_and_show(ApproveJob { id, input: Some(Consent { fingerprint }), wait: None }, standing),
            Self::Outcomes { id } => client.call_and_show(GetOutcomes { id }, |outcomes| {
                let row = |group: &OutcomeGroup| {
                    let last_line =
                        group.stdout.iter().chain(&group.stderr).flat_map(|text| text.lines()).last();
                    let said = group.error.as_deref().or(last_line).unwrap_or_default();
                    [
                        group.state.to_string(),
                        print::joined(group.exit_code),
                        drover_model::names::some_of(&group.hosts, 3),
                        said.into(),
                    ]
                };
                print::table(["state", "exit", "hosts", "last line"], outcomes.groups.iter().map(row))
            }),
            Self::Reject { id } => client.call_and_show(RejectJob { id }, standing),
        }
    }
}

fn show(client: &Client, job: &Job) -> Outcome {
    if client.is_json {
        return client.show(job, standing);
    }
    let text = |value: &Option<String>| value.clone().unwrap_or_default();
    let approval = job.approval.clone().unwrap_or_default();
    print::line(&print::fields([
        ("job", standing(job)),
        ("note", text(&job.note)),
        ("owner", job.owner.clone()),
        ("reason", text(&job.reason)),
        ("started", print::time(job.created_at)),
        ("ended", job.ended_at.map(print::time).unwrap_or_default()),
        ("target", text(&job.target)),
        ("module", job.module.clone()),
        ("run as", text(&job.run_as)),
        ("timeout", print::duration(job.timeout_s)),
        ("deliver within", job.deliver_within_s.map(print::duration).unwrap_or_default()),
        ("batch", text(&job.batch)),
        ("batch wait", job.batch_wait_s.map(print::duration).unwrap_or_default()),
        ("max failures", text(&job.max_failures)),
        ("queue", text(&job.queue_id)),
        ("step", text(&job.step)),
        ("cron", text(&job.cron_id)),
        ("scheduled at", print::joined(job.scheduled_at)),
        ("retry of", text(&job.retry_of)),
        ("approval rules", print::joined(&approval.rules)),
        ("fingerprint", approval.fingerprint),
        ("approver", text(&approval.approver)),
    ]));
    // Whole and with nothing hidden, since this is what an approver reads.
    for (name, value) in job.params.iter().flatten() {
        print::line(&format!(
            "{name}:{}",
            value.split('\n').map(|line| format!("\n  {}", print::plain(line))).collect::<String>()
        ));
    }
    print::line("");
    let executions = client.all(|cursor, limit| ListExecutions {
        id: job.id.clone(),
        brief: Some(true),
        cursor,
        limit,
        state: None,
    })?;
    client.show_table(&executions, ["host", "state", "exit", "ms", "user", "error"], |execution| {
        let (exit, ms) = (print::joined(execution.exit_code), print::joined(execution.duration_ms));
        [
            execution.host.clone(),
            execution.state.to_string(),
            exit,
            ms,
            text(&execution.user),
            text(&execution.error),
        ]
    })
}

pub fn logs(client: &Client, id: &str, host: Option<String>, follow: bool) -> Outcome {
    let job = get(client, id)?;
    if follow {
        let is_labelled = host.is_none() && job.total > 1;
        return watch::follow(client, id, host, is_labelled).map(|()| true);
    }
    let raw = |host: &str, stream| client.bytes(&GetOutput { id: id.into(), host: host.into(), stream });
    if let Some(host) = host.as_ref().filter(|_| !client.is_json) {
        print::output(&raw(host, Stream::Stdout)?, false);
        print::output(&raw(host, Stream::Stderr)?, true);
        let page =
            |cursor, limit| ListExecutions { id: id.into(), brief: Some(true), cursor, limit, state: None };
        if let Some(cut) =
            client.all(page)?.items.iter().find(|own| own.truncated && own.host.eq_ignore_ascii_case(host))
        {
            print::note(&format!("{} bytes in the middle of this output were not kept.", cut.dropped_bytes));
        }
        return Ok(true);
    }
    let mut executions = watch::executions(client, &job)?;
    executions
        .retain(|execution| host.as_ref().is_none_or(|host| host.eq_ignore_ascii_case(&execution.host)));
    if client.is_json {
        return client.show(&Page { items: executions, next: None }, |_| String::new());
    }
    for running in executions.iter_mut().filter(|execution| execution.state == ExecutionState::Running) {
        let so_far =
            |stream| raw(&running.host, stream).map(|bytes| drover_server::decode(&bytes, running.code_page));
        match so_far(Stream::Stdout).and_then(|stdout| Ok((stdout, so_far(Stream::Stderr)?))) {
            Ok(output) => (running.stdout, running.stderr) = output,
            Err(error) => running.error = Some(error.message),
        }
    }
    watch::grouped(executions, true);
    Ok(true)
}
