//! Hosts. What admins decide and what the link reports are kept apart, since each has its own writer.

use std::collections::BTreeMap;

use drover_model::Timestamp;
use drover_model::hosts::Conflict;
use serde::{Deserialize, Serialize};

use crate::sql::{json, query, values};
use crate::{Reader, Result, Transaction};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub id: String,
    pub name: String,
    /// Ed25519, in hex.
    pub public_key: String,
    /// The machine and folder that the key belongs on.
    pub place: String,
    pub labels: BTreeMap<String, String>,
    pub ephemeral_s: Option<u32>,
    pub enrolled_at: Timestamp,
    pub certificate_expires_at: Timestamp,
    pub revoked: bool,
    pub removed_at: Option<Timestamp>,
    pub conflict: Option<Conflict>,
    /// Where the refused copy of the key was, if the conflict is about one.
    pub conflict_place: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub version: Option<String>,
    pub facts: BTreeMap<String, String>,
    pub last_seen_at: Timestamp,
    /// On the ready clock. `None` while the host is online.
    pub away_since_ms: Option<i64>,
    /// Whether webhooks have been told of this absence.
    pub is_absence_announced: bool,
    pub session: String,
    pub journal_id: String,
    pub journal_seq: i64,
}

impl Reader {
    /// Removed hosts too, for as long as jobs may name them.
    pub async fn hosts(&mut self) -> Result<Vec<(HostRecord, Contact)>> {
        self.all(query!("SELECT record, contact FROM hosts"), |row| Ok((row.json(0)?, row.json(1)?))).await
    }
}

impl Transaction {
    /// `contact` is stored only for a new host.
    pub async fn put_host(&mut self, host: &HostRecord, contact: &Contact) -> Result<()> {
        let upsert = "INSERT INTO hosts (id, name, public_key, record, contact) VALUES (?, ?, ?, ?, ?)
                      ON CONFLICT (id) DO UPDATE SET name = excluded.name, record = excluded.record";
        let name = host.removed_at.is_none().then(|| host.name.to_lowercase());
        self.execute(query!(upsert, &host.id, name, &host.public_key, json(host), json(contact)))
            .await
            .map(drop)
    }

    pub async fn put_contacts(&mut self, contacts: &[(String, Contact)]) -> Result<()> {
        let rows = contacts.iter().map(|(id, contact)| values![id, json(contact)]).collect();
        let update = ") UPDATE hosts SET contact = fresh.contact FROM fresh WHERE hosts.id = fresh.id";
        self.for_rows("WITH fresh (id, contact) AS (", rows, update).await
    }

    /// Deletes the removed hosts that no execution names, and returns their ids.
    pub async fn delete_forgotten_hosts(&mut self) -> Result<Vec<String>> {
        let delete = "DELETE FROM hosts WHERE name IS NULL AND NOT EXISTS (SELECT 1 FROM executions WHERE host_id = hosts.id) RETURNING id";
        self.all(query!(delete), |row| row.get(0)).await
    }
}
