//! Refusals of callers who proved no identity. They are counted together, so that they cannot fill the disk.

use std::collections::BTreeMap;

use drover_model::Timestamp;
use drover_model::audit::Interface;
use drover_model::names::shorten;
use serde_json::json;

use super::Entry;
use crate::caller::{ANONYMOUS, Caller, Origin};

const MAX_KINDS: usize = 50;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    address: Option<String>,
    name: Option<String>,
    why: String,
}

struct Tally {
    since: Timestamp,
    count: u64,
    kinds: BTreeMap<Kind, u64>,
}

#[derive(Default)]
pub struct Refusals(BTreeMap<(&'static str, Interface), Tally>);

impl Refusals {
    /// `name` is the user or host that the caller claimed to be.
    pub fn count(&mut self, action: &'static str, origin: &Origin, name: Option<&str>, why: &str) {
        let tally = self.0.entry((action, origin.interface)).or_insert_with(|| Tally {
            since: crate::now(),
            count: 0,
            kinds: BTreeMap::new(),
        });
        tally.count += 1;
        let kind = Kind {
            address: origin.address.clone(),
            name: name.map(|name| shorten(name, 100)),
            why: shorten(why, 200),
        };
        if tally.kinds.len() < MAX_KINDS || tally.kinds.contains_key(&kind) {
            *tally.kinds.entry(kind).or_default() += 1;
        }
    }

    /// Takes back counts that could not be stored.
    pub fn merge(&mut self, earlier: Self) {
        for (key, mut tally) in earlier.0 {
            tally.count += self.0.get(&key).map_or(0, |later| later.count);
            self.0.insert(key, tally);
        }
    }

    pub fn entries(&self) -> Vec<Entry> {
        let entry = |((action, interface), tally): (&(&str, Interface), &Tally)| {
            let kinds = tally.kinds.iter().map(|(kind, count)| json!({"address": kind.address, "name": kind.name, "why": kind.why, "count": count}));
            let details =
                json!({"count": tally.count, "since": tally.since, "refusals": kinds.collect::<Vec<_>>()});
            Caller::outsider(ANONYMOUS, Origin { interface: *interface, ..Origin::default() })
                .entry(action)
                .refused()
                .details(details)
        };
        self.0.iter().map(entry).collect()
    }
}
