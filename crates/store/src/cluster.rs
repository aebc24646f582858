//! Which schedulers use a PostgreSQL database, and which of them holds its epoch.

use drover_model::system::Scheduler;
use serde::{Deserialize, Serialize};

use crate::sql::{json, query};
use crate::{Leadership, Reader, Result, Store, StoreError, Transaction};

/// "drover", as the number of an advisory lock.
const LOCK: i64 = 0x6472_6f76_6572;
const NOW_MS: &str = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint";

/// What a scheduler says of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub scheduler: Scheduler,
    /// For other schedulers to dial.
    pub peer_address: String,
    /// It lacks a runtime, or has lately failed to lead.
    pub is_unfit: bool,
    /// It has long had no link to the leader.
    pub is_cut_off: bool,
    /// Only the leader knows.
    pub mismatched_hosts: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub id: String,
    pub status: Status,
    pub is_draining: bool,
    /// By the database's clock.
    pub silent_ms: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Roll {
    pub epoch: i64,
    pub holder: Option<String>,
    pub directory_version: i64,
    pub members: Vec<Member>,
}

/// A scheduler's claim on the database, which lasts as long as this connection does.
pub struct Presence(Reader);

impl Store {
    /// The schedulers of a cluster share the claim, and any other user has it alone. `None` on SQLite.
    pub async fn claim(&self, is_shared: bool) -> Result<Option<Presence>> {
        let Some(mut reader) = self.own_connection().await? else { return Ok(None) };
        // So that the claim of a machine that has lost its power lapses within seconds.
        let keepalives = "SELECT set_config('tcp_keepalives_idle', '5', FALSE), set_config('tcp_keepalives_interval', '2', FALSE),
            set_config('tcp_keepalives_count', '3', FALSE)";
        reader.execute(query!(keepalives)).await?;
        let (function, refusal) = match is_shared {
            true => (
                "pg_try_advisory_lock_shared",
                "a scheduler without --zookeeper is running on this database; stop it first",
            ),
            false => (
                "pg_try_advisory_lock",
                "another scheduler is running on this database; to share one, each needs --zookeeper",
            ),
        };
        let is_granted: bool =
            reader.one(query!(format!("SELECT {function}(?)"), LOCK), |row| row.get(0)).await?;
        if is_granted { Ok(Some(Presence(reader))) } else { Err(StoreError::InUse(refusal)) }
    }
}

impl Presence {
    /// Says that this scheduler is alive. No crash needs to keep that, so it waits for no disk or replica.
    pub async fn beat(&mut self, status: &Status) -> Result<()> {
        let upsert = format!(
            "INSERT INTO schedulers SELECT ?, {NOW_MS}, 0, ? WHERE set_config('synchronous_commit', 'off', TRUE) = 'off'
            ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, status = excluded.status"
        );
        self.0.execute(query!(upsert, &status.scheduler.id, json(status))).await.map(drop)
    }

    pub async fn roll(&mut self) -> Result<Roll> {
        let select = format!(
            "SELECT epoch, holder, (SELECT version FROM directory), id, status, is_draining, abs({NOW_MS} - seen_at)
            FROM (SELECT * FROM leader LIMIT 1) AS leader LEFT JOIN schedulers ON TRUE ORDER BY id"
        );
        let rows = self.0.all(query!(select), |row| {
            let member = |id: String| -> Result<Member> {
                let (is_draining, silent_ms) = (row.get::<i64>(5)? != 0, row.get::<i64>(6)? as u64);
                Ok(Member { id, status: row.json(4)?, is_draining, silent_ms })
            };
            let members = row.get::<Option<String>>(3)?.map(member).transpose()?.into_iter().collect();
            Ok(Roll { epoch: row.get(0)?, holder: row.get(1)?, directory_version: row.get(2)?, members })
        });
        let join = |all: Roll, one: Roll| Roll { members: [all.members, one.members].concat(), ..one };
        rows.await?.into_iter().reduce(join).ok_or(sqlx::Error::RowNotFound.into())
    }

    /// `None` if the epoch has moved on from `seen`. What the last leader has open is ended, not waited for.
    pub async fn succeed(&mut self, seen: i64, id: &str) -> Result<Option<Leadership>> {
        let evict = "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE relation = 'leader'::regclass AND mode = 'RowExclusiveLock' AND datname = current_database()
            AND usename = current_user AND (SELECT epoch FROM leader) = ?";
        self.0.execute(query!(evict, seen)).await?;
        let take = query!(
            "UPDATE leader SET epoch = epoch + 1, holder = ? WHERE epoch = ? RETURNING epoch",
            id,
            seen
        );
        self.0.first(take, |row| Ok(Leadership { epoch: row.get(0)? })).await
    }

    /// Gives the epoch up, if this scheduler has it.
    pub async fn resign(&mut self, id: &str) -> Result<()> {
        self.0
            .execute(query!("UPDATE leader SET epoch = epoch + 1, holder = NULL WHERE holder = ?", id))
            .await
            .map(drop)
    }

    pub async fn forget(&mut self, id: &str) -> Result<()> {
        self.0.execute(query!("DELETE FROM schedulers WHERE id = ?", id)).await.map(drop)
    }
}

impl Transaction {
    /// Returns the ids of those that are draining now.
    pub async fn set_draining(&mut self, id: &str, is_draining: bool) -> Result<Vec<String>> {
        // As a lock, or two at once could drain the last two.
        self.advance_directory().await?;
        self.execute(query!(
            "UPDATE schedulers SET is_draining = ? WHERE id = ?",
            i64::from(is_draining),
            id
        ))
        .await?;
        self.all(query!("SELECT id FROM schedulers WHERE is_draining = 1"), |row| row.get(0)).await
    }
}
