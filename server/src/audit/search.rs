//! Finding entries. Every filter becomes terms of one index, so any mix of them is a single look-up.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::audit::{AuditEntry, AuditFilter};
use drover_model::{Error, Result, Timestamp};
use drover_store::audit::{AuditSearch, ChainedEntry, Indexing};
use serde_json::Value;

use crate::app::Parts;

const MAX_WORD_CHARS: usize = 40;
const MAX_SEARCH_WORDS: usize = 32;
/// Ids and digests would swell the index, and have filters of their own.
const UNSEARCHED_SUFFIXES: [&str; 5] = ["id", "sha256", "hash", "fingerprint", "_at"];

/// A term that stands for the whole value of a field. FNV-1a: a clash only costs a look at the entry.
fn facet(field: char, value: &str) -> String {
    let hash = value
        .to_lowercase()
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    format!("0{field}{hash:016x}")
}

/// Runs of letters and digits, in lower case. Chinese and Japanese have no spaces, so there each character is one.
fn add_words(text: &str, words: &mut BTreeSet<String>) {
    let stands_alone = |c: char| matches!(c, '\u{2e80}'..='\u{9fff}' | '\u{20000}'..='\u{3ffff}');
    let text = text.to_lowercase();
    let runs = text.split(|c: char| !c.is_alphanumeric() || stands_alone(c)).filter(|run| !run.is_empty());
    words.extend(runs.map(|run| run.chars().take(MAX_WORD_CHARS).collect()));
    words.extend(text.chars().filter(|c| stands_alone(*c) && c.is_alphanumeric()).map(String::from));
}

fn add_words_within(value: &Value, words: &mut BTreeSet<String>) {
    match value {
        Value::String(text) => add_words(text, words),
        Value::Array(items) => items.iter().for_each(|item| add_words_within(item, words)),
        Value::Object(fields) => {
            let searched = fields
                .iter()
                .filter(|(name, _)| !UNSEARCHED_SUFFIXES.iter().any(|suffix| is_field(name, suffix)));
            searched.for_each(|(_, value)| add_words_within(value, words));
        }
        _ => {}
    }
}

/// `host_id` and `id` are ids; `pid` is not.
fn is_field(name: &str, suffix: &str) -> bool {
    name.strip_suffix(suffix)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('_') || suffix.starts_with('_'))
}

/// The id of an entry in canonical JSON, and what finds it.
pub fn index(entry: &str) -> Option<(String, Indexing)> {
    let entry: Value = serde_json::from_str(entry).ok()?;
    let mut terms = BTreeSet::new();
    ["action", "actor", "address", "details", "host", "outcome", "reason"]
        .iter()
        .for_each(|field| add_words_within(&entry[field], &mut terms));
    let facets = [('u', "actor"), ('h', "host"), ('o', "outcome"), ('j', "job_id"), ('a', "action")];
    terms.extend(facets.iter().filter_map(|(letter, field)| Some(facet(*letter, entry[field].as_str()?))));
    terms.extend(listed_hosts(&entry["details"]).map(|host| facet('l', host)));
    // So that a search for a queue's or a cron's id finds its entries.
    ["queue_id", "cron_id"].iter().for_each(|field| add_words_within(&entry["details"][field], &mut terms));
    terms.insert(facet('a', entry["action"].as_str()?.split('.').next()?));
    let at: Timestamp = entry["at"].as_str()?.parse().ok()?;
    Some((entry["id"].as_str()?.into(), Indexing { at, terms: terms.into_iter().collect() }))
}

