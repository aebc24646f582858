//! Proving the chain: in the database with the scheduler's keys, or in an export with the public key alone.

use std::io::BufRead;

use drover_model::audit::{AuditFilter, Checkpoint, Verification};
use drover_model::{Error, Result};
use drover_store::audit::{AuditSearch, ChainedEntry};
use ring::signature::{ED25519, KeyPair, UnparsedPublicKey};
use ring::{digest, hmac};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;

use super::chain::{FIRST_HASH, PRUNE, checkpoint_text, next_hash, row_text};
use super::export::Seal;
use super::search;
use crate::app::App;
use crate::keys::Keys;

/// What comes before the 32 bytes of an Ed25519 key in X.509's form.
const KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
const ROWS_AT_ONCE: usize = 2000;

pub fn public_key_pem(keys: &Keys) -> String {
    crate::certificates::pem("PUBLIC KEY", &[&KEY_PREFIX, keys.audit_signer.public_key().as_ref()].concat())
}

struct Fault {
    seq: i64,
    problem: String,
}

fn fault<T>(seq: i64, problem: &str) -> Result<T, Fault> {
    Err(Fault { seq, problem: format!("entry {seq} {problem}") })
}

/// Takes entries in order, and stops at the first that is wrong.
struct Verifier {
    key: UnparsedPublicKey<Vec<u8>>,
    /// Checkpoints that the chain must pass through, each with its hash.
    checkpoints: Vec<(i64, Vec<u8>)>,
    /// The first entry of a pruned log, until an entry says where pruning ended.
    unanchored: Option<ChainedEntry>,
    pruned_through: i64,
    first_seq: Option<i64>,
    last: (i64, Vec<u8>),
    /// A hash proves nothing until a key has vouched for it or for a later one.
    vouched_seq: i64,
}

impl Verifier {
    fn new(key: &[u8], kept: Option<&Checkpoint>) -> Result<Self> {
        let key = UnparsedPublicKey::new(&ED25519, key.to_vec());
        let checked = kept.into_iter().map(|Checkpoint { seq, hash, signature }| {
            let (hash, signature) = (hex::decode(hash).ok()?, hex::decode(signature).ok()?);
            key.verify(checkpoint_text(*seq, &hash).as_bytes(), &signature).ok().map(|()| (*seq, hash))
        });
        let checkpoints = checked
            .collect::<Option<_>>()
            .ok_or_else(|| Error::invalid("the checkpoint was not signed by this key"))?;
        Ok(Self {
            key,
            checkpoints,
            unanchored: None,
            pruned_through: 0,
            first_seq: None,
            last: (0, FIRST_HASH.into()),
            vouched_seq: 0,
        })
    }

    fn follow(&mut self, row: &ChainedEntry) -> Result<(), Fault> {
        if self.first_seq.is_none() && row.seq > 1 {
            (self.unanchored, self.vouched_seq) = (Some(row.clone()), row.seq - 1);
        } else if self.unanchored.as_ref().is_some_and(|first| row.seq < first.seq) {
            return fault(row.seq, "was moved: later entries stand before it");
        } else if row.seq != self.last.0 + 1 {
            return fault(
                self.last.0 + 1,
                &format!("was removed or moved: entry {} stands in its place", row.seq),
            );
        } else if next_hash(&self.last.1, row.seq, &row.entry).as_ref() != row.hash {
            return fault(row.seq, "was edited or moved: it does not match its hash");
        }
        if self.checkpoints.iter().any(|(seq, hash)| *seq == row.seq && *hash != row.hash) {
            return fault(row.seq, "differs from the checkpoint: the log was rewritten at or before it");
        }
        if let Some(first) = &self.unanchored
            && let Some((through, hash)) = pruning(row)
        {
            self.pruned_through = through;
            if through == first.seq - 1 {
                if next_hash(&hash, first.seq, &first.entry).as_ref() != first.hash {
                    return fault(first.seq, "was edited: it does not match its hash");
                }
                self.unanchored = None;
            }
        }
        self.first_seq.get_or_insert(row.seq);
        self.last.0 = row.seq;
        self.last.1.clone_from(&row.hash);
        Ok(())
    }

    /// The MAC pins each entry, so even a rewrite with fresh hashes is named exactly.
    fn take_stored(&mut self, keys: &Keys, row: &ChainedEntry) -> Result<(), Fault> {
        self.follow(row)?;
        if hmac::verify(&keys.audit_mac, &row_text(row), &row.mac).is_err() {
            return fault(row.seq, "was edited, moved or forged: the scheduler's key did not make it");
        }
        self.vouched_seq = row.seq;
        Ok(())
    }

