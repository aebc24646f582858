//! Queues that are put together a step at a time. Until it is submitted, a draft is its maker's alone.

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::queues::{
    CreateDraft, DraftSpec, DraftStep, OtherStep, Queue, QueueSpec, QueueState, StepSpec, StepTarget,
    SubmitDraft,
};
use drover_model::{Error, Result, names};
use drover_store::queues::{DraftRow, QueueRecord, QueueRow};
use serde_json::json;
use tokio::sync::OwnedMutexGuard;

use super::job_views::Wait;
use super::{jobs, queue_views, queues};
use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::new_id;

const MAX_NEEDS: usize = 1000;

/// So that no step joins a queue while that is being submitted.
async fn take_turn(app: &App, caller: &Caller) -> Result<OwnedMutexGuard<()>> {
    Ok(app.guards.hold_key(&caller.identity()?.1.user_id).await)
}

async fn own(app: &App, caller: &Caller, id: &str) -> Result<Option<DraftRow>> {
    Ok(app.store.read().await?.draft(id).await?.filter(|draft| caller.is_user(&draft.user_id)))
}

pub async fn create(app: App, caller: Caller, operation: CreateDraft) -> Result<DraftStep> {
    let DraftSpec { target, module, params, needs } = operation.input.clone();
    let (id, wanted) = (new_id(), BTreeSet::from_iter(needs.into_iter().flatten()));
    let mut step = StepSpec {
        id: id.clone(),
        target: Some(StepTarget::Hosts(target.clone())),
        module: Some(module),
        params,
        ..StepSpec::default()
    };
    jobs::plan(&app, &caller, step.job(target, &Default::default())?)?;
    if wanted.len() > MAX_NEEDS {
        return Err(Error::too_large(format!("a draft step needs at most {MAX_NEEDS} others")));
    }
    let (_turn, mut joined) = (take_turn(&app, &caller).await?, Vec::new());
    for need in wanted {
        let unknown =
            Error::invalid(format!("there is no step {:?} to depend on", names::shorten(&need, 80)));
        match queue_views::look_up(&app, &caller, &need).await {
            Ok(Some(queue)) if queue.spec.steps().iter().any(|step| step.id == need) => {
                step.waits_for
                    .get_or_insert_default()
                    .push(OtherStep { queue: queue.record.id.clone(), step: need });
            }
            Ok(None) => {
                joined.push(own(&app, &caller, &need).await?.ok_or(unknown)?.queue_id);
                step.needs.get_or_insert_default().push(need);
            }
            Err(error) if error.kind != drover_model::ErrorKind::NotFound => return Err(error),
            _ => return Err(unknown),
        }
    }
    let queue_id = joined.iter().min().unwrap_or(&id).clone();
    joined.retain(|other| *other != queue_id);
    let entry = caller.did(&operation).details(json!({"queue_id": queue_id, "step": step}));
    let mut transaction = app.begin_leading().await?;
    transaction
        .insert_draft(&DraftRow { queue_id, user_id: caller.identity()?.1.user_id.clone(), step }, &joined)
        .await?;
    app.commit(transaction, entry).await?;
    Ok(DraftStep { id })
}

/// The id and steps of the queue that this step is part of.
async fn gather(app: &App, caller: &Caller, id: &str) -> Result<(String, QueueSpec)> {
    let queue_id = own(app, caller, id).await?.ok_or_else(queue_views::no_such_queue)?.queue_id;
    let steps =
        app.store.read().await?.drafts_of(&queue_id).await?.into_iter().map(|draft| draft.step).collect();
    Ok((queue_id, QueueSpec { steps: Some(steps), ..QueueSpec::default() }))
}

pub async fn view(app: &App, caller: &Caller, id: &str) -> Result<Queue> {
    let (id, spec) = gather(app, caller, id).await?;
    let made = id
        .parse::<uuid::Uuid>()
        .ok()
        .and_then(|id| id.get_timestamp())
        .map_or(0, |time| time.to_unix().0 as i64);
    let record = QueueRecord {
        id,
        created_at: drover_model::Timestamp(0).plus_seconds(made),
        ..QueueRecord::default()
    };
    let queue = QueueRow { record: record.into(), spec: spec.into(), ..QueueRow::default() };
    let described = queue_views::describe(app, caller, &queue, vec![Default::default(); queue.slots()]);
    Ok(Queue { state: QueueState::Draft, owner: caller.name.clone(), hosts: None, ..described })
}

/// Makes a queue of the draft, to run or only to be cancelled. Returns its id, and whether it is new.
pub async fn close(
    app: &App,
    caller: &Caller,
    id: &str,
    is_stopped: bool,
    entry: Entry,
) -> Result<(String, bool)> {
    caller.require_somewhere(Permission::Run)?;
    let _turn = take_turn(app, caller).await?;
    if let Some(queue) = queue_views::look_up(app, caller, id).await? {
        return Ok((queue.record.id.clone(), false));
    }
    let (id, spec) = gather(app, caller, id).await?;
    let mut queue = queues::plan(app, caller, spec).await?;
    (Arc::make_mut(&mut queue.record).id, queue.status.is_stopped) = (id.clone(), is_stopped);
    queues::submit(app, queue, None, entry).await.map(|()| (id, true))
}

pub async fn submit(app: App, caller: Caller, operation: SubmitDraft) -> Result<Queue> {
    let wait = Wait::new(operation.wait)?;
    let (id, _) = close(&app, &caller, &operation.id, false, caller.did(&operation)).await?;
    queues::show_started(&app, &caller, &id, wait).await
}
