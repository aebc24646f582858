//! Which versions run, and which are wanted.

use std::collections::{BTreeMap, HashSet};

use drover_model::access::Permission;
use drover_model::batch::Rollout;
use drover_model::jobs::{ExecutionState, GetJob, JobState};
use drover_model::releases::{
    CancelSchedulerRollout, Component, DEFAULT_WITHIN_S, DesiredVersion, GetVersions, MAX_WITHIN_S,
    NewDesiredVersion, NewSchedulerRollout, RemoveDesiredVersion, SchedulerRollout, SchedulerUpdate,
    SetDesiredVersion, StartSchedulerRollout, VersionCount, Versions, validate_version,
};
use drover_model::target::Target;
use drover_model::{Error, ErrorKind, Result, names};
use drover_store::releases::{AGENT_ROLLOUTS_ID, AgentRollouts};
use serde_json::json;

use super::job_views;
use super::releases::require_sight;
use crate::app::App;
use crate::caller::Caller;
use crate::updates::{self, desired, schedulers};
use crate::{new_id, now};

fn count_agents(app: &App, caller: &Caller) -> Vec<VersionCount> {
    let (fleet, mut counts) = (app.fleet.read(), BTreeMap::<_, (u32, u32)>::new());
    for host in fleet.after("").filter(|host| !host.record.revoked && caller.rights.sees(host.candidate())) {
        if let Some(key) = host.contact.version.clone().zip(host.platform()) {
            let (hosts, online) = counts.entry(key).or_default();
            (*hosts, *online) = (*hosts + 1, *online + u32::from(host.link.is_some()));
        }
    }
    counts
        .into_iter()
        .map(|((version, platform), (hosts, online))| VersionCount { version, platform, hosts, online })
        .collect()
}

pub async fn versions(app: App, caller: Caller, _: GetVersions) -> Result<Versions> {
    require_sight(&caller)?;
    let AgentRollouts(ids) = app.store.read().await?.document(AGENT_ROLLOUTS_ID).await?.unwrap_or_default();
    let mut agent_rollouts = Vec::new();
    for id in ids {
        match job_views::get(app.clone(), caller.clone(), GetJob { id, wait: None, brief: Some(true) }).await
        {
            Ok(job) => agent_rollouts.push(job),
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Forbidden) => {}
            Err(error) => return Err(error),
        }
    }
    let directory = app.directory();
    Ok(Versions {
        agents: count_agents(&app, &caller),
        // Its target may name hosts.
        desired: directory.stock.shelf.desired.clone().filter(|_| caller.rights.sees_every_host()),
        agent_rollouts,
        scheduler_rollout: directory.stock.shelf.rollout.clone(),
    })
}

async fn require_no_open_job(app: &App) -> Result<()> {
    if let Some(id) = app.directory().stock.shelf.desired.as_ref().and_then(|desired| desired.job_id.clone())
        && app.store.read().await?.job(&id).await?.is_some_and(|job| !job.status.state.is_final())
    {
        return Err(Error::conflict(format!(
            "the job {id} is still bringing hosts to the desired version; wait for it, or cancel it"
        )));
    }
    Ok(())
}

pub async fn set_desired(app: App, caller: Caller, operation: SetDesiredVersion) -> Result<DesiredVersion> {
    caller.require(Permission::ManageSettings).and(caller.require_somewhere(Permission::Run))?;
    let NewDesiredVersion { version, target, batch, within_s } = operation.input.clone();
    let target = target.unwrap_or("*".into());
    let desired = DesiredVersion {
        version,
        target,
        batch,
        within_s,
        set_by: caller.name.clone(),
        set_at: now(),
        ..DesiredVersion::default()
    };
    desired::job(&desired).validate()?;
    Target::typed(&desired.target)?;
    Rollout::new(desired.batch.as_deref(), None, 1)?;
    require_no_open_job(&app).await?;
    let set = updates::change(&app, |shelf| {
        updates::find(shelf, Component::Agent, &desired.version, None)?;
        shelf.desired_by = caller.as_owner()?;
        let entry =
            caller.did(&operation).change(shelf.desired.replace(desired.clone()).as_ref(), Some(&desired));
        Ok((desired, entry))
    });
    set.await
}

pub async fn remove_desired(
    app: App,
    caller: Caller,
    operation: RemoveDesiredVersion,
) -> Result<DesiredVersion> {
    caller.require(Permission::ManageSettings)?;
    require_no_open_job(&app).await?;
    let remove = updates::change(&app, |shelf| {
        let before = shelf.desired.take().ok_or_else(|| Error::not_found("no version is desired"))?;
        let entry = caller.did(&operation).change(Some(&before), None);
        Ok((before, entry))
    });
    remove.await
}

pub async fn start(app: App, caller: Caller, operation: StartSchedulerRollout) -> Result<SchedulerRollout> {
    caller.require(Permission::ManageSettings)?;
    let NewSchedulerRollout { version, within_s } = operation.input.clone();
    validate_version(&version).and(names::within("within_s", within_s, 1..=MAX_WITHIN_S))?;
    let mut members = schedulers::members(&app);
    members.sort_by_key(|member| (member.scheduler.leader, member.peer_address.clone()));
    if let Some(unfit) = members.iter().find(|member| !member.scheduler.ready) {
        return Err(Error::conflict(format!(
            "{} is not ready: {}",
            unfit.peer_address,
            unfit.scheduler.problem.as_deref().unwrap_or_default()
        )));
    }
    if members.iter().map(|member| &member.peer_address).collect::<HashSet<_>>().len() < members.len() {
        return Err(Error::conflict(
            "several schedulers have one --peer-address, so they cannot be told apart",
        ));
    }
    let turns = members.into_iter().map(|member| SchedulerUpdate {
        state: if member.scheduler.version == version {
            ExecutionState::Succeeded
        } else {
            ExecutionState::Pending
        },
        address: member.peer_address,
        from_version: member.scheduler.version,
        error: None,
    });
    let mut rollout = SchedulerRollout {
        id: new_id(),
        schedulers: turns.collect(),
        version,
        within_s: within_s.unwrap_or(DEFAULT_WITHIN_S),
        state: JobState::Running,
        started_by: caller.name.clone(),
        started_at: now(),
        changed_at: now(),
    };
    schedulers::sum_up(&mut rollout);
    let start = updates::change(&app, |shelf| {
        updates::find(shelf, Component::Server, &rollout.version, None)?;
        if shelf.rollout.replace(rollout.clone()).is_some_and(|before| !before.state.is_final()) {
            return Err(Error::conflict("a rollout to the schedulers is under way"));
        }
        let entry = caller.did(&operation).details(json!(rollout));
        Ok((rollout, entry))
    });
    start.await
}

pub async fn cancel(app: App, caller: Caller, operation: CancelSchedulerRollout) -> Result<SchedulerRollout> {
    caller.require(Permission::ManageSettings)?;
    let cancel = updates::change(&app, |shelf| {
        let rollout = shelf
            .rollout
            .as_mut()
            .ok_or_else(|| Error::not_found("there has been no rollout to the schedulers"))?;
        schedulers::halt(rollout, ExecutionState::Cancelled);
        Ok((rollout.clone(), caller.did(&operation).details(json!(rollout))))
    });
    cancel.await
}
