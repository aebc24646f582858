//! Following a job to its end, and printing what came of it.

use std::collections::{BTreeMap, HashMap};

use drover_model::jobs::{
    Execution, ExecutionState, FollowOutput, Follower, GetJob, Job, JobState, ListExecutions, Stream,
};
use drover_model::{Result, names};

use crate::client::{Client, Outage};
use crate::{Outcome, print};

/// Each wait is short, so that progress is shown. A quick job ends within the first.
pub const WAIT_S: Option<u32> = Some(1);

/// One host's output is passed through as ssh would. Several hosts' is grouped, or with `is_live` streamed by line.
pub fn to_end(client: &Client, mut job: Job, is_live: bool) -> Outcome {
    if !job.state.is_final() && !client.is_json {
        print::note(&format!(
            "Job {}. Ctrl-C stops only the waiting; `drover job cancel` stops the job.",
            job.id
        ));
    }
    let is_single = job.total == 1;
    let is_streamed = !client.is_json && (is_live || (is_single && !has_exact_text(&job)));
    let mut told = None;
    tell_hold(&job, &mut told);
    if is_streamed {
        follow(client, &job.id, None, !is_single)?;
    }
    while !job.state.is_final() || job.executions.is_none() {
        let brief = Some(!job.state.is_final());
        job = client.call_patiently(&GetJob { id: job.id.clone(), wait: WAIT_S, brief }, true)?;
        tell_hold(&job, &mut told);
        print::progress(&if job.state.is_final() {
            String::new()
        } else {
            format!("{}/{}: {}", job.counts.ended(), job.total, job.counts)
        });
    }
    if client.is_json {
        print::json(&job);
    } else if is_single {
        for execution in executions(client, &job)? {
            if !is_streamed {
                print::output(execution.stdout.as_bytes(), false);
                print::output(execution.stderr.as_bytes(), true);
            }
            if job.module == drover_model::jobs::PING && execution.state == ExecutionState::Succeeded {
                print::line("");
            }
            if execution.state != ExecutionState::Succeeded {
                print::note(&format!("{}: {}", execution.host, verdict(&execution)));
            }
        }
    } else {
        grouped(executions(client, &job)?, !is_streamed);
        print::note(&format!(
            "{}: {}{}",
            names::count(job.total, "host"),
            job.counts,
            job.note.iter().map(|note| format!(" ({note})")).collect::<String>()
        ));
    }
    Ok(job.state == JobState::Succeeded)
}

fn is_exact(execution: &Execution) -> bool {
    ![&execution.stdout, &execution.stderr].iter().any(|text| text.contains(char::REPLACEMENT_CHARACTER))
}

/// Whether the job has ended, and its reply holds its output unchanged.
fn has_exact_text(job: &Job) -> bool {
    job.state.is_final() && job.executions.as_ref().is_some_and(|page| page.items.iter().all(is_exact))
}

/// Says once why a job is not moving.
fn tell_hold(job: &Job, told: &mut Option<JobState>) {
    let hold = match job.state {
        JobState::AwaitingApproval => {
            format!("It waits for a second person to run: drover job approve {}", job.id)
        }
        JobState::Paused => format!(
            "It is {}. To go on: drover job resume {}",
            job.note.as_deref().unwrap_or("paused"),
            job.id
        ),
        _ => String::new(),
    };
    if told.replace(job.state) != Some(job.state) && !hold.is_empty() {
        print::progress("");
        print::note(&hold);
    }
}

pub fn executions(client: &Client, job: &Job) -> Result<Vec<Execution>> {
    match job.executions.as_ref().filter(|page| page.next.is_none()) {
        Some(page) => Ok(page.items.clone()),
        None => Ok(client
            .all(|cursor, limit| ListExecutions { id: job.id.clone(), cursor, limit, ..Default::default() })?
            .items),
    }
}

fn verdict(execution: &Execution) -> String {
    let code = execution.exit_code.filter(|code| *code != 0).map(|code| format!(", exit {code}"));
    let error = execution.error.as_deref().map(|error| format!(": {}", print::plain(error)));
    format!("{}{}{}", execution.state, code.unwrap_or_default(), error.unwrap_or_default())
}

/// Hosts with the same result are shown once. Failures come last, where they stay on the screen.
pub fn grouped(executions: Vec<Execution>, shows_output: bool) {
    let mut groups: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for execution in executions {
        // Text that lost bytes on its way here cannot be known to be the same.
        let alone =
            (shows_output && (!is_exact(&execution) || execution.truncated)).then(|| execution.host.clone());
        let (verdict, has_failed) = (verdict(&execution), execution.state != ExecutionState::Succeeded);
        let output = if shows_output { [execution.stdout, execution.stderr] } else { Default::default() };
        groups.entry((has_failed, verdict, output, alone)).or_default().push(execution.host);
    }
    let mut groups: Vec<_> =
        groups.into_iter().filter(|((has_failed, ..), _)| shows_output || *has_failed).collect();
    groups.sort_by(|(one, these), (other, those)| {
        (one.0, those.len(), &these[0]).cmp(&(other.0, these.len(), &those[0]))
    });
    for ((_, verdict, [stdout, stderr], _), hosts) in groups {
        let listed = if hosts.len() == 1 {
            hosts[0].clone()
        } else {
            format!("{} ({})", names::some_of(&hosts, 50), hosts.len())
        };
        // Indented, so that no host's output can pass for another's heading.
        let lines = |text: &str, margin: &str| {
            text.lines()
                .map(|line| {
                    format!(
                        "\n{margin}{}",
                        line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default()
                    )
                })
                .collect::<String>()
        };
        print::line(&format!("{listed}: {verdict}{}{}", lines(&stdout, "  "), lines(&stderr, "! ")));
    }
}

/// Prints a job's output as it comes, until the job ends. With `is_labelled`, each line starts with its host.
pub fn follow(client: &Client, id: &str, host: Option<String>, is_labelled: bool) -> Result<()> {
    let (operation, mut follower, mut outage) =
        (FollowOutput { id: id.into(), host }, Follower::default(), Outage::default());
    let mut unfinished: HashMap<(String, Stream), Vec<u8>> = HashMap::new();
    let labelled = |(host, stream): &(String, Stream), line: &[u8]| {
        print::output(
            &[host.as_bytes(), b": ", line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat(),
            *stream == Stream::Stderr,
        );
    };
    while let Err(error) = client.listen(&operation, |chunk| {
        outage = Outage::default();
        let bytes = follower.take(&chunk);
        if client.is_json {
            print::line(&serde_json::json!(chunk).to_string());
        } else if is_labelled {
            let key = (chunk.host, chunk.stream);
            let held = unfinished.entry(key.clone()).or_default();
            held.extend(bytes);
            let whole = held.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            held.drain(..whole)
                .as_slice()
                .split_inclusive(|byte| *byte == b'\n')
                .for_each(|line| labelled(&key, line));
        } else {
            print::output(&bytes, chunk.stream == Stream::Stderr);
        }
        !chunk.ended
    }) {
        outage.sit_out(error)?;
    }
    unfinished.iter().filter(|(_, rest)| !rest.is_empty()).for_each(|(key, rest)| labelled(key, rest));
    Ok(())
}
