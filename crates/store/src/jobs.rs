//! Jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::access::Scope;
use drover_model::jobs::{Approval, Counts, JobSpec, JobState};
use drover_model::rights::Kind;
use serde::{Deserialize, Serialize};

use crate::crons::Firing;
use crate::sql::{Query, Row, Value, json, query, values};
use crate::{Reader, Result, Transaction};

pub type Params = BTreeMap<String, String>;

/// Whose rights a piece of work runs with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    pub user_id: String,
    /// The API token that started it. A session's end, or a token's expiry, does not stop work.
    pub token_id: Option<String>,
    pub scope: Option<Scope>,
    /// The ids of the users who may have held that token or session.
    pub holders: BTreeSet<String>,
}

/// An idempotency key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Once {
    /// The owner's id and the key that they gave.
    pub key: String,
    /// Tells a repeat of the request from another use of its key.
    pub request_sha256: String,
}

/// The step that a job is an attempt at.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepLink {
    pub queue_id: String,
    pub step: String,
    pub slot: usize,
    /// The saved queue, if a grant that names it covers the job.
    pub granted_as: Option<String>,
    /// Whether later steps may read its output.
    pub is_needed: bool,
}

/// What never changes about a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: String,
    /// Without its parameters, which may be large.
    pub spec: JobSpec,
    pub summary: String,
    pub module_versions: BTreeSet<String>,
    pub owner: Owner,
    pub created_at: Timestamp,
    pub retry_of: Option<String>,
    pub once: Option<Once>,
    pub step: Option<StepLink>,
    /// Also of a step, if a cron started its queue.
    pub firing: Option<Firing>,
    /// An approver must be in one group of each of these.
    pub approver_groups: Vec<BTreeSet<String>>,
}

