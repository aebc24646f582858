//! Delivers the outbox of webhooks, signed as Standard Webhooks describes, until each is taken or given up.

use std::collections::HashMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::system::{Delivery, DeliveryState, EventKind, WebhookEvent};
use drover_store::deliveries::DeliveryRow;
use drover_store::documents::WebhookRecord;
use futures_util::future::join_all;
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::app::App;
use crate::directory::Directory;
use crate::{new_id, now, outbound};

/// The pause after each failed attempt: about a day in all.
const RETRY_AFTER_S: [u32; 10] = [1, 5, 30, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600];
const AT_ONCE: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Destination {
    pub url: String,
    pub key: [u8; 32],
}

/// One delivery for each webhook that wants this event.
pub fn deliveries(directory: &Directory, event: WebhookEvent, data: impl Fn() -> Value) -> Vec<DeliveryRow> {
    let interested = directory.webhooks.iter().filter(|record| record.webhook.events.contains(&event));
    let delivery = |record: &WebhookRecord| DeliveryRow {
        webhook_id: record.webhook.id.clone(),
        delivery: Delivery {
            id: new_id(),
            event,
            created_at: now(),
            next_attempt_at: Some(now()),
            ..Delivery::default()
        },
        payload: json!({"type": event, "timestamp": now(), "data": data()}).to_string(),
    };
    interested.map(delivery).collect()
}

/// Each webhook has its own worker, so one that is down delays no other.
pub async fn deliver_for_ever(app: App) {
    let mut workers: HashMap<String, JoinHandle<()>> = HashMap::new();
    loop {
        workers.retain(|_, worker| !worker.is_finished());
        for record in app.directory().webhooks.iter() {
            workers
                .entry(record.webhook.id.clone())
                .or_insert_with(|| tokio::spawn(work(app.clone(), record.clone())));
        }
        let _ = tokio::time::timeout(Duration::from_secs(1), app.deliveries_due.notified()).await;
    }
}

async fn work(app: App, record: WebhookRecord) {
    if let Err(error) = deliver_due(&app, &record).await {
        tracing::warn!("cannot deliver to the webhook at {}: {error:#}", record.webhook.origin);
    }
}

async fn deliver_due(app: &App, WebhookRecord { webhook, sealed }: &WebhookRecord) -> anyhow::Result<()> {
    let destination: Destination =
        app.keys.master.open(&webhook.id, sealed).ok_or(anyhow::anyhow!("its record is damaged"))?;
    while app.directory().webhooks.iter().any(|record| record.webhook.id == webhook.id) {
        let due = app.store.read().await?.due_deliveries(&webhook.id, now(), AT_ONCE).await?;
        if due.is_empty() {
            break;
        }
        let attempts = due.into_iter().map(|row| {
            let destination = destination.clone();
            spawn_blocking(move || attempt(&destination, row))
        });
        let rows = join_all(attempts).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        for DeliveryRow { delivery, .. } in &rows {
            app.metrics
                .webhook_attempts
                .with_label_values(&[if delivery.last_error.is_none() { "ok" } else { "error" }])
                .inc();
        }
        let mut transaction = app.begin_leading().await?;
        transaction.put_deliveries(rows).await?;
        transaction.commit().await?;
        app.events.hint(EventKind::Config);
    }
    Ok(())
}

fn attempt(destination: &Destination, mut row: DeliveryRow) -> DeliveryRow {
    let DeliveryRow { delivery, payload, .. } = &mut row;
    let seconds = now().0 / 1000;
    let signed = format!("{}.{seconds}.{payload}", delivery.id);
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &destination.key), signed.as_bytes());
    let response = outbound::HTTP
        .post(&destination.url)
        .content_type("application/json")
        .header("webhook-id", &delivery.id)
        .header("webhook-timestamp", seconds.to_string())
        .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
        .send(payload.as_str());
    delivery.last_error = match response {
        Ok(response) => {
            (!response.status().is_success()).then(|| format!("it answered {}", response.status()))
        }
        Err(error) => Some(error.to_string()),
    };
    (delivery.state, delivery.next_attempt_at) =
        match (&delivery.last_error, RETRY_AFTER_S.get(delivery.attempts as usize)) {
            (None, _) => (DeliveryState::Delivered, None),
            (Some(_), Some(pause)) => (DeliveryState::Pending, Some(now().plus_seconds(*pause))),
            (Some(_), None) => (DeliveryState::Failed, None),
        };
    delivery.attempts += 1;
    row
}