    fn take_exported(&mut self, line: &[u8]) -> Result<(), Fault> {
        let Some(row) = parse_line(line) else { return fault(self.last.0 + 1, "cannot be read") };
        self.follow(&row)?;
        // Or a repeated key could show other readers what the hash does not cover.
        if search::line(&row).as_bytes() != line {
            return fault(row.seq, "was edited or reformatted: it is not the line that was exported");
        }
        if let Some(signature) = &row.signature {
            if self.key.verify(checkpoint_text(row.seq, &row.hash).as_bytes(), signature).is_err() {
                return fault(
                    self.vouched_seq + 1,
                    &format!("or one up to {} was rewritten: the signature there does not match", row.seq),
                );
            }
            self.vouched_seq = row.seq;
        }
        Ok(())
    }

    fn finish(&self) -> Result<(), Fault> {
        let last_seq = self.last.0;
        if let Some(first) = &self.unanchored {
            return fault(
                self.pruned_through + 1,
                &format!("was removed: the log starts at {}, and no pruning explains that", first.seq),
            );
        }
        if self.vouched_seq < last_seq {
            return fault(
                self.vouched_seq + 1,
                "and all after it are not signed: they were added, or the tail was cut",
            );
        }
        if let Some(((seq, _), first)) = self.checkpoints.iter().min().zip(self.first_seq)
            && *seq < first
        {
            return fault(*seq, "has been pruned, so the checkpoint there proves nothing; give a later one");
        }
        match self.checkpoints.iter().map(|(seq, _)| *seq).max().unwrap_or(1) {
            reached if reached > last_seq => {
                fault(last_seq + 1, &format!("was removed: the log reached entry {reached}"))
            }
            _ => Ok(()),
        }
    }

    fn report(self, outcome: Result<(), Fault>) -> Verification {
        let (bad_seq, problem) =
            outcome.and_then(|()| self.finish()).err().map(|Fault { seq, problem }| (seq, problem)).unzip();
        let last_seq = self.vouched_seq.min(bad_seq.map_or(i64::MAX, |seq| seq - 1));
        let first_seq = self.first_seq.filter(|first| *first <= last_seq);
        let entries = first_seq.map_or(0, |first| (last_seq - first + 1) as u64);
        Verification {
            ok: problem.is_none(),
            entries,
            first_seq,
            last_seq: first_seq.and(Some(last_seq)),
            bad_seq,
            problem,
            seal: None,
        }
    }
}

/// Where this entry says that pruning ended, and the hash there.
fn pruning(row: &ChainedEntry) -> Option<(i64, Vec<u8>)> {
    let entry = row.entry.contains(PRUNE).then(|| search::parse(row).ok())??;
    let details = (entry.action == PRUNE && entry.actor == crate::caller::SYSTEM).then_some(entry.details)?;
    Some((details["through_seq"].as_i64()?, hex::decode(details["through_hash"].as_str()?).ok()?))
}

fn parse_line(line: &[u8]) -> Option<ChainedEntry> {
    let Value::Object(mut fields) = serde_json::from_slice(line).ok()? else { return None };
    let bytes = |value: Value| hex::decode(value.as_str()?).ok();
    let (seq, hash) = (
        fields.remove("seq")?.as_i64().filter(|seq| (1..i64::MAX).contains(seq))?,
        bytes(fields.remove("hash")?)?,
    );
    let signature = match fields.remove("signature")? {
        Value::Null => None,
        signature => Some(bytes(signature)?),
    };
    Some(ChainedEntry {
        seq,
        hash,
        signature,
        entry: Value::Object(fields).to_string(),
        ..ChainedEntry::default()
    })
}

type Reading = tokio::task::JoinHandle<drover_store::Result<Vec<ChainedEntry>>>;

/// So that one batch is read while the one before is checked.
fn read_ahead(app: &App, seqs: std::ops::RangeInclusive<i64>) -> Reading {
    let (store, search) = (app.store.clone(), AuditSearch { seqs, ..AuditSearch::oldest_from(1) });
    tokio::spawn(async move { store.read().await?.audit(&search, ROWS_AT_ONCE).await })
}

/// Reads the chain from the database up to the present head, verifying it on the way.
pub struct Walk {
    verifier: Verifier,
    pub head_seq: i64,
    reading: Reading,
    outcome: Result<(), Fault>,
    _no_pruning: tokio::sync::OwnedRwLockReadGuard<()>,
}

