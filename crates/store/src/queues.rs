//! Queues, their steps, and draft steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::jobs::ExecutionState;
use drover_model::queues::{LostAs, QueueSpec, QueueState, StepSpec, StepState};
use serde::{Deserialize, Serialize};

use crate::clearance::{Clearance, Reach};
use crate::crons::Firing;
use crate::executions::ExecutionRow;
use crate::jobs::{Once, Owner, Params};
use crate::sql::{Query, Row, Value, json, query, values};
use crate::{Reader, Result, Transaction};

/// What never changes about a queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueRecord {
    pub id: String,
    pub name: Option<String>,
    /// Its name and version.
    pub definition: Option<(String, u32)>,
    pub values: Params,
    /// Under `for_each`, the id and name of each lane's host.
    pub subjects: Vec<(String, String)>,
    pub reason: Option<String>,
    pub created_at: Timestamp,
    pub firing: Option<Firing>,
    pub once: Option<Once>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueStatus {
    pub state: QueueState,
    pub note: Option<String>,
    /// Whoever submitted it, or last resumed it after its end.
    pub owner: Owner,
    pub clearance: Arc<Clearance>,
    pub is_stopped: bool,
    /// How many lanes have had their turn, and on the ready clock when the next may.
    pub released: u32,
    pub next_turn_ms: Option<i64>,
    /// Whether each step of another queue that it waits for succeeded, once that is known. By `QUEUE/STEP`.
    pub others: BTreeMap<String, bool>,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueRow {
    pub record: Arc<QueueRecord>,
    pub status: QueueStatus,
    /// Empty in lists.
    pub spec: Arc<QueueSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepStatus {
    pub state: StepState,
    pub job_ids: Vec<String>,
    pub note: Option<String>,
    pub confirmed_by: Option<String>,
    /// It was skipped because too many other lanes failed.
    pub is_held_back: bool,
    /// What a person said of hosts that were lost while its job was still open, by their ids.
    pub verdicts: BTreeMap<String, LostAs>,
    pub retries: u32,
    /// On the ready clock.
    pub retry_at_ms: i64,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// The latest on each host, by its id. Kept here, since a job may be pruned before its queue.
    pub results: BTreeMap<String, HostResult>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostResult {
    pub host: String,
    pub state: ExecutionState,
    /// In this attempt or an earlier one.
    pub has_run: bool,
    pub exit_code: Option<i32>,
    pub stdout: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DraftRow {
    pub queue_id: String,
    pub user_id: String,
    pub step: StepSpec,
}

const BRIEF_HOSTS: usize = 16;
const SELECT: &str = "SELECT record, status, spec FROM queues";

fn read(row: &Row) -> Result<QueueRow> {
    Ok(QueueRow { record: row.json(0)?, status: row.json(1)?, spec: row.json(2)? })
}

fn status_values(QueueRow { record, status, .. }: &QueueRow) -> Vec<Value> {
    values![&record.id, status.state.as_str(), status.ended_at.map(|at| at.0), json(status)]
}

impl Reader {
    pub async fn queue(&mut self, id: &str) -> Result<Option<QueueRow>> {
        self.first(query!(format!("{SELECT} WHERE id = ?"), id), read).await
    }

    /// Without reading the queue, which may be large. One that is gone has ended.
    pub async fn has_queue_ended(&mut self, id: &str) -> Result<bool> {
        Ok(self
            .first(query!("SELECT id FROM queues WHERE id = ? AND ended_at IS NULL", id), |_| Ok(()))
            .await?
            .is_none())
    }

    pub async fn queue_by_key(&mut self, idempotency_key: &str) -> Result<Option<QueueRow>> {
        self.first(query!(format!("{SELECT} WHERE idempotency_key = ?"), idempotency_key), read).await
    }

    pub async fn open_queues(&mut self) -> Result<Vec<QueueRow>> {
        self.all(
            query!(format!("{SELECT} WHERE state IN ('awaiting_approval', 'running', 'paused') ORDER BY id")),
            read,
        )
        .await
    }

    /// Newest first, each with whether it is a brief. `mentions` are ids of hosts or users: a queue that has
    /// none of them may be left out unread.
    pub async fn queues(
        &mut self,
        state: Option<QueueState>,
        mentions: Option<&[String]>,
        before_id: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(QueueRow, bool)>> {
        let select = "SELECT COALESCE(brief.record, queues.record), COALESCE(brief.status, queues.status), '{}', brief.ended_at
            FROM queues LEFT JOIN queue_briefs brief ON queue_id = id AND brief.ended_at = queues.ended_at WHERE TRUE";
        let mut query =
            query!(select).and("state = ?", state.map(QueueState::as_str)).and("id < ?", before_id);
        if let Some(ids) = mentions {
            let any = ids.iter().map(|id| query!("OR queues.status LIKE ?", format!("%{id}%")));
            query = any
                .fold(query.then(query!("AND (brief.ended_at IS NOT NULL")), Query::then)
                .then(query!(")"));
        }
        let query = query.then(query!("ORDER BY id DESC LIMIT ?", limit as i64));
        self.all(query, |row| Ok((read(row)?, row.get::<Option<i64>>(3)?.is_some()))).await
    }

    /// One for each slot.
    pub async fn steps(&mut self, queue: &QueueRow) -> Result<Vec<StepStatus>> {
        let select = query!("SELECT slot, status FROM steps WHERE queue_id = ?", &queue.record.id);
        let stored = self.all(select, |row| Ok((row.get::<i64>(0)? as usize, row.json(1)?))).await?;
        let mut stored: BTreeMap<usize, StepStatus> = stored.into_iter().collect();
        Ok((0..queue.slots()).map(|slot| stored.remove(&slot).unwrap_or_default()).collect())
    }

    async fn drafts(&mut self, column: &str, value: &str) -> Result<Vec<DraftRow>> {
        let select = query!(
            format!("SELECT queue_id, user_id, step FROM drafts WHERE {column} = ? ORDER BY id"),
            value
        );
        self.all(select, |row| {
            Ok(DraftRow { queue_id: row.get(0)?, user_id: row.get(1)?, step: row.json(2)? })
        })
        .await
    }

    pub async fn draft(&mut self, id: &str) -> Result<Option<DraftRow>> {
        Ok(self.drafts("id", id).await?.pop())
    }

    pub async fn drafts_of(&mut self, queue_id: &str) -> Result<Vec<DraftRow>> {
        self.drafts("queue_id", queue_id).await
    }
}

impl QueueRow {
    pub fn slots(&self) -> usize {
        self.spec.steps().len() * self.record.subjects.len().max(1)
    }

    /// Of a wide queue that has ended: all that a list shows of it, and a few of its hosts.
    /// Whoever may not see this may not see the queue.
    fn brief(&self) -> Option<Vec<Value>> {
        let (clearance, ended_at) = (&self.status.clearance, self.status.ended_at?);
        let some = |ids: &BTreeSet<String>| ids.iter().take(BRIEF_HOSTS).cloned().collect();
        let mut sets = clearance.reach.iter().map(|reach| &reach.host_ids).chain([&clearance.subjects]);
        sets.find(|ids| ids.len() > BRIEF_HOSTS)?;
        let reach =
            clearance.reach.iter().map(|reach| Reach { host_ids: some(&reach.host_ids), ..reach.clone() });
        let clearance = Clearance {
            reach: reach.collect(),
            subjects: some(&clearance.subjects),
            granted_as: clearance.granted_as.clone(),
            approval: clearance.approval.clone(),
            ..Clearance::default()
        };
        let (record, status) = (
            QueueRecord { subjects: Vec::new(), ..(*self.record).clone() },
            QueueStatus { clearance: clearance.into(), ..self.status.clone() },
        );
        Some(values![&record.id, ended_at.0, json(&record), json(&status)])
    }
}

impl Transaction {
    pub async fn insert_queues(&mut self, queues: &[QueueRow]) -> Result<()> {
        let rows = queues.iter().map(|queue| {
            let key = queue.record.once.as_ref().map(|once| &once.key);
            status_values(queue)
                .into_iter()
                .chain(values![key, json(&queue.record), json(&queue.spec)])
                .collect()
        });
        self.for_rows(
            "INSERT INTO queues (id, state, ended_at, status, idempotency_key, record, spec)",
            rows.collect(),
            "",
        )
        .await?;
        self.put_briefs(queues).await
    }

    pub async fn update_queues(&mut self, queues: &[QueueRow]) -> Result<()> {
        self.update_statuses("queues", queues.iter().map(status_values).collect()).await?;
        self.put_briefs(queues).await
    }

    async fn put_briefs(&mut self, queues: &[QueueRow]) -> Result<()> {
        let replace =
            "ON CONFLICT (queue_id) DO UPDATE SET ended_at = excluded.ended_at, status = excluded.status";
        let rows = queues.iter().filter_map(QueueRow::brief).collect();
        self.for_rows("INSERT INTO queue_briefs (queue_id, ended_at, record, status)", rows, replace).await
    }

    /// Each with its queue's id and its slot.
    pub async fn put_steps(&mut self, steps: Vec<(&str, usize, &StepStatus)>) -> Result<()> {
        let rows =
            steps.into_iter().map(|(queue_id, slot, status)| values![queue_id, slot as i64, json(status)]);
        let replace = "ON CONFLICT (queue_id, slot) DO UPDATE SET status = excluded.status";
        self.for_rows("INSERT INTO steps (queue_id, slot, status)", rows.collect(), replace).await
    }

    /// Stores the step, and moves the steps of the `joined` queues into its own.
    pub async fn insert_draft(&mut self, draft: &DraftRow, joined: &[String]) -> Result<()> {
        let join = format!("UPDATE drafts SET queue_id = ? WHERE {}", self.is_among("queue_id"));
        self.execute(query!(join, &draft.queue_id, json(&joined))).await?;
        let insert = "INSERT INTO drafts (id, queue_id, user_id, step) VALUES (?, ?, ?, ?)";
        self.execute(query!(insert, &draft.step.id, &draft.queue_id, &draft.user_id, json(&draft.step)))
            .await
            .map(drop)
    }

    /// As `prune_jobs`. A draft goes with its queue or, if it was never submitted, once its last step is that old.
    pub async fn prune_queues(&mut self, cutoff: Timestamp, ids_below: &str) -> Result<usize> {
        let old = query!(
            "SELECT id FROM queues WHERE id < ? AND ended_at < ? ORDER BY id LIMIT 20",
            ids_below,
            cutoff.0
        );
        let mut ids: Vec<String> = self.all(old, |row| row.get(0)).await?;
        let abandoned = "SELECT queue_id FROM drafts WHERE queue_id < ? AND NOT EXISTS (SELECT 1 FROM queues WHERE queues.id = queue_id)
                         GROUP BY queue_id HAVING MAX(id) < ? LIMIT 20";
        ids.extend(self.all(query!(abandoned, ids_below, ids_below), |row| row.get::<String>(0)).await?);
        self.delete_among(&[("steps", "queue_id"), ("drafts", "queue_id"), ("queues", "id")], &ids).await?;
        Ok(ids.len())
    }
}

impl HostResult {
    pub fn of(execution: &ExecutionRow) -> Self {
        let ExecutionRow { host, state, status, .. } = execution;
        Self {
            host: host.clone(),
            state: *state,
            has_run: status.started_at.is_some() || *state == ExecutionState::Lost,
            exit_code: status.exit_code,
            stdout: status.excerpt.clone(),
            error: status.error.as_deref().map(|error| drover_model::names::shorten(error, 200)),
        }
    }
}
