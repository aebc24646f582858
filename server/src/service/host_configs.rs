//! Settings for hosts.

use drover_model::access::Permission;
use drover_model::host_config::{
    self, AppliedConfig, GetAppliedConfig, HostConfig, ListHostConfigs, SetHostConfig,
};
use drover_model::{Error, Page, Result};

use crate::app::App;
use crate::caller::Caller;
use crate::now;

pub async fn list(
    app: App,
    caller: Caller,
    ListHostConfigs { cursor, limit }: ListHostConfigs,
) -> Result<Page<HostConfig>> {
    caller.require(Permission::ManageHosts).or_else(|_| caller.require(Permission::View))?;
    Page::of(
        caller.shown(app.directory().stock.configs.values().cloned().collect()),
        cursor,
        limit,
        |config: &HostConfig| config.scope.clone(),
    )
}

pub async fn set(app: App, caller: Caller, operation: SetHostConfig) -> Result<HostConfig> {
    caller.require(Permission::ManageHosts)?;
    let (scope, mut settings) = (host_config::scope(&operation.scope)?, operation.input.clone());
    settings.validate()?;
    let mut change = app.change_directory().await?;
    let before = change.before.stock.configs.get(&scope).cloned();
    if before.is_none() && scope != "*" && !scope.contains('=') {
        app.fleet.read().visible(&caller.rights, &scope)?;
    }
    let stored = before.as_ref().and_then(|before| before.settings.variables.clone());
    // Whoever is shown them with their secrets removed sends them back that way.
    if settings.variables == caller.shown(stored.clone()) {
        settings.variables = stored;
    } else {
        // A variable such as LD_PRELOAD decides what code runs.
        caller.require(Permission::Run)?;
        // Also of work that has been approved.
        change.before.rules.first().map(|_| caller.require(Permission::ManageAccess)).transpose()?;
    }
    let version = before.as_ref().map_or(0, |before| before.version);
    if operation.version.is_some_and(|expected| expected != version) {
        return Err(Error::conflict(format!("these settings are at version {version} now")));
    }
    let config =
        HostConfig { scope, version: version + 1, settings, set_by: caller.name.clone(), set_at: now() };
    change.transaction.put(&config).await?;
    change
        .commit(&app, caller.did(&operation).change(before.as_ref(), Some(&config)))
        .await
        .map(|()| caller.shown(config))
}

pub async fn applied(
    app: App,
    caller: Caller,
    GetAppliedConfig { name }: GetAppliedConfig,
) -> Result<AppliedConfig> {
    caller.require_somewhere(Permission::View)?;
    let (fleet, directory) = (app.fleet.read(), app.directory());
    let (host, stock) = (fleet.visible(&caller.rights, &name)?, &directory.stock);
    let sent = host.link.as_ref().and_then(|link| link.settings.as_ref());
    Ok(AppliedConfig {
        settings: caller.shown(stock.settings_of(host)),
        scopes: stock.configs_of(host).map(|config| config.scope.clone()).collect(),
        applied: sent
            .is_some_and(|sent| sent.is_applied() && *sent.configuration == stock.configuration(host)),
    })
}
