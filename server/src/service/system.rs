//! Live events, settings and metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_model::access::Permission;
use drover_model::system::{
    Event, EventKind, GetSettings, Settings, SettingsChange, UpdateSettings, WatchEvents,
};
use drover_model::{Error, Result};
use drover_store::Reader;
use drover_store::documents::SETTINGS_ID;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::timeout;

use super::gate::{Feed, feed};
use crate::app::App;
use crate::caller::Caller;
use crate::events::Notice;
use crate::plan::Planner;

const DEFAULT_JOB_RETENTION_S: u32 = 90 * 24 * 3600;
/// How soon a quiet stream ends after its token is revoked.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

pub async fn events(
    app: App,
    caller: Caller,
    WatchEvents { job_id, queue_id, kind, hints }: WatchEvents,
) -> Result<Feed<Event>> {
    caller.require_somewhere(Permission::View)?;
    let mut notices = app.events.subscribe();
    let is_wanted = move |event: &Event| {
        (job_id.is_none() || event.job_id == job_id)
            && (queue_id.is_none() || event.queue_id == queue_id)
            && kind.map_or(!event.kind.is_hint() || hints == Some(true), |kind| event.kind == kind)
    };
    Ok(feed(|out| async move {
        let mut events = vec![Event::default()];
        loop {
            for event in events.drain(..) {
                let _ = out.send(Ok(event)).await;
            }
            let received = timeout(RECHECK_INTERVAL, notices.recv()).await;
            let caller = caller.refreshed(&app.directory())?;
            caller.require_somewhere(Permission::View)?;
            match received {
                Ok(Ok(batch)) => {
                    let (fleet, directory) = (app.fleet.read(), app.directory());
                    let planner = Planner { hosts: &fleet, directory: &directory, rights: &caller.rights };
                    let mut queues_read = HashMap::new();
                    let is_visible = |id: &String| {
                        fleet.by_id.get(id).is_some_and(|host| caller.rights.sees(host.candidate()))
                    };
                    let is_shown = |notice: &&Notice| match &notice.clearance {
                        _ if notice.event.kind == EventKind::Resync => true,
                        _ if !is_wanted(&notice.event) => false,
                        _ if notice.event.kind == EventKind::Audit => {
                            caller.rights.has_somewhere(Permission::Audit)
                        }
                        _ if notice.event.kind.is_hint() => true,
                        Some(clearance) => *queues_read
                            .entry(Arc::as_ptr(clearance))
                            .or_insert_with(|| planner.reads(clearance)),
                        None => notice.host_ids.iter().any(is_visible),
                    };
                    events.extend(batch.iter().filter(is_shown).map(|notice| notice.event.clone()));
                }
                Ok(Err(RecvError::Lagged(_))) => {
                    notices = notices.resubscribe();
                    events.push(Event::default());
                }
                Ok(Err(RecvError::Closed)) => return Ok(()),
                Err(_) => {}
            }
        }
    }))
}

pub async fn load_settings(reader: &mut Reader) -> Result<Settings> {
    Ok(reader
        .document(SETTINGS_ID)
        .await?
        .unwrap_or(Settings { job_retention_s: DEFAULT_JOB_RETENTION_S, audit_retention_s: 0 }))
}

pub async fn settings(app: App, caller: Caller, _: GetSettings) -> Result<Settings> {
    caller.require(Permission::Audit).or_else(|_| caller.require(Permission::ManageSettings))?;
    load_settings(&mut app.store.read().await?).await
}

pub async fn update_settings(app: App, caller: Caller, operation: UpdateSettings) -> Result<Settings> {
    caller.require(Permission::ManageSettings)?;
    let SettingsChange { job_retention_s, audit_retention_s } = operation.input;
    if job_retention_s == Some(0) {
        return Err(Error::invalid("`job_retention_s` must be above zero"));
    }
    let mut change = app.change_directory().await?;
    let before = load_settings(&mut change.transaction).await?;
    let after = Settings {
        job_retention_s: job_retention_s.unwrap_or(before.job_retention_s),
        audit_retention_s: audit_retention_s.unwrap_or(before.audit_retention_s),
    };
    change.transaction.put(&after).await?;
    change.commit(&app, caller.did(&operation).change(Some(&before), Some(&after))).await?;
    app.pruning_due.notify_one();
    Ok(after)
}

/// The figures are about the whole fleet, so they need the right to see all of it.
pub async fn metrics(app: &App, caller: &Caller) -> Result<String> {
    if let Err(refusal) = caller.require(Permission::View) {
        app.record(
            caller.entry("metrics.read").refused().details(serde_json::json!({"why": refusal.message})),
        )
        .await?;
        return Err(refusal);
    }
    // Only the leader counts hosts, so that a sum over the schedulers is right.
    let (is_leading, fleet) = (app.cluster.is_leading(), app.fleet.read());
    app.metrics.leader.set(is_leading.into());
    app.metrics.agents.set(app.cluster.agents().into());
    for state in ["online", "offline"] {
        let count = fleet
            .by_id
            .values()
            .filter(|host| host.state() == state && !host.record.revoked && is_leading)
            .count();
        app.metrics.hosts.with_label_values(&[state]).set(count as i64);
    }
    drop(fleet);
    if !is_leading {
        app.metrics.open_jobs.set(0);
    }
    app.metrics.ready.set(app.why_unready().is_none().into());
    Ok(app.metrics.render())
}
