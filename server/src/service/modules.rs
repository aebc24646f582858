//! Publishing modules, choosing their versions, turning their Taskers on, and reading their records.

use std::sync::Arc;

use drover_model::access::{Permission, UserKind};
use drover_model::crons::{CronSpec, Overlap};
use drover_model::modules::{
    ActivateModule, GetModule, ListModuleVersions, ListModules, ListRecords, Module, ModuleVersion,
    PublishModule, Record, SetTasker, TaskerRule,
};
use drover_model::rights::Kind;
use drover_model::target::Target;
use drover_model::{Error, Page, Result, names, page_size};
use drover_store::crons::CronRecord;
use drover_store::documents::{ModuleRecord, VersionRecord};
use drover_store::jobs::Owner;
use drover_store::records::{RecordFilter, id_prefix};
use serde_json::json;

use super::crons;
use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::stock::LiveModule;
use crate::{files, new_id, now, workshop};

fn require_sight(caller: &Caller) -> Result<()> {
    require_publisher(caller).or_else(|_| caller.require_somewhere(Permission::View))
}

fn require_publisher(caller: &Caller) -> Result<()> {
    caller.require(Permission::ManageModules).or_else(|_| caller.require_somewhere(Permission::Publish))
}

/// `versions` are those that would come into use or go out of it.
fn require_right_to<'a>(
    caller: &Caller,
    name: &str,
    mut versions: impl Iterator<Item = &'a ModuleVersion>,
) -> Result<()> {
    if caller.rights.has_everywhere(Permission::ManageModules) {
        Ok(())
    } else if !caller.rights.may_publish(name) {
        Err(Error::forbidden(format!("you may not publish `{name}`")))
    } else if versions.any(|version| version.manifest.has_scheduler_parts()) {
        Err(Error::forbidden("a module with a Processor or a Tasker needs the `manage_modules` permission"))
    } else {
        Ok(())
    }
}

/// No user can give a cron such a name.
fn cron_name(module: &str) -> String {
    format!("{module}:tasker")
}

fn tasker_cron(app: &App, module: &str) -> Option<Arc<CronRecord>> {
    app.crons.read().find(&cron_name(module)).map(|cron| cron.record.clone())
}

fn describe(app: &App, caller: &Caller, module: &LiveModule) -> Module {
    let cron = tasker_cron(app, &module.record.name);
    caller.shown(Module {
        name: module.record.name.clone(),
        active: module.active().cloned(),
        trial: module.trial().cloned(),
        trial_hosts: module
            .record
            .trial
            .clone()
            .map(|(_, hosts)| hosts)
            .filter(|_| caller.rights.sees_every_host()),
        tasker_account: cron.as_ref().map(|cron| cron.owner.name.clone()),
        cron_id: cron.map(|cron| cron.id.clone()),
    })
}

fn show(app: &App, caller: &Caller, name: &str) -> Result<Module> {
    Ok(describe(app, caller, app.directory().stock.module(name)?))
}

fn activated(
    before: &ModuleRecord,
    version: Option<&ModuleVersion>,
    hosts: Option<&String>,
) -> Result<ModuleRecord> {
    if let Some(why) = version.and_then(workshop::missing_runtime) {
        return Err(Error::conflict(why));
    }
    let version = version.map(|version| version.manifest.version.clone());
    let Some(hosts) = hosts else {
        return Ok(ModuleRecord { name: before.name.clone(), active: version, trial: None });
    };
    // Names and labels only, or a host could choose its own version.
    Target::for_access(hosts).and(Target::typed(hosts))?;
    let version = version.ok_or_else(|| Error::invalid("`hosts` needs a `version` to put on trial"))?;
    Ok(ModuleRecord { trial: Some((version, hosts.clone())), ..before.clone() })
}

