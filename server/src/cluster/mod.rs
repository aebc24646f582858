//! Several schedulers as one. The leader runs the engine; the others take calls and agents for it, store
//! large output and run Processors. A standalone scheduler is a cluster of one that always leads.

mod follower;
pub mod forward;
mod leader;
mod pulse;
mod registry;
pub mod relay;
mod succession;
mod way;

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use drover_link::Link;
use drover_model::{Error, Result};
use drover_registry::Access;
use drover_schema::methods::RefreshDirectory;
use drover_store::cluster::{Member, Presence};
use drover_store::{Leadership, StoreError};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::leader::serve_follower;
use self::pulse::Sight;
pub use self::pulse::own_status;
pub use self::registry::{TreeView, access, access_for_host};
pub use self::way::Way;
use crate::app::{App, Parts};

/// How old a look at the database may be for a call to be answered on the strength of it.
const FRESH: Duration = Duration::from_millis(900);
/// A scheduler that takes longer to hear of a change finds it with its own next look.
const ANNOUNCEMENT_TIME: Duration = Duration::from_millis(300);

pub struct Cluster {
    /// `None` if it is standalone.
    pub zookeeper: Option<Access>,
    pub peer_address: String,
    /// How long the leader may be silent.
    pub timeout: Duration,
    pub sight: watch::Sender<Sight>,
    pub tree: watch::Sender<TreeView>,
    pub is_draining: watch::Sender<bool>,
    pub is_stopping: watch::Sender<bool>,
    /// Connections to the Thrift port since the last beat.
    pub accepted: AtomicU32,
    /// The epoch that this scheduler has taken, and then the one that its memory is loaded for.
    seat: watch::Sender<Option<Leadership>>,
    leadership: Mutex<Option<Leadership>>,
    way: watch::Sender<Option<Way>>,
    followers: Mutex<Vec<Link>>,
    agents: AtomicU32,
    /// Until then, it leads only if no other can.
    sits_out_until: Mutex<Instant>,
}

/// Counts an agent as this scheduler's for as long as it lives.
pub struct Counted<'a>(&'a Cluster);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.agents.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Cluster {
    pub fn new(zookeeper: Option<Access>, peer_address: String, timeout: Duration) -> Self {
        Self {
            zookeeper,
            peer_address,
            timeout,
            sight: watch::Sender::default(),
            tree: watch::Sender::default(),
            is_draining: watch::Sender::default(),
            is_stopping: watch::Sender::default(),
            accepted: AtomicU32::new(0),
            seat: watch::Sender::default(),
            leadership: Mutex::default(),
            way: watch::Sender::default(),
            followers: Mutex::default(),
            agents: AtomicU32::new(0),
            sits_out_until: Instant::now().into(),
        }
    }

    pub fn is_standalone(&self) -> bool {
        self.zookeeper.is_none()
    }

    pub fn leadership(&self) -> drover_store::Result<Leadership> {
        self.leadership.lock().ok_or(StoreError::Deposed)
    }

    pub fn is_leading(&self) -> bool {
        self.way.borrow().as_ref().is_some_and(|way| way.trunk.is_none())
    }

    fn sit_out(&self, time: Duration) {
        let mut until = self.sits_out_until.lock();
        *until = (*until).max(Instant::now() + time);
    }

    fn is_sitting_out(&self) -> bool {
        *self.sits_out_until.lock() > Instant::now()
    }

