//! Copying all that is stored into another database, of either kind.

use crate::audit::{AuditSearch, Indexing, PendingEntry};
use crate::sql::{Query, query};
use crate::{Reader, Result, Transaction};

const ROWS_AT_ONCE: usize = 1024;
/// For tables whose rows may each hold megabytes.
const LARGE_ROWS_AT_ONCE: usize = 16;
const LARGE: [&str; 5] = ["chunks", "executions", "jobs", "queues", "tallies"];

/// Each with its key, which is its first columns. The audit log is copied apart, since its index differs.
const TABLES: [(&str, &str); 30] = [
    ("settings", "id"),
    ("users", "id"),
    ("tokens", "id"),
    ("roles", "id"),
    ("grants", "id"),
    ("approval_rules", "id"),
    ("join_tokens", "id"),
    ("webhooks", "id"),
    ("queue_definitions", "id"),
    ("queue_versions", "id"),
    ("crons", "id"),
    ("cron_versions", "id"),
    ("modules", "id"),
    ("module_versions", "id"),
    ("files", "id"),
    ("secrets", "id"),
    ("host_configs", "id"),
    ("hosts", "id"),
    ("jobs", "id"),
    ("executions", "job_id, position"),
    ("tallies", "job_id"),
    ("queues", "id"),
    ("queue_briefs", "queue_id"),
    ("steps", "queue_id, slot"),
    ("drafts", "id"),
    ("cron_runs", "cron_id, scheduled_at, source"),
    ("cron_standings", "cron_id, host_id"),
    ("chunks", "file_id, position"),
    ("records", "id"),
    ("deliveries", "id"),
];

impl Reader {
    /// Whether no scheduler has ever started on it.
    pub async fn is_unused(&mut self) -> Result<bool> {
        Ok(self.first(query!("SELECT id FROM settings LIMIT 1"), |_| Ok(())).await?.is_none())
    }
}

impl Transaction {
    /// Into an unused database. `index` says what finds an audit entry. Returns how many rows it copied.
    pub async fn copy_from(
        &mut self,
        source: &mut Reader,
        index: impl Fn(&str) -> Indexing,
    ) -> Result<usize> {
        let select = query!("SELECT epoch, ready_ms, version FROM leader CROSS JOIN directory");
        let (epoch, ready_ms, version): (i64, i64, i64) =
            source.one(select, |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?))).await?;
        self.execute(query!("UPDATE leader SET epoch = ?, ready_ms = ?", epoch, ready_ms)).await?;
        self.execute(query!("UPDATE directory SET version = ?", version)).await?;
        let mut copied = 0;
        for (table, key) in TABLES {
            copied += self.copy_table(source, table, key).await?;
        }
        let mut next_seq = 1;
        loop {
            let entries = source.audit(&AuditSearch::oldest_from(next_seq), ROWS_AT_ONCE).await?;
            let Some(last) = entries.last() else { break };
            (next_seq, copied) = (last.seq + 1, copied + entries.len());
            let indexed = entries.into_iter().map(|entry| (index(&entry.entry), entry));
            self.chain_audit(&[], indexed.map(|(indexing, entry)| (entry, indexing)).collect()).await?;
        }
        let pending: Vec<PendingEntry> =
            source.pending_audit(i32::MAX as usize).await?.into_iter().map(|(_, entry)| entry).collect();
        copied += pending.len();
        self.record_audit(pending).await.map(|()| copied)
    }

    async fn copy_table(&mut self, source: &mut Reader, table: &str, key: &str) -> Result<usize> {
        let (width, mut after, mut copied) = (key.split(',').count(), Query::new("", Vec::new()), 0);
        let limit = if LARGE.contains(&table) { LARGE_ROWS_AT_ONCE } else { ROWS_AT_ONCE };
        loop {
            let select = query!(format!("SELECT * FROM {table}"))
                .then(after)
                .then(query!(format!("ORDER BY {key} LIMIT {limit}")));
            let rows = source.all(select, |row| row.values()).await?;
            let Some(last) = rows.last() else { return Ok(copied) };
            after = Query::new(
                format!("WHERE ({key}) > ({})", vec!["?"; width].join(",")),
                last[..width].to_vec(),
            );
            copied += rows.len();
            self.for_rows(&format!("INSERT INTO {table}"), rows, "").await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Location, Store};

    #[tokio::test]
    async fn no_table_is_left_out_of_a_copy() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&Location::Sqlite(folder.path().join("db"))).await.unwrap();
        let others = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'audit%'
            AND name NOT IN ('_sqlx_migrations', 'leader', 'directory', 'directory_changes', 'schedulers') ORDER BY name";
        let tables: Vec<String> =
            store.read().await.unwrap().all(query!(others), |row| row.get(0)).await.unwrap();
        let mut copied = TABLES.map(|(table, _)| table);
        copied.sort();
        assert_eq!(tables, copied);
    }
}
