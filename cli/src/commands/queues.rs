//! `drover queue`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use drover_model::jobs::Consent;
use drover_model::queues::{
    ApproveQueue, ConfirmStep, CreateQueue, GetQueue, GetQueueDefinition, ListQueueDefinitions, ListQueues,
    LostAs, Queue, QueueSpec, QueueState, RemoveQueueDefinition, ResumeQueue, Resumption, SaveQueue, Step,
    StepState, StopQueue,
};
use drover_model::{Error, Result, names, queue_file};

use super::{jobs, key_or_fresh, pair, read_text, unique};
use crate::client::Client;
use crate::{Outcome, print, watch};

/// Of a failed queue, this many steps have their output shown.
const SHOWN_FAILURES: usize = 5;

#[derive(Subcommand)]
pub enum Command {
    /// Run a queue file, in YAML or JSON; - is standard input
    Submit {
        file: PathBuf,
        #[command(flatten)]
        start: Start,
    },
    /// Run a saved queue
    Run {
        name: String,
        /// [default: the latest]
        #[arg(long, value_name = "N")]
        version: Option<u32>,
        #[command(flatten)]
        start: Start,
    },
    /// Check a queue file, with no scheduler, and print it as JSON
    Check { file: PathBuf },
    /// List queues, newest first
    List {
        /// Such as running, failed or awaiting_approval
        #[arg(long)]
        state: Option<QueueState>,
        #[arg(long, default_value = "20")]
        limit: u32,
    },
    /// Show how each step of a queue stands
    Show {
        id: String,
        /// Also print what it runs. That is always shown while it awaits approval
        #[arg(long)]
        spec: bool,
    },
    /// Print the output of each step, or of one
    Logs { id: String, step: Option<String> },
    /// Wait for a queue to end
    Wait { id: String },
    /// Cancel a queue's running jobs, and start no more steps
    Stop { id: String },
    /// Let a paused queue go on, or run what did not succeed in an ended one
    Resume {
        id: String,
        /// What to make of hosts on which it is not known whether a step ran: succeeded, failed or retry
        #[arg(long)]
        lost: Option<LostAs>,
        /// Do not wait for its end
        #[arg(long = "async")]
        is_async: bool,
    },
    /// Let a step that waits for a person go on
    Confirm {
        id: String,
        step: String,
        /// Under for_each [default: every subject for which it waits now]
        #[arg(long, value_name = "HOST")]
        subject: Option<String>,
    },
    /// Approve someone else's queue; `queue stop` rejects it
    Approve {
        id: String,
        /// Approve only if the queue is still as `queue show` gave it
        #[arg(long)]
        fingerprint: Option<String>,
    },
    /// Save a queue file as the next version of its name
    Save {
        file: PathBuf,
        /// [default: the name in the file]
        #[arg(long)]
        name: Option<String>,
    },
    /// List the saved queues, or print one
    Saved {
        name: Option<String>,
        #[arg(long, value_name = "N", requires = "name")]
        version: Option<u32>,
    },
    /// Remove a saved queue
    Unsave { name: String },
}

#[derive(Args)]
pub struct Start {
    /// The queue's parameters
    #[arg(value_name = "KEY=VALUE", value_parser = pair)]
    values: Vec<(String, String)>,
    /// Print the queue's id, and do not wait
    #[arg(long = "async")]
    is_async: bool,
    /// Running this again with the same key starts nothing new
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

pub fn read(path: &Path) -> Result<QueueSpec> {
    parse(path, &read_text(path)?)
}

fn parse(path: &Path, text: &str) -> Result<QueueSpec> {
    queue_file::parse(text)
        .map_err(|error| Error { message: format!("{}: {error}", path.display()), ..error })
}

pub fn with_values(mut spec: QueueSpec, values: Vec<(String, String)>) -> Result<QueueSpec> {
    for (name, value) in unique(values)? {
        spec.values.get_or_insert_default().insert(name, value.into());
    }
    Ok(spec)
}

impl Start {
    fn run(self, client: &Client, spec: QueueSpec) -> Outcome {
        let (input, idempotency_key) = (with_values(spec, self.values)?, key_or_fresh(self.idempotency_key));
        let queue = client.call_patiently(
            &CreateQueue { input, wait: watch::WAIT_S.filter(|_| !self.is_async), idempotency_key },
            false,
        )?;
        if self.is_async { client.show(&queue, |queue| queue.id.clone()) } else { to_end(client, queue) }
    }
}

fn get(client: &Client, id: String) -> Result<Queue> {
    client.call(&GetQueue { id, ..GetQueue::default() })
}

fn steps(queue: &Queue) -> &[Step] {
    queue.steps.as_deref().unwrap_or_default()
}

fn counts(queue: &Queue) -> String {
    let mut counts: BTreeMap<StepState, usize> = BTreeMap::new();
    steps(queue).iter().for_each(|step| *counts.entry(step.state).or_default() += 1);
    counts.iter().map(|(state, count)| format!("{count} {state}")).collect::<Vec<_>>().join(", ")
}

fn standing(queue: &Queue) -> String {
    format!("{}: {} ({})", queue.id, queue.state, counts(queue))
}

fn label(step: &Step) -> String {
    step.subject.as_ref().map_or(step.id.clone(), |subject| format!("{} for {subject}", step.id))
}

fn verdict(step: &Step) -> String {
    let note = step.note.as_deref().map(|note| format!(": {}", print::plain(note)));
    format!("{}: {}{}", label(step), step.state, note.unwrap_or_default())
}

fn logs<'a>(client: &Client, steps: impl Iterator<Item = &'a Step>) -> Outcome {
    for (step, job_id) in steps.flat_map(|step| step.job_ids.iter().map(move |job_id| (step, job_id))) {
        if !client.is_json {
            print::line(&format!("== {}, job {job_id}", label(step)));
        }
        jobs::logs(client, job_id, None, false)?;
    }
    Ok(true)
}

