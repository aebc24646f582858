//! `drover release`: bringing agents and schedulers to a version.

use std::time::Duration;

use clap::Subcommand;
use drover_model::Error;
use drover_model::jobs::{JobState, UPDATE};
use drover_model::releases::{
    self, CancelSchedulerRollout, DesiredVersion, GetVersions, NewDesiredVersion, NewSchedulerRollout,
    RemoveDesiredVersion, SchedulerRollout, SetDesiredVersion, StartSchedulerRollout, Versions,
};

use super::run::JobOptions;
use super::seconds;
use crate::client::Client;
use crate::{Outcome, print};

const POLL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// Update agents, by default in batches of 1,10%,50% and only until one fails
    Rollout {
        version: String,
        target: String,
        /// Roll a host back if it has not reconnected by then [default: 60s]
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        within: Option<u32>,
        #[command(flatten)]
        options: Box<JobOptions>,
    },
    /// Keep agents at a version, also those that come online later
    Desire {
        #[arg(required_unless_present = "clear")]
        version: Option<String>,
        /// [default: *]
        target: Option<String>,
        /// [default: 1,10%,50%]
        #[arg(long, value_name = "SIZES")]
        batch: Option<String>,
        /// Roll a host back if it has not reconnected by then [default: 60s]
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        within: Option<u32>,
        /// Desire no version
        #[arg(long, conflicts_with_all = ["version", "batch", "within"])]
        clear: bool,
    },
    /// Update the schedulers one at a time, the leader last
    Schedulers {
        #[arg(required_unless_present = "cancel")]
        version: Option<String>,
        /// Roll a scheduler back if it is not ready by then [default: 60s]
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        within: Option<u32>,
        /// Do not wait
        #[arg(long = "async")]
        is_async: bool,
        /// Update no more of them
        #[arg(long, conflicts_with_all = ["version", "within"])]
        cancel: bool,
    },
    /// Show the versions across the fleet, and the latest rollouts
    Status,
}

fn describe_desired(DesiredVersion { version, target, problem, .. }: &DesiredVersion) -> String {
    let stop = problem.as_ref().map(|why| format!(" It has stopped: {why}.")).unwrap_or_default();
    print::plain(&format!("Version {version} is desired on {target}.{stop}"))
}

fn describe_rollout(rollout: &SchedulerRollout) -> String {
    let rows = rollout.schedulers.iter().map(|one| {
        [one.address.clone(), one.from_version.clone(), one.state.to_string(), print::joined(&one.error)]
    });
    format!(
        "Schedulers to version {}: {}\n{}",
        rollout.version,
        rollout.state,
        print::table(["scheduler", "from", "state", ""], rows)
    )
}

fn describe(Versions { agents, desired, agent_rollouts, scheduler_rollout }: &Versions) -> String {
    let counts = agents.iter().map(|count| {
        [count.version.clone(), count.platform.clone(), count.hosts.to_string(), count.online.to_string()]
    });
    let jobs = agent_rollouts
        .iter()
        .map(|job| [job.id.clone(), job.summary.clone(), job.state.to_string(), job.counts.to_string()]);
    let parts = [
        Some(print::table(["agent", "platform", "hosts", "online"], counts)),
        desired.as_ref().map(describe_desired),
        (!agent_rollouts.is_empty()).then(|| print::table(["rollout", "version", "state", "hosts"], jobs)),
        scheduler_rollout.as_ref().map(describe_rollout),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

/// The scheduler that is asked restarts on the way.
fn see_through(client: &Client, mut rollout: SchedulerRollout) -> Outcome {
    while !rollout.state.is_final() {
        let done = rollout.schedulers.iter().filter(|one| one.state.is_final()).count();
        print::progress(&format!("{done} of {} schedulers done", rollout.schedulers.len()));
        std::thread::sleep(POLL);
        let latest = client
            .call_patiently(&GetVersions {}, true)?
            .scheduler_rollout
            .filter(|latest| latest.id == rollout.id);
        rollout = latest.ok_or_else(|| {
            Error::conflict("another rollout has begun; the audit log has this one's results")
        })?;
    }
    print::progress("");
    client.show(&rollout, describe_rollout).map(|_| rollout.state == JobState::Succeeded)
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Rollout { version, target, within, options } => {
                let params = releases::rollout(&version, &target, within).params.unwrap_or_default();
                options.submit(client, target, UPDATE.into(), params)
            }
            Self::Desire { version: Some(version), target, batch, within, .. } => client.call_and_show(
                SetDesiredVersion { input: NewDesiredVersion { version, target, batch, within_s: within } },
                describe_desired,
            ),
            Self::Desire { .. } => {
                client.call_and_show(RemoveDesiredVersion {}, |_| "No version is desired now.".into())
            }
            Self::Schedulers { version: Some(version), within, is_async, .. } => {
                let rollout = client.call(&StartSchedulerRollout {
                    input: NewSchedulerRollout { version, within_s: within },
                })?;
                if is_async { client.show(&rollout, describe_rollout) } else { see_through(client, rollout) }
            }
            Self::Schedulers { .. } => client.call_and_show(CancelSchedulerRollout {}, describe_rollout),
            Self::Status => client.call_and_show(GetVersions {}, describe),
        }
    }
}
