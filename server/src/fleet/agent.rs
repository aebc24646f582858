//! What an agent says to the leader, on a link of its own or through another scheduler.

use anyhow::Context;
use drover_link::{Call, Calls, Link};
use drover_model::{Error, ErrorKind};
use drover_schema::methods::{
    Beat, DataTransport, Enrol, Method, ReadFile, ReportProgress, SayHello, TransportStored, WriteFile,
};
use drover_schema::{Enrolled, HeartbeatReply, Refusal, Welcome};

use super::Transfers;
use crate::app::App;
use crate::caller::Origin;
use crate::cluster;
use crate::engine::Report;
use crate::service::enrolment;

/// Whoever has connected as an agent.
pub struct Visitor {
    pub origin: Origin,
    /// The key that it has proved to hold, in hex. It has none until it has enrolled.
    pub key: Option<String>,
    pub link: Link,
    /// The scheduler that it dialled.
    pub scheduler_id: String,
}

/// For an enrolment or a hello.
pub fn refuse(call: Call, error: Error) {
    let permanent =
        matches!(error.kind, ErrorKind::Invalid | ErrorKind::Unauthenticated | ErrorKind::Forbidden);
    let refusal = Some(Refusal { reason: error.message, permanent });
    match call.method() {
        Enrol::NAME => call.reply::<Enrol>(&Enrolled { refusal, certificate: None }),
        _ => call.reply::<SayHello>(&Welcome { refusal, ..Welcome::default() }),
    }
}

pub async fn serve_agent(app: &App, visitor: &Visitor, mut first: Call, calls: Calls) -> anyhow::Result<()> {
    if visitor.key.is_none() {
        match Box::pin(enrolment::enrol(app, &visitor.origin, first.argument::<Enrol>()?)).await {
            Ok(certificate) => {
                first.reply::<Enrol>(&Enrolled { refusal: None, certificate: Some(certificate) })
            }
            Err(error) => refuse(first, error),
        }
        return Ok(());
    }
    let (host_id, protocol) =
        match Box::pin(enrolment::welcome(app, visitor, first.argument::<SayHello>()?)).await {
            Ok(welcomed) => welcomed,
            Err(error) => {
                refuse(first, error);
                return Ok(());
            }
        };
    let registry = cluster::access_for_host(app, &host_id);
    first.reply::<SayHello>(&Welcome {
        refusal: None,
        protocol: Some(protocol),
        host_id: Some(host_id.clone()),
        registry,
    });
    let _counted = (!visitor.link.is_carried()).then(|| app.cluster.count_agent());
    let outcome = listen(app, visitor, &host_id, calls).await;
    app.engine.report(&host_id, Report::Disconnected(visitor.link.clone())).await;
    outcome
}

/// All that comes is taken as this host's word, about itself alone.
async fn listen(app: &App, visitor: &Visitor, host_id: &str, mut calls: Calls) -> anyhow::Result<()> {
    let transfers = Transfers::new(host_id.into());
    loop {
        let mut call = calls.next().await?;
        match call.method() {
            DataTransport::NAME => {
                let result = call.argument::<DataTransport>()?.into();
                app.engine.report(host_id, Report::Result(result, Some(call))).await;
            }
            // A scheduler makes this call, and passes on none such from an agent.
            TransportStored::NAME if visitor.link.is_carried() => {
                let stored = call.argument::<TransportStored>()?.into();
                app.engine.report(host_id, Report::Stored(stored, call)).await;
            }
            ReportProgress::NAME => {
                app.engine.report(host_id, Report::Progress(call.argument::<ReportProgress>()?)).await
            }
            ReadFile::NAME | WriteFile::NAME => transfers.take(app, call),
            Beat::NAME => Box::pin(hear(app, &visitor.origin, host_id, call)).await?,
            _ => call.refuse_unknown(),
        }
    }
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
    let directory = app.directory();
    let has_news = directory
        .stock
        .shelf
        .keys
        .last()
        .is_some_and(|key| Some(&key.public_key) != heartbeat.release_key.as_ref());
    call.reply::<Beat>(&HeartbeatReply {
        release_keys: has_news.then(|| crate::updates::chain(&directory.stock.shelf)),
        schedulers: app.cluster.addresses_for_agents(),
        renewed: renewed
            .inspect_err(|error| tracing::warn!("cannot renew a certificate: {error}"))
            .ok()
            .flatten(),
    });
    Ok(())
}