/// Prints each step as it ends, and says why the queue is not moving.
pub fn to_end(client: &Client, mut queue: Queue) -> Outcome {
    let (id, mut told, mut told_state) = (queue.id.clone(), Vec::new(), QueueState::Running);
    if !queue.state.is_final() && !client.is_json {
        print::note(&format!(
            "Queue {id}. Ctrl-C stops only the waiting; `drover queue stop` stops the queue."
        ));
    }
    loop {
        print::progress("");
        told.resize(steps(&queue).len(), StepState::Pending);
        let mut news: Vec<&Step> = steps(&queue)
            .iter()
            .zip(&mut told)
            .filter_map(|(step, told)| (std::mem::replace(told, step.state) != step.state).then_some(step))
            .collect();
        news.sort_by_key(|step| (step.ended_at.is_none(), step.ended_at));
        for step in news {
            match step.state {
                StepState::Waiting => print::note(&format!(
                    "{} waits. To go on: drover queue confirm {id} {}",
                    label(step),
                    step.id
                )),
                StepState::Pending | StepState::Running => {}
                _ if client.is_json => {}
                _ => print::line(&verdict(step)),
            }
        }
        match (std::mem::replace(&mut told_state, queue.state) != queue.state).then_some(queue.state) {
            Some(QueueState::AwaitingApproval) => {
                print::note(&format!("It waits for a second person to run: drover queue approve {id}"))
            }
            Some(QueueState::Paused) => print::note(&format!(
                "It is {}. To go on: drover queue resume {id}",
                queue.note.as_deref().unwrap_or("paused")
            )),
            _ => {}
        }
        if queue.state.is_final() {
            break;
        }
        print::progress(&counts(&queue));
        queue =
            client.call_patiently(&GetQueue { id: id.clone(), wait: watch::WAIT_S, brief: None }, true)?;
    }
    if client.is_json {
        print::json(&queue);
    } else {
        let failed = steps(&queue).iter().filter(|step| step.state == StepState::Failed).take(SHOWN_FAILURES);
        let last_attempts: Vec<Step> = failed
            .map(|step| Step { job_ids: Vec::from_iter(step.job_id.clone()), ..step.clone() })
            .collect();
        logs(client, last_attempts.iter())?;
        print::note(&format!(
            "{}{}",
            standing(&queue),
            queue.note.iter().map(|note| format!(", {note}")).collect::<String>()
        ));
    }
    Ok(queue.state == QueueState::Succeeded)
}

fn source(queue: &Queue) -> String {
    print::joined(
        queue.definition.as_ref().zip(queue.version).map(|(name, version)| format!("{name} v{version}")),
    )
}