/// The entry as the API and an export give it: its canonical JSON, with its place in the chain around it.
pub fn line(row: &ChainedEntry) -> String {
    let fields = row.entry.strip_circumfix('{', '}').unwrap_or(&row.entry);
    let signature = Value::from(row.signature.as_ref().map(hex::encode));
    format!(r#"{{"seq":{},{fields},"hash":"{}","signature":{signature}}}"#, row.seq, hex::encode(&row.hash))
}

pub fn parse(row: &ChainedEntry) -> Result<AuditEntry> {
    serde_json::from_str(&line(row)).map_err(|_| {
        Error::internal(format!("audit entry {} is damaged; run `drover audit verify`", row.seq))
    })
}

/// The names, in lower case, of the hosts whose entries may be read, each with the time that it enrolled.
pub type PermittedHosts = BTreeMap<String, Timestamp>;

/// The hosts of an entry that is about several.
fn listed_hosts(details: &Value) -> impl Iterator<Item = &str> {
    details["hosts"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// A search that is under way.
pub struct Search {
    filter: AuditFilter,
    /// `None` is no limit.
    permitted_hosts: Option<PermittedHosts>,
    remaining: AuditSearch,
}

impl Search {
    /// `cursor` is the last `seq` that an earlier page gave.
    pub async fn new(
        app: &Parts,
        filter: &AuditFilter,
        permitted_hosts: Option<PermittedHosts>,
        is_newest_first: bool,
        cursor: Option<i64>,
    ) -> Result<Self> {
        let mut words = BTreeSet::new();
        add_words(filter.text.as_deref().unwrap_or_default(), &mut words);
        if words.len() > MAX_SEARCH_WORDS
            || (words.is_empty() && filter.text.as_ref().is_some_and(|text| !text.is_empty()))
        {
            return Err(Error::invalid(format!(
                "`text` must have from 1 to {MAX_SEARCH_WORDS} words of letters and digits"
            )));
        }
        let facets =
            [('u', &filter.actor), ('o', &filter.outcome), ('j', &filter.job_id), ('a', &filter.action)];
        words.extend(facets.iter().filter_map(|(letter, value)| Some(facet(*letter, value.as_ref()?))));
        let any_of = match (&permitted_hosts, &filter.host) {
            (None, host) => host.iter().flat_map(|host| [facet('h', host), facet('l', host)]).collect(),
            (Some(_), Some(host)) => vec![facet('h', host)],
            // The term of no host stands in for an empty list, which would mean no limit.
            (Some(hosts), None) => {
                hosts.keys().map(String::as_str).chain([""]).map(|host| facet('h', host)).collect()
            }
        };
        let (mut first, mut last) = match (filter.since, filter.until) {
            (None, None) => (1, i64::MAX),
            (since, until) => app.store.read().await?.audit_seqs(since, until).await?.into_inner(),
        };
        first = first.max(filter.after_seq.unwrap_or_default().saturating_add(1));
        last = last.min(app.audit.checkpoint().await.seq);
        match cursor {
            Some(cursor) if is_newest_first => last = last.min(cursor.saturating_sub(1)),
            Some(cursor) => first = first.max(cursor.saturating_add(1)),
            None => {}
        }
        let remaining =
            AuditSearch { seqs: first..=last, all_of: words.into_iter().collect(), any_of, is_newest_first };
        Ok(Self { filter: filter.clone(), permitted_hosts, remaining })
    }

    /// The index only narrows the search. The entry itself decides, so a changed index can show nobody too much.
    fn admits(&self, entry: &AuditEntry) -> bool {
        let is = |wanted: &Option<String>, found: Option<&str>| {
            wanted.as_ref().is_none_or(|wanted| found.is_some_and(|found| found.eq_ignore_ascii_case(wanted)))
        };
        let AuditFilter { actor, host, action, outcome, job_id, since, until, after_seq, .. } = &self.filter;
        is(actor, Some(&entry.actor))
            && (is(host, entry.host.as_deref())
                || listed_hosts(&entry.details).any(|listed| is(host, Some(listed))))
            && is(outcome, Some(&entry.outcome))
            && is(job_id, entry.job_id.as_deref())
            && (is(action, Some(&entry.action)) || is(action, entry.action.split('.').next()))
            && after_seq.is_none_or(|seq| entry.seq > seq)
            && since.is_none_or(|since| entry.at >= since)
            && until.is_none_or(|until| entry.at < until)
            && self.permitted_hosts.as_ref().is_none_or(|hosts| {
                entry.host.as_ref().is_some_and(|host| {
                    hosts.get(&host.to_lowercase()).is_some_and(|since| entry.at >= *since)
                })
            })
    }

    /// Those of the rows that match, found without the index.
    pub fn select(&self, rows: Vec<ChainedEntry>) -> Result<Vec<(ChainedEntry, AuditEntry)>> {
        let has_terms = |row: &ChainedEntry| {
            let has_all = |(_, indexing): (String, Indexing)| {
                self.remaining.all_of.iter().all(|term| indexing.terms.contains(term))
            };
            self.filter.text.is_none() || index(&row.entry).is_some_and(has_all)
        };
        let parsed = rows.into_iter().map(|row| parse(&row).map(|entry| (row, entry)));
        parsed
            .filter(|parsed| {
                parsed.as_ref().map_or(true, |(row, entry)| self.admits(entry) && has_terms(row))
            })
            .collect()
    }

    /// At least `count` matches, unless there are no more.
    pub async fn next(&mut self, app: &Parts, count: usize) -> Result<Vec<(ChainedEntry, AuditEntry)>> {
        let (mut found, mut asked) = (Vec::new(), count);
        while found.len() < count && !self.remaining.seqs.is_empty() {
            let rows = app.store.read().await?.audit(&self.remaining, asked).await?;
            let (first, last) = self.remaining.seqs.clone().into_inner();
            self.remaining.seqs = match rows.last().filter(|_| rows.len() == asked) {
                Some(row) if self.remaining.is_newest_first => first..=row.seq - 1,
                Some(row) => row.seq + 1..=last,
                None => last + 1..=last,
            };
            found.extend(self.select(rows)?);
            asked = asked.max(512);
        }
        Ok(found)
    }
}
