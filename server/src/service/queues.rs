//! Starting queues and steering them.

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::jobs::ExecutionState;
use drover_model::queues::{
    ApproveQueue, ConfirmStep, CreateQueue, LostAs, Queue, QueueSpec, QueueState, ResumeQueue, StepState,
    StopQueue,
};
use drover_model::{Error, Result};
use drover_store::crons::Firing;
use drover_store::jobs::Once;
use drover_store::queues::{HostResult, QueueRow, QueueStatus, StepStatus};
use serde_json::json;

use super::job_views::{self, Wait};
use super::{approvals, definitions, drafts, once, queue_views};
use crate::app::App;
use crate::audit::{Entry, describe_queue};
use crate::caller::Caller;
use crate::engine::{QueueControl, QueueSubmission, Request, others, reopen_steps};
use crate::plan::{queue_fingerprint, seal_queue};

pub async fn plan(app: &App, caller: &Caller, request: QueueSpec) -> Result<QueueRow> {
    caller.require_somewhere(Permission::Run)?;
    let saved = match &request.definition {
        Some(name) => Some(definitions::find(app, caller, name, request.version).await?),
        None => None,
    };
    let mut source = app.definitions.source(request, saved.as_deref())?;
    source.reason = source.reason.or(caller.origin.reason.clone());
    for (id, wanted) in others(&source.spec) {
        let other = queue_views::find(app, caller, id).await?;
        let known: BTreeSet<&String> = other.spec.steps().iter().map(|step| &step.id).collect();
        if other.record.id != id
            || other.spec.for_each.is_some()
            || wanted.iter().any(|wanted| !known.contains(&wanted.step))
        {
            return Err(Error::invalid(format!(
                "`waits_for` takes one step of a queue with no `for_each`, and {id} has no such step"
            )));
        }
    }
    // Whoever saved a queue has answered for its files.
    for step in source.spec.steps().iter().filter(|_| saved.is_none()) {
        super::files::require_own(app, caller, step.module().unwrap_or_default(), &step.params)
            .map_err(|error| step.blame(error))?;
    }
    let owner = caller.as_owner()?;
    app.plan(&caller.rights, |planner| planner.queue(source, owner))
}

/// `steps` are those of a queue that had ended.
pub async fn submit(
    app: &App,
    mut queue: QueueRow,
    steps: Option<Vec<StepStatus>>,
    entry: Entry,
) -> Result<()> {
    seal_queue(&app.keys, &mut queue);
    let entry = describe_queue(
        entry.reason(queue.record.reason.clone().filter(|_| steps.is_none())),
        &app.fleet.read(),
        &queue,
    );
    app.engine.ask(Request::SubmitQueue(QueueSubmission { queue, steps, entry }.into())).await
}

pub async fn show_started(app: &App, caller: &Caller, id: &str, wait: Wait) -> Result<Queue> {
    queue_views::after_waiting(app, caller, id, wait, false)
        .await
        .map_err(|error| job_views::after_start("queue", id, error))
}

/// Returns the queue's id.
pub async fn start(
    app: &App,
    caller: &Caller,
    request: QueueSpec,
    once: Option<Once>,
    firing: Option<Firing>,
    entry: Entry,
) -> Result<String> {
    let _turn = once::take_turn(app, &once).await;
    if let Some(once) = &once {
        let earlier = app.store.read().await?.queue_by_key(&once.key).await?;
        if let Some(earlier) = earlier {
            return once::require_same(once, &earlier.record.once).map(|()| earlier.record.id.clone());
        }
    }
    let mut queue = plan(app, caller, request).await?;
    let record = Arc::make_mut(&mut queue.record);
    (record.once, record.firing) = (once, firing);
    let id = record.id.clone();
    submit(app, queue, None, entry).await.map(|()| id)
}

pub async fn create(app: App, caller: Caller, operation: CreateQueue) -> Result<Queue> {
    let entry = caller.did(&operation);
    let CreateQueue { input, wait, idempotency_key } = operation;
    let (wait, once) = (Wait::new(wait)?, once::new(&caller, idempotency_key, &input)?);
    show_started(&app, &caller, &start(&app, &caller, input, once, None, entry).await?, wait).await
}

fn covers(app: &App, caller: &Caller, permission: Permission, queue: &QueueRow) -> bool {
    app.plan(&caller.rights, |planner| planner.covers(permission, &queue.status.clearance))
}

/// Each step is checked against its owner's rights as it starts, so the owner needs no check here.
fn require_say(app: &App, caller: &Caller, queue: &QueueRow) -> Result<()> {
    if caller.is_whole(&queue.status.owner) || covers(app, caller, Permission::Run, queue) {
        return Ok(());
    }
    Err(Error::forbidden("you may not run this queue on all of its hosts"))
}

async fn control(
    app: &App,
    caller: &Caller,
    queue: &QueueRow,
    control: QueueControl,
    entry: Entry,
    wait: Wait,
) -> Result<Queue> {
    let queue_id = queue.record.id.clone();
    app.engine.ask(Request::ControlQueue { queue_id, control, entry: entry.into() }).await?;
    queue_views::after_waiting(app, caller, &queue.record.id, wait, false).await
}

fn with_request(entry: Entry, queue: &QueueRow, request: impl serde::Serialize) -> Entry {
    let QueueRow { record, status, .. } = queue;
    entry.details(json!({"queue_id": record.id, "owner": status.owner.name, "before": {"state": status.state}, "request": request}))
}

