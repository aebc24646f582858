//! `drover cron`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use drover_model::crons::{
    ApproveCron, CreateCron, Cron, CronChange, CronHost, CronMode, CronRun, CronSpec, CronState, GetCron,
    ListCronHosts, ListCronRuns, ListCrons, Overlap, PreviewCron, RemoveCron, RunCron, UpdateCron,
};
use drover_model::jobs::{Consent, GetJob, JobSpec, SHELL};
use drover_model::queues::{GetQueue, QueueSpec};
use drover_model::{Error, Result, Timestamp, names};

use super::run::Tuning;
use super::{crontabs, key_or_fresh, pair, queues, seconds, unique};
use crate::client::Client;
use crate::{Outcome, print, watch};

#[derive(Subcommand)]
pub enum Command {
    /// Add a cron, such as: drover cron add backup '30 2 * * *' 'db-*' -- /opt/backup
    Add {
        name: String,
        /// Five crontab fields, six with the seconds first, or a word such as @daily
        rule: String,
        /// The hosts, unless it runs a queue
        target: Option<String>,
        /// Do not start it yet
        #[arg(long)]
        paused: bool,
        #[command(flatten)]
        details: Box<Details>,
    },
    /// List crons, or those on some hosts
    List {
        target: Option<String>,
        /// active, paused or awaiting_approval
        #[arg(long)]
        state: Option<CronState>,
        /// Only those that are failing or overdue
        #[arg(long)]
        troubled: bool,
    },
    /// Show what a cron runs, and how it stands on each host
    Show { name: String },
    /// Change a cron, and become its owner. What is not given stays
    Edit {
        name: String,
        #[arg(long, value_name = "NAME")]
        rename: Option<String>,
        #[arg(long)]
        rule: Option<String>,
        #[arg(long)]
        target: Option<String>,
        #[command(flatten)]
        details: Box<Details>,
    },
    /// Fire a cron no more until it is resumed
    Pause { name: String },
    /// Let a paused cron fire, from its next slot
    Resume { name: String },
    /// Remove a cron
    Rm { name: String },
    /// Run a cron now, with your own rights
    Run {
        name: String,
        /// Print the id of the job or queue, and do not wait
        #[arg(long = "async")]
        is_async: bool,
    },
    /// Approve someone else's cron
    Approve {
        name: String,
        /// Approve only if the cron is still as `cron show` gave it
        #[arg(long)]
        fingerprint: Option<String>,
    },
    /// List a cron's runs, newest first
    Runs {
        name: String,
        /// Only what this host fired, in agent mode
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        #[arg(long, default_value = "20")]
        limit: u32,
    },
    /// Print the next firings of a rule, or of a cron
    Next {
        #[arg(value_name = "RULE|NAME")]
        rule: String,
        #[arg(long)]
        zone: Option<String>,
        /// [default: now]
        #[arg(long, value_name = "TIME")]
        after: Option<Timestamp>,
        #[arg(long, default_value = "5")]
        count: u32,
    },
    /// Turn a crontab, or the hosts' own, into paused crons
    Import(crontabs::Import),
}

#[derive(Args)]
pub struct Details {
    /// An IANA zone [default: UTC]
    #[arg(long)]
    zone: Option<String>,
    /// Who fires it: scheduler, or agent to go on with no scheduler [default: scheduler]
    #[arg(long)]
    mode: Option<CronMode>,
    /// While the run before has not ended: skip, queue or allow [default: skip]
    #[arg(long)]
    overlap: Option<Overlap>,
    /// A slot that cannot start within this is missed [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    lateness: Option<u32>,
    /// Run slots that would be missed, one after another
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    catch_up: Option<bool>,
    /// Spread the starts over this long
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    splay: Option<u32>,
    /// Run this file instead of a command
    #[arg(long, value_name = "FILE", group = "work")]
    script: Option<PathBuf>,
    /// Call this module instead
    #[arg(long, group = "work")]
    module: Option<String>,
    /// Run this queue file instead
    #[arg(long, value_name = "FILE", group = "work")]
    queue: Option<PathBuf>,
    /// Run the latest version of this saved queue instead
    #[arg(long, value_name = "NAME", group = "work")]
    saved: Option<String>,
    /// A parameter of the job or queue
    #[arg(long = "param", value_name = "KEY=VALUE", value_parser = pair)]
    params: Vec<(String, String)>,
    #[command(flatten)]
    tuning: Tuning,
    /// Joined by spaces, as ssh does
    #[arg(last = true, group = "work")]
    command: Vec<String>,
}

