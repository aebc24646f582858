//! The leader's epoch, which makes a second leader harmless.

use crate::sql::query;
use crate::{Result, Store, StoreError, Transaction};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leadership {
    pub epoch: i64,
}

pub(crate) fn is_fenced(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|error| {
        error.kind() == sqlx::error::ErrorKind::NotNullViolation
            && error.message().ends_with("leader.ready_ms")
    })
}

impl Store {
    /// For a standalone scheduler. From here on, no transaction of an earlier leader commits.
    pub async fn take_leadership(&self) -> Result<Leadership> {
        let mut transaction = self.begin().await?;
        let epoch = transaction
            .one(query!("UPDATE leader SET epoch = epoch + 1, holder = NULL RETURNING epoch"), |row| {
                row.get(0)
            })
            .await?;
        transaction.commit().await?;
        Ok(Leadership { epoch })
    }

    /// Begins a transaction that holds the epoch's lock, and stores the ready clock if one is given.
    /// Under an old epoch it fails, at the latest when it is committed.
    pub async fn begin_as(&self, leader: Leadership, ready_ms: Option<i64>) -> Result<Transaction> {
        let mut transaction = self.begin().await?;
        if transaction.is_sqlite() {
            // A NULL breaks the column's constraint, which stops the writes that travel with this.
            let fence = "UPDATE leader SET ready_ms = CASE epoch WHEN ? THEN COALESCE(?, ready_ms) END";
            transaction.hold(query!(fence, leader.epoch, ready_ms));
            return Ok(transaction);
        }
        let fence = query!(
            "UPDATE leader SET ready_ms = COALESCE(?, ready_ms) WHERE epoch = ?",
            ready_ms,
            leader.epoch
        );
        if transaction.execute(fence).await? == 0 { Err(StoreError::Deposed) } else { Ok(transaction) }
    }

    pub async fn ready_ms(&self) -> Result<i64> {
        self.read().await?.one(query!("SELECT ready_ms FROM leader"), |row| row.get(0)).await
    }
}
