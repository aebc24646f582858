//! One connection on the Thrift port: an agent, another scheduler, or a client.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::bail;
use drover_link::{Call, Calls, Link, Options, tls};
use drover_model::Error;
use drover_model::audit::Interface;
use drover_schema::methods::{Enrol, Method, SayHello};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::agent::{self, Visitor};
use crate::app::App;
use crate::caller::Origin;
use crate::cluster::{self, Way, relay};
use crate::keys::random;
use crate::strangers::Stranger;

const GREETING_TIME: Duration = Duration::from_secs(30);
/// Handshakes are paced, so that a fleet that reconnects at once leaves time for all else.
const PACE: Duration = Duration::from_millis(10);
const ACCEPTED_PER_PACE_AND_CORE: usize = 10;
/// Under the time for which an agent waits for a handshake.
const HOLD_TIME: Duration = Duration::from_secs(6);

pub async fn accept_for_ever(app: App, listener: TcpListener, acceptor: TlsAcceptor) -> anyhow::Result<()> {
    let (mut pace, cores) = (tokio::time::interval(PACE), std::thread::available_parallelism()?.get());
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        pace.tick().await;
        for _ in 0..ACCEPTED_PER_PACE_AND_CORE * cores {
            let (stream, peer, stranger) = app.strangers.accept(&listener).await;
            app.cluster.accepted.fetch_add(1, Ordering::Relaxed);
            let Some(stranger) = stranger else { continue };
            let (app, acceptor) = (app.clone(), acceptor.clone());
            tokio::spawn(async move {
                if let Err(error) = serve(&app, stream, peer, stranger, acceptor).await {
                    tracing::debug!("the connection from {peer} ended: {error:#}");
                }
            });
        }
    }
}

async fn serve(
    app: &App,
    stream: TcpStream,
    peer: SocketAddr,
    stranger: Stranger,
    acceptor: TlsAcceptor,
) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    // Before the handshake, so that what an agent then says of itself is fresh, and is said to this leader.
    let arrived = Instant::now();
    let way = Box::pin(app.cluster.way(HOLD_TIME)).await;
    if arrived.elapsed() > PACE {
        // All that were held go on at the same moment, so they are paced anew.
        let paces = app.strangers.count() / ACCEPTED_PER_PACE_AND_CORE;
        sleep((PACE * paces as u32).mul_f32(f32::from(random::<1>()[0]) / 256.0).min(HOLD_TIME / 2)).await;
    }
    // Boxed, or the handshake's large future would stay in memory for as long as the link does.
    let (link, mut calls, key) = Box::pin(async {
        let stream = timeout(GREETING_TIME, acceptor.accept(stream)).await??;
        let key = tls::peer_key(&stream).map(hex::encode);
        let options = match &key {
            Some(key) if *key == app.keys.peer.public_key => app.cluster.link_options(),
            Some(_) => Options::AGENT,
            None => Options::STRANGER,
        };
        let (link, calls) = Link::start(stream, options);
        anyhow::Ok((link, calls, key))
    })
    .await?;
    key.iter().for_each(|_| stranger.known());
    if key.as_ref() == Some(&app.keys.peer.public_key) {
        return Box::pin(cluster::serve_follower(app, way.ok(), link, calls)).await;
    }
    let address = Some(peer.ip().to_canonical().to_string());
    let call = timeout(GREETING_TIME, calls.next()).await??;
    match (call.method(), &key) {
        (Enrol::NAME, None) | (SayHello::NAME, Some(_)) => {
            let origin = Origin { interface: Interface::Agent, address, reason: None };
            let visitor = Visitor { origin, key, link, scheduler_id: app.scheduler.id.clone() };
            let way = if *app.cluster.is_draining.borrow() {
                Err(Error::unavailable("it is draining"))
            } else {
                way
            };
            match way {
                Ok(way) => way.while_open(admit(app, &way, &visitor, call, calls)).await.unwrap_or(Ok(())),
                Err(error) => {
                    agent::refuse(call, error);
                    Ok(())
                }
            }
        }
        (_, None) => {
            let origin = Origin { interface: Interface::Thrift, address, reason: None };
            Box::pin(crate::api::thrift::serve(app, origin, &link, &stranger, call, calls)).await
        }
        _ => {
            call.refuse_unknown();
            bail!("it began with a call that it may not make");
        }
    }
}

async fn admit(app: &App, way: &Way, visitor: &Visitor, first: Call, calls: Calls) -> anyhow::Result<()> {
    let serving = async {
        match &way.trunk {
            Some(trunk) => Box::pin(relay::serve(app, trunk, visitor, first, calls)).await,
            None => agent::serve_agent(app, visitor, first, calls).await,
        }
    };
    let draining = async {
        let _ = app.cluster.is_draining.subscribe().wait_for(|is_draining| *is_draining).await;
        // Over two seconds, so that they do not all move at once.
        sleep(Duration::from_millis(8 * u64::from(random::<1>()[0]))).await;
        visitor.link.close("this scheduler is draining");
        std::future::pending().await
    };
    tokio::select! {
        outcome = serving => outcome,
        never = draining => never,
    }
}