impl Details {
    /// The job or queue is that of `before`, with what is given changed.
    fn into_change(self, target: Option<String>, before: Cron) -> Result<CronChange> {
        let Self {
            zone,
            mode,
            overlap,
            lateness,
            catch_up,
            splay,
            script,
            module,
            queue,
            saved,
            params,
            tuning,
            command,
        } = self;
        let change = CronChange {
            zone,
            mode,
            overlap,
            lateness_s: lateness,
            catch_up,
            splay_s: splay,
            ..CronChange::default()
        };
        let script = script.as_deref().map(|path| super::script_param(path, None)).transpose()?;
        let program = script.or((!command.is_empty()).then(|| ("command".into(), command.join(" "))));
        let module = module.or(program.as_ref().map(|_| SHELL.into()));
        let saved = saved.map(|name| QueueSpec { definition: Some(name), ..QueueSpec::default() });
        if let Some(queue) = queue
            .as_deref()
            .map(queues::read)
            .transpose()?
            .or(saved)
            .or(before.queue.filter(|_| module.is_none()))
        {
            if target.is_some() || tuning != Tuning::default() {
                return Err(Error::invalid("a queue's steps have their own targets and options"));
            }
            return Ok(CronChange { queue: Some(queues::with_values(queue, params)?), ..change });
        }
        let mut job = tuning.applied_to(before.job.unwrap_or_default())?;
        if let Some(module) = module {
            job.params.iter_mut().for_each(|old| {
                old.retain(|name, _| module == SHELL && name != "command" && name != "script")
            });
            job.module = module;
        }
        job.params.get_or_insert_default().extend(unique(params.into_iter().chain(program))?);
        let job = JobSpec { target: target.unwrap_or(job.target), ..job };
        if job.module.is_empty() {
            return Err(Error::invalid(
                "say what to run: a command after --, or --script, --module, --queue or --saved",
            ));
        }
        Ok(CronChange { job: Some(job), ..change })
    }
}

fn get(client: &Client, name: &str) -> Result<Cron> {
    client.call(&GetCron { id: name.into() })
}

fn troubles(failing: bool, overdue: bool) -> String {
    print::joined(
        [(failing, "failing"), (overdue, "overdue")].iter().filter(|(is_so, _)| *is_so).map(|(_, word)| word),
    )
}

fn last(run: &Option<CronRun>) -> String {
    print::joined(run.as_ref().map(|run| format!("{} {}", run.state, print::time(run.scheduled_at))))
}

fn standing(cron: &Cron) -> String {
    if cron.state == CronState::AwaitingApproval {
        return format!("{} waits for a second person to run: drover cron approve {}", cron.name, cron.name);
    }
    format!(
        "{} is {}{}",
        cron.name,
        cron.state,
        print::joined(cron.next_at.map(|at| format!(", and next fires at {at}")))
    )
}

pub fn table(crons: &[Cron]) -> String {
    let row = |cron: &Cron| {
        let queue = cron.queue.as_ref().map(|queue| {
            format!("queue {}", print::joined(queue.definition.as_ref().or(queue.name.as_ref())))
        });
        let job = cron.job.as_ref().map(|job| {
            format!(
                "{}: {}",
                names::shorten(&job.target, 24),
                Some(job.summary()).filter(|text| !text.is_empty()).unwrap_or(job.module.clone())
            )
        });
        let (state, next) =
            (format!("{} {}", cron.state, troubles(cron.failing, cron.overdue)), print::joined(cron.next_at));
        [
            cron.name.clone(),
            state,
            cron.rule.clone(),
            cron.zone.clone(),
            cron.mode.to_string(),
            next,
            last(&cron.last_run),
            names::shorten(&print::joined(job.or(queue)), 70),
        ]
    };
    print::table(["name", "state", "rule", "zone", "mode", "next", "last", "what"], crons.iter().map(row))
}

