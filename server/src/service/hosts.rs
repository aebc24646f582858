//! Listing, labelling, revoking and removing hosts.

use drover_model::access::Permission;
use drover_model::hosts::{AcceptHost, GetHost, Host, ListHosts, RemoveHost, RevokeHost, UpdateHost};
use drover_model::target::Target;
use drover_model::{Error, Page, Result, Timestamp, names, page_size};
use drover_store::Transaction;
use drover_store::hosts::{Contact, HostRecord};
use serde_json::{Value, json};

use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::engine::Request;
use crate::events::Notice;
use crate::now;

const MAX_LABELS: usize = 100;

pub async fn list(
    app: App,
    caller: Caller,
    ListHosts { target, mismatched, cursor, limit }: ListHosts,
) -> Result<Page<Host>> {
    caller.require_somewhere(Permission::View)?;
    let target = Target::typed(target.as_deref().unwrap_or("*"))?;
    let hosts = app.fleet.read();
    let found = hosts
        .after(&cursor.unwrap_or_default())
        .filter(|host| caller.rights.sees(host.candidate()) && target.matches(host.candidate()));
    let found = found
        // Making a view of each host takes far longer than this.
        .filter(|host| mismatched != Some(true) || host.is_registered == Some(host.link.is_none()))
        .map(|host| host.view())
        .filter(|host| mismatched.is_none_or(|wanted| wanted == host.is_mismatched()));
    Ok(Page::cut(found, page_size(limit)?, |host| host.name.to_lowercase()))
}

pub async fn get(app: App, caller: Caller, GetHost { name }: GetHost) -> Result<Host> {
    caller.require_somewhere(Permission::View)?;
    Ok(app.fleet.read().visible(&caller.rights, &name)?.view())
}

pub fn check_labels<'a>(labels: impl ExactSizeIterator<Item = (&'a String, &'a String)>) -> Result<()> {
    if labels.len() > MAX_LABELS {
        return Err(Error::invalid(format!("a host has at most {MAX_LABELS} labels")));
    }
    labels.into_iter().try_for_each(|(key, value)| names::label(key, value))
}

pub async fn update(app: App, caller: Caller, operation: UpdateHost) -> Result<Host> {
    change(&app, &caller, &operation.name, caller.did(&operation), |host| {
        for (key, value) in operation.input.labels.clone() {
            match value {
                Some(value) => host.labels.insert(key, value),
                None => host.labels.remove(&key),
            };
        }
        check_labels(host.labels.iter())
    })
    .await
}

pub async fn revoke(app: App, caller: Caller, operation: RevokeHost) -> Result<Host> {
    change(&app, &caller, &operation.name, caller.did(&operation), |host| {
        host.revoked = true;
        Ok(())
    })
    .await
}

pub async fn remove(app: App, caller: Caller, operation: RemoveHost) -> Result<Host> {
    change(&app, &caller, &operation.name, caller.did(&operation), |host| {
        (host.revoked, host.removed_at) = (true, Some(now()));
        Ok(())
    })
    .await
}

pub async fn accept(app: App, caller: Caller, operation: AcceptHost) -> Result<Host> {
    change(&app, &caller, &operation.name, caller.did(&operation), |host| {
        host.conflict.take().ok_or_else(|| Error::conflict(format!("{} has no conflict", host.name)))?;
        host.place = host.conflict_place.take().unwrap_or(host.place.clone());
        Ok(())
    })
    .await
}

/// Removes the ephemeral hosts that have been away for their time.
pub async fn remove_departed(app: &App, leading_since: Timestamp) -> Result<()> {
    let _alone = app.fleet.changing.lock().await;
    let departed: Vec<HostRecord> = {
        let has_departed = |host: &&crate::fleet::Host| {
            let due_ms = host
                .contact
                .away_since_ms
                .zip(host.record.ephemeral_s)
                .map(|(since, seconds)| since + i64::from(seconds) * 1000);
            host.record.removed_at.is_none() && due_ms.is_some_and(|due_ms| due_ms <= app.engine.ready_ms())
        };
        // Agents need a moment to come back to a scheduler that has just begun to lead.
        let has_settled = now() > leading_since.plus_seconds(15) || app.cluster.leadership()?.epoch == 1;
        app.fleet
            .read()
            .by_id
            .values()
            .filter(|host| has_settled && has_departed(host))
            .map(|host| host.record.clone())
            .collect()
    };
    for before in departed {
        let after = HostRecord { revoked: true, removed_at: Some(now()), ..before.clone() };
        let entry =
            Caller::system().entry("host.remove").reason(Some("an ephemeral host stayed offline".into()));
        save(
            app,
            app.begin_leading().await?,
            after.clone(),
            entry.details(difference(Some(&before), &after)),
        )
        .await?;
    }
    Ok(())
}

async fn change(
    app: &App,
    caller: &Caller,
    name: &str,
    entry: Entry,
    edit: impl FnOnce(&mut HostRecord) -> Result<()>,
) -> Result<Host> {
    caller.require(Permission::ManageHosts)?;
    let _alone = app.fleet.changing.lock().await;
    let before = app
        .fleet
        .read()
        .named(name)
        .ok_or_else(|| Error::not_found(format!("there is no host {name:?}")))?
        .record
        .clone();
    let mut after = before.clone();
    edit(&mut after)?;
    let entry = entry.details(difference(Some(&before), &after));
    save(app, app.begin_leading().await?, after, entry).await
}

pub fn difference(before: Option<&HostRecord>, after: &HostRecord) -> Value {
    let shown = |host: &HostRecord| json!({"labels": host.labels, "revoked": host.revoked, "removed": host.removed_at.is_some(), "conflict": host.conflict, "place_sha256": host.place});
    json!({"host_id": after.id, "before": before.map(shown), "after": shown(after)})
}

/// Commits a host's record and applies it. The caller holds `fleet.changing`.
pub async fn save(app: &App, mut transaction: Transaction, record: HostRecord, entry: Entry) -> Result<Host> {
    let contact =
        Contact { last_seen_at: now(), away_since_ms: Some(app.engine.ready_ms()), ..Contact::default() };
    transaction.put_host(&record, &contact).await?;
    app.commit(transaction, entry.host(&record.name)).await?;
    let (view, state) = {
        let mut hosts = app.fleet.write();
        let host = hosts.put(record, contact);
        (host.view(), host.state())
    };
    if view.revoked {
        app.fleet.link(&view.id).inspect(|link| link.close("the host was revoked"));
        // If the engine cannot settle the host's work now, it does when it starts over.
        let _ = app.engine.ask(Request::Cut { host_id: view.id.clone() }).await;
    }
    app.events.publish(vec![Notice::host(
        &view.id,
        &view.name,
        if view.revoked && state == "online" { "offline" } else { state },
    )]);
    Ok(view)
}
