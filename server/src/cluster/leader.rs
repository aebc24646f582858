//! A term as the leader, and what the other schedulers ask of it.

use anyhow::Context;
use drover_link::{Arrival, Calls, Link, Trunk};
use drover_model::audit::Interface;
use drover_schema::methods::Follow;
use drover_store::Leadership;
use tokio::task::JoinSet;

use super::follower::refresh_directory;
use super::{Way, forward};
use crate::app::App;
use crate::caller::Origin;
use crate::fleet::{self, Visitor};
use crate::{engine, housekeeping, never_fails, updates, webhooks};

/// Until `unseated` ends, or a part fails. A term starts from the database, as a scheduler's start does.
pub async fn lead(app: &App, leadership: Leadership, unseated: impl Future) -> anyhow::Result<()> {
    let mut tasks = JoinSet::new();
    let leading = async {
        app.fleet.load(&app.store).await?;
        app.definitions.load(&app.store).await?;
        app.audit.load(&app.store).await?;
        app.directory.refresh(&app.store).await?;
        *app.cluster.leadership.lock() = Some(leadership);
        tasks.spawn(engine::start(app.clone()).await?);
        tasks.spawn(never_fails(webhooks::deliver_for_ever(app.clone())));
        tasks.spawn(never_fails(housekeeping::tidy_for_ever(app.clone())));
        tasks.spawn(never_fails(housekeeping::prune_for_ever(app.clone())));
        tasks.spawn(never_fails(updates::desired::keep_for_ever(app.clone())));
        let _way = app.cluster.open_way(None);
        if !app.cluster.is_standalone() {
            tracing::info!("leading at epoch {}", leadership.epoch);
        }
        tasks.join_next().await.context("it has no tasks")??
    };
    let outcome = tokio::select! {
        biased;
        _ = unseated => Ok(()),
        outcome = leading => outcome,
    };
    *app.cluster.leadership.lock() = None;
    tasks.shutdown().await;
    outcome
}

/// For a peer that has shown the schedulers' own key.
pub async fn serve_follower(app: &App, way: Option<Way>, link: Link, mut calls: Calls) -> anyhow::Result<()> {
    let mut call = calls.next().await?;
    let follower = call.argument::<Follow>()?;
    let is_meant = app.cluster.leadership().is_ok_and(|leadership| leadership.epoch == follower.epoch);
    let way = way.filter(|way| way.trunk.is_none() && is_meant);
    call.answer::<Follow>(way.as_ref().map(|_| String::new()).ok_or("it does not lead at that epoch"));
    let Some(way) = way else { return Ok(()) };
    {
        let mut followers = app.cluster.followers.lock();
        followers.retain(|link| !link.is_closed());
        followers.push(link.clone());
    }
    let (_, mut arrivals) = Trunk::over(link, calls);
    while let Some(arrival) = way.while_open(arrivals.next()).await {
        let (app, way, scheduler_id) = (app.clone(), way.clone(), follower.id.clone());
        match arrival? {
            Arrival::Call(call) => _ = tokio::spawn(refresh_directory(app, call)),
            Arrival::Channel(opening, _, calls) if opening.address.is_none() => {
                tokio::spawn(async move { way.while_open(forward::answer(&app, calls)).await });
            }
            Arrival::Channel(opening, link, mut calls) => {
                let origin = Origin { interface: Interface::Agent, address: opening.address, reason: None };
                let visitor = Visitor { origin, key: opening.public_key, link, scheduler_id };
                let serving =
                    async move { fleet::serve_agent(&app, &visitor, calls.next().await?, calls).await };
                tokio::spawn(async move { way.while_open(serving).await });
            }
        }
    }
    Ok(())
}
