//! What a host asks for itself: to enrol, to connect, and to renew its certificate.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_link::Link;
use drover_model::hosts::Conflict;
use drover_model::names::{self, shorten};
use drover_model::target::{Candidate, Target};
use drover_model::{Error, ErrorKind, Result, Timestamp};
use drover_schema::methods::Probe;
use drover_schema::{Enrolment, Hello, HostCertificate, PROTOCOLS};
use drover_store::documents::JoinTokenRecord;
use drover_store::hosts::HostRecord;
use serde_json::json;
use tokio::time::timeout;

use super::hosts;
use crate::app::App;
use crate::caller::{ANONYMOUS, Caller, Origin};
use crate::engine::Request;
use crate::fleet::{HostLink, Visitor};
use crate::keys::sha256;
use crate::{new_id, now};

const PROBE_TIME: Duration = Duration::from_secs(3);
/// A refused agent keeps trying. Within this time its attempts are only counted.
const CONFLICT_INTERVAL_S: u32 = 60;

fn host_caller(name: &str, origin: &Origin) -> Caller {
    Caller::outsider(&format!("@host:{name}"), origin.clone())
}

fn lifetime_ms(app: &App) -> i64 {
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    LONGEST.min(*app.options.certificate_lifetime).as_millis() as i64
}

fn certificate(app: &App, host: &HostRecord) -> Result<HostCertificate> {
    let key = hex::decode(&host.public_key).map_err(|_| Error::internal("the host's record is damaged"))?;
    app.keys.authority.for_host(&host.id, &key, host.certificate_expires_at)
}

fn count_refusal(app: &App, action: &'static str, origin: &Origin, name: Option<&str>, error: &Error) {
    if error.kind != ErrorKind::Unavailable {
        app.audit.count_refusal(action, origin, name, &error.message);
    }
}

pub async fn enrol(app: &App, origin: &Origin, request: Enrolment) -> Result<HostCertificate> {
    try_enrol(app, origin, &request)
        .await
        .inspect_err(|error| count_refusal(app, "host.enrol", origin, Some(&request.name), error))
}

async fn try_enrol(
    app: &App,
    origin: &Origin,
    Enrolment { secret, name, public_key, place }: &Enrolment,
) -> Result<HostCertificate> {
    names::host(name)?;
    let public_key = Some(hex::encode(public_key))
        .filter(|key| key.len() == 64)
        .ok_or_else(|| Error::invalid("the key is not Ed25519"))?;
    // A repeat of an enrolment whose reply was lost. The certificate is of no use without the private key.
    let known = || app.fleet.read().with_key(&public_key).map(|host| host.record.clone());
    let again = |host: HostRecord| match host.revoked || host.name != *name {
        true => {
            Err(Error::forbidden("this key is enrolled already; empty the agent's data folder to enrol anew"))
        }
        false => certificate(app, &host),
    };
    if let Some(host) = known() {
        return again(host);
    }
    let usable = async || {
        let record = app.store.read().await?.document::<JoinTokenRecord>(&sha256(secret)).await?;
        let record = record.filter(|record| record.token.expires_at > now());
        record.ok_or_else(|| Error::unauthenticated("the join token is unknown, used up, expired or revoked"))
    };
    // Before the lock too, so that strangers cannot hold up those who have a token.
    usable().await?;
    let _alone = app.fleet.changing.lock().await;
    if let Some(host) = known() {
        return again(host);
    }
    let mut record = usable().await?;
    let (allowed, nothing) = (record.token.names.as_deref().unwrap_or("*"), BTreeMap::new());
    let candidate = Candidate {
        name: &name.to_lowercase(),
        labels: &nothing,
        facts: &nothing,
        addresses: &[],
        online: false,
    };
    if !allowed.parse::<Target>()?.matches(candidate) {
        return Err(Error::forbidden(format!("this join token enrols only hosts named {allowed}")));
    }
    let holder = app.fleet.read().named(name).map(|host| host.record.clone());
    if let Some(holder) = holder {
        show_conflict(
            app,
            origin,
            "host.enrol",
            holder,
            "another machine tried to enrol under this name",
            None,
        )
        .await?;
        return Err(Error::forbidden(format!(
            "the name {name} is taken; choose another with --name, or run `drover host rm {name}`"
        )));
    }

    let host = HostRecord {
        id: new_id(),
        name: name.clone(),
        public_key: public_key.clone(),
        place: shorten(place, 64),
        labels: record.token.labels.clone(),
        ephemeral_s: record.token.ephemeral_s,
        enrolled_at: now(),
        certificate_expires_at: Timestamp(now().0 + lifetime_ms(app)),
        ..HostRecord::default()
    };
    let certificate = certificate(app, &host)?;
    let mut transaction = app.begin_leading().await?;
    record.token.uses_left -= 1;
    if record.token.uses_left == 0 {
        transaction.delete(&record).await
    } else {
        transaction.put(&record).await
    }?;
    let mut details = hosts::difference(None, &host);
    (details["join_token_id"], details["join_token_made_by"]) =
        (json!(record.token.id), json!(record.token.created_by));
    hosts::save(app, transaction, host, host_caller(name, origin).entry("host.enrol").details(details))
        .await?;
    tracing::info!("enrolled {name}");
    Ok(certificate)
}