pub async fn publish(app: App, caller: Caller, operation: PublishModule) -> Result<ModuleVersion> {
    require_publisher(&caller)?;
    let input = &operation.input;
    if input.activate == Some(false) && input.hosts.is_some() {
        return Err(Error::invalid("`hosts` puts the version on trial, so `activate` cannot be false"));
    }
    let file = super::files::own(&app, &caller, &input.digest)?;
    if file.size > drover_package::MAX_PACKED_BYTES {
        return Err(Error::too_large(format!(
            "a package is at most {} bytes",
            drover_package::MAX_PACKED_BYTES
        )));
    }
    let packed = files::whole(&app, &file.digest).await?;
    let manifest = tokio::task::spawn_blocking(move || drover_package::inspect(&packed))
        .await
        .map_err(|error| Error::internal(error.to_string()))??;
    let (name, number) = (manifest.name.clone(), manifest.version.clone());
    let version = ModuleVersion {
        manifest,
        digest: file.digest,
        size: file.size,
        published_by: caller.name.clone(),
        published_at: now(),
    };

    let _alone = app.guards.hold_key(&cron_name(&name)).await;
    let mut change = app.change_directory().await?;
    let directory = change.before.clone();
    let module = directory.stock.modules.get(&name);
    require_right_to(&caller, &name, module.into_iter().flat_map(LiveModule::in_use).chain([&version]))?;
    directory.stock.file(&version.digest)?;
    let version = directory.stock.version(&name, Some(&number)).cloned().unwrap_or(version);
    if version.digest != input.digest {
        return Err(Error::conflict(format!(
            "{name} {number} has been published with other content; raise `version` in module.toml"
        )));
    }
    let before = module.map_or_else(
        || ModuleRecord { name: name.clone(), ..ModuleRecord::default() },
        |module| module.record.clone(),
    );
    let after = if input.activate == Some(false) {
        before.clone()
    } else {
        activated(&before, Some(&version), input.hosts.as_ref())?
    };
    change
        .transaction
        .put(&VersionRecord { key: format!("{name} {number}"), version: version.clone() })
        .await?;
    change.transaction.put(&after).await?;
    change
        .commit(
            &app,
            caller
                .did(&operation)
                .details(json!({"module": name, "published": version, "before": before, "after": after})),
        )
        .await?;
    follow_active(&app, &caller, &name).await.map(|()| version)
}

pub async fn activate(app: App, caller: Caller, operation: ActivateModule) -> Result<Module> {
    require_publisher(&caller)?;
    let ActivateModule { name, input } = &operation;
    let _alone = app.guards.hold_key(&cron_name(name)).await;
    let mut change = app.change_directory().await?;
    let directory = change.before.clone();
    let module = directory.stock.module(name)?;
    let find = |number: &String| {
        module.versions.get(number).ok_or_else(|| {
            Error::not_found(format!("`{name}` has no version {:?}", names::shorten(number, 80)))
        })
    };
    let version = input.version.as_ref().map(find).transpose()?;
    require_right_to(&caller, name, module.in_use().chain(version))?;
    let after = activated(&module.record, version, input.hosts.as_ref())?;
    change.transaction.put(&after).await?;
    change.commit(&app, caller.did(&operation).change(Some(&module.record), Some(&after))).await?;
    follow_active(&app, &caller, name).await?;
    show(&app, &caller, name)
}

fn active_rule(app: &App, name: &str) -> Option<TaskerRule> {
    app.directory().stock.modules.get(name)?.active()?.manifest.tasker.clone()
}

/// With no `wanted`, the Tasker is turned off.
async fn set_cron(app: &App, name: &str, wanted: Option<(TaskerRule, Owner)>, entry: Entry) -> Result<()> {
    let (before, first) =
        (tasker_cron(app, name), CronRecord { id: new_id(), created_at: now(), ..CronRecord::default() });
    let after = wanted.map(|(TaskerRule { rule, zone }, owner)| {
        let next = crons::next_version(before.as_deref().unwrap_or(&first));
        let spec = CronSpec {
            name: Some(cron_name(name)),
            rule,
            zone,
            overlap: Some(Overlap::Skip),
            ..next.spec.clone()
        };
        CronRecord { spec, owner, tasker: Some(name.into()), ..next }
    });
    if before.is_none() && after.is_none() {
        return Ok(());
    }
    crons::apply(app, before.as_deref(), after, entry).await
}

