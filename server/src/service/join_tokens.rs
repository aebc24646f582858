//! The tokens that enrol hosts.

use drover_link::tls::fingerprint;
use drover_model::access::Permission;
use drover_model::hosts::{CreateJoinToken, JoinToken, ListJoinTokens, NewJoinToken, RevokeJoinToken};
use drover_model::releases::{GetInstaller, Installer};
use drover_model::target::Target;
use drover_model::{Error, Page, Result};
use drover_store::documents::JoinTokenRecord;

use crate::app::App;
use crate::caller::Caller;
use crate::keys::{random_secret, sha256};
use crate::{new_id, now};

pub async fn create(app: App, caller: Caller, operation: CreateJoinToken) -> Result<JoinToken> {
    caller.require(Permission::ManageHosts)?;
    let NewJoinToken { uses, ttl_s, labels, names, ephemeral_s } =
        operation.input.clone().unwrap_or_default();
    if [uses, ttl_s, ephemeral_s].contains(&Some(0)) {
        return Err(Error::invalid("`uses`, `ttl_s` and `ephemeral_s` must be above zero"));
    }
    let is_about_names = |target: Target| {
        target.terms().iter().all(|term| matches!(term, Target::All | Target::Names(_) | Target::NameGlob(_)))
    };
    if names.as_deref().map(str::parse).transpose()?.is_some_and(|target| !is_about_names(target)) {
        return Err(Error::invalid("`names` takes host names and patterns, such as web-*"));
    }
    let token = JoinToken {
        id: new_id(),
        token: None,
        uses_left: uses.unwrap_or(1),
        labels: labels.unwrap_or_default(),
        names,
        ephemeral_s,
        created_by: caller.name.clone(),
        created_at: now(),
        expires_at: now().plus_seconds(ttl_s.unwrap_or(3600)),
    };
    super::hosts::check_labels(token.labels.iter())?;
    let secret = random_secret();
    let mut transaction = app.store.begin().await?;
    transaction.put(&JoinTokenRecord { token: token.clone(), secret_sha256: sha256(&secret) }).await?;
    app.commit(transaction, caller.did(&operation).change(None, Some(&token))).await?;
    let mut addresses = app.cluster.addresses_for_agents().unwrap_or_default();
    addresses.retain(|address| *address != app.scheduler.address);
    addresses.insert(0, app.scheduler.address.clone());
    let whole = drover_link::JoinToken {
        address: addresses.join(","),
        ca: fingerprint(&app.keys.authority.certificate),
        secret,
    };
    Ok(JoinToken { token: Some(whole.to_string()), ..token })
}

pub async fn list(
    app: App,
    caller: Caller,
    ListJoinTokens { cursor, limit }: ListJoinTokens,
) -> Result<Page<JoinToken>> {
    caller.require(Permission::ManageHosts)?;
    let tokens =
        app.store.read().await?.documents::<JoinTokenRecord>().await?.into_iter().map(|record| record.token);
    Page::of(tokens.filter(|token| token.expires_at > now()).collect(), cursor, limit, |token| {
        token.id.clone()
    })
}

pub async fn revoke(app: App, caller: Caller, operation: RevokeJoinToken) -> Result<JoinToken> {
    caller.require(Permission::ManageHosts)?;
    let _alone = app.fleet.changing.lock().await;
    let mut transaction = app.begin_leading().await?;
    let record = transaction
        .documents::<JoinTokenRecord>()
        .await?
        .into_iter()
        .find(|record| record.token.id == operation.id);
    let record = record.ok_or_else(|| Error::not_found("there is no such join token"))?;
    transaction.delete(&record).await?;
    app.commit(transaction, caller.did(&operation).change(Some(&record.token), None)).await?;
    Ok(record.token)
}

pub async fn installer(app: App, caller: Caller, _: GetInstaller) -> Result<Installer> {
    caller.require(Permission::ManageHosts)?;
    crate::installer::lines(&app).await
}
