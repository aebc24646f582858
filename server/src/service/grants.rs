//! Roles, and the grants that give them out.

use drover_model::target::Target;
use std::collections::BTreeSet;

use drover_model::access::{
    CreateGrant, Grant, ListGrants, ListRoles, NewGrant, Permission, RemoveGrant, RemoveRole, Role, Scope,
    SetRole,
};
use drover_model::jobs::{BUILT_IN, PING};
use drover_model::rights::{ADMIN, ANY, Allowance};
use drover_model::{Error, Page, Result, names};

use crate::app::App;
use crate::caller::Caller;
use crate::directory::Directory;
use crate::{new_id, now};

/// Who may do what is for admins to read, and for auditors.
pub fn require_insight(caller: &Caller) -> Result<()> {
    caller.require(Permission::Audit).or_else(|_| caller.require(Permission::ManageAccess))
}

/// A misspelt module would make a rule that holds nothing. Only a right to publish may name a new one.
pub fn check_modules(
    directory: &Directory,
    modules: &Option<BTreeSet<String>>,
    may_be_new: bool,
) -> Result<()> {
    if modules.as_ref().is_some_and(BTreeSet::is_empty) {
        return Err(Error::invalid("`modules` cannot be empty; leave it out to mean all"));
    }
    let is_known =
        |name: &str| name == ANY || BUILT_IN.contains(&name) || directory.stock.modules.contains_key(name);
    modules.iter().flatten().filter(|name| !is_known(name)).try_for_each(|name| match may_be_new {
        true => names::module(name),
        false => Err(Error::invalid(format!("there is no module {:?}", names::shorten(name, 80)))),
    })
}

pub fn check_limits(
    directory: &Directory,
    Scope { permissions, hosts, modules, queues, secrets, run_as }: &Scope,
) -> Result<()> {
    hosts.as_deref().map(Target::typed).transpose()?;
    check_modules(
        directory,
        modules,
        permissions.as_ref().is_some_and(|permissions| permissions.contains(&Permission::Publish)),
    )?;
    secrets
        .iter()
        .flatten()
        .filter(|name| *name != ANY)
        .try_for_each(|name| names::identifier("a secret's name", name))?;
    if queues.as_ref().is_some_and(BTreeSet::is_empty) {
        return Err(Error::invalid("`queues` cannot be empty; leave it out to set no such limit"));
    }
    queues.iter().flatten().try_for_each(|name| names::identifier("a saved queue's name", name))?;
    run_as.iter().flatten().filter(|name| *name != ANY).try_for_each(|name| names::account(name))
}

pub async fn list_roles(
    app: App,
    caller: Caller,
    ListRoles { cursor, limit }: ListRoles,
) -> Result<Page<Role>> {
    require_insight(&caller)?;
    Page::of(app.directory().roles.values().cloned().collect(), cursor, limit, |role| role.name.clone())
}

fn custom_role(directory: &Directory, name: &str) -> Result<Option<Role>> {
    match directory.roles.values().find(|role| role.name.eq_ignore_ascii_case(name)) {
        Some(role) if role.built_in => Err(Error::conflict(format!("the role {} is built in", role.name))),
        role => Ok(role.cloned()),
    }
}

pub async fn set_role(app: App, caller: Caller, operation: SetRole) -> Result<Role> {
    caller.require(Permission::ManageAccess)?;
    names::identifier("a role's name", &operation.name)?;
    let mut change = app.change_directory().await?;
    let before = custom_role(&change.before, &operation.name)?;
    let name = before.as_ref().map_or(&operation.name, |before| &before.name).clone();
    let role = Role { name, built_in: false, permissions: operation.input.permissions.clone() };
    change.transaction.put(&role).await?;
    change.commit(&app, caller.did(&operation).change(before.as_ref(), Some(&role))).await?;
    Ok(role)
}

pub async fn remove_role(app: App, caller: Caller, operation: RemoveRole) -> Result<Role> {
    caller.require(Permission::ManageAccess)?;
    let mut change = app.change_directory().await?;
    let role = custom_role(&change.before, &operation.name)?
        .ok_or_else(|| Error::not_found("there is no such role"))?;
    if change.before.grants.values().any(|grant| grant.role == role.name) {
        return Err(Error::conflict("a grant still gives this role"));
    }
    change.transaction.delete(&role).await?;
    change.commit(&app, caller.did(&operation).change(Some(&role), None)).await?;
    Ok(role)
}

pub async fn create(app: App, caller: Caller, operation: CreateGrant) -> Result<Grant> {
    caller.require(Permission::ManageAccess)?;
    let NewGrant { user, group, role, hosts, modules, queues, secrets, run_as } = operation.input.clone();
    if user.is_some() == group.is_some() {
        return Err(Error::invalid("a grant is for either a `user` or a `group`"));
    }
    group.as_deref().map(names::group).transpose()?;
    let mut change = app.change_directory().await?;
    let directory = change.before.clone();
    let user =
        user.map(|name| directory.member(&name).map(|member| member.user().name.clone())).transpose()?;
    let role = directory.roles.values().find(|known| known.name.eq_ignore_ascii_case(&role));
    let role = role.ok_or_else(|| {
        Error::invalid(format!(
            "there is no such role; there are {}",
            names::some_of(directory.roles.keys(), 20)
        ))
    })?;
    check_limits(
        &directory,
        &Scope {
            permissions: Some(role.permissions.clone()),
            hosts: hosts.clone(),
            modules: modules.clone(),
            queues: queues.clone(),
            secrets: secrets.clone(),
            run_as: run_as.clone(),
        },
    )?;
    if role.name != ADMIN && role.permissions.contains(&Permission::Run) {
        if hosts.is_none() {
            return Err(Error::invalid("a grant that can run must name its `hosts`; `*` is all"));
        }
        if run_as.is_none() && (queues.is_some() || modules.iter().flatten().any(|module| module != PING)) {
            return Err(Error::invalid(
                "to run anything but `ping`, a grant must name the users in `run_as`, such as root; `*` is any",
            ));
        }
    }
    let grant = Grant {
        id: new_id(),
        user,
        group,
        role: role.name.clone(),
        hosts,
        modules,
        queues,
        secrets,
        run_as,
        created_by: caller.name.clone(),
        created_at: now(),
    };
    Allowance::of_grant(&grant, role)?;
    change.transaction.put(&grant).await?;
    change.commit(&app, caller.did(&operation).change(None, Some(&grant))).await?;
    Ok(grant)
}

pub async fn list(
    app: App,
    caller: Caller,
    ListGrants { user, cursor, limit }: ListGrants,
) -> Result<Page<Grant>> {
    require_insight(&caller)?;
    let directory = app.directory();
    let grants = match user {
        Some(name) => directory.member(&name)?.grants.clone(),
        None => directory.grants.values().cloned().collect(),
    };
    Page::of(grants, cursor, limit, |grant| grant.id.clone())
}

pub async fn remove(app: App, caller: Caller, operation: RemoveGrant) -> Result<Grant> {
    caller.require(Permission::ManageAccess)?;
    let mut change = app.change_directory().await?;
    let grant: Grant = change
        .transaction
        .document(&operation.id)
        .await?
        .ok_or_else(|| Error::not_found("there is no such grant"))?;
    change.transaction.delete(&grant).await?;
    change.commit(&app, caller.did(&operation).change(Some(&grant), None)).await?;
    Ok(grant)
}