impl JobRecord {
    pub fn kind(&self) -> Kind<'_> {
        Kind {
            module: &self.spec.module,
            queue: self.step.as_ref().and_then(|step| step.granted_as.as_deref()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub state: JobState,
    pub note: Option<String>,
    pub approval: Option<Approval>,
    pub is_cancelled: bool,
    /// How many hosts have had their turn.
    pub released: u32,
    /// On the ready clock: when the latest batch got its turn, and when the next may.
    pub turn_ms: i64,
    pub next_turn_ms: Option<i64>,
    pub accepted_lost: u32,
    pub ended_at: Option<Timestamp>,
    /// Their total always holds; the states only once the job has ended.
    pub counts: Counts,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRow {
    pub record: Arc<JobRecord>,
    pub status: JobStatus,
    /// Empty in lists.
    pub params: Arc<Params>,
}

#[derive(Default)]
pub struct JobFilter {
    pub state: Option<JobState>,
    pub owner: Option<String>,
    /// Only jobs on at least one of these.
    pub host_ids: Option<Vec<String>>,
    pub before_id: Option<String>,
}

const LATEST_JOBS: usize = 1000;
const SELECT: &str = "SELECT record, status, params FROM jobs";

fn read(row: &Row) -> Result<JobRow> {
    Ok(JobRow { record: row.json(0)?, status: row.json(1)?, params: row.json(2)? })
}

impl Reader {
    pub async fn job(&mut self, id: &str) -> Result<Option<JobRow>> {
        self.first(query!(format!("{SELECT} WHERE id = ?"), id), read).await
    }

    pub async fn job_by_key(&mut self, idempotency_key: &str) -> Result<Option<JobRow>> {
        self.first(query!(format!("{SELECT} WHERE idempotency_key = ?"), idempotency_key), read).await
    }

    pub async fn jobs_by_id(&mut self, ids: &[String]) -> Result<Vec<JobRow>> {
        self.all(query!(format!("{SELECT} WHERE {}", self.is_among("id")), json(&ids)), read).await
    }

    pub async fn open_jobs(&mut self) -> Result<Vec<JobRow>> {
        self.all(
            query!(format!("{SELECT} WHERE state IN ('awaiting_approval', 'running', 'paused') ORDER BY id")),
            read,
        )
        .await
    }

    /// Of queues first, since a queue may start a job and end meanwhile.
    pub async fn open_owners(&mut self) -> Result<Vec<Owner>> {
        let of_queues = self.open_queues().await?.into_iter().map(|queue| queue.status.owner);
        Ok(of_queues.chain(self.open_jobs().await?.iter().map(|job| job.record.owner.clone())).collect())
    }

    /// Adds that the job is on one of these hosts. It goes through the job's hosts or through these, whichever are fewer.
    fn and_on(&self, query: Query, host_ids: &[String]) -> Query {
        let has = |condition: &str| {
            format!("EXISTS (SELECT 1 FROM executions WHERE job_id = jobs.id AND {condition})")
        };
        // The expression keeps the planner from the index of hosts.
        let (is_wider, looked_up, scanned) =
            (has("position = ?"), has(&self.is_among("host_id")), has(&self.is_among("host_id || ''")));
        let condition = format!("AND CASE WHEN {is_wider} THEN {looked_up} ELSE {scanned} END");
        query.then(query!(condition, host_ids.len() as i64, json(&host_ids), json(&host_ids)))
    }

    /// The same, for many jobs: it goes through all that these hosts have run in this range of ids.
    fn and_run_by(&self, query: Query, host_ids: &[String], ids: Range<&str>) -> Query {
        let on_hosts = self.is_among("host_id");
        let condition = format!(
            "AND id IN (SELECT job_id FROM executions WHERE {on_hosts} AND job_id >= ? AND job_id < ?)"
        );
        query.then(query!(condition, json(&host_ids), ids.start, ids.end))
    }

    /// Those of the jobs that are on at least one of these hosts.
    pub async fn jobs_on(&mut self, ids: &[&str], host_ids: &[String]) -> Result<Vec<String>> {
        let select = query!(format!("SELECT id FROM jobs WHERE {}", self.is_among("id")), json(&ids));
        self.all(self.and_on(select, host_ids), |row| row.get(0)).await
    }

    /// Of the jobs whose ids are in this range, and that are on one of these hosts or on any.
    pub async fn count_jobs(
        &mut self,
        ids: Range<&str>,
        host_ids: Option<&[String]>,
    ) -> Result<Vec<(JobState, u32)>> {
        let is_wanted = |state: &&JobState| host_ids.is_none() || **state != JobState::Succeeded;
        // Naming each state lets the index on state and id answer alone.
        let states: Vec<String> =
            JobState::ALL.iter().filter(is_wanted).map(|state| format!("'{state}'")).collect();
        let select = format!(
            "SELECT state, COUNT(*) FROM jobs WHERE state IN ({}) AND id >= ? AND id < ?",
            states.join(",")
        );
        let (select, by_state) = (query!(select, ids.start, ids.end), query!("GROUP BY state"));
        let read = |row: &Row| Ok((row.word(0)?, row.get::<i64>(1)? as u32));
        let Some(host_ids) = host_ids else { return self.all(select.then(by_state), read).await };
        // Most jobs succeed, and those are counted as what is left of all that the hosts have run.
        let all = format!(
            "UNION ALL SELECT 'succeeded', COUNT(DISTINCT job_id) FROM executions WHERE {} AND job_id >= ? AND job_id < ?",
            self.is_among("host_id")
        );
        let query = self.and_on(select, host_ids).then(by_state).then(query!(
            all,
            json(&host_ids),
            ids.start,
            ids.end
        ));
        let mut counts = self.all(query, read).await?;
        let all: u32 =
            counts.extract_if(.., |(state, _)| *state == JobState::Succeeded).map(|(_, all)| all).sum();
        counts.push((JobState::Succeeded, all - counts.iter().map(|(_, count)| count).sum::<u32>()));
        Ok(counts)
    }

    /// Newest first.
    pub async fn jobs(&mut self, filter: &JobFilter, limit: usize) -> Result<Vec<JobRow>> {
        // Most jobs succeed, so any other state narrows the search more than an owner does.
        let is_rare = filter.state.is_some_and(|state| state != JobState::Succeeded);
        let select = |columns: &str| {
            query!(format!("SELECT {columns} FROM jobs WHERE TRUE"))
                .and("state = ?", filter.state.map(JobState::as_str))
                .and(if is_rare { "owner || '' = ?" } else { "owner = ?" }, filter.owner.as_ref())
                .and("id < ?", filter.before_id.as_ref())
        };
        let (listed, newest) = (
            || select("record, status, '{}'"),
            |count: usize| query!("ORDER BY id DESC LIMIT ?", count as i64),
        );
        let Some(host_ids) = &filter.host_ids else {
            return self.all(listed().then(newest(limit)), read).await;
        };
        // Busy hosts fill the page from the latest jobs. Quiet ones have run few, so those are looked up.
        let last = select("id").then(newest(1)).then(query!("OFFSET ?", (LATEST_JOBS + 4 * limit) as i64));
        let last: Option<String> = self.first(last, |row| row.get(0)).await?;
        let latest = self.and_on(listed().and("id >= ?", last.as_ref()), host_ids);
        let mut jobs = self.all(latest.then(newest(limit)), read).await?;
        if let Some(last) = last.filter(|_| jobs.len() < limit) {
            let earlier = self.and_run_by(listed(), host_ids, ""..&last);
            jobs.extend(self.all(earlier.then(newest(limit - jobs.len())), read).await?);
        }
        Ok(jobs)
    }
}

fn status_values(job: &JobRow) -> Vec<Value> {
    values![&job.record.id, job.status.state.as_str(), job.status.ended_at.map(|at| at.0), json(&job.status)]
}

impl Transaction {
    pub async fn insert_jobs(&mut self, jobs: &[JobRow]) -> Result<()> {
        self.note_rollouts(jobs).await?;
        let rows = jobs.iter().map(|job| {
            let JobRecord { owner, once, .. } = &*job.record;
            let mut row = status_values(job);
            row.extend(values![
                owner.name.to_lowercase(),
                once.as_ref().map(|once| &once.key),
                json(&job.record),
                json(&job.params)
            ]);
            row
        });
        self.for_rows(
            "INSERT INTO jobs (id, state, ended_at, status, owner, idempotency_key, record, params)",
            rows.collect(),
            "",
        )
        .await
    }

    pub async fn update_jobs(&mut self, jobs: &[JobRow]) -> Result<()> {
        self.update_statuses("jobs", jobs.iter().map(status_values).collect()).await
    }

    pub(crate) async fn update_statuses(&mut self, table: &str, rows: Vec<Vec<Value>>) -> Result<()> {
        let update = format!(
            ") UPDATE {table} SET state = fresh.state, ended_at = fresh.ended_at, status = fresh.status FROM fresh WHERE {table}.id = fresh.id"
        );
        self.for_rows("WITH fresh (id, state, ended_at, status) AS (", rows, &update).await
    }

    /// From each table, deletes the rows whose column holds one of the ids.
    pub(crate) async fn delete_among(&mut self, columns: &[(&str, &str)], ids: &[String]) -> Result<()> {
        for (table, column) in columns {
            let delete = format!("DELETE FROM {table} WHERE {}", self.is_among(column));
            self.execute(query!(delete, json(&ids))).await?;
        }
        Ok(())
    }

    /// Deletes the tallies and briefs of the work that is gone, whichever release has pruned it.
    pub async fn prune_summaries(&mut self, ids_below: &str) -> Result<()> {
        for (table, column, work) in [("tallies", "job_id", "jobs"), ("queue_briefs", "queue_id", "queues")] {
            let is_gone = format!("NOT EXISTS (SELECT 1 FROM {work} WHERE id = {column})");
            self.execute(query!(format!("DELETE FROM {table} WHERE {column} < ? AND {is_gone}"), ids_below))
                .await?;
        }
        Ok(())
    }

    /// Deletes some jobs that ended before `cutoff`, with their executions, and returns how many.
    /// Ids rise with time, and `ids_below` spares the search those that are too new.
    pub async fn prune_jobs(&mut self, cutoff: Timestamp, ids_below: &str) -> Result<usize> {
        const EXECUTIONS_AT_ONCE: u32 = 2000;
        let old = query!(
            "SELECT id, status FROM jobs WHERE id < ? AND ended_at < ? ORDER BY id LIMIT 500",
            ids_below,
            cutoff.0
        );
        let old: Vec<(String, JobStatus)> = self.all(old, |row| Ok((row.get(0)?, row.json(1)?))).await?;
        let mut executions = 0;
        let some = old.into_iter().map_while(|(id, status)| {
            let has_room = executions < EXECUTIONS_AT_ONCE;
            executions += status.counts.total();
            has_room.then_some(id)
        });
        let ids: Vec<String> = some.collect();
        self.delete_among(&[("executions", "job_id"), ("jobs", "id")], &ids).await?;
        Ok(ids.len())
    }
}
