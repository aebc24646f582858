//! Bringing a backup back. Whatever was open in it may have run since, so nothing of that goes on by itself.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, ensure};
use drover_model::Timestamp;
use drover_model::jobs::ExecutionState;
use drover_model::queues::QueueState;
use drover_startup::files;
use drover_store::crons::{CronRecord, Standing};
use drover_store::documents::JoinTokenRecord;
use drover_store::executions::ExecutionFilter;
use drover_store::releases::{SHELF_ID, Shelf};
use drover_store::{Location, Store, Transaction};
use flate2::bufread::GzDecoder;
use serde::Serialize;
use serde_json::json;

use crate::audit::Entry;
use crate::keys::Keys;
use crate::options::Storage;
use crate::service::console;
use crate::updates::schedulers;
use crate::{now, storage};

pub const NOTE: &str = "restored from a backup; it may have run since that was taken";

/// What a person must review.
#[derive(Default, Serialize)]
pub struct Restored {
    pub taken_at: Timestamp,
    pub lost_executions: usize,
    /// The ids of their jobs.
    pub jobs: Vec<String>,
    /// Paused, or still awaiting approval.
    pub queues: Vec<String>,
    /// The names of those that were not paused already.
    pub crons: BTreeSet<String>,
    pub revoked_join_tokens: usize,
    pub stopped_desired_version: Option<String>,
}

/// The engine ends these jobs, and their steps, at its next start. A late result still replaces `lost`.
async fn lose_open_jobs(
    transaction: &mut Transaction,
    keys: &Keys,
    report: &mut Restored,
) -> anyhow::Result<()> {
    for mut job in transaction.open_jobs().await? {
        let mut open = transaction.executions(&job.record.id, ExecutionFilter::default()).await?;
        open.retain(|execution| !execution.state.is_final());
        let mut entries = Vec::new();
        for execution in &mut open {
            execution.state = ExecutionState::Lost;
            execution.status.sent_ms.get_or_insert_default();
            (execution.status.error, execution.status.ended_at, execution.status.awaits_boot) =
                (Some(NOTE.into()), Some(now()), false);
            let details = json!({"host_id": execution.host_id, "module": job.record.spec.module, "summary": job.record.summary, "error": NOTE});
            let entry = Entry::for_work("execution.end", &job)
                .host(&execution.host)
                .outcome(execution.state.as_str());
            entries.push(entry.details(details).into_pending(keys));
        }
        report.lost_executions += open.len();
        report.jobs.push(job.record.id.clone());
        job.status.note = Some(NOTE.into());
        transaction.put_executions(open).await?;
        transaction.update_jobs(&[job]).await?;
        transaction.record_audit(entries).await?;
    }
    Ok(())
}

async fn pause_queues(transaction: &mut Transaction, report: &mut Restored) -> anyhow::Result<()> {
    let mut queues = transaction.open_queues().await?;
    queues.retain(|queue| !queue.status.is_stopped);
    for queue in &mut queues {
        // Resuming one would get round its approval.
        if queue.status.state != QueueState::AwaitingApproval {
            queue.status.state = QueueState::Paused;
        }
        queue.status.note = Some(NOTE.into());
        report.queues.push(queue.record.id.clone());
    }
    Ok(transaction.update_queues(&queues).await?)
}

async fn pause_crons(transaction: &mut Transaction, report: &mut Restored) -> anyhow::Result<()> {
    for mut cron in transaction.documents::<CronRecord>().await? {
        if cron.spec.paused.replace(true) != Some(true) {
            report.crons.insert(cron.name().into());
            transaction.put(&cron).await?;
        }
    }
    let standings = transaction.standings().await?.into_iter();
    let withdrawn = standings.map(|(cron_id, host_id, standing)| {
        (cron_id, host_id, Some(Standing { assigned_after: None, ..standing }))
    });
    Ok(transaction.put_standings(withdrawn.collect()).await?)
}

