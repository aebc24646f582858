//! Numbers and chains the entries that transactions have left, a batch at a time, and signs each batch's last.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use drover_model::audit::Checkpoint;
use drover_model::names::shorten;
use drover_model::system::EventKind;
use drover_model::{Error, Result, Timestamp};
use drover_store::Store;
use drover_store::audit::{AuditSearch, ChainedEntry, PendingEntry};
use futures_util::FutureExt;
use ring::{digest, hmac};
use serde_json::json;
use tokio::sync::{Mutex, Notify, RwLock};
use tokio::time::{Instant, sleep, timeout};

use super::anonymous::Refusals;
use super::search;
use crate::app::{App, Parts};
use crate::caller::{Caller, Origin};
use crate::keys::{Keys, sha256};

pub const PRUNE: &str = "audit.prune";
const FORGERY: &str = "audit.forgery";
pub const FIRST_HASH: [u8; 32] = [0; 32];
/// Small, because commands wait for the database while a batch is written.
const BATCH_ENTRIES: usize = 256;
const GATHERING_TIME: Duration = Duration::from_millis(200);
const MAX_GATHERINGS: usize = 5;
const REFUSALS_INTERVAL: Duration = Duration::from_secs(60);
const PRUNED_AT_ONCE: usize = 4096;

pub fn next_hash(previous: &[u8], seq: i64, entry: &str) -> digest::Digest {
    let mut context = digest::Context::new(&digest::SHA256);
    [previous, &seq.to_be_bytes(), entry.as_bytes()].iter().for_each(|part| context.update(part));
    context.finish()
}

pub fn checkpoint_text(seq: i64, hash: &[u8]) -> String {
    format!("drover audit checkpoint {seq} {}", hex::encode(hash))
}

/// Covers every column, the entry through its hash. A pending entry starts with `{`, so the two MACs cannot be confused.
pub fn row_text(row: &ChainedEntry) -> Vec<u8> {
    [b"row", &row.hash[..], row.id.as_bytes(), row.signature.as_deref().unwrap_or_default()].concat()
}

#[derive(Default)]
pub struct AuditLog {
    /// The last entry. Kept here, so that a tail cut from the database leaves a gap rather than being written over.
    head: Mutex<ChainedEntry>,
    has_pending: Notify,
    /// Held by each walk of the chain, so that pruning takes nothing from under it.
    pub(super) walks: Arc<RwLock<()>>,
    refusals: parking_lot::Mutex<Refusals>,
}

impl AuditLog {
    pub async fn load(&self, store: &Store) -> drover_store::Result<()> {
        let mut head = self.head.lock().await;
        let newer = AuditSearch { is_newest_first: true, ..AuditSearch::oldest_from(head.seq + 1) };
        match store.read().await?.audit(&newer, 1).await?.pop() {
            Some(last) => *head = last,
            None if head.seq == 0 => head.hash = FIRST_HASH.into(),
            None => {}
        }
        Ok(())
    }

    pub fn wake(&self) {
        self.has_pending.notify_one();
    }

    pub fn count_refusal(&self, action: &'static str, origin: &Origin, name: Option<&str>, why: &str) {
        self.refusals.lock().count(action, origin, name, why);
    }

    /// Brings all that has happened into the chain, so that a reader sees it.
    pub async fn catch_up(&self, app: &App) -> Result<()> {
        let app = app.clone();
        // Spawned, since a caller that goes away must not leave the head behind the database.
        let caught_up = tokio::spawn(async move {
            app.audit.record_refusals(&app).await.and(app.audit.chain_pending(&app).await)
        });
        caught_up.await.map_err(|error| Error::internal(error.to_string()))?
    }

    /// For when a database that takes no writes should still be read.
    pub async fn try_catch_up(&self, app: &App) {
        if let Err(error) = self.catch_up(app).await {
            tracing::warn!("cannot bring the audit chain up to date: {error}");
        }
    }

    pub async fn checkpoint(&self) -> Checkpoint {
        let head = self.head.lock().await;
        Checkpoint {
            seq: head.seq,
            hash: hex::encode(&head.hash),
            signature: hex::encode(head.signature.as_deref().unwrap_or_default()),
        }
    }

    async fn record_refusals(&self, app: &Parts) -> Result<()> {
        let refusals = std::mem::take(&mut *self.refusals.lock());
        let entries: Vec<PendingEntry> =
            refusals.entries().into_iter().map(|entry| entry.into_pending(&app.keys)).collect();
        if entries.is_empty() {
            return Ok(());
        }
        let recorded = async {
            let mut transaction = app.store.begin().await?;
            transaction.record_audit(entries).await?;
            transaction.commit().await
        };
        Ok(recorded.await.inspect_err(|_| self.refusals.lock().merge(refusals))?)
    }

    async fn chain_pending(&self, app: &Parts) -> Result<()> {
        while app.cluster.is_leading() && self.chain_batch(app).await? == BATCH_ENTRIES {}
        Ok(())
    }

