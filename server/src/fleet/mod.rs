//! Every host and its link, in memory, so that a target is matched without a query.

mod agent;
mod connection;
mod transfers;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use drover_link::Link;
use drover_model::rights::Rights;
use drover_model::target::{Candidate, Target};
use drover_model::{Error, Result, names};
use drover_schema::Heartbeat;
use drover_store::Store;
use drover_store::hosts::{Contact, HostRecord};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::time::Instant;

pub use self::agent::{Visitor, serve_agent};
pub use self::connection::accept_for_ever;
pub use self::transfers::Transfers;
use crate::engine::SentSettings;

pub struct Host {
    pub record: HostRecord,
    pub contact: Contact,
    pub link: Option<HostLink>,
    /// In ZooKeeper, if that is known.
    pub is_registered: Option<bool>,
    lower_name: String,
    addresses: Vec<IpAddr>,
}

pub struct HostLink {
    pub link: Link,
    scheduler_id: String,
    /// Whether a set of crons is on its way, and whether another must follow it.
    pub assigning: Option<bool>,
    pub settings: Option<SentSettings>,
    /// The versions of the directory and the fleet that `settings` is known to be right for.
    pub settings_as_of: Option<(i64, u64)>,
    heard_at: Instant,
    clock_ms: i64,
    skew_ms: i64,
}

impl HostLink {
    pub fn new(link: Link, scheduler_id: String, heartbeat: &Heartbeat) -> Self {
        Self {
            link,
            scheduler_id,
            assigning: None,
            settings: None,
            settings_as_of: None,
            heard_at: Instant::now(),
            clock_ms: heartbeat.clock_ms,
            skew_ms: heartbeat.wall_ms.saturating_sub(crate::now().0),
        }
    }

    /// Errs low, by the time that a heartbeat takes to arrive.
    pub fn agent_clock_ms(&self) -> i64 {
        self.clock_ms.saturating_add(self.heard_at.elapsed().as_millis() as i64)
    }

    pub fn hear(&mut self, heartbeat: &Heartbeat) {
        // A heartbeat that queued behind a large result must not set the estimate back; drift may.
        const DRIFT_MS: i64 = 100;
        let at_least = self.agent_clock_ms().saturating_sub(DRIFT_MS);
        let Self { heard_at, clock_ms, skew_ms, .. } = Self::new(self.link.clone(), String::new(), heartbeat);
        (self.heard_at, self.clock_ms, self.skew_ms) = (heard_at, clock_ms.max(at_least), skew_ms);
    }
}

impl Host {
    /// A revoked host stays listed only to hold its name. Naming it still gets an honest `unreachable`.
    pub fn gets_work_for(&self, target: &Target) -> bool {
        let names_it =
            |term: &&Target| matches!(term, Target::Names(names) if names.contains(&self.lower_name));
        target.matches(self.candidate()) && (!self.record.revoked || target.terms().iter().any(names_it))
    }

    fn new(record: HostRecord, mut contact: Contact) -> Self {
        let facts = std::mem::take(&mut contact.facts);
        let mut host = Self {
            lower_name: record.name.to_lowercase(),
            record,
            contact,
            link: None,
            is_registered: None,
            addresses: Vec::new(),
        };
        host.set_facts(facts);
        host
    }

    /// Keeps a bounded amount, whatever the agent sends.
    pub fn set_facts(&mut self, facts: BTreeMap<String, String>) {
        let bounded = facts
            .iter()
            .take(64)
            .map(|(name, value)| (names::shorten(name, 64), names::shorten(value, 4096)));
        self.contact.facts = bounded.collect();
        let addresses =
            self.contact.facts.get("addresses").into_iter().flat_map(|addresses| addresses.split(' '));
        self.addresses = addresses.filter_map(|address| address.parse().ok()).collect();
    }

