//! What all parts of a running scheduler share.

use std::sync::Arc;

use crate::plan::Planner;
use crate::workshop::Workshop;
use drover_model::rights::Rights;
use drover_model::system::Scheduler;
use drover_store::{Leadership, Store, Transaction};
use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::audit::{AuditLog, Entry};
use crate::crons::Crons;
use crate::definitions::Definitions;
use crate::directory::{Directory, SharedDirectory};
use crate::engine::Engine;
use crate::events::Hub;
use crate::fleet::Fleet;
use crate::keys::Keys;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::service::Guards;

pub type App = Arc<Parts>;

pub struct Parts {
    pub options: Options,
    pub scheduler: Scheduler,
    /// The address that agents dial.
    pub advertised: String,
    pub store: Store,
    pub leadership: Leadership,
    pub keys: Keys,
    pub directory: SharedDirectory,
    pub fleet: Fleet,
    /// Locked after `fleet`, never before.
    pub crons: RwLock<Crons>,
    pub definitions: Definitions,
    pub engine: Engine,
    pub workshop: Workshop,
    pub events: Hub,
    pub audit: AuditLog,
    pub guards: Guards,
    pub metrics: Metrics,
    pub deliveries_due: Notify,
    pub pruning_due: Notify,
}

impl Parts {
    pub fn directory(&self) -> Arc<Directory> {
        self.directory.current()
    }

    /// `None` if it is ready.
    pub fn why_unready(&self) -> Option<String> {
        if self.engine.is_ready() {
            crate::workshop::first_missing_runtime(&self.directory().stock)
        } else {
            Some("the database is failing".into())
        }
    }

    /// Decides something against the fleet and the directory as they stand.
    pub fn plan<T>(&self, rights: &Rights, decide: impl FnOnce(Planner) -> T) -> T {
        decide(Planner { hosts: &self.fleet.read(), directory: &self.directory(), rights })
    }

    /// Commits a change with its audit entry.
    pub async fn commit(&self, mut transaction: Transaction, entry: Entry) -> drover_store::Result<()> {
        transaction.record_audit(vec![entry.into_pending(&self.keys)]).await?;
        transaction.commit().await?;
        self.audit.wake();
        Ok(())
    }

    /// Records something that changes nothing else.
    pub async fn record(&self, entry: Entry) -> drover_store::Result<()> {
        self.commit(self.store.begin().await?, entry).await
    }
}