/// Puts the attempt on the host's page and in the audit log. The caller holds `fleet.changing`.
async fn show_conflict(
    app: &App,
    origin: &Origin,
    action: &str,
    host: HostRecord,
    reason: &str,
    place: Option<String>,
) -> Result<()> {
    let is_recent =
        |shown: &Conflict| shown.reason == reason && shown.at.plus_seconds(CONFLICT_INTERVAL_S) > now();
    if !host.conflict.as_ref().is_some_and(is_recent) {
        let address = origin.address.clone().unwrap_or_default();
        tracing::warn!("refused {address} as {}: {reason}", host.name);
        let entry = Caller::outsider(ANONYMOUS, origin.clone())
            .entry(action)
            .refused()
            .details(json!({"why": reason, "host_id": host.id}));
        let host = HostRecord {
            conflict: Some(Conflict { at: now(), address, reason: reason.into() }),
            conflict_place: place,
            ..host
        };
        hosts::save(app, app.begin_leading().await?, host, entry).await?;
    }
    Ok(())
}

/// Admits the holder of a key as its host. Returns the host's id and the protocol to speak.
pub async fn welcome(app: &App, visitor: &Visitor, hello: Hello) -> Result<(String, i32)> {
    let host = visitor.key.as_ref().and_then(|key| Some(app.fleet.read().with_key(key)?.record.clone()));
    let name = host.as_ref().map(|host| host.name.clone());
    try_welcome(app, visitor, host, hello)
        .await
        .inspect_err(|error| count_refusal(app, "host.connect", &visitor.origin, name.as_deref(), error))
}

async fn try_welcome(
    app: &App,
    Visitor { origin, link, scheduler_id, .. }: &Visitor,
    host: Option<HostRecord>,
    hello: Hello,
) -> Result<(String, i32)> {
    let link = HostLink::new(link.clone(), scheduler_id.clone(), &hello.heartbeat).into();
    let host = host.filter(|host| !host.revoked);
    let host = host.ok_or_else(|| {
        Error::forbidden("this host has been revoked or removed; empty its data folder to enrol anew")
    })?;
    let protocol = hello.newest_protocol.min(*PROTOCOLS.end());
    if protocol < hello.oldest_protocol.max(*PROTOCOLS.start()) {
        return Err(Error::conflict(format!(
            "agent {} and scheduler {} share no protocol",
            shorten(&hello.version, 64),
            app.scheduler.version
        )));
    }
    let is_elsewhere = hello.place != host.place;
    if is_elsewhere || answers(app.fleet.link(&host.id)).await {
        let reason = if is_elsewhere {
            "its key was used from another machine or folder"
        } else {
            "a second agent has its key"
        };
        let _alone = app.fleet.changing.lock().await;
        let current = app.fleet.read().by_id.get(&host.id).map(|host| host.record.clone());
        if let Some(current) = current {
            show_conflict(
                app,
                origin,
                "host.connect",
                current,
                reason,
                is_elsewhere.then(|| shorten(&hello.place, 64)),
            )
            .await?;
        }
        let name = host.name;
        return Err(Error::conflict(format!(
            "this is a copy of the identity of {name}. On a clone, empty the data folder and enrol anew; if {name} has moved here, run `drover host accept {name}`"
        )));
    }
    app.engine.ask(Request::Connect { host_id: host.id.clone(), link, hello: hello.into() }).await?;
    Ok((host.id, protocol))
}

async fn answers(link: Option<Link>) -> bool {
    match link {
        Some(link) => {
            timeout(PROBE_TIME, link.call::<Probe>(&String::new())).await.is_ok_and(|reply| reply.is_ok())
        }
        None => false,
    }
}

/// A new certificate, if the one that the agent has is past half of its life.
pub async fn renew_if_due(
    app: &App,
    origin: &Origin,
    host_id: &str,
    expires_ms: i64,
) -> Result<Option<HostCertificate>> {
    let is_due = |expires_ms: i64| expires_ms < now().0 + lifetime_ms(app) / 2;
    if !is_due(expires_ms) {
        return Ok(None);
    }
    let _alone = app.fleet.changing.lock().await;
    let Some(mut host) =
        app.fleet.read().by_id.get(host_id).map(|host| host.record.clone()).filter(|host| !host.revoked)
    else {
        return Ok(None);
    };
    // If the record is not due, the agent missed the last renewal and gets the same term again.
    if is_due(host.certificate_expires_at.0) {
        host.certificate_expires_at = Timestamp(now().0 + lifetime_ms(app));
        let entry = host_caller(&host.name, origin)
            .entry("host.renew")
            .details(json!({"expires_at": host.certificate_expires_at}));
        hosts::save(app, app.begin_leading().await?, host.clone(), entry).await?;
    }
    certificate(app, &host).map(Some)
}