    pub fn candidate(&self) -> Candidate<'_> {
        let Self { record, contact, lower_name, addresses, link, .. } = self;
        Candidate {
            name: lower_name,
            labels: &record.labels,
            facts: &contact.facts,
            addresses,
            online: link.is_some(),
        }
    }

    /// As releases name it. `None` until the host has connected.
    pub fn platform(&self) -> Option<String> {
        Some(format!("{}-{}", self.contact.facts.get("os")?, self.contact.facts.get("arch")?))
    }

    pub fn boot_id(&self) -> Option<&String> {
        self.contact.facts.get("boot_id")
    }

    pub fn state(&self) -> &'static str {
        match (&self.link, self.record.removed_at) {
            (_, Some(_)) => "removed",
            (Some(_), _) => "online",
            (None, _) => "offline",
        }
    }

    pub fn view(&self) -> drover_model::hosts::Host {
        let Self { record, contact, link, .. } = self;
        drover_model::hosts::Host {
            id: record.id.clone(),
            name: record.name.clone(),
            online: link.is_some() && !record.revoked,
            registered: self.is_registered.filter(|_| !record.revoked),
            scheduler_id: link.as_ref().map(|link| link.scheduler_id.clone()),
            revoked: record.revoked,
            labels: record.labels.clone(),
            facts: contact.facts.clone(),
            version: contact.version.clone(),
            clock_skew_ms: link.as_ref().map(|link| link.skew_ms),
            enrolled_at: record.enrolled_at,
            last_seen_at: if link.is_some() { crate::now() } else { contact.last_seen_at },
            certificate_expires_at: record.certificate_expires_at,
            ephemeral_s: record.ephemeral_s,
            conflict: record.conflict.clone(),
        }
    }
}

#[derive(Default)]
pub struct Hosts {
    /// Removed hosts too: their labels still decide who may read their history.
    pub by_id: HashMap<String, Host>,
    ids_by_name: BTreeMap<String, String>,
    ids_by_key: HashMap<String, String>,
    /// The hosts whose records, and those whose facts, are new to the engine.
    pub changed: HashSet<String>,
    pub with_new_facts: HashSet<String>,
    /// Rises with each change of a record.
    pub generation: u64,
}

impl Hosts {
    /// `contact` is taken only for a new host.
    pub fn put(&mut self, record: HostRecord, contact: Contact) -> &Host {
        let (id, name) = (record.id.clone(), record.name.to_lowercase());
        self.changed.insert(id.clone());
        self.generation += 1;
        self.ids_by_key.insert(record.public_key.clone(), id.clone());
        if record.removed_at.is_none() {
            self.ids_by_name.insert(name, id.clone());
        } else if self.ids_by_name.get(&name) == Some(&id) {
            self.ids_by_name.remove(&name);
        }
        self.by_id
            .entry(id)
            .and_modify(|host| host.record = record.clone())
            .or_insert_with(|| Host::new(record, contact))
    }

    pub fn forget(&mut self, id: &str) {
        if let Some(host) = self.by_id.remove(id) {
            self.ids_by_key.remove(&host.record.public_key);
        }
    }

    pub fn with_key(&self, public_key: &str) -> Option<&Host> {
        self.by_id.get(self.ids_by_key.get(public_key)?)
    }

    pub fn named(&self, name: &str) -> Option<&Host> {
        self.by_id.get(self.ids_by_name.get(&name.to_lowercase())?)
    }

    /// A host that the caller cannot see does not exist for them.
    pub fn visible(&self, rights: &Rights, name: &str) -> Result<&Host> {
        self.named(name)
            .filter(|host| rights.sees(host.candidate()))
            .ok_or_else(|| Error::not_found(format!("there is no host {name:?}")))
    }

