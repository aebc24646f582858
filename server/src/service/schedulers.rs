//! The schedulers of the cluster: listing them, draining one, and the health of what they stand on.

use drover_model::access::Permission;
use drover_model::system::{Cluster, Dependency, GetCluster, ListSchedulers, Scheduler, UpdateScheduler};
use drover_model::{Error, Page, Result};
use serde_json::json;

use crate::app::App;
use crate::caller::Caller;
use crate::cluster::own_status;

/// With no database, only this one is known.
fn alive(app: &App) -> Vec<Scheduler> {
    let (own, cluster) = (own_status(app).scheduler, &app.cluster);
    let (sight, registered) = (cluster.sight.borrow(), cluster.tree.borrow().schedulers.clone());
    let others = sight
        .roll
        .members
        .iter()
        .filter(|member| member.id != own.id && cluster.is_alive(member) && sight.failure.is_none());
    let others =
        others.map(|member| Scheduler { draining: member.is_draining, ..member.status.scheduler.clone() });
    let settled = |scheduler: Scheduler| Scheduler {
        leader: cluster.is_standalone()
            || sight.failure.is_none() && sight.roll.holder.as_ref() == Some(&scheduler.id),
        registered: registered.as_ref().map(|ids| ids.contains(&scheduler.id)),
        ..scheduler
    };
    others.chain([own.clone()]).map(settled).collect()
}

pub async fn list(
    app: App,
    caller: Caller,
    ListSchedulers { cursor, limit }: ListSchedulers,
) -> Result<Page<Scheduler>> {
    caller.require_somewhere(Permission::View)?;
    Page::of(alive(&app), cursor, limit, |scheduler| scheduler.id.clone())
}

pub async fn update(app: App, caller: Caller, operation: UpdateScheduler) -> Result<Scheduler> {
    caller.require(Permission::ManageSettings)?;
    let (schedulers, draining) = (alive(&app), operation.input.draining);
    let is_meant = |scheduler: &&Scheduler| [&scheduler.id, &scheduler.address].contains(&&operation.id);
    let before = match schedulers.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [one] => one,
        [] => return Err(Error::not_found("there is no such scheduler")),
        _ => return Err(Error::conflict("several schedulers advertise that address; give an id")),
    };
    let mut transaction = app.store.begin().await?;
    let drained = transaction.set_draining(&before.id, draining).await?;
    if draining
        && !schedulers
            .iter()
            .any(|other| other.id != before.id && other.ready && !drained.contains(&other.id))
    {
        return Err(Error::conflict("no other scheduler is ready to take its agents"));
    }
    let details = json!({"scheduler_id": before.id, "address": before.address, "before": {"draining": before.draining}, "after": {"draining": draining}});
    app.commit(transaction, caller.did(&operation).details(details)).await?;
    Ok(Scheduler { draining, ..before.clone() })
}

pub async fn cluster(app: App, caller: Caller, _: GetCluster) -> Result<Cluster> {
    caller.require_somewhere(Permission::View)?;
    let (cluster, leader_id) =
        (&app.cluster, alive(&app).into_iter().find(|scheduler| scheduler.leader).map(|leader| leader.id));
    let dependency = |name: &str, problem: Option<String>| Dependency {
        name: name.into(),
        ok: problem.is_none(),
        problem,
    };
    let (database_problem, sight, tree) =
        (app.why_no_database(), cluster.sight.borrow(), cluster.tree.borrow());
    let silent = sight.roll.members.iter().filter(|member| !cluster.is_alive(member));
    let leader = sight.roll.members.iter().find(|member| Some(&member.id) == leader_id.as_ref());
    Ok(Cluster {
        scheduler_id: app.scheduler.id.clone(),
        database: dependency(
            if app.options.storage.database.is_some() { "PostgreSQL" } else { "SQLite" },
            database_problem,
        ),
        zookeeper: (!cluster.is_standalone()).then(|| dependency("ZooKeeper", tree.problem.clone())),
        silent: silent.map(|member| member.status.scheduler.address.clone()).collect(),
        // It counts hosts that the caller may not see.
        mismatched_hosts: leader
            .and_then(|leader| leader.status.mismatched_hosts)
            .filter(|_| caller.rights.sees_every_host()),
        leader_id,
    })
}
