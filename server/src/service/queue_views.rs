//! Reading queues. A queue is shown whole or not at all, since its steps name all of its hosts.

use drover_model::access::Permission;
use drover_model::queues::{GetQueue, ListQueues, Queue, QueueState, Step, StepState};
use drover_model::{Error, Page, Result, page_size};
use drover_store::queues::{QueueRow, StepStatus};

use super::drafts;
use super::job_views::Wait;
use crate::app::App;
use crate::caller::Caller;
use crate::plan::host_names;

/// For one page of a search by name, which has no index.
const MAX_SEARCHED: usize = 5000;
const FEW_HOSTS: usize = 8;

/// Its owner has seen all of it, and must be able to stop it whatever rights they have left.
pub fn is_visible(app: &App, caller: &Caller, queue: &QueueRow) -> bool {
    caller.is_whole(&queue.status.owner)
        || app.plan(&caller.rights, |planner| planner.reads(&queue.status.clearance))
}

pub fn no_such_queue() -> Error {
    Error::not_found("there is no such queue")
}

/// `id` is a queue's, or that of one of the draft steps that it was made from. `None` if there is no such queue yet.
pub async fn look_up(app: &App, caller: &Caller, id: &str) -> Result<Option<QueueRow>> {
    caller.require_somewhere(Permission::View)?;
    let mut reader = app.store.read().await?;
    let mut queue = reader.queue(id).await?;
    if queue.is_none()
        && let Some(draft) = reader.draft(id).await?
    {
        queue = reader.queue(&draft.queue_id).await?;
    }
    queue
        .map(|queue| Some(queue).filter(|queue| is_visible(app, caller, queue)).ok_or_else(no_such_queue))
        .transpose()
}

pub async fn find(app: &App, caller: &Caller, id: &str) -> Result<QueueRow> {
    look_up(app, caller, id).await?.ok_or_else(no_such_queue)
}

fn summary(caller: &Caller, QueueRow { record, status, .. }: &QueueRow) -> Queue {
    let (definition, version) = record.definition.clone().unzip();
    Queue {
        id: record.id.clone(),
        name: record.name.clone(),
        state: status.state,
        definition,
        version,
        values: caller.shown(record.values.clone()),
        reason: record.reason.clone(),
        owner: status.owner.name.clone(),
        note: status.note.clone(),
        approval: status.clearance.approval.clone(),
        cron_id: record.firing.as_ref().map(|firing| firing.cron_id.clone()),
        created_at: record.created_at,
        ended_at: status.ended_at,
        ..Queue::default()
    }
}

pub fn describe(app: &App, caller: &Caller, queue: &QueueRow, steps: Vec<StepStatus>) -> Queue {
    let specs = queue.spec.steps();
    let steps = steps.into_iter().enumerate().map(|(slot, step)| Step {
        id: specs[slot % specs.len()].id.clone(),
        subject: queue.record.subjects.get(slot / specs.len()).map(|(_, name)| name.clone()),
        state: step.state,
        job_id: step.job_ids.last().cloned(),
        job_ids: step.job_ids,
        note: step.note,
        confirmed_by: step.confirmed_by,
        started_at: step.started_at,
        ended_at: step.ended_at,
    });
    Queue {
        hosts: Some(host_names(&app.fleet.read(), &queue.status.clearance).into_iter().collect()),
        spec: Some(caller.shown((*queue.spec).clone())),
        steps: Some(steps.collect()),
        ..summary(caller, queue)
    }
}

async fn is_listed(app: &App, caller: &Caller, queue: &QueueRow, is_brief: bool) -> Result<bool> {
    if !is_brief || caller.is_whole(&queue.status.owner) || caller.rights.has_everywhere(Permission::View) {
        return Ok(is_visible(app, caller, queue));
    }
    if app.plan(&caller.rights, |planner| planner.reads_hosts(&queue.status.clearance)) == Some(false) {
        return Ok(false);
    }
    let whole = app.store.read().await?.queue(&queue.record.id).await?;
    Ok(whole.is_some_and(|whole| is_visible(app, caller, &whole)))
}

async fn waits_for_a_person(app: &App, listed: &QueueRow) -> Result<bool> {
    let mut reader = app.store.read().await?;
    // The row of a list has no steps.
    let Some(queue) = reader.queue(&listed.record.id).await? else { return Ok(false) };
    Ok(queue.status.state == QueueState::Running
        && queue.spec.steps().iter().any(|step| step.confirm == Some(true))
        && reader.steps(&queue).await?.iter().any(|step| step.state == StepState::Waiting))
}

pub async fn list(
    app: App,
    caller: Caller,
    ListQueues { state, name, waiting, mut cursor, limit }: ListQueues,
) -> Result<Page<Queue>> {
    caller.require_somewhere(Permission::View)?;
    let (size, mut found) = (page_size(limit)?, Vec::new());
    let (mut at_once, mut searched, only_waiting) = (size + 1, 0, waiting == Some(true));
    let state = state.or(only_waiting.then_some(QueueState::Running));
    let is_named = |queue: &QueueRow| name.is_none() || queue.record.name == name;
    // Whoever sees few hosts can see few queues, and the search for those is long.
    let mut mentions =
        app.fleet.read().visible_ids(&caller.rights, None).filter(|ids| ids.len() <= FEW_HOSTS);
    if let Some(ids) = &mut mentions {
        ids.push(caller.as_owner()?.user_id);
    }
    while found.len() <= size {
        let rows =
            app.store.read().await?.queues(state, mentions.as_deref(), cursor.as_deref(), at_once).await?;
        for (queue, is_brief) in rows.iter().filter(|(queue, _)| is_named(queue)) {
            if found.len() <= size
                && is_listed(&app, &caller, queue, *is_brief).await?
                && (!only_waiting || waits_for_a_person(&app, queue).await?)
            {
                found.push(summary(&caller, queue));
            }
        }
        let Some((last, _)) = rows.last().filter(|_| rows.len() == at_once) else { break };
        (cursor, at_once) = (Some(last.record.id.clone()), at_once.max(500));
        searched += rows.len();
        if name.is_some() && searched >= MAX_SEARCHED && found.len() <= size {
            return Ok(Page { items: found, next: cursor });
        }
    }
    Ok(Page::cut(found, size, |queue| queue.id.clone()))
}

pub async fn get(app: App, caller: Caller, GetQueue { id, wait, brief }: GetQueue) -> Result<Queue> {
    let wait = Wait::new(wait)?;
    match look_up(&app, &caller, &id).await? {
        Some(queue) if wait.is_none() || queue.status.state.is_final() => {
            view(&app, &caller, queue, brief.unwrap_or_default()).await
        }
        Some(queue) => after_waiting(&app, &caller, &queue.record.id, wait, brief.unwrap_or_default()).await,
        None => drafts::view(&app, &caller, &id).await,
    }
}

async fn view(app: &App, caller: &Caller, queue: QueueRow, is_brief: bool) -> Result<Queue> {
    if is_brief {
        return Ok(summary(caller, &queue));
    }
    let steps = app.store.read().await?.steps(&queue).await?;
    Ok(describe(app, caller, &queue, steps))
}

/// `id` is the queue's own.
pub async fn after_waiting(
    app: &App,
    caller: &Caller,
    id: &str,
    wait: Wait,
    is_brief: bool,
) -> Result<Queue> {
    let ending = app.events.ending_of(id);
    if !wait.is_none() && !app.store.read().await?.has_queue_ended(id).await? {
        wait.for_ending(ending).await;
    }
    view(app, caller, find(app, &caller.refreshed(&app.directory())?, id).await?, is_brief).await
}