    /// In the order of their names.
    pub fn with_ids<'a>(&self, ids: impl IntoIterator<Item = &'a String>) -> Result<Vec<&Host>> {
        let hosts: Option<Vec<&Host>> = ids.into_iter().map(|id| self.by_id.get(id)).collect();
        let mut hosts = hosts.ok_or_else(|| Error::conflict("one of its hosts has been removed"))?;
        hosts.sort_by_key(|host| &host.lower_name);
        Ok(hosts)
    }

    /// In the order of their names, from the first after `cursor`.
    pub fn after(&self, cursor: &str) -> impl Iterator<Item = &Host> + use<'_> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.ids_by_name.range::<str, _>((Excluded(cursor), Unbounded)).map(|(_, id)| &self.by_id[id])
    }

    /// The ids, removed hosts' included, that the caller's reads are limited to. `None` is no limit.
    pub fn visible_ids(&self, rights: &Rights, name: Option<&str>) -> Option<Vec<String>> {
        let is_wanted = |host: Candidate| {
            name.is_none_or(|name| host.name.eq_ignore_ascii_case(name)) && rights.sees(host)
        };
        (name.is_some() || !rights.sees_every_host()).then(|| self.ids_where(is_wanted))
    }

    /// Removed hosts' included.
    pub fn ids_where(&self, is_wanted: impl Fn(Candidate) -> bool) -> Vec<String> {
        self.by_id
            .values()
            .filter(|host| is_wanted(host.candidate()))
            .map(|host| host.record.id.clone())
            .collect()
    }

    /// In the order of their names. Plain names are looked up, so they cost the same in any fleet.
    pub fn matching<'a, 't>(&'a self, target: &'t Target) -> Box<dyn Iterator<Item = &'a Host> + 't>
    where
        'a: 't,
    {
        match target {
            Target::Names(wanted) => Box::new(wanted.iter().filter_map(|name| self.named(name))),
            _ => Box::new(self.after("").filter(|host| target.matches(host.candidate()))),
        }
    }

    /// The hosts for a piece of work, by name. A target that may not mean what it says is refused.
    pub fn resolve(&self, rights: &Rights, text: &str) -> Result<Vec<&Host>> {
        let target = Target::typed(text)?;
        let visible = || self.after("").filter(|host| rights.sees(host.candidate()));
        for term in target.terms() {
            if let Target::Names(wanted) = term {
                let unknown =
                    names::some_of(wanted.iter().filter(|name| self.visible(rights, name).is_err()), 5);
                if !unknown.is_empty() {
                    return Err(Error::invalid(format!("there is no host named {unknown}")));
                }
            }
            if let Target::Address(address) = term {
                let claimants: Vec<&str> = visible()
                    .filter(|host| host.addresses.contains(address))
                    .map(|host| &*host.record.name)
                    .collect();
                if claimants.len() > 1 {
                    return Err(Error::invalid(format!(
                        "several hosts report the address {address}: {}",
                        names::some_of(claimants, 5)
                    )));
                }
            }
        }
        let is_wanted = |host: &&Host| rights.sees(host.candidate()) && host.gets_work_for(&target);
        let hosts: Vec<&Host> = self.matching(&target).filter(is_wanted).collect();
        if hosts.is_empty() {
            Err(Error::invalid(format!("the target `{}` matches no host", names::shorten(text, 80))))
        } else {
            Ok(hosts)
        }
    }
}

#[derive(Default)]
pub struct Fleet {
    hosts: RwLock<Hosts>,
    /// Held from reading a host's record until its change is committed and applied here.
    pub changing: tokio::sync::Mutex<()>,
}

impl Fleet {
    pub async fn load(&self, store: &Store) -> drover_store::Result<()> {
        let _alone = self.changing.lock().await;
        let mut hosts = Hosts::default();
        for (record, contact) in store.read().await?.hosts().await? {
            hosts.put(record, contact);
        }
        *self.write() = hosts;
        Ok(())
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Hosts> {
        self.hosts.read()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Hosts> {
        self.hosts.write()
    }

    pub fn link(&self, host_id: &str) -> Option<Link> {
        Some(self.read().by_id.get(host_id)?.link.as_ref()?.link.clone())
    }
}
