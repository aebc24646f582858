//! Crons: what each is, how it stands, and its runs.

use drover_model::Timestamp;
use drover_model::crons::{CronRun, CronSpec};
use serde::{Deserialize, Serialize};

use crate::clearance::Clearance;
use crate::jobs::Owner;
use crate::sql::{json, query, values};
use crate::{Reader, Result, Transaction};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CronRecord {
    pub id: String,
    pub version: u32,
    /// Its name is always given.
    pub spec: CronSpec,
    /// The module whose Tasker it fires, in place of a job or a queue.
    pub tasker: Option<String>,
    pub owner: Owner,
    pub clearance: Clearance,
    /// The version of the saved queue that its approval is for.
    pub definition_version: Option<u32>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// When it last left agent mode. Hosts fire its slots up to then.
    pub handed_over_at: Option<Timestamp>,
    /// A digest of the crontab line that it came from.
    pub import_key: Option<String>,
    /// Whether it is still just what an import made of that line.
    pub is_as_imported: bool,
}

impl CronRecord {
    pub fn name(&self) -> &str {
        self.spec.name.as_deref().unwrap_or_default()
    }

    pub fn is_active(&self) -> bool {
        self.spec.paused != Some(true) && !self.clearance.awaits_approval()
    }
}

/// A version that hosts were given. They may report runs of it long after it was replaced.
#[derive(Serialize, Deserialize)]
pub struct CronVersion {
    pub key: String,
    pub record: CronRecord,
}

/// The slot that a job or a queue runs for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Firing {
    pub cron_id: String,
    pub version: u32,
    pub scheduled_at: Timestamp,
    pub by: FiredBy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum FiredBy {
    #[default]
    Scheduler,
    /// Its id.
    Host(String),
    Request,
}

/// How a cron stands in the scheduler, or on one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// The scheduler has handled, or the host has reported on, every slot up to here.
    pub handled: Timestamp,
    /// Set while the host should have the cron. It fires the slots after this time.
    pub assigned_after: Option<Timestamp>,
    /// The user that it is to run as there.
    pub user: Option<String>,
    /// Changes with the module's version and the secrets that it is to have there.
    pub stamp: Option<String>,
    /// The slot for which a Tasker is running.
    pub tasking: Option<Timestamp>,
    /// What the host last said that it has.
    pub held_version: Option<u32>,
    pub note: Option<String>,
    pub last_run: Option<CronRun>,
    pub durations_ms: Vec<u64>,
    pub is_failing: bool,
    pub is_overdue: bool,
}

/// Where a page of runs ended: the time and the source of the last.
pub type RunCursor = (i64, String);

impl Reader {
    /// Each with the ids of its cron and its host.
    pub async fn standings(&mut self) -> Result<Vec<(String, String, Standing)>> {
        let select = query!("SELECT cron_id, host_id, standing FROM cron_standings");
        self.all(select, |row| Ok((row.get(0)?, row.get(1)?, row.json(2)?))).await
    }

    /// Newest first.
    pub async fn cron_runs(
        &mut self,
        cron_id: &str,
        host_id: Option<&str>,
        after: Option<RunCursor>,
        limit: usize,
    ) -> Result<Vec<(RunCursor, CronRun)>> {
        let mut query = query!("SELECT scheduled_at, source, run FROM cron_runs WHERE cron_id = ?", cron_id)
            .and("source = ?", host_id);
        if let Some((scheduled_at, source)) = after {
            query = query.then(query!("AND (scheduled_at, source) < (?, ?)", scheduled_at, source));
        }
        let order = query!("ORDER BY scheduled_at DESC, source DESC LIMIT ?", limit as i64);
        self.all(query.then(order), |row| Ok(((row.get(0)?, row.get(1)?), row.json(2)?))).await
    }
}

impl Firing {
    /// What makes its run unique: the cron, the slot, and who fired it.
    pub fn key(&self, work_id: &str) -> (String, Timestamp, String) {
        let source = match &self.by {
            FiredBy::Scheduler => "",
            FiredBy::Host(id) => id,
            FiredBy::Request => work_id,
        };
        (self.cron_id.clone(), self.scheduled_at, source.into())
    }
}

impl Transaction {
    /// A slot keeps its first run: only news of that same job or queue replaces it.
    pub async fn put_cron_runs(
        &mut self,
        runs: impl IntoIterator<Item = ((String, Timestamp, String), CronRun)>,
    ) -> Result<()> {
        let rows = runs.into_iter().map(|((cron_id, scheduled_at, source), run)| {
            let work_id = run.job_id.as_deref().or(run.queue_id.as_deref()).unwrap_or_default();
            values![cron_id, scheduled_at.0, source, work_id, json(&run)]
        });
        let replace = "ON CONFLICT (cron_id, scheduled_at, source) DO UPDATE SET run = excluded.run WHERE cron_runs.work_id = excluded.work_id";
        self.for_rows(
            "INSERT INTO cron_runs (cron_id, scheduled_at, source, work_id, run)",
            rows.collect(),
            replace,
        )
        .await
    }

    /// Each with the ids of its cron and its host. `None` deletes it.
    pub async fn put_standings(&mut self, standings: Vec<(String, String, Option<Standing>)>) -> Result<()> {
        let (mut kept, mut gone) = (Vec::new(), Vec::new());
        for (cron_id, host_id, standing) in standings {
            match standing {
                Some(standing) => kept.push(values![cron_id, host_id, json(&standing)]),
                None => gone.push(values![cron_id, host_id]),
            }
        }
        let replace = "ON CONFLICT (cron_id, host_id) DO UPDATE SET standing = excluded.standing";
        self.for_rows("INSERT INTO cron_standings (cron_id, host_id, standing)", kept, replace).await?;
        // With a bare list of values, SQLite would read the whole table.
        let delete = "DELETE FROM cron_standings WHERE (cron_id, host_id) IN (SELECT column1, column2 FROM (";
        self.for_rows(delete, gone, ") AS gone)").await
    }

    /// Deletes some runs from before `cutoff`, and returns how many.
    pub async fn prune_cron_runs(&mut self, cutoff: Timestamp) -> Result<usize> {
        let delete = "DELETE FROM cron_runs WHERE (cron_id, scheduled_at, source) IN
                      (SELECT cron_id, scheduled_at, source FROM cron_runs WHERE scheduled_at < ? LIMIT 2000)";
        Ok(self.execute(query!(delete, cutoff.0)).await? as usize)
    }
}
