//! A rollout to the schedulers. No one of them steers it: each reads it from the database, takes its own
//! turn, and on its return says how that went.

use std::time::Duration;

use drover_model::jobs::{Counts, ExecutionState};
use drover_model::releases::{Component, SchedulerRollout};
use drover_model::{Error, Result};
use drover_schema::ReleaseKey;
use drover_store::cluster::Status;
use drover_update::{Build, Candidate, signing};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::app::App;
use crate::caller::Caller;
use crate::cluster::own_status;
use crate::{files, now};

const INTERVAL: Duration = Duration::from_millis(500);
/// For its agents and the lead to move, and for a load balancer to see that it is not ready.
const DRAINING_TIME: Duration = Duration::from_secs(3);
/// Besides the time of the trial itself.
const PATIENCE_S: u32 = 300;

/// Those that are alive.
pub fn members(app: &App) -> Vec<Status> {
    let (own, sight) = (own_status(app), app.cluster.sight.borrow());
    let others = sight
        .roll
        .members
        .iter()
        .filter(|member| member.id != app.scheduler.id && app.cluster.is_alive(member));
    others.map(|member| member.status.clone()).chain([own]).collect()
}

/// Ends the turns that have not begun.
pub fn halt(rollout: &mut SchedulerRollout, state: ExecutionState) {
    rollout
        .schedulers
        .iter_mut()
        .filter(|one| one.state == ExecutionState::Pending)
        .for_each(|one| one.state = state);
    sum_up(rollout);
}

pub fn sum_up(rollout: &mut SchedulerRollout) {
    let counts: Counts = rollout.schedulers.iter().map(|one| one.state).collect();
    if counts.ended() == counts.total() {
        let is_cancelled =
            counts.of(ExecutionState::Cancelled) + counts.of(ExecutionState::Succeeded) == counts.total();
        rollout.state = counts.outcome(is_cancelled);
    }
    rollout.changed_at = now();
}

/// Moves one scheduler's turn on from the state in which it was `seen`. A failure stops the rest.
async fn record(
    app: &App,
    seen: &SchedulerRollout,
    at: usize,
    state: ExecutionState,
    error: Option<String>,
) -> Result<SchedulerRollout> {
    let edit = super::change(app, |shelf| {
        let states =
            |rollout: &SchedulerRollout| rollout.schedulers.iter().map(|one| one.state).collect::<Vec<_>>();
        let is_as_seen =
            |rollout: &&mut SchedulerRollout| rollout.id == seen.id && states(rollout) == states(seen);
        let rollout = shelf
            .rollout
            .as_mut()
            .filter(is_as_seen)
            .ok_or_else(|| Error::conflict("the rollout has moved on"))?;
        (rollout.schedulers[at].state, rollout.schedulers[at].error) = (state, error);
        if rollout.schedulers[at].error.is_some() {
            halt(rollout, ExecutionState::Skipped)
        } else {
            sum_up(rollout)
        }
        let details = json!({"rollout_id": rollout.id, "version": rollout.version, "started_by": rollout.started_by, "scheduler": rollout.schedulers[at]});
        let action = if state == ExecutionState::Running {
            "scheduler_rollout.turn"
        } else {
            "scheduler_rollout.result"
        };
        let entry = Caller::system().entry(action).details(details);
        Ok((rollout.clone(), if state.is_final() { entry.outcome(state.as_str()) } else { entry }))
    });
    edit.await
}

fn if_ready<'a>(members: &'a [Status], address: &str) -> Option<&'a Status> {
    members.iter().find(|member| member.peer_address == address && member.scheduler.ready)
}

/// Whose turn it is: nobody's while one is missing or unready, and the leader's last.
fn next_turn(rollout: &SchedulerRollout, members: &[Status]) -> Option<usize> {
    let all: Vec<&Status> =
        rollout.schedulers.iter().map(|one| if_ready(members, &one.address)).collect::<Option<_>>()?;
    (0..all.len())
        .filter(|at| rollout.schedulers[*at].state == ExecutionState::Pending)
        .min_by_key(|at| all[*at].scheduler.leader)
}