    pub fn count_agent(&self) -> Counted<'_> {
        self.agents.fetch_add(1, Ordering::Relaxed);
        Counted(self)
    }

    pub fn agents(&self) -> u32 {
        self.agents.load(Ordering::Relaxed)
    }

    /// A link between schedulers outlasts the leader's timeout, so that only the database decides who leads.
    pub fn link_options(&self) -> drover_link::Options {
        drover_link::Options { max_frame_bytes: 128 << 20, max_silence: Some(2 * self.timeout) }
    }

    pub fn is_alive(&self, member: &Member) -> bool {
        u128::from(member.silent_ms) < self.timeout.as_millis()
    }

    /// The addresses of the schedulers that take agents. `None` if it is standalone.
    pub fn addresses_for_agents(&self) -> Option<Vec<String>> {
        let sight = self.sight.borrow();
        let takers =
            sight.roll.members.iter().filter(|member| self.is_alive(member) && member.status.scheduler.ready);
        (!self.is_standalone())
            .then(|| takers.map(|member| member.status.scheduler.address.clone()).collect())
    }

    /// `None` if it is ready, as far as the cluster goes.
    pub fn why_unready(&self) -> Option<String> {
        let lacks_leader = self.way.borrow().is_none();
        lacks_leader
            .then_some("it cannot reach a leader")
            .or(self.is_draining.borrow().then_some("it is draining"))
            .map(Into::into)
    }

    /// Returns once the schedulers that this one is linked to have this version of the directory.
    pub async fn announce(&self, version: i64) {
        let leader = self.way.borrow().as_ref().and_then(|way| Some(way.trunk.as_ref()?.link().clone()));
        let calls: Vec<_> = self
            .followers
            .lock()
            .iter()
            .chain(&leader)
            .map(|link| link.call::<RefreshDirectory>(&version))
            .collect();
        if !calls.is_empty() {
            let _ = timeout(ANNOUNCEMENT_TIME, join_all(calls)).await;
        }
    }
}

impl Parts {
    /// Makes sure that what this scheduler knows of access, and of who leads, is less than a second old.
    pub async fn confirm(&self) -> Result<()> {
        let Cluster { sight, timeout: patience, .. } = &self.cluster;
        let is_settled =
            |sight: &Sight| sight.failure.is_some() || sight.taken_at.is_some_and(|at| at.elapsed() < FRESH);
        if self.cluster.is_standalone() {
            return Ok(());
        }
        let settled =
            timeout(*patience, async { sight.subscribe().wait_for(is_settled).await.map(drop) }).await;
        let failure =
            sight.borrow().failure.clone().or(settled.err().map(|_| "the database does not answer".into()));
        if let Some(failure) = failure {
            return Err(Error::unavailable(failure));
        }
        let version = sight.borrow().roll.directory_version;
        self.directory.catch_up(&self.store, version).await
    }
}

/// Leads or follows until `is_stopping` is set, and then hands over. It fails only if it is standalone.
pub async fn run(app: App, presence: Option<Presence>) -> anyhow::Result<()> {
    let (cluster, mut tasks) = (&app.cluster, JoinSet::new());
    if cluster.is_standalone() {
        tasks.spawn(pulse::keep_claim(app.clone(), presence));
        cluster.seat.send_replace(Some(app.store.take_leadership().await?));
    } else {
        tasks.spawn(pulse::beat_for_ever(app.clone(), presence));
    }
    let serving = async {
        let mut is_stopping = cluster.is_stopping.subscribe();
        tokio::select! {
            failure = take_roles(&app) => return Err(failure),
            Some(ended) = tasks.join_next() => return Ok(ended?),
            _ = is_stopping.wait_for(|is_stopping| *is_stopping) => {}
        }
        tasks.shutdown().await;
        Ok(pulse::leave(&app).await?)
    };
    tokio::try_join!(serving, registry::tend(&app)).map(drop)
}

async fn take_roles(app: &App) -> anyhow::Error {
    let mut seats = app.cluster.seat.subscribe();
    loop {
        let Some(leadership) = *seats.borrow_and_update() else {
            tokio::select! {
                () = follower::follow_for_ever(app) => {}
                _ = seats.changed() => {}
            }
            continue;
        };
        match leader::lead(app, leadership, seats.changed()).await {
            Err(failure) if app.cluster.is_standalone() => return failure,
            Err(failure) => {
                tracing::warn!("no longer the leader: {failure:#}");
                app.cluster.sit_out(5 * app.cluster.timeout);
                app.cluster.seat.send_if_modified(|seat| seat.take_if(|held| *held == leadership).is_some());
            }
            Ok(()) => tracing::info!("no longer the leader"),
        }
    }
}
