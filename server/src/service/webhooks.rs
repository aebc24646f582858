//! Adding and removing webhooks, and seeing how their deliveries went.

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::access::Permission;
use drover_model::system::{
    CreateWebhook, Delivery, ListDeliveries, ListWebhooks, RemoveWebhook, Webhook, WebhookEvent,
};
use drover_model::{Error, Page, Result, names, page_size};
use drover_store::documents::WebhookRecord;

use crate::app::App;
use crate::caller::Caller;
use crate::directory::Directory;
use crate::webhooks::Destination;
use crate::{keys, new_id, now, outbound};

const MAX_WEBHOOKS: usize = 100;

fn find(directory: &Directory, id: &str) -> Result<WebhookRecord> {
    directory
        .webhooks
        .iter()
        .find(|record| record.webhook.id == id)
        .cloned()
        .ok_or_else(|| Error::not_found("there is no such webhook"))
}

pub async fn create(app: App, caller: Caller, operation: CreateWebhook) -> Result<Webhook> {
    caller.require(Permission::ManageSettings)?;
    names::text("the URL", Some(&operation.input.url))?;
    let url = outbound::checked_url(&operation.input.url)?;
    let usual = || {
        WebhookEvent::ALL
            .iter()
            .copied()
            .filter(|event| ![WebhookEvent::JobEnded, WebhookEvent::QueueEnded].contains(event))
            .collect()
    };
    let events = operation.input.events.clone().unwrap_or_else(usual);
    if events.is_empty() {
        return Err(Error::invalid("`events` cannot be empty"));
    }
    let webhook = Webhook {
        id: new_id(),
        origin: url.origin().ascii_serialization(),
        events,
        secret: None,
        created_by: caller.name.clone(),
        created_at: now(),
    };
    let destination = Destination { url: url.into(), key: keys::random() };
    let mut change = app.change_directory().await?;
    if change.before.webhooks.len() >= MAX_WEBHOOKS {
        return Err(Error::conflict(format!("there can be at most {MAX_WEBHOOKS} webhooks")));
    }
    change
        .transaction
        .put(&WebhookRecord {
            sealed: app.keys.master.seal(&webhook.id, &destination),
            webhook: webhook.clone(),
        })
        .await?;
    change.commit(&app, caller.did(&operation).change(None, Some(&webhook))).await?;
    Ok(Webhook { secret: Some(format!("whsec_{}", BASE64_STANDARD.encode(destination.key))), ..webhook })
}

pub async fn list(
    app: App,
    caller: Caller,
    ListWebhooks { cursor, limit }: ListWebhooks,
) -> Result<Page<Webhook>> {
    caller.require(Permission::ManageSettings)?;
    Page::of(
        app.directory().webhooks.iter().map(|record| record.webhook.clone()).collect(),
        cursor,
        limit,
        |webhook| webhook.id.clone(),
    )
}

pub async fn remove(app: App, caller: Caller, operation: RemoveWebhook) -> Result<Webhook> {
    caller.require(Permission::ManageSettings)?;
    let mut change = app.change_directory().await?;
    let record = find(&change.before, &operation.id)?;
    change.transaction.delete(&record).await?;
    change.commit(&app, caller.did(&operation).change(Some(&record.webhook), None)).await?;
    Ok(record.webhook)
}

pub async fn deliveries(
    app: App,
    caller: Caller,
    ListDeliveries { id, cursor, limit }: ListDeliveries,
) -> Result<Page<Delivery>> {
    caller.require(Permission::ManageSettings)?;
    let size = find(&app.directory(), &id).and(page_size(limit))?;
    let rows = app.store.read().await?.deliveries(&id, cursor.as_deref(), size + 1).await?;
    Ok(Page::cut(rows.into_iter().map(|row| row.delivery), size, |delivery| delivery.id.clone()))
}
