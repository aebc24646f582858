//! One connection on the Thrift port: an enrolment, an agent's link, or a client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use drover_link::{Call, Calls, Link, Options, tls};
use drover_model::audit::Interface;
use drover_model::{Error, ErrorKind};
use drover_schema::methods::{
    Beat, DataTransport, Enrol, Method, ReadFile, ReportProgress, SayHello, WriteFile,
};
use drover_schema::{Enrolled, HeartbeatReply, Refusal, Welcome};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::app::App;
use crate::caller::Origin;
use crate::engine::Report;
use crate::files;
use crate::service::enrolment;

const CHUNKS_AT_ONCE: usize = 16;
const GREETING_TIME: Duration = Duration::from_secs(30);

pub async fn accept_for_ever(app: App, listener: TcpListener, acceptor: TlsAcceptor) -> anyhow::Result<()> {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let (app, acceptor) = (app.clone(), acceptor.clone());
                tokio::spawn(async move {
                    if let Err(error) = serve(&app, stream, peer, acceptor).await {
                        tracing::debug!("the connection from {peer} ended: {error:#}");
                    }
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

fn refusal(error: Error) -> Option<Refusal> {
    let permanent =
        matches!(error.kind, ErrorKind::Invalid | ErrorKind::Unauthenticated | ErrorKind::Forbidden);
    Some(Refusal { reason: error.message, permanent })
}

async fn serve(app: &App, stream: TcpStream, peer: SocketAddr, acceptor: TlsAcceptor) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    // Boxed, or the handshake's large future would stay in memory for as long as the link does.
    let (link, mut calls, key) = Box::pin(async {
        let stream = timeout(GREETING_TIME, acceptor.accept(stream)).await??;
        let key = tls::peer_key(&stream).map(hex::encode);
        let (link, calls) =
            Link::start(stream, if key.is_some() { Options::AGENT } else { Options::STRANGER });
        anyhow::Ok((link, calls, key))
    })
    .await?;
    let origin = Origin {
        interface: Interface::Agent,
        address: Some(peer.ip().to_canonical().to_string()),
        reason: None,
    };
    let mut call = timeout(GREETING_TIME, calls.next()).await??;
    match (call.method(), key) {
        (Enrol::NAME, None) => {
            let request = call.argument::<Enrol>()?;
            call.reply::<Enrol>(&match Box::pin(enrolment::enrol(app, origin, request)).await {
                Ok(certificate) => Enrolled { refusal: None, certificate: Some(certificate) },
                Err(error) => Enrolled { refusal: refusal(error), certificate: None },
            });
        }
        (SayHello::NAME, Some(key)) => {
            let hello = call.argument::<SayHello>()?;
            match Box::pin(enrolment::welcome(app, &origin, &key, hello, &link)).await {
                Err(error) => call.reply::<SayHello>(&Welcome { refusal: refusal(error), protocol: None }),
                Ok((host_id, protocol)) => {
                    call.reply::<SayHello>(&Welcome { refusal: None, protocol: Some(protocol) });
                    let outcome = listen(app, &origin, &host_id, calls).await;
                    app.engine.report(&host_id, Report::Disconnected(link)).await;
                    return outcome;
                }
            }
        }
        (_, None) => {
            let origin = Origin { interface: Interface::Thrift, ..origin };
            Box::pin(crate::api::thrift::serve(app, origin, &link, call, calls)).await?;
        }
        _ => {
            call.refuse_unknown();
            bail!("it began with a call that it may not make");
        }
    }
    Ok(())
}

/// All that comes is taken as this host's word, about itself alone.
async fn listen(app: &App, origin: &Origin, host_id: &str, mut calls: Calls) -> anyhow::Result<()> {
    let transfers = Arc::new(Semaphore::new(CHUNKS_AT_ONCE));
    loop {
        let mut call = calls.next().await?;
        match call.method() {
            DataTransport::NAME => {
                let result = call.argument::<DataTransport>()?.into();
                app.engine.report(host_id, Report::Result(result, Some(call))).await;
            }
            ReportProgress::NAME => {
                app.engine.report(host_id, Report::Progress(call.argument::<ReportProgress>()?)).await
            }
            // Beside this loop, so that no result or heartbeat waits for a file.
            ReadFile::NAME | WriteFile::NAME => match transfers.clone().try_acquire_owned() {
                Ok(turn) => _ = tokio::spawn(move_chunk(app.clone(), host_id.into(), call, turn)),
                Err(_) => call.fail("too many chunks at once"),
            },
            Beat::NAME => Box::pin(hear(app, origin, host_id, call)).await?,
            _ => call.refuse_unknown(),
        }
    }
}

async fn move_chunk(
    app: App,
    host_id: String,
    mut call: Call,
    _turn: OwnedSemaphorePermit,
) -> anyhow::Result<()> {
    if call.method() == ReadFile::NAME {
        let request = call.argument::<ReadFile>()?;
        call.answer::<ReadFile>(files::read_for(&app, &host_id, request).await.map_err(files::explain));
    } else {
        let chunk = call.argument::<WriteFile>()?;
        call.answer::<WriteFile>(files::write_for(&app, &host_id, chunk).await.map_err(files::explain));
    }
    Ok(())
}

async fn hear(app: &App, origin: &Origin, host_id: &str, mut call: Call) -> anyhow::Result<()> {
    let heartbeat = call.argument::<Beat>()?;
    app.fleet
        .write()
        .by_id
        .get_mut(host_id)
        .and_then(|host| host.link.as_mut())
        .context("the host has no link")?
        .hear(&heartbeat);
    if let Some(facts) = heartbeat.facts {
        app.engine.report(host_id, Report::Facts(facts)).await;
    }
    let renewed = enrolment::renew_if_due(app, origin, host_id, heartbeat.certificate_expires_ms).await;
    call.reply::<Beat>(&HeartbeatReply {
        renewed: renewed
            .inspect_err(|error| tracing::warn!("cannot renew a certificate: {error}"))
            .ok()
            .flatten(),
    });
    Ok(())
}
