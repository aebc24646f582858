//! Twice a second a scheduler tells the database that it is alive, reads who else is, and acts on that.

use std::sync::atomic::Ordering;
use std::time::Duration;

use drover_model::system::{EventKind, Scheduler};
use drover_store::Result;
use drover_store::cluster::{Member, Presence, Roll, Status};
use tokio::time::{Instant, sleep, timeout};

use super::succession::View;
use crate::app::{App, Parts};
use crate::workshop::first_missing_runtime;

const INTERVAL: Duration = Duration::from_millis(500);
/// While there is no leader.
const URGENT_INTERVAL: Duration = Duration::from_millis(100);
/// How long each heir has to take over before the next may.
const TURN: Duration = Duration::from_secs(1);
/// Long, so that a cluster in which none can reach another does not pass the lead round without end.
const ISOLATED_PAUSE: Duration = Duration::from_secs(600);
/// Connections to the Thrift port between two beats.
const CROWD: u32 = 50;
const SILENT_KEPT_MS: u64 = 3600 * 1000;

/// The latest look at the database.
#[derive(Default)]
pub struct Sight {
    pub roll: Roll,
    /// When it was asked for.
    pub taken_at: Option<Instant>,
    /// Set if the attempts since have failed.
    pub failure: Option<String>,
}

pub fn own_status(app: &Parts) -> Status {
    let (cluster, problem) = (&app.cluster, app.why_unready());
    let (seen_epoch, is_draining) = (cluster.sight.borrow().roll.epoch, *cluster.is_draining.borrow());
    let scheduler = Scheduler {
        leader: cluster.is_leading(),
        ready: problem.is_none(),
        runtimes: drover_runner::runtimes(),
        epoch: cluster.leadership().map_or(seen_epoch, |leadership| leadership.epoch),
        agents: cluster.agents(),
        draining: is_draining,
        problem,
        ..app.scheduler.clone()
    };
    Status {
        scheduler,
        peer_address: cluster.peer_address.clone(),
        is_unfit: first_missing_runtime(&app.directory().stock).is_some() || cluster.is_sitting_out(),
        is_cut_off: false,
        mismatched_hosts: cluster.tree.borrow().mismatched_hosts,
    }
}

struct Pulse {
    app: App,
    presence: Option<Presence>,
    /// Each since when, without a break.
    answering: Option<Instant>,
    cut_off: Option<Instant>,
    vacant: Option<Instant>,
    calm: Option<Instant>,
    /// That `cut_off` is about.
    epoch: i64,
}

pub async fn beat_for_ever(app: App, presence: Option<Presence>) {
    let (cluster, mut ways) = (&app.cluster, app.cluster.way.subscribe());
    let mut pulse = Pulse {
        app: app.clone(),
        presence,
        answering: None,
        cut_off: None,
        vacant: None,
        calm: None,
        epoch: 0,
    };
    loop {
        let began = Instant::now();
        let failure = match timeout(cluster.timeout, pulse.beat()).await {
            Ok(Ok(())) => None,
            Ok(Err(error)) => Some(format!("the database failed: {error}")),
            Err(_) => Some("the database does not answer".into()),
        };
        if let Some(failure) = failure {
            pulse.fail(failure);
        }
        let interval = if ways.borrow_and_update().is_some() { INTERVAL } else { URGENT_INTERVAL };
        let _ = tokio::time::timeout_at(began + interval, ways.changed()).await;
    }
}

impl Pulse {
    fn is_out_of_touch(&self) -> bool {
        self.app.cluster.sight.borrow().taken_at.is_none_or(|at| at.elapsed() > self.app.cluster.timeout)
    }

    fn fail(&mut self, failure: String) {
        let cluster = &self.app.cluster;
        (self.answering, self.cut_off, self.vacant) = (None, None, None);
        if cluster.sight.borrow().failure.is_none() {
            tracing::error!("{failure}; taking no work until it is back");
        }
        cluster.sight.send_modify(|sight| sight.failure = Some(failure));
        if self.is_out_of_touch() {
            cluster.seat.send_if_modified(|seat| seat.take().is_some());
        }
    }

