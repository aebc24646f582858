//! Saved queues. Others run them with rights that the saver may lack, so saving takes a permission of its own.

use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::queues::{
    CheckQueue, GetQueueDefinition, ListQueueDefinitions, QueueCheck, QueueDefinition, QueueSpec,
    RemoveQueueDefinition, SaveQueue,
};
use drover_model::system::EventKind;
use drover_model::{Error, Page, Result, names, queue_file};
use drover_store::documents::{DefinitionRecord, DefinitionVersion, version_key};
use serde_json::json;

use crate::app::App;
use crate::caller::Caller;
use crate::definitions::no_such_definition;
use crate::now;

/// To those whose grant names it, and to those who can see all that it would run on.
fn is_visible(app: &App, caller: &Caller, definition: &QueueDefinition) -> bool {
    let rights = &caller.rights;
    let sees_its_hosts = |spec: &QueueSpec| {
        let targets = spec.targets();
        let fleet = app.fleet.read();
        let kind = drover_model::rights::Kind { module: drover_model::jobs::SHELL, queue: None };
        let reads = |text: &&String| {
            fleet
                .resolve(rights, text)
                .is_ok_and(|hosts| hosts.iter().all(|host| rights.reads(host.candidate(), kind)))
        };
        !targets.is_empty() && targets.iter().all(reads)
    };
    [Permission::View, Permission::ManageQueues]
        .into_iter()
        .any(|permission| rights.has_everywhere(permission))
        || rights.names_queue(&definition.name.to_lowercase())
        || definition.spec.as_ref().is_some_and(sees_its_hosts)
}

fn require_sight(caller: &Caller) -> Result<()> {
    caller.require(Permission::ManageQueues).or_else(|_| caller.require_somewhere(Permission::View))
}

pub async fn find(
    app: &App,
    caller: &Caller,
    name: &str,
    version: Option<u32>,
) -> Result<Arc<QueueDefinition>> {
    let mut found = Some(app.definitions.get(name)?);
    if let Some(version) = version {
        let stored = app
            .store
            .read()
            .await?
            .document::<DefinitionVersion>(&version_key(&name.to_lowercase(), version))
            .await?;
        found = stored.map(|stored| stored.definition.into());
    }
    let missing = || {
        version.map_or(no_such_definition(name), |version| {
            Error::not_found(format!("{} at version {version}", no_such_definition(name)))
        })
    };
    found.filter(|found| is_visible(app, caller, found)).ok_or_else(missing)
}

/// For a queue that is run many times.
pub fn refuse_waits(spec: &QueueSpec) -> Result<()> {
    match spec.steps().iter().find(|step| step.waits_for.is_some()) {
        Some(step) => {
            Err(step
                .blame(Error::invalid("`waits_for` is for a single run, not for a saved queue or a cron")))
        }
        None => Ok(()),
    }
}

/// A flaw is its answer, not a refusal, so an editor can ask at each keystroke.
pub async fn check(_: App, caller: Caller, CheckQueue { input }: CheckQueue) -> Result<QueueCheck> {
    caller.require(Permission::ManageQueues).or_else(|_| caller.require_somewhere(Permission::Run))?;
    Ok(match queue_file::parse(&input.text) {
        Ok(spec) => QueueCheck { spec: Some(spec), ..QueueCheck::default() },
        Err(error) => {
            QueueCheck { spec: None, line: queue_file::line_in(&error), problem: Some(error.message) }
        }
    })
}

pub async fn save(app: App, caller: Caller, operation: SaveQueue) -> Result<QueueDefinition> {
    caller.require(Permission::ManageQueues)?;
    let (SaveQueue { name, input }, key) = (&operation, operation.name.to_lowercase());
    names::identifier("a saved queue's name", name)?;
    input.check()?;
    refuse_waits(input)?;
    let saved = app.definitions.get(name).ok().and_then(|latest| latest.spec.clone()).unwrap_or_default();
    for step in input.steps().iter().filter(|step| {
        saved.steps().iter().all(|old| (&old.module, &old.params) != (&step.module, &step.params))
    }) {
        super::files::require_own(&app, &caller, step.module().unwrap_or_default(), &step.params)
            .map_err(|error| step.blame(error))?;
    }
    if input.values.is_some() || input.reason.is_some() {
        return Err(Error::invalid(
            "`values` and `reason` belong to a run; give a parameter a `default` instead",
        ));
    }
    let _alone = app.definitions.changing.lock().await;
    if let Some(same) = app.definitions.get(name).ok().filter(|latest| latest.spec.as_ref() == Some(input)) {
        return Ok((*same).clone());
    }
    let mut transaction = app.begin_leading().await?;
    let before = transaction.document::<DefinitionRecord>(&key).await?.map(|record| record.latest);
    let version = before.as_ref().map_or(0, |before| before.version) + 1;
    let latest = QueueDefinition {
        name: name.clone(),
        version,
        spec: Some(input.clone()),
        saved_by: caller.name.clone(),
        saved_at: now(),
    };
    transaction
        .put(&DefinitionVersion { key: version_key(&key, version), definition: latest.clone() })
        .await?;
    transaction
        .put(&DefinitionRecord { key: key.clone(), latest: latest.clone(), is_removed: false })
        .await?;
    app.commit(transaction, caller.did(&operation).change(before.as_ref(), Some(&latest))).await?;
    app.definitions.latest.write().insert(key, latest.clone().into());
    app.events.hint(EventKind::Config);
    Ok(latest)
}

pub async fn list(
    app: App,
    caller: Caller,
    ListQueueDefinitions { cursor, limit }: ListQueueDefinitions,
) -> Result<Page<QueueDefinition>> {
    require_sight(&caller)?;
    let all: Vec<_> = app.definitions.latest.read().values().cloned().collect();
    let visible = all.iter().filter(|definition| is_visible(&app, &caller, definition)).map(|definition| {
        let QueueDefinition { name, version, saved_by, saved_at, .. } = &**definition;
        QueueDefinition {
            name: name.clone(),
            version: *version,
            spec: None,
            saved_by: saved_by.clone(),
            saved_at: *saved_at,
        }
    });
    Page::of(visible.collect(), cursor, limit, |definition| definition.name.to_lowercase())
}

pub async fn get(
    app: App,
    caller: Caller,
    GetQueueDefinition { name, version }: GetQueueDefinition,
) -> Result<QueueDefinition> {
    require_sight(&caller)?;
    find(&app, &caller, &name, version).await.map(|found| caller.shown(Arc::unwrap_or_clone(found)))
}

pub async fn remove(app: App, caller: Caller, operation: RemoveQueueDefinition) -> Result<QueueDefinition> {
    caller.require(Permission::ManageQueues)?;
    let _alone = app.definitions.changing.lock().await;
    let (latest, key) = ((*app.definitions.get(&operation.name)?).clone(), operation.name.to_lowercase());
    let runs_it =
        |queue: &QueueSpec| queue.definition.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(&key));
    let users = app
        .crons
        .read()
        .by_id
        .values()
        .filter(|cron| cron.record.spec.queue.as_ref().is_some_and(runs_it))
        .count();
    if users > 0 {
        return Err(Error::conflict(format!("it is still run by {}", names::count(users, "cron"))));
    }
    let mut transaction = app.begin_leading().await?;
    transaction.put(&DefinitionRecord { key: key.clone(), latest: latest.clone(), is_removed: true }).await?;
    app.commit(transaction, caller.did(&operation).details(json!({"before": latest, "after": null}))).await?;
    app.definitions.latest.write().remove(&key);
    app.events.hint(EventKind::Config);
    Ok(latest)
}
