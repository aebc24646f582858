//! What follows from a host's link coming and going, and from time passing.

use std::collections::{BTreeMap, HashSet};

use drover_link::{Link, Options};
use drover_model::jobs::ExecutionState;
use drover_model::names::shorten;
use drover_model::system::WebhookEvent;
use drover_model::{Error, Result, Timestamp};
use drover_schema::Hello;
use drover_store::hosts::{Contact, HostRecord};
use serde_json::json;

use super::delivery::AWAY_MS;
use super::state::{Key, Turn};
use crate::caller::Caller;
use crate::events::Notice;
use crate::fleet::HostLink;
use crate::{now, webhooks};

/// How long a host may take to offer a result again that its Processor had no time for.
const PROCESSING_MS: i64 = 120_000;

impl Turn<'_> {
    fn open_on(&self, host_id: &str) -> Vec<Key> {
        self.work.by_host.get(host_id).map(|work| work.open.iter().cloned().collect()).unwrap_or_default()
    }

    fn host_changed(&mut self, host_id: &str) {
        let host = &self.hosts.by_id[host_id];
        self.changes.notices.push(Notice::host(host_id, &host.record.name, host.state()));
        self.changes.contacts.insert(host_id.into());
    }

    fn facts_changed(&mut self, host_id: &str) {
        self.hosts.with_new_facts.insert(host_id.into());
        self.host_changed(host_id);
        self.open_on(host_id).iter().for_each(|key| self.confirm_reboot(key));
    }

    /// Goes back to what is stored, and has every agent connect again and say what it holds.
    pub fn start_links_over(&mut self, stored: Vec<(HostRecord, Contact)>) {
        for (record, contact) in stored {
            let Some(host) = self.hosts.by_id.get_mut(&record.id) else { continue };
            if let Some(HostLink { link, .. }) = host.link.take() {
                link.close("the scheduler is starting over");
            }
            let journal_seq =
                if contact.journal_id == host.contact.journal_id { host.contact.journal_seq } else { 0 };
            let (away_since_ms, journal_seq) =
                (contact.away_since_ms.or(Some(self.now_ms)), journal_seq.max(contact.journal_seq));
            host.contact = Contact {
                away_since_ms,
                journal_seq,
                facts: std::mem::take(&mut host.contact.facts),
                ..contact
            };
            if record.revoked {
                self.abandon(&record.id);
            }
        }
    }

    /// Compares what was sent to the host with what it holds, and settles the difference.
    pub fn connect(&mut self, host_id: &str, link: HostLink, hello: Hello) -> Result<()> {
        let host = self.hosts.by_id.get(host_id).filter(|host| !host.record.revoked);
        let host = host.ok_or_else(|| Error::forbidden("this host has been revoked"))?;
        let (Contact { session, journal_id, journal_seq, .. }, holdings) = (&host.contact, &hello.holdings);
        let is_first = journal_id.is_empty();
        let remembers = hello.earlier_sessions.contains(session) || hello.session == *session;
        let is_continuous =
            remembers && holdings.journal_id == *journal_id && holdings.journal_seq >= *journal_seq;
        if !is_continuous && !is_first {
            tracing::warn!("the journal of {} has been replaced or has gone backwards", host.record.name);
            self.changes.entries.push(Caller::system().entry("host.journal_reset").host(&host.record.name));
        }
        if let Some(old) = self.hosts.by_id[host_id].link.as_ref().map(|old| old.link.clone()) {
            old.close("the agent has connected again");
            self.disconnect(host_id, &old);
        }

        let held: HashSet<&String> = holdings.executions.iter().collect();
        for key in self.open_on(host_id) {
            let (is_journalled, is_ping) =
                (self.work.by_host[host_id].journalled.contains(&key), self.job(&key.0).is_ping());
            let execution = self.execution(&key);
            if execution.status.sent_ms.is_some()
                && !execution.status.awaits_boot
                && !held.contains(&execution.id())
            {
                if is_ping || (is_continuous && !is_journalled && execution.state == ExecutionState::Pending)
                {
                    self.unsend(&key);
                } else {
                    self.give_up(
                        &key,
                        ExecutionState::Lost,
                        "the host's journal has gone backwards; the command may have run",
                    );
                }
            }
            // While it still counts as away: what it was away too long for must not run now.
            self.tend(&key);
        }

        let host = self.hosts.by_id.get_mut(host_id).expect("found above");
        host.link = Some(link);
        host.contact = Contact {
            version: Some(shorten(&hello.version, 64)),
            last_seen_at: now(),
            session: shorten(&hello.session, 64),
            journal_id: shorten(&holdings.journal_id, 128),
            journal_seq: holdings.journal_seq,
            ..Contact::default()
        };
        host.set_facts(hello.heartbeat.facts.unwrap_or_default());
        tracing::info!("{} is online", host.record.name);
        self.facts_changed(host_id);
        self.configure(host_id);
        self.changes.hosts_to_assign.insert(host_id.into());
        if let Some(work) = self.work.by_host.get_mut(host_id) {
            work.last_news_ms = self.now_ms;
        }
        for key in self.open_on(host_id) {
            if self.job(&key.0).row.status.is_cancelled {
                self.recall(&key);
            }
            self.tend(&key);
        }
        Ok(())
    }

    pub fn disconnect(&mut self, host_id: &str, link: &Link) {
        let host = self
            .hosts
            .by_id
            .get_mut(host_id)
            .filter(|host| host.link.as_ref().is_some_and(|own| own.link.is_same(link)));
        let Some(host) = host else { return };
        // A host that fell silent has been away since then; one that hung up, since now.
        let silent = Options::AGENT
            .max_silence
            .filter(|limit| link.silent_for() >= *limit)
            .unwrap_or_default()
            .as_millis() as i64;
        (host.link, host.contact.away_since_ms) = (None, Some(self.now_ms - silent));
        host.contact.last_seen_at = Timestamp(now().0 - silent);
        tracing::info!("{} is offline: {}", host.record.name, link.why_closed());
        self.changes.instructs.remove(host_id);
        self.host_changed(host_id);
    }

    pub fn cut(&mut self, host_id: &str) -> Result<()> {
        if let Some(link) =
            self.hosts.by_id.get(host_id).and_then(|host| Some(host.link.as_ref()?.link.clone()))
        {
            self.disconnect(host_id, &link);
        }
        self.abandon(host_id);
        Ok(())
    }

    fn abandon(&mut self, host_id: &str) {
        for key in self.open_on(host_id) {
            match self.execution(&key).status.sent_ms {
                Some(_) => {
                    self.give_up(&key, ExecutionState::Lost, "the host was revoked; the command may have run")
                }
                None => self.tend(&key),
            }
        }
    }

    pub fn take_facts(&mut self, host_id: &str, facts: BTreeMap<String, String>) {
        if let Some(host) = self.hosts.by_id.get_mut(host_id) {
            host.set_facts(facts);
            self.facts_changed(host_id);
        }
    }

    pub fn note_journal(&mut self, host_id: &str, journal_seq: i64) {
        if let Some(host) =
            self.hosts.by_id.get_mut(host_id).filter(|host| journal_seq > host.contact.journal_seq)
        {
            host.contact.journal_seq = journal_seq;
            self.work.stale_contacts.insert(host_id.into());
        }
    }

    /// Acts on the deadlines that have passed. No command waits for this to be sent or reported.
    pub fn sweep(&mut self) {
        self.work.processing.retain(|_, offered_ms| self.now_ms < *offered_ms + PROCESSING_MS);
        self.work.by_host.retain(|_, work| !work.open.is_empty());
        for host_id in self.work.by_host.keys().cloned().collect::<Vec<_>>() {
            let (open, last_news_ms) = (self.open_on(&host_id), self.work.by_host[&host_id].last_news_ms);
            let is_busy = open.iter().any(|key| self.execution(key).state == ExecutionState::Running);
            let is_offline = self.hosts.by_id.get(&host_id).is_none_or(|host| host.link.is_none());
            for key in open {
                // It changes nothing, so it can simply be sent again or found unreachable.
                if is_offline && self.job(&key.0).is_ping() && self.execution(&key).status.sent_ms.is_some() {
                    self.unsend(&key);
                }
                self.tend(&key);
                self.check_overdue(&key, last_news_ms, is_busy);
            }
        }
        let between_batches = self.work.jobs.iter().filter(|(_, job)| job.row.status.next_turn_ms.is_some());
        self.changes.to_advance.extend(between_batches.map(|(id, _)| id.clone()));
        self.changes.contacts.extend(self.work.stale_contacts.drain());
        self.changes.hosts_to_assign.extend(self.work.hosts_to_assign_later.drain());
        let timed = self.work.queues.iter().filter(|(_, queue)| {
            queue.row.status.next_turn_ms.is_some() || !queue.retries.is_empty() || !queue.ready.is_empty()
        });
        self.changes.queues_to_advance.extend(timed.map(|(id, _)| id.clone()));
        self.announce_absences();
        self.configure_all();
        self.review_assignments();
    }

    /// Not at once, so that a restart of an agent or of the scheduler pages nobody.
    fn announce_absences(&mut self) {
        for host in self
            .hosts
            .by_id
            .values_mut()
            .filter(|host| !host.contact.is_absence_announced && !host.record.revoked)
        {
            if host.contact.away_since_ms.is_some_and(|since| self.now_ms >= since + AWAY_MS) {
                host.contact.is_absence_announced = true;
                let data = || json!({"host": host.record.name, "labels": host.record.labels, "last_seen_at": host.contact.last_seen_at});
                self.changes.deliveries.extend(webhooks::deliveries(
                    self.directory,
                    WebhookEvent::HostOffline,
                    data,
                ));
                self.changes.contacts.insert(host.record.id.clone());
            }
        }
    }
}
