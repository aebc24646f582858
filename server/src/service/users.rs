//! Users, service accounts and groups.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::access::{
    ChangePassword, CreateUser, Group, ListGroups, ListUsers, NewUser, Permission, RemoveUser, TokenKind,
    UpdateUser, User, UserChange, UserKind,
};
use drover_model::{Error, Page, Result, names};
use drover_store::documents::{TokenRecord, UserRecord};
use futures_util::future::OptionFuture;
use serde_json::json;

use super::{grants, passwords, sessions, tokens};
use crate::app::App;
use crate::caller::Caller;
use crate::directory::Change;
use crate::{new_id, now};

pub fn new_record(name: &str, kind: UserKind) -> Result<UserRecord> {
    names::identifier("a user's name", name)?;
    Ok(UserRecord {
        user: User { id: new_id(), name: name.into(), kind, created_at: now(), ..User::default() },
        ..UserRecord::default()
    })
}

async fn hash(password: Option<String>) -> Result<Option<String>> {
    OptionFuture::from(password.map(passwords::hash)).await.transpose()
}

fn set_password(record: &mut UserRecord, hash: Option<String>, caller: &Caller) -> Result<()> {
    if hash.is_some() {
        if record.user.kind != UserKind::Person {
            return Err(Error::invalid("service accounts and users of single sign-on have no password"));
        }
        (record.password_hash, record.user.has_password, record.password_known_to) =
            (hash, true, caller.identity()?.1.holders.clone());
    }
    Ok(())
}

fn set_groups(record: &mut UserRecord, groups: Option<BTreeSet<String>>) -> Result<()> {
    if let Some(groups) = groups {
        if record.user.kind == UserKind::Sso {
            return Err(Error::invalid("this user's groups come from the identity provider"));
        }
        groups.iter().try_for_each(|group| names::group(group))?;
        record.user.groups = groups;
    }
    Ok(())
}

async fn delete_tokens(change: &mut Change<'_>, is_doomed: impl Fn(&TokenRecord) -> bool) -> Result<()> {
    let directory = change.before.clone();
    for record in directory.all_tokens().filter(|record| is_doomed(record)).collect::<Vec<_>>() {
        change.transaction.delete(record).await?;
    }
    Ok(())
}

async fn end_other_sessions(change: &mut Change<'_>, user_id: &str, caller: &Caller) -> Result<()> {
    let current = &caller.identity()?.1.token.id;
    delete_tokens(change, |record| {
        record.user_id == user_id && record.token.kind != TokenKind::Api && record.token.id != *current
    })
    .await
}

pub async fn create(app: App, caller: Caller, operation: CreateUser) -> Result<User> {
    caller.require(Permission::ManageAccess)?;
    let NewUser { name, password, service, groups } = operation.input.clone();
    let mut record =
        new_record(&name, if service == Some(true) { UserKind::Service } else { UserKind::Person })?;
    set_groups(&mut record, groups)?;
    set_password(&mut record, hash(password).await?, &caller)?;
    let mut change = app.change_directory().await?;
    if change.before.find(&name).is_some() {
        return Err(Error::conflict(format!("there is a user {name} already")));
    }
    change.transaction.put(&record).await?;
    change.commit(&app, caller.did(&operation).change(None, Some(&record.user))).await?;
    Ok(record.user)
}

pub async fn list(app: App, caller: Caller, ListUsers { cursor, limit }: ListUsers) -> Result<Page<User>> {
    grants::require_insight(&caller)?;
    Page::of(
        app.directory().members.values().map(|member| member.user().clone()).collect(),
        cursor,
        limit,
        |user| user.name.to_lowercase(),
    )
}

pub async fn update(app: App, caller: Caller, operation: UpdateUser) -> Result<User> {
    caller.require(Permission::ManageAccess)?;
    let UserChange { password, disabled, groups } = operation.input.clone();
    let hash = hash(password).await?;
    let has_new_password = hash.is_some();
    let mut change = app.change_directory().await?;
    let mut record = change.before.member(&operation.name)?.record.clone();
    let before = record.user.clone();
    set_groups(&mut record, groups)?;
    set_password(&mut record, hash, &caller)?;
    record.user.disabled = disabled.unwrap_or(before.disabled);
    if has_new_password || record.user.disabled {
        end_other_sessions(&mut change, &before.id, &caller).await?;
    }
    change.transaction.put(&record).await?;
    let details = json!({"before": before, "after": record.user, "password_changed": has_new_password});
    change.commit(&app, caller.did(&operation).details(details)).await?;
    Ok(record.user)
}

pub async fn change_password(app: App, caller: Caller, operation: ChangePassword) -> Result<User> {
    tokens::require_whole(&caller)?;
    let (input, wrong) = (operation.input.clone(), || Error::forbidden("the current password is wrong"));
    if input.new_password == input.current_password {
        return Err(Error::invalid("the new password is the same as the current one"));
    }
    let checked = sessions::check_password(&app, &caller.origin, &caller.name, input.current_password)
        .await?
        .ok_or_else(wrong)?;
    let hash = passwords::hash(input.new_password).await?;
    let mut change = app.change_directory().await?;
    let current = change
        .before
        .members
        .get(&checked.user.id)
        .filter(|member| member.record.password_hash == checked.password_hash);
    let record = UserRecord {
        password_hash: Some(hash),
        password_known_to: BTreeSet::new(),
        ..current.ok_or_else(wrong)?.record.clone()
    };
    change.transaction.put(&record).await?;
    end_other_sessions(&mut change, &record.user.id, &caller).await?;
    change.commit(&app, caller.did(&operation)).await?;
    Ok(record.user)
}

pub async fn remove(app: App, caller: Caller, operation: RemoveUser) -> Result<User> {
    caller.require(Permission::ManageAccess)?;
    let mut change = app.change_directory().await?;
    let member = change.before.member(&operation.name)?.clone();
    let own_grants: Vec<_> = member.grants.iter().filter(|grant| grant.user.is_some()).collect();
    for grant in &own_grants {
        change.transaction.delete(*grant).await?;
    }
    delete_tokens(&mut change, |record| record.user_id == member.user().id).await?;
    change.transaction.delete(&member.record).await?;
    change
        .commit(
            &app,
            caller
                .did(&operation)
                .details(json!({"before": member.user(), "after": null, "grants": own_grants})),
        )
        .await?;
    Ok(member.user().clone())
}

pub async fn groups(
    app: App,
    caller: Caller,
    ListGroups { cursor, limit }: ListGroups,
) -> Result<Page<Group>> {
    grants::require_insight(&caller)?;
    let directory = app.directory();
    let mut groups: BTreeMap<&String, BTreeSet<&String>> = directory
        .grants
        .values()
        .flat_map(|grant| &grant.group)
        .map(|name| (name, BTreeSet::new()))
        .collect();
    for user in directory.members.values().map(|member| member.user()) {
        user.groups.iter().for_each(|group| _ = groups.entry(group).or_default().insert(&user.name));
    }
    let groups = groups
        .into_iter()
        .map(|(name, members)| Group { name: name.clone(), members: members.into_iter().cloned().collect() });
    Page::of(groups.collect(), cursor, limit, |group| group.name.clone())
}
