//! Keeping a link to the leader.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Context;
use drover_link::{Arrival, Call, Link, Trunk, tls};
use drover_model::system::EventKind;
use drover_schema::Follower;
use drover_schema::methods::{Follow, RefreshDirectory};
use futures_util::future::select_all;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::pulse::Sight;
use crate::app::App;

const ATTEMPTS: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub async fn follow_for_ever(app: &App) {
    let (mut sights, mut last_complaint) = (app.cluster.sight.subscribe(), String::new());
    let leader = |Sight { roll, .. }: &Sight| {
        let holder = roll.members.iter().find(|member| Some(&member.id) == roll.holder.as_ref())?;
        (holder.id != app.scheduler.id).then(|| (holder.status.peer_address.clone(), roll.epoch))
    };
    loop {
        let found =
            sights.wait_for(|sight| leader(sight).is_some()).await.ok().and_then(|sight| leader(&sight));
        let Some((address, epoch)) = found else { return };
        let Err(error) = tokio::select! {
            biased;
            _ = sights.wait_for(|sight| sight.roll.epoch != epoch) => continue,
            failure = follow(app, &address, epoch) => failure,
        };
        let complaint = format!("no link to the leader at {address}: {error:#}");
        if std::mem::replace(&mut last_complaint, complaint) != last_complaint {
            tracing::warn!("{last_complaint}");
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn follow(app: &App, address: &str, epoch: i64) -> anyhow::Result<Infallible> {
    let attempt = async |earlier: u32| {
        sleep(earlier * app.cluster.timeout).await;
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let ca = tls::fingerprint(&app.keys.authority.certificate);
        let stream = tls::connect(stream, ca, Some(app.keys.peer.credentials())).await?;
        let (link, calls) = Link::start(stream, app.cluster.link_options());
        link.call::<Follow>(&Follower { id: app.scheduler.id.clone(), epoch }).await?;
        anyhow::Ok(Trunk::over(link, calls))
    };
    // An attempt keeps its place behind a fleet that reconnects, while later ones find a way that has been mended.
    let attempts = select_all((0..ATTEMPTS).map(|earlier| Box::pin(attempt(earlier))));
    let (first, ..) = timeout(ATTEMPTS * app.cluster.timeout, attempts).await.context("no answer")?;
    let (trunk, mut arrivals) = first?;
    app.directory.refresh(&app.store).await?;
    let _way = app.cluster.open_way(Some(trunk));
    tracing::info!("following the leader at {address}, at epoch {epoch}");
    loop {
        if let Arrival::Call(call) = arrivals.next().await? {
            tokio::spawn(refresh_directory(app.clone(), call));
        }
    }
}

/// The leader passes the news on to the others.
pub async fn refresh_directory(app: App, mut call: Call) {
    let Ok(version) = call.argument::<RefreshDirectory>() else { return };
    let refreshed = app.directory.catch_up(&app.store, version).await;
    if app.cluster.is_leading() {
        app.cluster.announce(version).await;
        app.events.hint(EventKind::Config);
    }
    call.answer::<RefreshDirectory>(refreshed.map(|()| String::new()));
}
