//! Files, in chunks, so that none is ever in memory whole.

use std::collections::BTreeSet;

use drover_model::files::File;
use serde::{Deserialize, Serialize};

use crate::sql::{json, query, values};
use crate::{Reader, Result, Transaction};

#[derive(Clone, Serialize, Deserialize)]
pub struct FileRecord {
    pub file: File,
    /// What its chunks are stored under.
    pub id: String,
    /// The ids of the users who have shown that they have its content.
    pub uploaders: BTreeSet<String>,
}

impl Reader {
    pub async fn chunk(&mut self, file_id: &str, position: i64) -> Result<Option<Vec<u8>>> {
        self.first(
            query!("SELECT data FROM chunks WHERE file_id = ? AND position = ?", file_id, position),
            |row| row.get(0),
        )
        .await
    }
}

impl Transaction {
    /// A chunk that is there already stays as it is.
    pub async fn put_chunks(
        &mut self,
        file_id: &str,
        first_position: i64,
        chunks: Vec<Vec<u8>>,
    ) -> Result<()> {
        let rows =
            chunks.into_iter().zip(first_position..).map(|(data, position)| values![file_id, position, data]);
        self.for_rows(
            "INSERT INTO chunks (file_id, position, data)",
            rows.collect(),
            "ON CONFLICT DO NOTHING",
        )
        .await
    }

    /// Deletes a few chunks of the files whose ids are in this range and not among `kept`. Returns how many.
    pub async fn prune_chunks(
        &mut self,
        ids: std::ops::RangeInclusive<&str>,
        kept: &[String],
    ) -> Result<u64> {
        let delete = format!(
            "DELETE FROM chunks WHERE (file_id, position) IN
             (SELECT file_id, position FROM chunks WHERE file_id BETWEEN ? AND ? AND NOT {} LIMIT 32)",
            self.is_among("file_id")
        );
        self.execute(query!(delete, *ids.start(), *ids.end(), json(&kept))).await
    }
}