    /// Returns how many it chained.
    async fn chain_batch(&self, app: &Parts) -> Result<usize> {
        let (leadership, mut head) = (app.cluster.leadership()?, self.head.lock().await);
        let mut reader = app.store.read().await?;
        let (arrivals, pending): (Vec<i64>, Vec<PendingEntry>) =
            reader.pending_audit(BATCH_ENTRIES).await?.into_iter().unzip();
        if pending.is_empty() {
            return Ok(0);
        }
        // A commit that seemed to fail may have gone through. Only this key's own rows can move the head.
        let newer = reader
            .audit(&AuditSearch { is_newest_first: true, ..AuditSearch::oldest_from(head.seq + 1) }, 1)
            .await?
            .pop();
        if let Some(newer) = newer {
            let is_ours = hmac::verify(&app.keys.audit_mac, &row_text(&newer), &newer.mac).is_ok();
            *head = ChainedEntry { hash: if is_ours { newer.hash } else { head.hash.clone() }, ..newer };
        }
        let mut entries =
            pending.into_iter().map(|pending| Unchained::check(&app.keys, pending)).collect::<Vec<_>>();
        let mut ids: HashSet<String> = reader
            .chained_ids(&entries.iter().map(|entry| &*entry.id).collect::<Vec<_>>())
            .await?
            .into_iter()
            .collect();
        drop(reader);
        for replayed in entries.iter_mut().filter(|entry| !ids.insert(entry.id.clone())) {
            *replayed = Unchained::stand_in(&app.keys, FORGERY, &replayed.entry);
        }

        let (mut last, last_seq) = (
            ChainedEntry { hash: head.hash.clone(), ..ChainedEntry::default() },
            head.seq + entries.len() as i64,
        );
        let rows = entries.into_iter().zip(head.seq + 1..).map(|(Unchained { id, entry, indexing }, seq)| {
            let hash = next_hash(&last.hash, seq, &entry).as_ref().to_vec();
            let signature = (seq == last_seq).then(|| {
                app.keys.audit_signer.sign(checkpoint_text(seq, &hash).as_bytes()).as_ref().to_vec()
            });
            last = ChainedEntry { seq, id, hash, signature, ..ChainedEntry::default() };
            (
                ChainedEntry {
                    entry,
                    mac: hmac::sign(&app.keys.audit_mac, &row_text(&last)).as_ref().to_vec(),
                    ..last.clone()
                },
                indexing,
            )
        });
        let rows = rows.collect();
        let mut transaction = app.store.begin_as(leadership, None).await?;
        transaction.chain_audit(&arrivals, rows).await?;
        transaction.commit().await?;
        *head = last;
        app.metrics.audit_seq.set(head.seq);
        app.events.hint(EventKind::Audit);
        Ok(arrivals.len())
    }

    /// Deletes the entries from before `cutoff`. The entry that says so names where the chain now starts.
    pub async fn prune(&self, app: &App, cutoff: Timestamp) -> Result<()> {
        loop {
            let Ok(_no_walks) = self.walks.try_write() else { return Ok(()) };
            let last_seq = self.head.lock().await.seq;
            let oldest = app
                .store
                .read()
                .await?
                .audit(&AuditSearch { seqs: 1..=last_seq - 1, ..AuditSearch::oldest_from(1) }, PRUNED_AT_ONCE)
                .await?;
            let old: Vec<&ChainedEntry> = oldest
                .iter()
                .take_while(|row| search::parse(row).is_ok_and(|entry| entry.at < cutoff))
                .collect();
            let Some(through) = old.last() else { return Ok(()) };
            // Pruning must not tidy away the evidence of tampering.
            super::verify::check_prunable(app, &old).await?;
            let details = json!({"through_seq": through.seq, "through_hash": hex::encode(&through.hash), "before": cutoff});
            let mut transaction = app.begin_leading().await?;
            transaction.prune_audit(through.seq).await?;
            app.commit(transaction, Caller::system().entry(PRUNE).details(details)).await?;
            self.chain_pending(app).await?;
        }
    }
}

struct Unchained {
    id: String,
    entry: String,
    indexing: drover_store::audit::Indexing,
}

impl Unchained {
    /// Never fails, or one bad row would hold up the chain for good.
    fn check(keys: &Keys, PendingEntry { entry, mac }: PendingEntry) -> Self {
        if hmac::verify(&keys.audit_mac, entry.as_bytes(), &mac).is_err() {
            return Self::stand_in(keys, FORGERY, &entry);
        }
        match search::index(&entry) {
            Some((id, indexing)) => Self { id, entry, indexing },
            None => Self::stand_in(keys, "audit.unreadable", &entry),
        }
    }

    /// What enters the chain in place of a row that cannot.
    fn stand_in(keys: &Keys, action: &str, found: &str) -> Self {
        tracing::error!(
            "an audit entry in the database cannot be chained as it is; see the entry `{action}`"
        );
        let details = json!({"found": shorten(found, 4000), "found_sha256": sha256(found)});
        Self::check(keys, Caller::system().entry(action).refused().details(details).into_pending(keys))
    }
}

pub async fn chain_for_ever(app: App) {
    let mut refusals_due = Instant::now() + REFUSALS_INTERVAL;
    loop {
        let mut outcome = Ok(());
        if Instant::now() >= refusals_due {
            outcome = app.audit.record_refusals(&app).await;
            refusals_due = Instant::now() + REFUSALS_INTERVAL;
        }
        if let Err(error) = outcome.and(app.audit.chain_pending(&app).await) {
            tracing::debug!("cannot chain audit entries: {error}");
        }
        // Every change leaves an entry, so this follows every burst of writes.
        app.checkpoint_due.notify_one();
        // The timeout picks up what another process wrote, and what a failure left.
        let _ = timeout(Duration::from_secs(5), app.audit.has_pending.notified()).await;
        // Chaining would slow down a burst of results, so it waits a little for the end of one.
        for _ in 0..MAX_GATHERINGS {
            sleep(GATHERING_TIME).await;
            if app.audit.has_pending.notified().now_or_never().is_none() {
                break;
            }
        }
    }
}