fn describe(cron: &Cron, hosts: &[CronHost]) -> String {
    let approval = cron.approval.clone().unwrap_or_default();
    let fields = print::fields([
        ("cron", standing(cron)),
        ("trouble", troubles(cron.failing, cron.overdue)),
        ("id", cron.id.clone()),
        ("version", cron.version.to_string()),
        ("owner", cron.owner.clone()),
        ("rule", format!("{} ({})", cron.rule, cron.zone)),
        ("mode", cron.mode.to_string()),
        ("overlap", cron.overlap.to_string()),
        ("lateness", if cron.catch_up { "it catches up".into() } else { print::duration(cron.lateness_s) }),
        ("splay", print::joined((cron.splay_s > 0).then(|| print::duration(cron.splay_s)))),
        ("last run", last(&cron.last_run)),
        ("approval rules", print::joined(&approval.rules)),
        ("approval for", print::joined(cron.hosts_approved.iter().flatten())),
        ("fingerprint", approval.fingerprint),
        ("approver", print::joined(&approval.approver)),
    ]);
    let row = |host: &CronHost| {
        let has = match (host.version, host.current) {
            (version, true) => print::joined(version),
            (version, false) => {
                format!("{} (behind)", version.map_or("none".into(), |version| version.to_string()))
            }
        };
        let latest = print::joined(&host.durations_ms[host.durations_ms.len().saturating_sub(5)..]);
        [
            host.host.clone(),
            has,
            last(&host.last_run),
            print::joined(host.next_at),
            latest,
            troubles(host.failing, host.overdue),
            print::joined(&host.note),
        ]
    };
    let work = cron.job.as_ref().map_or_else(|| print::spelt_out(&cron.queue), print::spelt_out);
    format!(
        "{fields}\n\n{work}\n\n{}",
        print::table(
            ["host", "version", "last", "next", "latest ms", "trouble", "note"],
            hosts.iter().map(row)
        )
    )
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        let update = |id: String, input: CronChange| client.call_and_show(UpdateCron { id, input }, standing);
        match self {
            Self::Add { name, rule, target, paused, details } => {
                let first = CronSpec { name: Some(name), rule, paused: Some(paused), ..CronSpec::default() };
                client.call_and_show(
                    CreateCron { input: first.changed(details.into_change(target, Cron::default())?) },
                    standing,
                )
            }
            Self::Edit { name, rename, rule, target, details } => {
                let before = get(client, &name)?;
                let (id, version) = (before.id.clone(), Some(before.version));
                update(id, CronChange { name: rename, rule, version, ..details.into_change(target, before)? })
            }
            Self::List { target, state, troubled } => {
                let page = |cursor, limit| ListCrons {
                    target: target.clone(),
                    state,
                    troubled: troubled.then_some(true),
                    cursor,
                    limit,
                };
                client.show(&client.all(page)?, |crons| table(&crons.items))
            }
            Self::Show { name } => {
                let cron = get(client, &name)?;
                let hosts =
                    client.all(|cursor, limit| ListCronHosts { id: cron.id.clone(), cursor, limit })?;
                client.show(&cron, |cron| describe(cron, &hosts.items))
            }
            Self::Pause { name } => update(name, CronChange { paused: Some(true), ..CronChange::default() }),
            Self::Resume { name } => {
                update(name, CronChange { paused: Some(false), ..CronChange::default() })
            }
            Self::Rm { name } => client.call_and_show(RemoveCron { id: name, target: None }, |cron| {
                format!("Removed the cron {}", cron.name)
            }),
            Self::Run { name, is_async } => {
                let run = client
                    .call_patiently(&RunCron { id: name, idempotency_key: key_or_fresh(None) }, false)?;
                match (run.job_id.clone(), run.queue_id.clone().unwrap_or_default()) {
                    (job_id, queue_id) if is_async => client.show(&run, |_| job_id.unwrap_or(queue_id)),
                    (Some(id), _) => watch::to_end(
                        client,
                        client.call_patiently(&GetJob { id, wait: watch::WAIT_S, brief: None }, true)?,
                        false,
                    ),
                    (None, id) => queues::to_end(
                        client,
                        client.call_patiently(&GetQueue { id, wait: watch::WAIT_S, brief: None }, true)?,
                    ),
                }
            }
            Self::Approve { name, fingerprint } => {
                client.call_and_show(ApproveCron { id: name, input: Some(Consent { fingerprint }) }, standing)
            }
            Self::Runs { name, host, limit } => {
                let runs = client.call(&ListCronRuns { id: name, host, cursor: None, limit: Some(limit) })?;
                client.show_table(&runs, ["slot", "state", "host", "ms", "job or queue", "note"], |run| {
                    let (work, note) = (
                        run.job_id.as_ref().or(run.queue_id.as_ref()),
                        run.note.as_deref().or(run.manual.then_some("on request")),
                    );
                    [
                        print::time(run.scheduled_at),
                        run.state.to_string(),
                        print::joined(&run.host),
                        print::joined(run.duration_ms),
                        print::joined(work),
                        print::joined(note),
                    ]
                })
            }
            Self::Next { mut rule, mut zone, after, count } => {
                if names::identifier("a cron's name", &rule).is_ok() {
                    let cron = get(client, &rule).map_err(|error| Error {
                        message: format!("{error}; a rule is five fields, or a word such as @daily"),
                        ..error
                    })?;
                    (rule, zone) = (cron.rule, zone.or(Some(cron.zone)));
                }
                let lines = |times: &[Timestamp]| {
                    times.iter().map(Timestamp::to_string).collect::<Vec<_>>().join("\n")
                };
                client.call_and_show(PreviewCron { rule, zone, after, count: Some(count) }, |firings| {
                    if firings.items.is_empty() { firings.words.clone() } else { lines(&firings.items) }
                })
            }
            Self::Import(import) => import.run(client),
        }
    }
}
