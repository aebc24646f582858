//! The audit log: entries that wait to be chained, the chain, and its search index.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use drover_model::Timestamp;

use crate::sql::{Row, json, query, values};
use crate::{Reader, Result, Transaction};

const BLOCK_ENTRIES: i64 = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct PendingEntry {
    /// Canonical JSON.
    pub entry: String,
    pub mac: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChainedEntry {
    pub seq: i64,
    pub id: String,
    pub entry: String,
    pub hash: Vec<u8>,
    pub signature: Option<Vec<u8>>,
    pub mac: Vec<u8>,
}

/// What finds an entry. Terms are lower-case letters and digits.
#[derive(Default)]
pub struct Indexing {
    pub at: Timestamp,
    pub terms: Vec<String>,
}

#[derive(Clone)]
pub struct AuditSearch {
    pub seqs: RangeInclusive<i64>,
    pub all_of: Vec<String>,
    /// Ignored if empty.
    pub any_of: Vec<String>,
    pub is_newest_first: bool,
}

impl AuditSearch {
    pub fn oldest_from(seq: i64) -> Self {
        Self { seqs: seq..=i64::MAX, all_of: Vec::new(), any_of: Vec::new(), is_newest_first: false }
    }
}

fn read(row: &Row) -> Result<ChainedEntry> {
    Ok(ChainedEntry {
        seq: row.get(0)?,
        id: row.lossy_text(1)?,
        entry: row.lossy_text(2)?,
        hash: row.get(3)?,
        signature: row.get(4)?,
        mac: row.get(5)?,
    })
}

impl Reader {
    /// The oldest, each with the number that `chain_audit` takes.
    pub async fn pending_audit(&mut self, limit: usize) -> Result<Vec<(i64, PendingEntry)>> {
        let query =
            query!("SELECT arrival, entry, mac FROM audit_pending ORDER BY arrival LIMIT ?", limit as i64);
        self.all(query, |row| Ok((row.get(0)?, PendingEntry { entry: row.lossy_text(1)?, mac: row.get(2)? })))
            .await
    }

    /// Those of the ids that are in the chain.
    pub async fn chained_ids(&mut self, ids: &[&str]) -> Result<Vec<String>> {
        self.all(query!(format!("SELECT id FROM audit WHERE {}", self.is_among("id")), json(&ids)), |row| {
            row.get(0)
        })
        .await
    }

    pub async fn audit(&mut self, search: &AuditSearch, limit: usize) -> Result<Vec<ChainedEntry>> {
        let AuditSearch { seqs, all_of, any_of, is_newest_first } = search;
        let select = "SELECT seq, id, entry, hash, signature, mac FROM audit WHERE seq";
        let direction = if *is_newest_first { "DESC" } else { "ASC" };
        let range = query!("BETWEEN ? AND ?", *seqs.start(), *seqs.end());
        if all_of.is_empty() && any_of.is_empty() {
            return self
                .all(
                    query!(select)
                        .then(range)
                        .then(query!(format!("ORDER BY seq {direction} LIMIT ?"), limit as i64)),
                    read,
                )
                .await;
        }
        let found = query!(format!("{select} IN (SELECT rowid FROM audit_terms WHERE rowid")).then(range);
        let found = if self.is_sqlite() {
            let any = (!any_of.is_empty()).then(|| format!("({})", any_of.join(" OR ")));
            found.and(
                "audit_terms MATCH ?",
                Some(all_of.iter().cloned().chain(any).collect::<Vec<_>>().join(" AND ")),
            )
        } else {
            // Spelt out, so that each search is planned for how common its own terms are.
            let array = |terms: &[String]| {
                let quoted = terms
                    .iter()
                    .map(|term| format!("\"{}\"", term.replace(|c: char| !c.is_alphanumeric(), "")));
                quoted.collect::<Vec<_>>().join(",")
            };
            let any = if any_of.is_empty() {
                String::new()
            } else {
                format!("AND terms && '{{{}}}'", array(any_of))
            };
            found.then(query!(format!("AND terms @> '{{{}}}' {any}", array(all_of))))
        };
        let order = query!(format!("ORDER BY rowid {direction} LIMIT {limit}) ORDER BY seq {direction}"));
        self.all(found.then(order), read).await
    }

    /// A range outside which no entry is from this period.
    pub async fn audit_seqs(
        &mut self,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<RangeInclusive<i64>> {
        let query =
            query!("SELECT COALESCE(MIN(block), 0), COALESCE(MAX(block), -1) FROM audit_blocks WHERE TRUE")
                .and("latest >= ?", since.map(|at| at.0))
                .and("earliest < ?", until.map(|at| at.0));
        let (first, last): (i64, i64) = self.one(query, |row| Ok((row.get(0)?, row.get(1)?))).await?;
        Ok(first * BLOCK_ENTRIES..=(last + 1) * BLOCK_ENTRIES - 1)
    }
}

impl Transaction {
    pub async fn record_audit(&mut self, entries: Vec<PendingEntry>) -> Result<()> {
        let rows = entries.into_iter().map(|pending| values![pending.entry, pending.mac]).collect();
        self.for_rows("INSERT INTO audit_pending (entry, mac)", rows, "").await
    }

    /// Moves the pending entries with these numbers into the chain.
    pub async fn chain_audit(
        &mut self,
        arrivals: &[i64],
        entries: Vec<(ChainedEntry, Indexing)>,
    ) -> Result<()> {
        self.for_rows(
            "DELETE FROM audit_pending WHERE arrival IN (",
            arrivals.iter().map(|arrival| values![*arrival]).collect(),
            ")",
        )
        .await?;
        let mut blocks: BTreeMap<i64, (i64, i64)> = BTreeMap::new();
        let (mut rows, mut terms) = (Vec::new(), Vec::new());
        for (chained, Indexing { at, terms: found }) in entries {
            let (earliest, latest) = blocks.entry(chained.seq / BLOCK_ENTRIES).or_insert((at.0, at.0));
            (*earliest, *latest) = (at.0.min(*earliest), at.0.max(*latest));
            terms.push(values![chained.seq, found.join(" ")]);
            rows.push(values![
                chained.seq,
                chained.id,
                chained.entry,
                chained.hash,
                chained.signature,
                chained.mac
            ]);
        }
        self.for_rows("INSERT INTO audit (seq, id, entry, hash, signature, mac)", rows, "").await?;
        let split = if self.is_sqlite() { "column2" } else { "string_to_array(column2, ' ')" };
        self.for_rows(
            &format!("INSERT INTO audit_terms (rowid, terms) SELECT column1, {split} FROM ("),
            terms,
            ") AS fresh",
        )
        .await?;
        let (least, greatest) = if self.is_sqlite() { ("MIN", "MAX") } else { ("LEAST", "GREATEST") };
        let widen = format!(
            "ON CONFLICT (block) DO UPDATE
             SET earliest = {least}(audit_blocks.earliest, excluded.earliest), latest = {greatest}(audit_blocks.latest, excluded.latest)"
        );
        let blocks =
            blocks.into_iter().map(|(block, (earliest, latest))| values![block, earliest, latest]).collect();
        self.for_rows("INSERT INTO audit_blocks (block, earliest, latest)", blocks, &widen).await
    }

    pub async fn prune_audit(&mut self, through_seq: i64) -> Result<()> {
        self.execute(query!("DELETE FROM audit WHERE seq <= ?", through_seq)).await?;
        self.execute(query!("DELETE FROM audit_terms WHERE rowid <= ?", through_seq)).await?;
        self.execute(query!("DELETE FROM audit_blocks WHERE block < ?", through_seq / BLOCK_ENTRIES))
            .await
            .map(drop)
    }
}