impl Walk {
    pub async fn new(app: &App, kept: Option<&Checkpoint>) -> Result<Self> {
        let _no_pruning = app.audit.walks.clone().read_owned().await;
        let head = app.audit.checkpoint().await;
        let mut verifier = Verifier::new(app.keys.audit_signer.public_key().as_ref(), kept)?;
        verifier.checkpoints.push((head.seq, hex::decode(&head.hash).unwrap_or_default()));
        // Every batch ends signed, so an unsigned head shows that the tail was cut before this scheduler started.
        verifier.checkpoints.extend(head.signature.is_empty().then(|| (head.seq + 1, Vec::new())));
        Ok(Self {
            verifier,
            head_seq: head.seq,
            reading: read_ahead(app, i64::MIN..=head.seq),
            outcome: Ok(()),
            _no_pruning,
        })
    }

    /// Goes on past a fault, so that a whole export can carry the evidence.
    pub async fn next(&mut self, app: &App) -> Result<Option<Vec<ChainedEntry>>> {
        let rows = (&mut self.reading).await.map_err(|error| Error::internal(error.to_string()))??;
        let Some(last) = rows.last() else { return Ok(None) };
        self.reading = read_ahead(app, last.seq.saturating_add(1)..=self.head_seq);
        if self.outcome.is_ok() {
            self.outcome = rows.iter().try_for_each(|row| self.verifier.take_stored(&app.keys, row));
        }
        Ok(Some(rows))
    }

    pub fn has_fault(&self) -> bool {
        self.outcome.is_err()
    }

    pub fn report(self) -> Verification {
        self.verifier.report(self.outcome)
    }
}

pub async fn verify_database(app: &App, kept: Option<&Checkpoint>) -> Result<Verification> {
    let mut walk = Walk::new(app, kept).await?;
    while !walk.has_fault() && walk.next(app).await?.is_some() {}
    Ok(walk.report())
}

/// Checks that these, the oldest entries, are sound and begin where the last pruning ended.
pub async fn check_prunable(app: &App, rows: &[&ChainedEntry]) -> Result<()> {
    let mut verifier = Verifier::new(&[], None)?;
    let filter =
        AuditFilter { action: Some(PRUNE.into()), outcome: Some("ok".into()), ..AuditFilter::default() };
    if let Some(latest) =
        search::Search::new(app, &filter, None, true, None).await?.next(app, 1).await?.first()
        && hmac::verify(&app.keys.audit_mac, &row_text(&latest.0), &latest.0.mac).is_ok()
    {
        verifier.last = pruning(&latest.0).unwrap_or(verifier.last);
    }
    verifier.first_seq = Some(verifier.last.0 + 1);
    let checked = rows.iter().try_for_each(|row| verifier.take_stored(&app.keys, row));
    checked
        .map_err(|fault| Error::conflict(format!("the audit log is not pruned, because {}", fault.problem)))
}

/// Checks an export. A whole one is proved by its chain; a filtered or CSV one by the seal on its last line.
pub fn verify_export(
    mut export: impl BufRead,
    public_key_pem: &[u8],
    kept: Option<&Checkpoint>,
) -> Result<Verification> {
    let key = SubjectPublicKeyInfoDer::from_pem_slice(public_key_pem).ok();
    let key = key.as_ref().and_then(|key| key.strip_prefix(&KEY_PREFIX[..]));
    let key =
        key.ok_or_else(|| Error::invalid("the public key should be the PEM that `drover audit key` prints"))?;
    let mut verifier = Verifier::new(key, kept)?;
    let (mut outcome, mut content, mut line) = (Ok(()), digest::Context::new(&digest::SHA256), Vec::new());
    let mut seal = None;
    while export
        .read_until(b'\n', &mut line)
        .map_err(|error| Error::invalid(format!("cannot read the export: {error}")))?
        > 0
    {
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !text.is_empty() {
            seal = Seal::from_line(text).map(|seal| (seal, content.clone().finish()));
            outcome = outcome.and_then(|()| verifier.take_exported(text));
        }
        content.update(&line);
        line.clear();
    }
    let Some((seal, content)) = seal else { return Ok(verifier.report(outcome)) };
    let signature = hex::decode(&seal.signature).unwrap_or_default();
    let problem = if verifier.key.verify(seal.statement.text().as_bytes(), &signature).is_err() {
        Some("the export's seal was not signed by this key")
    } else if seal.statement.sha256 != hex::encode(content) {
        Some("the export is not byte for byte what was sealed")
    } else {
        kept.filter(|kept| kept.seq > seal.statement.log_reached_seq)
            .map(|_| "the export is from a log that ended before the checkpoint")
    };
    let entries = if problem.is_none() { seal.statement.entries } else { 0 };
    Ok(Verification {
        ok: problem.is_none(),
        entries,
        problem: problem.map(Into::into),
        seal: problem.is_none().then(|| serde_json::json!(seal.statement)),
        ..Verification::default()
    })
}
