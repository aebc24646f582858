//! The outbox of webhooks. A delivery is written in the transaction of the event that it tells of.

use drover_model::Timestamp;
use drover_model::system::Delivery;

use crate::sql::{Row, json, query, values};
use crate::{Reader, Result, Transaction};

#[derive(Clone, Debug, PartialEq)]
pub struct DeliveryRow {
    pub webhook_id: String,
    pub delivery: Delivery,
    pub payload: String,
}

const SELECT: &str = "SELECT webhook_id, delivery, payload FROM deliveries WHERE webhook_id = ?";

fn read(row: &Row) -> Result<DeliveryRow> {
    Ok(DeliveryRow { webhook_id: row.get(0)?, delivery: row.json(1)?, payload: row.get(2)? })
}

impl Reader {
    /// Newest first.
    pub async fn deliveries(
        &mut self,
        webhook_id: &str,
        before_id: Option<&str>,
        limit: usize,
    ) -> Result<Vec<DeliveryRow>> {
        self.all(
            query!(SELECT, webhook_id)
                .and("id < ?", before_id)
                .then(query!("ORDER BY id DESC LIMIT ?", limit as i64)),
            read,
        )
        .await
    }

    pub async fn due_deliveries(
        &mut self,
        webhook_id: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<DeliveryRow>> {
        let due =
            query!("AND next_attempt_at <= ? ORDER BY next_attempt_at, id LIMIT ?", now.0, limit as i64);
        self.all(query!(SELECT, webhook_id).then(due), read).await
    }
}

impl Transaction {
    pub async fn put_deliveries(&mut self, deliveries: Vec<DeliveryRow>) -> Result<()> {
        let rows = deliveries.into_iter().map(|DeliveryRow { webhook_id, delivery, payload }| {
            values![
                &delivery.id,
                webhook_id,
                delivery.next_attempt_at.map(|at| at.0),
                json(&delivery),
                payload
            ]
        });
        let replace = "ON CONFLICT (id) DO UPDATE SET next_attempt_at = excluded.next_attempt_at, delivery = excluded.delivery";
        self.for_rows(
            "INSERT INTO deliveries (id, webhook_id, next_attempt_at, delivery, payload)",
            rows.collect(),
            replace,
        )
        .await
    }

    /// Deletes those that are done and older than this id, and those whose webhook is gone.
    pub async fn prune_deliveries(&mut self, ids_below: &str) -> Result<()> {
        let delete = "DELETE FROM deliveries WHERE (id < ? AND next_attempt_at IS NULL) OR webhook_id NOT IN (SELECT id FROM webhooks)";
        self.execute(query!(delete, ids_below)).await.map(drop)
    }
}