    /// A failure drops the connection, and the next beat makes another.
    async fn beat(&mut self) -> Result<()> {
        let (app, taken_at) = (self.app.clone(), Instant::now());
        let mut presence = match self.presence.take() {
            Some(presence) => presence,
            None => app.store.claim(true).await?.expect("a cluster is on PostgreSQL"),
        };
        let is_cut_off = self.cut_off.is_some_and(|since| since.elapsed() > 2 * app.cluster.timeout);
        presence.beat(&Status { is_cut_off, ..own_status(&app) }).await?;
        let (cluster, own_id, roll) = (&app.cluster, &app.scheduler.id, presence.roll().await?);
        if self.is_out_of_touch() {
            self.answering = None;
        }
        // A database that is back may have lost changes, and given their versions to others.
        let is_back = cluster.sight.borrow().failure.is_some();
        if is_back || roll.directory_version != app.directory().version {
            let app = app.clone();
            tokio::spawn(async move {
                if is_back {
                    app.directory.reload(&app.store).await
                } else {
                    app.directory.refresh(&app.store).await
                }
            });
        }
        // Before the sight is published, so that no call is answered as by a leader that has been replaced.
        cluster.seat.send_if_modified(|seat| seat.take_if(|held| held.epoch != roll.epoch).is_some());
        let before =
            cluster.sight.send_replace(Sight { roll: roll.clone(), taken_at: Some(taken_at), failure: None });
        let shown = |roll: &Roll| -> Vec<_> {
            let members = roll.members.iter();
            members
                .map(|member| {
                    (
                        cluster.is_alive(member),
                        member.status.scheduler.clone(),
                        member.status.mismatched_hosts,
                    )
                })
                .collect()
        };
        if shown(&before.roll) != shown(&roll) {
            app.events.hint(EventKind::Cluster);
        }
        before.failure.inspect(|_| tracing::info!("the database is back"));
        self.settle_succession(&mut presence, &roll).await?;

        let is_gone = |member: &&Member| {
            let is_replaced = member.status.peer_address == cluster.peer_address
                && member.silent_ms > 2 * INTERVAL.as_millis() as u64;
            member.id != *own_id && (is_replaced || member.silent_ms > SILENT_KEPT_MS)
        };
        for member in roll.members.iter().filter(is_gone).collect::<Vec<_>>() {
            presence.forget(&member.id).await?;
        }
        self.presence = Some(presence);
        Ok(())
    }

    async fn settle_succession(&mut self, presence: &mut Presence, roll: &Roll) -> Result<()> {
        let (cluster, own_id) = (&self.app.cluster, &self.app.scheduler.id);
        let lasted = |since: &mut Option<Instant>, is_so: bool| {
            *since = is_so.then(|| since.unwrap_or_else(Instant::now));
            since.map(|since| since.elapsed())
        };
        let (line, is_seated) = (cluster.tree.borrow().line.clone(), cluster.seat.borrow().is_some());
        // Each new leader gets its own time to be reached, and a database that is away cuts nobody off.
        let lacks_leader =
            cluster.way.borrow().is_none() && std::mem::replace(&mut self.epoch, roll.epoch) == roll.epoch;
        let view = View {
            own_id,
            roll,
            line: &line,
            timeout_ms: cluster.timeout.as_millis() as u64,
            has_watched: lasted(&mut self.answering, true) >= Some(cluster.timeout),
            is_cut_off: lasted(&mut self.cut_off, lacks_leader) >= Some(cluster.timeout),
        };
        let turns = view.turns_to_wait().filter(|_| !is_seated);
        let vacant_for = lasted(&mut self.vacant, turns.is_some());
        let is_draining = view.is_draining();
        cluster.is_draining.send_if_modified(|known| std::mem::replace(known, is_draining) != is_draining);
        // A leader that a crowd is reaching is not out of reach. Its followers are in the queue, and would be at any other.
        let is_crowded = cluster.accepted.swap(0, Ordering::Relaxed) >= CROWD;
        let is_calm = lasted(&mut self.calm, !is_crowded) >= Some(2 * cluster.timeout);
        let is_isolated = is_seated && is_calm && view.is_isolated() && !cluster.is_sitting_out();
        if is_isolated {
            tracing::warn!(
                "most schedulers cannot reach this one at {}; giving up the lead",
                cluster.peer_address
            );
            cluster.sit_out(ISOLATED_PAUSE);
        }
        let has_failed = !is_seated && roll.holder.as_ref() == Some(own_id) && cluster.is_sitting_out();
        if is_seated && is_draining || is_isolated || has_failed {
            cluster.seat.send_replace(None);
            presence.resign(own_id).await?;
        } else if turns.is_some_and(|turns| vacant_for >= Some(TURN * turns as u32)) {
            cluster.seat.send_replace(presence.succeed(roll.epoch, own_id).await?);
        }
        Ok(())
    }
}

/// So that the others need not wait for this one to fall silent.
pub async fn leave(app: &App) -> Result<()> {
    if !app.cluster.is_standalone()
        && let Some(mut presence) = app.store.claim(true).await?
    {
        presence.resign(&app.scheduler.id).await?;
        presence.forget(&app.scheduler.id).await?;
    }
    Ok(())
}

/// For a standalone scheduler: takes its claim again after the database has been away.
pub async fn keep_claim(app: App, mut presence: Option<Presence>) {
    if presence.is_none() {
        return std::future::pending().await;
    }
    loop {
        sleep(2 * INTERVAL).await;
        let checking = async {
            match presence.take() {
                Some(mut held) => held.roll().await.map(|_| Some(held)),
                None => app.store.claim(false).await,
            }
        };
        presence = timeout(app.cluster.timeout, checking).await.ok().and_then(Result::ok).flatten();
    }
}