/// Stores and proposes the build, having checked it against this scheduler's own pin.
async fn prepare(app: &App, rollout: &SchedulerRollout) -> anyhow::Result<()> {
    anyhow::ensure!(app.program.can_restart, "a demo cannot update its scheduler");
    let (directory, builds) = (app.directory(), app.options.storage.builds());
    let release = super::find(
        &directory.stock.shelf,
        Component::Server,
        &rollout.version,
        Some(&drover_update::own_platform()),
    )?;
    signing::check(
        &app.options.storage.folder(),
        &ReleaseKey::pairs(&super::chain(&directory.stock.shelf)),
        release,
    )?;
    builds.stage(&release.digest, files::chunks(app, &release.digest)?.err_into()).await?;
    let build = Build { version: release.version.clone(), digest: release.digest.clone() };
    builds.propose(Candidate { build, within_s: rollout.within_s, attempt: rollout.id.clone() })
}

async fn drain(app: &App) -> Result<()> {
    if !app.cluster.is_standalone() {
        let mut transaction = app.store.begin().await?;
        transaction.set_draining(&app.scheduler.id, true).await?;
        transaction.commit().await?;
        sleep(DRAINING_TIME).await;
    }
    Ok(())
}

/// Returns whether this scheduler is to restart now. `watched_s` is for how long it has been able to look.
async fn take_part(app: &App, rollout: &SchedulerRollout, watched_s: u64) -> Result<bool> {
    use ExecutionState::{Failed, Lost, Pending, Running, Skipped, Succeeded};
    let is_own = |at: usize| rollout.schedulers[at].address == app.cluster.peer_address;
    let first = |state| rollout.schedulers.iter().position(|one| one.state == state);
    let limit_s = rollout.within_s + PATIENCE_S;
    let is_overdue = rollout.changed_at.plus_seconds(limit_s) < now() && watched_s > limit_s.into();
    let (at, state, error) = match (first(Running), next_turn(rollout, &members(app))) {
        (Some(at), _) if is_own(at) && app.scheduler.version != rollout.version => {
            let failure =
                app.options.storage.builds().failure().filter(|(attempt, _)| *attempt == rollout.id);
            (
                at,
                Failed,
                Some(format!(
                    "it was rolled back: {}",
                    failure.map_or("the update was cut short".into(), |(_, why)| why)
                )),
            )
        }
        (Some(at), _) if is_own(at) && app.why_unready().is_none() => (at, Succeeded, None),
        (Some(at), _) if is_overdue => (at, Lost, Some(format!("it was not back within {limit_s} s"))),
        (None, Some(at)) if is_own(at) => {
            let begun = record(app, rollout, at, Running, None).await?;
            if let Err(error) = prepare(app, rollout).await {
                return record(app, &begun, at, Failed, Some(format!("{error:#}"))).await.map(|_| false);
            }
            tracing::info!("restarting to try version {}", rollout.version);
            let _ = drain(app).await;
            return Ok(true);
        }
        (None, _) if is_overdue => {
            let (members, all) = (members(app), rollout.schedulers.iter().map(|one| &one.address));
            let missing =
                drover_model::names::some_of(all.filter(|address| if_ready(&members, address).is_none()), 5);
            let why = format!("its turn did not come within {limit_s} s; missing or not ready: {missing}");
            (first(Pending).unwrap_or_default(), Skipped, Some(why))
        }
        _ => return Ok(false),
    };
    record(app, rollout, at, state, error).await.map(|_| false)
}

/// Pins the release key and follows rollouts. Returns when this scheduler is to restart.
pub async fn until_restart(app: &App) {
    if drover_update::is_on_trial() {
        while app.why_unready().is_some() {
            sleep(INTERVAL / 10).await;
        }
        drover_update::report_ready(&app.scheduler.version);
        return std::future::pending().await;
    }
    let (began, mut heard_keys) = (Instant::now(), Vec::new());
    loop {
        let directory = app.directory();
        let shelf = &directory.stock.shelf;
        if shelf.keys != heard_keys {
            match signing::pin(&app.options.storage.folder(), &ReleaseKey::pairs(&super::chain(shelf))) {
                Ok(_) => heard_keys.clone_from(&shelf.keys),
                Err(error) => tracing::debug!("{error:#}"),
            }
        }
        if let Some(rollout) = shelf.rollout.as_ref().filter(|rollout| !rollout.state.is_final()) {
            match take_part(app, rollout, began.elapsed().as_secs()).await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::debug!("cannot take part in the rollout: {error}"),
            }
        }
        drop(directory);
        sleep(INTERVAL).await;
    }
}
