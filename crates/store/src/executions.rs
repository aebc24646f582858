//! Executions and their output.

use std::collections::HashMap;

use drover_model::Timestamp;
use drover_model::jobs::ExecutionState;
use serde::{Deserialize, Serialize};

use crate::sql::{Row, json, query, values};
use crate::{Reader, Result, Store, Transaction};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExecutionRow {
    pub job_id: String,
    /// Its place among the job's hosts, which are in the order of their names.
    pub position: u32,
    pub host_id: String,
    pub host: String,
    pub state: ExecutionState,
    pub status: ExecutionStatus,
    /// The kept bytes of stdout and stderr. Reads leave them empty, until `fill_output`.
    pub output: [Vec<u8>; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExecutionStatus {
    /// On the ready clock. Stored before the instruction leaves: from then on it may have run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_ms: Option<i64>,
    /// The user that it must run as, and afterwards did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// Of a published module.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_version: Option<String>,
    /// Of the Windows console that it wrote to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code_page: Option<u16>,
    #[serde(skip_serializing_if = "are_empty")]
    pub streams: [StreamSizes; 2],
    /// Equal for equal output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_digest: Option<String>,
    /// Stdout, if later steps of a queue may read it and a variable can hold it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<String>,
    /// For `reboot`: the host's boot id when this was sent, and whether its command has since ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_boot: bool,
}

/// In bytes: the kept start, the kept end, and all that was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamSizes {
    pub head: u64,
    pub tail: u64,
    pub total: u64,
}

fn are_empty(streams: &[StreamSizes; 2]) -> bool {
    *streams == [StreamSizes::default(); 2]
}

impl StreamSizes {
    pub fn dropped(self) -> u64 {
        self.total - self.head - self.tail
    }
}

impl ExecutionRow {
    pub fn id(&self) -> String {
        format!("{}.{}", self.job_id, self.position)
    }

    /// The job's id and the position.
    pub fn parse_id(id: &str) -> Option<(&str, u32)> {
        id.rsplit_once('.').and_then(|(job_id, position)| Some((job_id, position.parse().ok()?)))
    }

    pub fn kept_bytes(&self) -> u64 {
        self.status.streams.iter().map(|sizes| sizes.head + sizes.tail).sum()
    }
}

#[derive(Default)]
pub struct ExecutionFilter<'a> {
    pub state: Option<ExecutionState>,
    pub host_ids: Option<&'a [String]>,
    pub from_position: Option<u32>,
    pub limit: Option<usize>,
}

fn read(row: &Row) -> Result<ExecutionRow> {
    Ok(ExecutionRow {
        job_id: row.get(0)?,
        position: row.get::<i64>(1)? as u32,
        host_id: row.get(2)?,
        host: row.get(3)?,
        state: row.word(4)?,
        status: row.json(5)?,
        output: Default::default(),
    })
}

impl Reader {
    pub async fn executions(
        &mut self,
        job_id: &str,
        filter: ExecutionFilter<'_>,
    ) -> Result<Vec<ExecutionRow>> {
        let query = query!(
            "SELECT job_id, position, host_id, host, state, status FROM executions WHERE job_id = ?",
            job_id
        )
        .and("state = ?", filter.state.map(ExecutionState::as_str))
        .and("position >= ?", filter.from_position)
        .and(&self.is_among("host_id"), filter.host_ids.as_ref().map(json))
        .then(query!("ORDER BY position LIMIT ?", filter.limit.map_or(i64::MAX, |limit| limit as i64)));
        self.all(query, read).await
    }

    /// Reads the output of executions of one job.
    pub async fn fill_output(&mut self, executions: Vec<&mut ExecutionRow>) -> Result<()> {
        let with_output = executions.into_iter().filter(|execution| execution.kept_bytes() > 0);
        let mut wanted: HashMap<i64, &mut ExecutionRow> =
            with_output.map(|row| (row.position.into(), row)).collect();
        let Some(job_id) = wanted.values().next().map(|row| row.job_id.clone()) else { return Ok(()) };
        let positions = if self.is_sqlite() {
            "SELECT value FROM json_each(?)"
        } else {
            "SELECT json_array_elements_text(?::json)::bigint"
        };
        let select = format!(
            "SELECT position, stdout, stderr FROM executions WHERE job_id = ? AND position IN ({positions})"
        );
        let query = query!(select, job_id, json(&wanted.keys().collect::<Vec<_>>()));
        let outputs: Vec<(i64, [Option<Vec<u8>>; 2])> =
            self.all(query, |row| Ok((row.get(0)?, [row.get(1)?, row.get(2)?]))).await?;
        let mut outputs: HashMap<_, _> = outputs.into_iter().collect();
        for (position, execution) in &mut wanted {
            // The job may have been pruned since its executions were read.
            execution.output =
                outputs.remove(position).ok_or(sqlx::Error::RowNotFound)?.map(Option::unwrap_or_default);
            // What was stored ahead of a result counts only as far as the result that was committed says.
            for (bytes, sizes) in execution.output.iter_mut().zip(execution.status.streams) {
                bytes.truncate((sizes.head + sizes.tail) as usize);
            }
        }
        Ok(())
    }
}

impl Store {
    /// Stores output ahead of its result, once. Returns whether this host's execution could still take it.
    /// One statement, so that a scheduler that freezes holds no lock that the leader needs.
    pub async fn put_output(
        &self,
        execution_id: &str,
        host_id: &str,
        [stdout, stderr]: [Vec<u8>; 2],
    ) -> Result<bool> {
        let Some((job_id, position)) = ExecutionRow::parse_id(execution_id) else { return Ok(false) };
        let update = "UPDATE executions SET stdout = ?, stderr = ?
            WHERE job_id = ? AND position = ? AND host_id = ? AND state IN ('pending', 'running', 'lost')
            AND stdout IS NULL AND stderr IS NULL";
        Ok(self.read().await?.execute(query!(update, stdout, stderr, job_id, position, host_id)).await? > 0)
    }
}

impl Transaction {
    /// Inserts or replaces. A final state other than `lost` is never replaced, and output that is there stays.
    pub async fn put_executions(&mut self, executions: Vec<ExecutionRow>) -> Result<()> {
        let rows = executions.into_iter().map(|row| {
            let [stdout, stderr] = row.output.map(|bytes| Some(bytes).filter(|bytes| !bytes.is_empty()));
            values![
                row.job_id,
                row.position,
                row.host_id,
                row.host,
                row.state.as_str(),
                json(&row.status),
                stdout,
                stderr
            ]
        });
        let insert =
            "INSERT INTO executions (job_id, position, host_id, host, state, status, stdout, stderr)";
        let replace = "ON CONFLICT (job_id, position) DO UPDATE
                       SET state = excluded.state, status = excluded.status,
                stdout = COALESCE(excluded.stdout, executions.stdout), stderr = COALESCE(excluded.stderr, executions.stderr)
                       WHERE executions.state IN ('pending', 'running', 'lost')";
        self.for_rows(insert, rows.collect(), replace).await
    }
}
