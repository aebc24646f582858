//! Making, changing, approving and running crons.

use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::crons::{
    ApproveCron, CreateCron, Cron, CronChange, CronRun, CronSpec, RemoveCron, RunCron, RunState, UpdateCron,
};
use drover_model::{Error, Result, names};
use drover_store::crons::{CronRecord, FiredBy, Firing};
use drover_store::jobs::{JobRecord, Owner};
use serde_json::json;

use super::{approvals, cron_views, definitions, jobs, once, queue_views, queues};
use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::engine::{CronEdit, Request};
use crate::plan::host_names;
use crate::{new_id, now};

fn fingerprint(app: &App, record: &CronRecord) -> String {
    let spec = CronSpec { paused: None, ..record.spec.clone() };
    app.keys.digest(&json!([
        record.id,
        record.owner.user_id,
        spec,
        record.definition_version,
        record.clearance.reach
    ]))
}

/// The next version of `before`, or a new cron, checked as the caller's own.
pub async fn plan(
    app: &App,
    caller: &Caller,
    mut spec: CronSpec,
    before: Option<&CronRecord>,
) -> Result<CronRecord> {
    caller.require_somewhere(Permission::Run)?;
    before.map(refuse_tasker).transpose()?;
    spec.validate()?;
    let (clearance, definition_version) = match spec.job.clone() {
        Some(job) => (jobs::plan(app, caller, job)?.clearance, None),
        None => {
            let request = spec.queue.clone().unwrap_or_default();
            definitions::refuse_waits(&request)?;
            if request.version.is_some() {
                return Err(Error::invalid(
                    "a cron runs the latest version of a saved queue, and takes no `version`",
                ));
            }
            let queue = queues::plan(app, caller, request).await?;
            (
                Arc::unwrap_or_clone(queue.status.clearance),
                queue.record.definition.as_ref().map(|(_, version)| *version),
            )
        }
    };
    let first = CronRecord { id: new_id(), created_at: now(), ..CronRecord::default() };
    let before = before.unwrap_or(&first);
    spec.name.get_or_insert_with(|| format!("cron-{}", &before.id[before.id.len() - 12..]));
    // It outlives the token that made it, but never does more than that token could.
    let owner = Owner { token_id: None, ..caller.as_owner()? };
    let mut record = CronRecord {
        spec,
        owner,
        clearance,
        definition_version,
        is_as_imported: false,
        ..next_version(before)
    };
    let fingerprint = fingerprint(app, &record);
    record.clearance.approval.iter_mut().for_each(|approval| approval.fingerprint.clone_from(&fingerprint));
    Ok(record)
}

fn refuse_tasker(cron: &CronRecord) -> Result<()> {
    let refusal = |module| {
        Error::conflict(format!("this cron fires the Tasker of `{module}`; it can only be paused or removed"))
    };
    cron.tasker.as_ref().map(refusal).map_or(Ok(()), Err)
}

pub fn next_version(before: &CronRecord) -> CronRecord {
    CronRecord { version: before.version + 1, updated_at: now(), ..before.clone() }
}

/// With no `after`, it is removed.
pub async fn apply(
    app: &App,
    before: Option<&CronRecord>,
    after: Option<CronRecord>,
    entry: Entry,
) -> Result<()> {
    let shown = |record: &CronRecord| json!({"spec": record.spec, "version": record.version, "owner": record.owner.name, "approval": record.clearance.approval});
    let (is_removal, shown_after) = (after.is_none(), after.as_ref().map(shown));
    let record = after.or(before.map(next_version)).expect("there is one or the other");
    let hosts = host_names(&app.fleet.read(), &record.clearance);
    let entry = entry.details(json!({"cron_id": record.id, "name": record.name(), "hosts": hosts, "before": before.map(shown), "after": shown_after}));
    app.engine.ask(Request::EditCron(CronEdit { record, is_removal, entry }.into())).await
}

pub async fn save(
    app: &App,
    caller: &Caller,
    before: Option<&CronRecord>,
    after: CronRecord,
    entry: Entry,
) -> Result<Cron> {
    let id = after.id.clone();
    apply(app, before, Some(after), entry).await?;
    cron_views::show(app, caller, &id)
}

pub async fn create(app: App, caller: Caller, operation: CreateCron) -> Result<Cron> {
    let record = plan(&app, &caller, operation.input.clone(), None).await?;
    save(&app, &caller, None, record, caller.did(&operation)).await
}

/// A cron that the caller owns, or could have made.
fn steered(app: &App, caller: &Caller, id: &str) -> Result<Arc<CronRecord>> {
    caller.require_somewhere(Permission::Run)?;
    cron_views::with(app, caller, id, |planner, cron| {
        if caller.is_whole(&cron.record.owner) || planner.covers(Permission::Run, &cron_views::reach(cron)) {
            return Ok(cron.record.clone());
        }
        Err(Error::forbidden("you may not run this cron's work on all of its hosts"))
    })
}