/// A Tasker that is on takes the rule of the active version, or goes off if that has none.
async fn follow_active(app: &App, caller: &Caller, name: &str) -> Result<()> {
    let rule = active_rule(app, name);
    match tasker_cron(app, name) {
        Some(cron)
            if rule != Some(TaskerRule { rule: cron.spec.rule.clone(), zone: cron.spec.zone.clone() }) =>
        {
            set_cron(app, name, rule.zip(Some(cron.owner.clone())), caller.entry("module.tasker")).await
        }
        _ => Ok(()),
    }
}

pub async fn set_tasker(app: App, caller: Caller, operation: SetTasker) -> Result<Module> {
    caller.require(Permission::ManageModules)?;
    let (name, directory) = (&operation.name, app.directory());
    let _alone = app.guards.hold_key(&cron_name(name)).await;
    directory.stock.module(name)?;
    let mut wanted = None;
    if let Some(account) = &operation.input.account {
        // It lends the account's rights to code that the caller chooses.
        caller.require(Permission::ManageAccess)?;
        let user = directory.member(account)?.user();
        if user.kind != UserKind::Service {
            return Err(Error::invalid(format!(
                "{} is a person; a Tasker needs a service account",
                user.name
            )));
        }
        let rule = active_rule(&app, name)
            .ok_or_else(|| Error::conflict(format!("no active version of `{name}` has a Tasker")))?;
        let holders = caller.as_owner()?.holders.into_iter().chain([user.id.clone()]).collect();
        wanted = Some((
            rule,
            Owner { name: user.name.clone(), user_id: user.id.clone(), holders, ..Owner::default() },
        ));
    }
    set_cron(&app, name, wanted, caller.did(&operation)).await?;
    show(&app, &caller, name)
}

pub async fn list(
    app: App,
    caller: Caller,
    ListModules { cursor, limit }: ListModules,
) -> Result<Page<Module>> {
    require_sight(&caller)?;
    let modules =
        app.directory().stock.modules.values().map(|module| describe(&app, &caller, module)).collect();
    Page::of(modules, cursor, limit, |module| module.name.clone())
}

pub async fn get(app: App, caller: Caller, GetModule { name }: GetModule) -> Result<Module> {
    require_sight(&caller)?;
    show(&app, &caller, &name)
}

pub async fn versions(
    app: App,
    caller: Caller,
    ListModuleVersions { name, cursor, limit }: ListModuleVersions,
) -> Result<Page<ModuleVersion>> {
    require_sight(&caller)?;
    let versions = caller.shown(app.directory().stock.module(&name)?.versions.values().cloned().collect());
    Page::of(versions, cursor, limit, |version: &ModuleVersion| {
        id_prefix(version.published_at) + &version.manifest.version
    })
}

pub async fn records(
    app: App,
    caller: Caller,
    ListRecords { name, host, since, until, cursor, limit }: ListRecords,
) -> Result<Page<Record>> {
    caller.require_somewhere(Permission::View)?;
    let (size, kind) = (page_size(limit)?, Kind { module: &name, queue: None });
    app.directory().stock.module(&name)?;
    let host_ids = (host.is_some() || !caller.rights.reads_everywhere(kind)).then(|| {
        let fleet = app.fleet.read();
        let named = fleet
            .by_id
            .values()
            .filter(|one| host.as_ref().is_none_or(|name| one.record.name.eq_ignore_ascii_case(name)));
        named
            .filter(|one| caller.rights.reads(one.candidate(), kind))
            .map(|one| one.record.id.clone())
            .collect()
    });
    let records = app
        .store
        .read()
        .await?
        .records(&name, RecordFilter { host_ids, since, until, before_id: cursor }, size + 1)
        .await?;
    Ok(Page::cut(records, size, |record| record.id.clone()))
}
