//! Keeps agents at the desired version, by one ordinary job at a time. Only the leader does this.

use std::time::Duration;

use drover_model::jobs::{ExecutionState, JobSpec};
use drover_model::releases::{self, DesiredVersion};
use drover_model::target::Target;
use drover_model::{Error, Result};
use drover_store::jobs::JobRecord;
use serde_json::json;

use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::engine::Request;
use crate::fleet::Host;
use crate::plan::{JobPlan, Planner};

const INTERVAL: Duration = Duration::from_secs(1);
/// A host that was offline, or whose turn never came, is simply taken in the next job.
const FAILURES: [ExecutionState; 4] =
    [ExecutionState::Failed, ExecutionState::TimedOut, ExecutionState::Cancelled, ExecutionState::Lost];

pub fn job(desired: &DesiredVersion) -> JobSpec {
    JobSpec {
        batch: desired.batch.clone(),
        reason: Some("the desired version".into()),
        ..releases::rollout(&desired.version, &desired.target, desired.within_s)
    }
}

pub async fn keep_for_ever(app: App) {
    // The job that is known to have ended well.
    let mut settled = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = catch_up(&app, &mut settled).await {
            tracing::debug!("cannot tend the desired version: {error}");
        }
    }
}

/// For the hosts that are online with another version, and for which there is a release.
fn plan(planner: Planner, desired: &DesiredVersion) -> Result<Option<JobPlan>> {
    let (target, shelf): (Target, _) = (desired.target.parse()?, &planner.directory.stock.shelf);
    let is_behind =
        |host: &&Host| host.link.is_some() && host.contact.version.as_ref() != Some(&desired.version);
    let is_meant = |host: &&Host| {
        target.matches(host.candidate()) && super::release_for(shelf, &desired.version, host).is_ok()
    };
    let behind: Vec<&Host> = planner.hosts.after("").filter(is_behind).filter(is_meant).collect();
    if behind.is_empty() {
        return Ok(None);
    }
    // An approval rule counts the whole target, or hosts that come a few at a time would be a way round it.
    let whole: Vec<&Host> =
        planner.hosts.after("").filter(|host| !host.record.revoked).filter(is_meant).collect();
    let clearance = planner.job_on(job(desired), None, &whole)?.clearance;
    Ok(Some(JobPlan { clearance, ..planner.job_on(job(desired), None, &behind)? }))
}

async fn amend(app: &App, seen: &DesiredVersion, action: &str, after: DesiredVersion) -> Result<()> {
    let edit = super::change(app, |shelf| {
        let desired = shelf
            .desired
            .as_mut()
            .filter(|desired| *desired == seen)
            .ok_or_else(|| Error::conflict("it has been set again"))?;
        *desired = after;
        Ok(((), Caller::system().entry(action).details(json!(desired))))
    });
    edit.await
}

async fn catch_up(app: &App, settled: &mut Option<String>) -> Result<()> {
    let directory = app.directory();
    let shelf = &directory.stock.shelf;
    let Some(desired) = shelf.desired.as_ref().filter(|desired| desired.problem.is_none()) else {
        return Ok(());
    };
    let stop = |why: String| {
        amend(app, desired, "desired_version.stop", DesiredVersion { problem: Some(why), ..desired.clone() })
    };
    if let Some(id) = desired.job_id.as_ref().filter(|_| desired.job_id != *settled) {
        match app.store.read().await?.job(id).await?.map(|job| job.status) {
            Some(status) if !status.state.is_final() => return Ok(()),
            Some(status)
                if status.is_cancelled || FAILURES.iter().any(|state| status.counts.of(*state) > 0) =>
            {
                return stop(format!(
                    "its job {} {}",
                    if status.is_cancelled { "was cancelled:" } else { "ended with" },
                    status.counts
                ))
                .await;
            }
            _ => settled.clone_from(&desired.job_id),
        }
    }
    let plan = match app.plan(&directory.rights_of(&shelf.desired_by), |planner| plan(planner, desired)) {
        Ok(Some(plan)) => plan,
        Ok(None) => return Ok(()),
        Err(error) => return stop(format!("{} could not start it: {error}", desired.set_by)).await,
    };
    // Noted first, so that no job runs whose failure would go unseen.
    let id = crate::new_id();
    amend(
        app,
        desired,
        "desired_version.apply",
        DesiredVersion { job_id: Some(id.clone()), ..desired.clone() },
    )
    .await?;
    let record = JobRecord { id, owner: shelf.desired_by.clone(), ..JobRecord::default() };
    let submission =
        plan.into_submission(&app.keys, record, Entry::for_owner("job.create", &shelf.desired_by, &None));
    app.engine.ask(Request::Submit(submission.into())).await
}
