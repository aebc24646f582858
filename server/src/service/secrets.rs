//! Secrets. No function here gives a value back.

use drover_model::access::Permission;
use drover_model::secrets::{ListSecrets, MAX_SECRET_BYTES, RemoveSecret, Secret, SetSecret};
use drover_model::target::Target;
use drover_model::{Error, Page, Result, names};
use drover_store::documents::SecretRecord;

use crate::app::App;
use crate::caller::Caller;
use crate::now;
use crate::stock::secret_purpose;

pub async fn set(app: App, caller: Caller, operation: SetSecret) -> Result<Secret> {
    caller.require(Permission::ManageSecrets)?;
    let (name, input) = (operation.name.to_lowercase(), &operation.input);
    names::identifier("a secret's name", &name)?;
    Target::for_access(&input.hosts).and(Target::typed(&input.hosts))?;
    if input.value.trim().is_empty() || input.value.len() > MAX_SECRET_BYTES || input.value.contains('\0') {
        return Err(Error::invalid(format!(
            "a secret is text of 1 to {MAX_SECRET_BYTES} bytes, with no NUL"
        )));
    }
    let secret =
        Secret { name: name.clone(), hosts: input.hosts.clone(), set_by: caller.name.clone(), set_at: now() };
    let mut change = app.change_directory().await?;
    change
        .transaction
        .put(&SecretRecord {
            secret: secret.clone(),
            sealed: app.keys.master.seal(&secret_purpose(&name), &input.value),
        })
        .await?;
    let entry = caller
        .did(&operation)
        .change(change.before.stock.secrets.get(&name).map(|(record, _)| &record.secret), Some(&secret));
    change.commit(&app, entry).await.map(|()| secret)
}

pub async fn list(
    app: App,
    caller: Caller,
    ListSecrets { cursor, limit }: ListSecrets,
) -> Result<Page<Secret>> {
    let sees_all =
        caller.require(Permission::ManageSecrets).or_else(|_| caller.require(Permission::Audit)).is_ok();
    if !sees_all {
        caller.require_somewhere(Permission::Run)?;
    }
    let directory = app.directory();
    let visible =
        directory.stock.secrets.iter().filter(|(name, _)| sees_all || caller.rights.names_secret(name));
    Page::of(visible.map(|(_, (record, _))| record.secret.clone()).collect(), cursor, limit, |secret| {
        secret.name.clone()
    })
}

pub async fn remove(app: App, caller: Caller, operation: RemoveSecret) -> Result<Secret> {
    caller.require(Permission::ManageSecrets)?;
    let mut change = app.change_directory().await?;
    let found = change.before.stock.secrets.get(&operation.name.to_lowercase());
    let record = found.ok_or_else(|| Error::not_found("there is no such secret"))?.0.clone();
    change.transaction.delete(&record).await?;
    change
        .commit(&app, caller.did(&operation).change(Some(&record.secret), None))
        .await
        .map(|()| record.secret)
}
