//! Chores: ephemeral hosts, changes made from the server's shell, checkpoints and retention.

use std::time::Duration;

use drover_model::{Result, Timestamp};
use drover_store::documents::JoinTokenRecord;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::app::App;
use crate::caller::Caller;
use crate::{files, ids_below, now, service};

pub const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
const DELIVERIES_KEPT_S: u32 = 7 * 24 * 3600;

pub async fn tidy_for_ever(app: App) {
    let began = now();
    loop {
        sleep(REFRESH_INTERVAL).await;
        let tidied = async {
            app.directory.refresh(&app.store).await?;
            service::hosts::remove_departed(&app, began).await
        };
        // The engine already reports a database that is down.
        if let Err(error) = tidied.await {
            tracing::debug!("housekeeping failed: {error}");
        }
    }
}

/// So that a commit that finds SQLite's log full has little of it left to move.
pub async fn checkpoint_for_ever(app: App) {
    loop {
        app.checkpoint_due.notified().await;
        let began = Instant::now();
        if let Err(error) = app.store.checkpoint().await {
            tracing::debug!("cannot checkpoint the database: {error}");
        }
        // Under constant writes only the writer's own checkpoint can end the log, and this one would keep it out.
        sleep(began.elapsed()).await;
    }
}

pub async fn prune_for_ever(app: App) {
    loop {
        let next_in = prune(&app).await.unwrap_or_else(|error| {
            tracing::warn!("cannot prune old records: {error}");
            PRUNE_INTERVAL
        });
        let _ = timeout(next_in, app.pruning_due.notified()).await;
    }
}

fn ago(seconds: u32) -> Timestamp {
    now().plus_seconds(-i64::from(seconds))
}

/// Returns when to do it again.
async fn prune(app: &App) -> Result<Duration> {
    let settings = service::system::load_settings(&mut app.store.read().await?).await?;
    prune_jobs(app, ago(settings.job_retention_s)).await?;
    if settings.audit_retention_s > 0 {
        app.audit.prune(app, ago(settings.audit_retention_s)).await?;
    }
    prune_expired_tokens(app).await?;
    let cutoff = ago(files::KEPT_S.min(settings.job_retention_s.max(3600)));
    files::prune(app, cutoff, &ids_below(cutoff)).await?;

    let _alone = app.fleet.changing.lock().await;
    let mut transaction = app.begin_leading().await?;
    transaction.prune_summaries(&ids_below(ago(settings.job_retention_s))).await?;
    transaction.prune_deliveries(&ids_below(ago(DELIVERIES_KEPT_S))).await?;
    for expired in transaction
        .documents::<JoinTokenRecord>()
        .await?
        .iter()
        .filter(|record| record.token.expires_at < now())
    {
        transaction.delete(expired).await?;
    }
    let forgotten = transaction.delete_forgotten_hosts().await?;
    transaction.commit().await?;
    forgotten.iter().for_each(|id| app.fleet.write().forget(id));
    Ok(PRUNE_INTERVAL.min(Duration::from_secs(settings.job_retention_s.into())))
}

/// In small transactions, so that commands do not wait for it.
async fn prune_jobs(app: &App, cutoff: Timestamp) -> Result<()> {
    loop {
        let mut transaction = app.begin_leading().await?;
        let jobs = transaction.prune_jobs(cutoff, &ids_below(cutoff)).await?;
        let queues = transaction.prune_queues(cutoff, &ids_below(cutoff)).await?;
        let cron_runs = transaction.prune_cron_runs(cutoff).await?;
        let records = transaction.prune_records(cutoff).await?;
        if jobs + queues + cron_runs + records == 0 {
            return Ok(());
        }
        let details = json!({"jobs": jobs, "queues": queues, "cron_runs": cron_runs, "records": records, "ended_before": cutoff});
        app.commit(transaction, Caller::system().entry("job.prune").details(details)).await?;
    }
}

async fn prune_expired_tokens(app: &App) -> Result<()> {
    // Kept for a day, during which their users hear "expired" rather than "not known".
    let directory = app.directory();
    let mut expired: Vec<_> = directory
        .all_tokens()
        .filter(|record| record.token.expires_at.is_some_and(|at| at < ago(24 * 3600)))
        .collect();
    if !expired.is_empty() {
        // To open work, a token that is gone has been revoked.
        let owners = app.store.read().await?.open_owners().await?;
        expired.retain(|record| owners.iter().all(|owner| owner.token_id.as_ref() != Some(&record.token.id)));
    }
    if expired.is_empty() {
        return Ok(());
    }
    let mut change = app.change_directory().await?;
    for record in &expired {
        change.transaction.delete(*record).await?;
    }
    change.commit(app, Caller::system().entry("token.prune").details(json!({"expired": expired.len()}))).await
}
