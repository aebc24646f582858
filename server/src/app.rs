//! What all parts of a running scheduler share.

use std::sync::Arc;

use drover_model::rights::Rights;
use drover_model::system::Scheduler;
use drover_store::{Store, Transaction};
use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::audit::{AuditLog, Entry};
use crate::cluster::Cluster;
use crate::crons::Crons;
use crate::definitions::Definitions;
use crate::directory::{Directory, SharedDirectory};
use crate::engine::Engine;
use crate::events::Hub;
use crate::fleet::Fleet;
use crate::keys::Keys;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::plan::Planner;
use crate::service::Guards;
use crate::workshop::Workshop;

pub type App = Arc<Parts>;

pub struct Parts {
    pub options: Options,
    pub program: crate::Program,
    pub scheduler: Scheduler,
    pub store: Store,
    pub cluster: Cluster,
    pub keys: Keys,
    pub directory: SharedDirectory,
    /// This and the next two are current only while this scheduler leads.
    pub fleet: Fleet,
    /// Locked after `fleet`, never before.
    pub crons: RwLock<Crons>,
    pub definitions: Definitions,
    pub engine: Engine,
    pub workshop: Workshop,
    pub events: Hub,
    pub audit: AuditLog,
    pub guards: Guards,
    pub strangers: crate::strangers::Strangers,
    pub metrics: Metrics,
    pub deliveries_due: Notify,
    pub pruning_due: Notify,
    pub checkpoint_due: Notify,
}

impl Parts {
    pub fn directory(&self) -> Arc<Directory> {
        self.directory.current()
    }

    /// `None` if it is ready.
    pub fn why_unready(&self) -> Option<String> {
        (self.why_no_database().or_else(|| self.cluster.why_unready()))
            .or_else(|| self.store.lacks_room().then(|| crate::storage::NO_ROOM.into()))
            .or_else(|| crate::workshop::first_missing_runtime(&self.directory().stock))
    }

    pub fn why_no_database(&self) -> Option<String> {
        let (failure, is_stalled) = (
            self.cluster.sight.borrow().failure.clone(),
            self.cluster.is_leading() && !self.engine.is_ready(),
        );
        failure.or(is_stalled.then(|| "the database is failing".into()))
    }

    /// For a change that rests on what the leader has in memory.
    pub async fn begin_leading(&self) -> drover_store::Result<Transaction> {
        self.store.begin_as(self.cluster.leadership()?, None).await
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