pub async fn update(app: App, caller: Caller, operation: UpdateCron) -> Result<Cron> {
    let (before, change) = (steered(&app, &caller, &operation.id)?, operation.input.clone());
    if change.version.is_some_and(|version| version != before.version) {
        return Err(Error::conflict(format!("the cron is at version {} now", before.version)));
    }
    let only_pauses = change.paused.is_some()
        && CronChange { paused: None, version: None, ..change.clone() } == CronChange::default();
    let spec = before.spec.changed(change);
    let after = if only_pauses {
        CronRecord { spec, ..next_version(&before) }
    } else {
        plan(&app, &caller, spec, Some(&before)).await?
    };
    save(&app, &caller, Some(&before), after, caller.did(&operation)).await
}

pub async fn remove(app: App, caller: Caller, operation: RemoveCron) -> Result<Cron> {
    let before = steered(&app, &caller, &operation.id)?;
    let shown = cron_views::with(&app, &caller, &before.id, |planner, cron| {
        let hosts = operation
            .target
            .as_ref()
            .map(|target| planner.hosts.resolve(&caller.rights, target))
            .transpose()?;
        let others = hosts
            .iter()
            .flatten()
            .filter(|host| !cron_views::is_on(cron, host))
            .map(|host| &host.record.name);
        match names::some_of(others, 5) {
            others if others.is_empty() => Ok(cron_views::describe(planner, &caller, cron)),
            others => Err(Error::conflict(format!("the cron does not target {others}; it was not removed"))),
        }
    })?;
    apply(&app, Some(&before), None, caller.did(&operation)).await.map(|()| shown)
}

pub async fn approve(app: App, caller: Caller, operation: ApproveCron) -> Result<Cron> {
    caller.require_somewhere(Permission::Approve)?;
    let before = cron_views::record(&app, &caller, &operation.id)?;
    let (clearance, actual) = (&before.clearance, fingerprint(&app, &before));
    let is_covered = app.plan(&caller.rights, |planner| planner.covers(Permission::Approve, clearance));
    approvals::require_judge(&caller, is_covered, &clearance.approver_groups)?;
    if !clearance.awaits_approval() {
        return Err(Error::conflict("the cron does not await approval"));
    }
    approvals::require_second_person(&caller, &before.owner, &clearance.approval, &operation.input, &actual)?;
    let saved =
        before.spec.queue.as_ref().and_then(|queue| app.definitions.get(queue.definition.as_ref()?).ok());
    if saved.map(|saved| saved.version) != before.definition_version {
        return Err(Error::conflict("its saved queue has changed; edit the cron to ask for approval again"));
    }
    let mut after = next_version(&before);
    let approval = after.clearance.approval.get_or_insert_default();
    (approval.approver, approval.approved_at) = (Some(caller.name.clone()), Some(now()));
    save(&app, &caller, Some(&before), after, caller.did(&operation)).await
}

/// The cron's approval is for its schedule, so where a rule holds, this run needs one of its own.
pub async fn run(app: App, caller: Caller, operation: RunCron) -> Result<CronRun> {
    caller.require_somewhere(Permission::Run)?;
    let (cron, entry) = (cron_views::record(&app, &caller, &operation.id)?, caller.did(&operation));
    refuse_tasker(&cron)?;
    let once = once::new(&caller, operation.idempotency_key, &cron.id)?;
    let firing =
        Firing { cron_id: cron.id.clone(), version: cron.version, scheduled_at: now(), by: FiredBy::Request };
    let run = CronRun { version: cron.version, manual: true, ..CronRun::default() };
    let state = |word: &str| word.parse().unwrap_or(RunState::Running);
    if let Some(job) = cron.spec.job.clone() {
        let record = JobRecord { once, firing: Some(firing), ..JobRecord::default() };
        let job =
            jobs::start(&app, &caller, record, None, entry, async { jobs::plan(&app, &caller, job) }).await?;
        return Ok(CronRun {
            scheduled_at: job.scheduled_at.unwrap_or_default(),
            state: state(job.state.as_str()),
            job_id: Some(job.id),
            ..run
        });
    }
    let id =
        queues::start(&app, &caller, cron.spec.queue.clone().unwrap_or_default(), once, Some(firing), entry)
            .await?;
    let queue = queue_views::find(&app, &caller, &id).await?;
    let scheduled_at = queue.record.firing.as_ref().map(|firing| firing.scheduled_at).unwrap_or_default();
    Ok(CronRun { scheduled_at, state: state(queue.status.state.as_str()), queue_id: Some(id), ..run })
}