fn describe(queue: &Queue, shows_spec: bool) -> String {
    let approval = queue.approval.clone().unwrap_or_default();
    let is_awaited = queue.state == QueueState::AwaitingApproval;
    let fields = print::fields([
        ("queue", standing(queue)),
        ("name", print::joined(&queue.name)),
        ("saved as", source(queue)),
        ("note", print::joined(&queue.note)),
        ("owner", queue.owner.clone()),
        ("reason", print::joined(&queue.reason)),
        ("values", print::pairs(&queue.values)),
        ("hosts", names::some_of(queue.hosts.iter().flatten(), if is_awaited { usize::MAX } else { 20 })),
        ("started", print::time(queue.created_at)),
        ("ended", queue.ended_at.map(print::time).unwrap_or_default()),
        ("cron", print::joined(&queue.cron_id)),
        ("approval rules", print::joined(&approval.rules)),
        ("fingerprint", approval.fingerprint),
        ("approver", print::joined(&approval.approver)),
    ]);
    let row = |step: &Step| {
        let ms = step.started_at.zip(step.ended_at).map(|(start, end)| end.0 - start.0);
        [
            label(step),
            step.state.to_string(),
            step.job_ids.len().to_string(),
            print::joined(ms),
            print::joined(&step.job_id),
            print::joined(&step.note),
        ]
    };
    let table = print::table(["step", "state", "tries", "ms", "job", "note"], steps(queue).iter().map(row));
    let spec = (shows_spec || is_awaited).then(|| print::spelt_out(&queue.spec));
    [Some(fields), spec, Some(table)].into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

impl Command {
    pub fn run(self, client: impl Fn() -> Result<Client>) -> Outcome {
        match self {
            Self::Check { file } => read(&file).inspect(print::json).map(|_| true),
            Self::Submit { file, start } => {
                let text = read_text(&file)?;
                start.run(&client()?, parse(&file, &text)?).map_err(|error| queue_file::locate(&text, error))
            }
            Self::Run { name, version, start } => {
                start.run(&client()?, QueueSpec { definition: Some(name), version, ..QueueSpec::default() })
            }
            Self::List { state, limit } => {
                let client = client()?;
                let queues =
                    client.call(&ListQueues { state, limit: Some(limit), ..ListQueues::default() })?;
                client.show_table(&queues, ["id", "state", "started", "owner", "name", "saved as"], |queue| {
                    [
                        queue.id.clone(),
                        queue.state.to_string(),
                        print::time(queue.created_at),
                        queue.owner.clone(),
                        print::joined(&queue.name),
                        source(queue),
                    ]
                })
            }
            Self::Show { id, spec } => {
                client()?.call_and_show(GetQueue { id, ..GetQueue::default() }, |queue| describe(queue, spec))
            }
            Self::Logs { id, step } => {
                let (client, is_wanted) = (client()?, |own: &&Step| {
                    step.as_ref().is_none_or(|wanted| own.id.eq_ignore_ascii_case(wanted))
                });
                let queue = get(&client, id)?;
                steps(&queue)
                    .iter()
                    .find(is_wanted)
                    .ok_or_else(|| Error::invalid("the queue has no such step"))?;
                logs(&client, steps(&queue).iter().filter(is_wanted))
            }
            Self::Wait { id } => client().and_then(|client| to_end(&client, get(&client, id)?)),
            Self::Stop { id } => client()?.call_and_show(StopQueue { id, wait: Some(10) }, standing),
            Self::Resume { id, lost, is_async } => {
                let client = client()?;
                let queue = client.call(&ResumeQueue { id, input: Some(Resumption { lost }), wait: None })?;
                if is_async { client.show(&queue, standing) } else { to_end(&client, queue) }
            }
            Self::Confirm { id, step, subject } => {
                client()?.call_and_show(ConfirmStep { id, step, subject, wait: None }, standing)
            }
            Self::Approve { id, fingerprint } => client()?.call_and_show(
                ApproveQueue { id, input: Some(Consent { fingerprint }), wait: None },
                standing,
            ),
            Self::Save { file, name } => {
                let input = read(&file)?;
                let name = name
                    .or(input.name.clone())
                    .ok_or_else(|| Error::invalid("the file has no `name`; give --name"))?;
                client()?.call_and_show(SaveQueue { name, input }, |saved| {
                    format!("{} is at version {}", saved.name, saved.version)
                })
            }
            Self::Saved { name: Some(name), version } => client()?
                .call_and_show(GetQueueDefinition { name, version }, |saved| print::spelt_out(&saved.spec)),
            Self::Saved { name: None, .. } => {
                let client = client()?;
                let saved = client.all(|cursor, limit| ListQueueDefinitions { cursor, limit })?;
                client.show_table(&saved, ["name", "version", "saved", "by"], |saved| {
                    [
                        saved.name.clone(),
                        saved.version.to_string(),
                        print::time(saved.saved_at),
                        saved.saved_by.clone(),
                    ]
                })
            }
            Self::Unsave { name } => client()?.call_and_show(RemoveQueueDefinition { name }, |saved| {
                format!("Removed the saved queue {}", saved.name)
            }),
        }
    }
}