pub async fn stop(app: App, caller: Caller, operation: StopQueue) -> Result<Queue> {
    caller.require_somewhere(Permission::Approve).or_else(|_| caller.require_somewhere(Permission::Run))?;
    let (wait, entry) = (Wait::new(operation.wait)?, caller.did(&operation));
    if queue_views::look_up(&app, &caller, &operation.id).await?.is_none()
        && let (id, true) = drafts::close(&app, &caller, &operation.id, true, caller.did(&operation)).await?
    {
        return queue_views::after_waiting(&app, &caller, &id, wait, false).await;
    }
    let queue = queue_views::find(&app, &caller, &operation.id).await?;
    if !(queue.status.state == QueueState::AwaitingApproval
        && covers(&app, &caller, Permission::Approve, &queue))
    {
        require_say(&app, &caller, &queue)?;
    }
    control(&app, &caller, &queue, QueueControl::Stop, with_request(entry, &queue, ()), wait).await
}

async fn reopened(app: &App, queue: &QueueRow, lost: Option<LostAs>) -> Result<Vec<StepStatus>> {
    let mut reader = app.store.read().await?;
    let mut steps = reader.steps(queue).await?;
    // A late result may have come since the queue was stopped.
    for step in steps
        .iter_mut()
        .filter(|step| step.results.values().any(|result| result.state == ExecutionState::Lost))
    {
        for execution in
            reader.executions(step.job_ids.last().map_or("", String::as_str), Default::default()).await?
        {
            step.results.entry(execution.host_id.clone()).and_modify(|result| {
                if result.state == ExecutionState::Lost {
                    *result = HostResult::of(&execution);
                }
            });
        }
    }
    reopen_steps(&queue.spec, &mut steps, lost)?;
    let fleet = app.fleet.read();
    for (lane, (id, _)) in steps.chunks_mut(queue.spec.steps().len()).zip(&queue.record.subjects) {
        if fleet.by_id.get(id).is_none_or(|host| host.record.removed_at.is_some()) {
            for step in lane.iter_mut().filter(|step| step.state == StepState::Pending) {
                (step.state, step.note) = (StepState::Skipped, Some("its subject has been removed".into()));
            }
        }
    }
    Ok(steps)
}

pub async fn resume(app: App, caller: Caller, operation: ResumeQueue) -> Result<Queue> {
    caller.require_somewhere(Permission::Run)?;
    let (wait, entry, lost) = (
        Wait::new(operation.wait)?,
        caller.did(&operation),
        operation.input.as_ref().and_then(|input| input.lost),
    );
    let id = queue_views::find(&app, &caller, &operation.id).await?.record.id.clone();
    // Or two at once could each run what the other has just made succeed.
    let turn = app.guards.hold_key(&id).await;
    let mut queue = queue_views::find(&app, &caller, &id).await?;
    if !queue.status.state.is_final() {
        drop(turn);
        require_say(&app, &caller, &queue)?;
        let entry = with_request(entry, &queue, &operation.input);
        return control(&app, &caller, &queue, QueueControl::Resume(lost), entry, wait).await;
    }
    if queue.status.state == QueueState::Succeeded {
        return Err(Error::conflict("the queue has succeeded; there is nothing to resume"));
    }
    let mut earlier = (*queue.status.clearance).clone();
    let is_latest = |(name, version): &(String, u32)| {
        app.definitions.get(name).is_ok_and(|latest| latest.version == *version)
    };
    earlier.granted_as.take_if(|_| !queue.record.definition.as_ref().is_some_and(is_latest));
    let clearance = app.plan(&caller.rights, |planner| planner.clear(&queue, earlier))?.into();
    let steps = reopened(&app, &queue, lost).await?;
    queue.status = QueueStatus { owner: caller.as_owner()?, clearance, ..QueueStatus::default() };
    submit(&app, queue, Some(steps), entry).await?;
    drop(turn);
    show_started(&app, &caller, &id, wait).await
}

pub async fn confirm(app: App, caller: Caller, operation: ConfirmStep) -> Result<Queue> {
    caller.require_somewhere(Permission::Run)?;
    approvals::require_person(&caller)?;
    let queue = queue_views::find(&app, &caller, &operation.id).await?;
    require_say(&app, &caller, &queue)?;
    let entry = with_request(caller.did(&operation), &queue, &operation);
    let ConfirmStep { step, subject, wait, .. } = operation;
    control(&app, &caller, &queue, QueueControl::Confirm { step, subject }, entry, Wait::new(wait)?).await
}

pub async fn approve(app: App, caller: Caller, operation: ApproveQueue) -> Result<Queue> {
    caller.require_somewhere(Permission::Approve)?;
    let queue = queue_views::find(&app, &caller, &operation.id).await?;
    let (QueueStatus { owner, clearance, .. }, fingerprint) =
        (&queue.status, queue_fingerprint(&app.keys, &queue));
    approvals::require_judge(
        &caller,
        covers(&app, &caller, Permission::Approve, &queue),
        &clearance.approver_groups,
    )?;
    if queue.status.state != QueueState::AwaitingApproval {
        return Err(Error::conflict("the queue does not await approval"));
    }
    approvals::require_second_person(&caller, owner, &clearance.approval, &operation.input, &fingerprint)?;
    let entry = describe_queue(caller.did(&operation), &app.fleet.read(), &queue);
    control(&app, &caller, &queue, QueueControl::Approve { fingerprint }, entry, Wait::new(operation.wait)?)
        .await
}
