//! What only the holder of the key file can do: make the first admin, and let a locked-out one back in.

use std::path::Path;

use anyhow::Context;
use drover_model::Result;
use drover_model::access::{Grant, Token, TokenKind, UserKind};
use drover_model::audit::Interface;
use drover_model::rights::ADMIN;
use drover_startup::files;
use drover_store::{Store, Transaction};
use serde_json::json;

use super::{tokens, users};
use crate::app::App;
use crate::audit::Entry;
use crate::caller::{Caller, Origin};
use crate::directory::Directory;
use crate::keys::Keys;
use crate::{new_id, now};

const CONSOLE: &str = "@console";
const DAY_S: u32 = 24 * 3600;

pub fn console() -> Caller {
    Caller::outsider(CONSOLE, Origin { interface: Interface::Console, ..Origin::default() })
}

/// Sees to it that the user exists, is enabled and is an admin. Returns a new token and the entry for all of that.
async fn make_admin(
    transaction: &mut Transaction,
    directory: &Directory,
    name: &str,
    action: &str,
    ttl_s: Option<u32>,
) -> Result<(String, Entry)> {
    let member = directory.find(name);
    let mut record = member
        .map_or_else(|| users::new_record(name, UserKind::Person), |member| Ok(member.record.clone()))?;
    record.user.disabled = false;
    transaction.put(&record).await?;
    let is_enough = |grant: &Grant| {
        let limits = [&grant.modules, &grant.queues, &grant.secrets, &grant.run_as];
        grant.role == ADMIN && grant.hosts.is_none() && limits.iter().all(|limit| limit.is_none())
    };
    let grant = (!member.is_some_and(|member| member.grants.iter().any(is_enough))).then(|| Grant {
        id: new_id(),
        user: Some(record.user.name.clone()),
        role: ADMIN.into(),
        created_by: CONSOLE.into(),
        created_at: now(),
        ..Grant::default()
    });
    if let Some(grant) = &grant {
        transaction.put(grant).await?;
    }
    let expires_at = ttl_s.map(|seconds| now().plus_seconds(seconds));
    let (token, secret) = tokens::mint(
        Token { name: Some(action.into()), expires_at, ..tokens::blank(&record.user, CONSOLE) },
        &record.user,
    );
    transaction.put(&token).await?;
    let details = json!({"before": member.map(|member| member.user()), "after": record.user, "grant": grant, "token_id": token.token.id});
    Ok((secret, console().entry(action).details(details)))
}

/// On a database that has no user: makes `admin`, writes `admin.token`, and returns a sign-in link.
pub async fn first_start(app: &App, folder: &Path) -> anyhow::Result<Option<String>> {
    let mut change = app.change_directory().await?;
    if !change.before.members.is_empty() {
        return Ok(None);
    }
    let (secret, entry) =
        make_admin(&mut change.transaction, &change.before, ADMIN, "console.first_start", None).await?;
    // Before the commit, or a crash in between would leave an admin whom nobody can be.
    let path = folder.join("admin.token");
    files::write_private(&path, format!("{secret}\n").as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))?;
    change.commit(app, entry).await?;
    Ok(Some(sign_in_link(app).await?))
}

/// The code is in the fragment, which reaches no log and which a link preview does not use up.
pub async fn sign_in_link(app: &App) -> Result<String> {
    let mut change = app.change_directory().await?;
    let user = change.before.member(ADMIN)?.user().clone();
    let link = Token {
        kind: TokenKind::Link,
        expires_at: Some(now().plus_seconds(DAY_S)),
        ..tokens::blank(&user, CONSOLE)
    };
    let (record, code) = tokens::mint(link, &user);
    change.transaction.put(&record).await?;
    change.commit(app, console().entry("token.create").change(None, Some(&record.token))).await?;
    Ok(format!("{}/sign-in#{code}", app.scheduler.url))
}

pub async fn recover(store: &Store, keys: &Keys, name: &str) -> Result<String> {
    let mut transaction = store.begin().await?;
    transaction.advance_directory().await?;
    let directory = Directory::load(&mut transaction).await?;
    let (secret, entry) =
        make_admin(&mut transaction, &directory, name, "console.recover", Some(DAY_S)).await?;
    transaction.record_audit(vec![entry.into_pending(keys)]).await?;
    transaction.commit().await?;
    Ok(secret)
}