async fn stop_updates(transaction: &mut Transaction, report: &mut Restored) -> anyhow::Result<()> {
    let Some(mut shelf) = transaction.document::<Shelf>(SHELF_ID).await? else { return Ok(()) };
    if let Some(desired) = &mut shelf.desired {
        desired.problem = Some("restored from a backup; a newer version may have been wanted since".into());
        report.stopped_desired_version = Some(desired.version.clone());
    }
    if let Some(rollout) = shelf.rollout.as_mut().filter(|rollout| !rollout.state.is_final()) {
        for turn in rollout.schedulers.iter_mut().filter(|turn| !turn.state.is_final()) {
            (turn.state, turn.error) = (ExecutionState::Lost, Some(NOTE.into()));
        }
        schedulers::sum_up(rollout);
    }
    Ok(transaction.put(&shelf).await?)
}

async fn hold_everything(store: &Store, keys: &Keys, taken_at: Timestamp) -> anyhow::Result<Restored> {
    let (mut transaction, mut report) = (store.begin().await?, Restored { taken_at, ..Restored::default() });
    lose_open_jobs(&mut transaction, keys, &mut report).await?;
    pause_queues(&mut transaction, &mut report).await?;
    pause_crons(&mut transaction, &mut report).await?;
    stop_updates(&mut transaction, &mut report).await?;
    // Their uses may have been spent.
    for token in transaction.documents::<JoinTokenRecord>().await? {
        transaction.delete(&token).await?;
        report.revoked_join_tokens += 1;
    }
    transaction
        .record_audit(vec![
            console::console().entry("console.restore").details(json!(report)).into_pending(keys),
        ])
        .await?;
    transaction.commit().await?;
    Ok(report)
}

/// Returns when the backup was taken. Gzip's own checksum shows any damage.
fn unpack(backup: &Path, to: &Path) -> anyhow::Result<Timestamp> {
    let mut packed = GzDecoder::new(BufReader::new(File::open(backup)?));
    let taken_s = packed.header().context("it is not a backup of Drover's")?.mtime();
    let mut file = files::private().write(true).create_new(true).open(to)?;
    io::copy(&mut packed, &mut file).context("it is damaged or cut short, or the disk is full")?;
    file.sync_all()?;
    Ok(Timestamp(i64::from(taken_s) * 1000))
}

/// Into a data folder with no database, or an empty `storage.database`. All or nothing.
pub async fn restore(storage: &Storage, backup: &Path) -> anyhow::Result<Restored> {
    let (folder, key_file) = (files::make_folder(&storage.folder())?, storage.key_file());
    let _lock = storage::lock(&folder).context("stop the scheduler first")?;
    ensure!(
        key_file.exists(),
        "the key file is not in a backup, and {} does not exist; put the scheduler's master.key there, or give --key-file",
        key_file.display()
    );
    let database = storage.sqlite_file();
    // A log that is left over would be played into the restored database.
    if let Some(taken) = [database.clone(), database.with_extension("db-wal")]
        .iter()
        .find(|path| storage.database.is_none() && path.exists())
    {
        anyhow::bail!("{} exists; move it away, or restore into a new --data folder", taken.display());
    }
    let scratch = tempfile::tempdir_in(&folder)?;
    let copy = scratch.path().join("restored.db");
    let taken_at = unpack(backup, &copy).with_context(|| format!("cannot read {}", backup.display()))?;
    let store = Store::open(&Location::Sqlite(copy.clone())).await.context("cannot open the backup")?;
    ensure!(!store.read().await?.is_unused().await?, "{} is not a backup of Drover's", backup.display());
    store.require_known().await?;
    let (store, keys) = storage::unlock(&store, storage).await?;
    let report = hold_everything(&store, &keys, taken_at).await?;
    if storage.database.is_some() {
        storage::fill_empty(storage, &store, |_| None).await?;
    } else {
        store.close().await;
        ensure!(!copy.with_extension("db-wal").exists(), "SQLite has not finished writing the database");
        fs::rename(copy, database).and_then(|()| files::sync_folder(&folder))?;
    }
    Ok(report)
}
