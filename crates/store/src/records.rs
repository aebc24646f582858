//! What Processors have stored.

use drover_model::Timestamp;
use drover_model::modules::Record;

use crate::sql::{json, query, values};
use crate::{Reader, Result, Transaction};

pub struct RecordRow {
    pub module: String,
    pub host_id: String,
    pub record: Record,
}

#[derive(Default)]
pub struct RecordFilter {
    pub host_ids: Option<Vec<String>>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub before_id: Option<String>,
}

/// How the id of a record of this time starts.
pub fn id_prefix(at: Timestamp) -> String {
    format!("{:013x}", at.0.max(0))
}

impl Reader {
    /// Newest first.
    pub async fn records(&mut self, module: &str, filter: RecordFilter, limit: usize) -> Result<Vec<Record>> {
        let only_host = filter.host_ids.as_ref().filter(|ids| ids.len() == 1).map(|ids| &ids[0]);
        let select = query!("SELECT record FROM records WHERE module = ?", module)
            .and("host_id = ?", only_host)
            .and(
                &self.is_among("host_id"),
                filter.host_ids.as_ref().filter(|_| only_host.is_none()).map(json),
            )
            .and("id > ?", filter.since.map(id_prefix))
            .and("id < ?", filter.until.map(id_prefix))
            .and("id < ?", filter.before_id);
        self.all(select.then(query!("ORDER BY id DESC LIMIT ?", limit as i64)), |row| row.json(0)).await
    }
}

impl Transaction {
    pub async fn insert_records(&mut self, rows: Vec<RecordRow>) -> Result<()> {
        let rows =
            rows.into_iter().map(|row| values![&row.record.id, row.module, row.host_id, json(&row.record)]);
        self.for_rows("INSERT INTO records (id, module, host_id, record)", rows.collect(), "").await
    }

    /// Deletes some of those from before `cutoff`, and returns how many.
    pub async fn prune_records(&mut self, cutoff: Timestamp) -> Result<usize> {
        let delete = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE id < ? LIMIT 2000)";
        Ok(self.execute(query!(delete, id_prefix(cutoff))).await? as usize)
    }
}
