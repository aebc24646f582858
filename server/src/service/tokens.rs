//! API tokens. Only their hashes are stored.

use drover_model::access::{
    CreateToken, ListTokens, NewToken, Permission, RevokeToken, Token, TokenKind, User,
};
use drover_model::rights::Allowance;
use drover_model::{Error, Page, Result, names};
use drover_store::documents::TokenRecord;

use super::grants;
use crate::app::App;
use crate::caller::Caller;
use crate::keys::{random_secret, sha256};
use crate::{new_id, now};

pub const PREFIX: &str = "drv_";
const DEFAULT_TTL_S: u32 = 90 * 24 * 3600;
const MAX_PER_USER: usize = 1000;

/// An API token that does not expire.
pub fn blank(user: &User, created_by: &str) -> Token {
    Token {
        id: new_id(),
        user: user.name.clone(),
        created_by: created_by.into(),
        created_at: now(),
        ..Token::default()
    }
}

/// Returns the record to store and the secret to hand over.
pub fn mint(token: Token, user: &User) -> (TokenRecord, String) {
    let secret = format!("{PREFIX}{}", random_secret());
    (
        TokenRecord {
            token,
            user_id: user.id.clone(),
            secret_sha256: Some(sha256(&secret)),
            holders: [user.id.clone()].into(),
        },
        secret,
    )
}

/// A narrowed token must not make, or take away, a wider one.
pub fn require_whole(caller: &Caller) -> Result<()> {
    if caller.rights.scope.is_some() {
        Err(Error::forbidden("a narrowed token cannot do this"))
    } else {
        Ok(())
    }
}

pub async fn create(app: App, caller: Caller, operation: CreateToken) -> Result<Token> {
    require_whole(&caller)?;
    let NewToken { user, name, ttl_s, scope } = operation.input.clone().unwrap_or_default();
    let user = user.unwrap_or(caller.name.clone());
    let is_own = user.eq_ignore_ascii_case(&caller.name);
    if !is_own {
        caller.require(Permission::ManageAccess)?;
    }
    names::text("the token's name", name.as_deref())?;
    if let Some(scope) = &scope {
        grants::check_limits(&app.directory(), scope).and(Allowance::of_scope(scope))?;
    }
    if ttl_s == Some(0) {
        return Err(Error::invalid("`ttl_s` must be above zero"));
    }
    let parent = caller.identity()?.1;
    // Or a token could renew itself for ever.
    let latest = parent.token.expires_at.filter(|_| is_own && parent.token.kind == TokenKind::Api);
    let expires_at = latest.into_iter().chain([now().plus_seconds(ttl_s.unwrap_or(DEFAULT_TTL_S))]).min();

    let mut change = app.change_directory().await?;
    let user = change.before.member(&user)?.user().clone();
    if change
        .before
        .all_tokens()
        .filter(|record| record.user_id == user.id && record.token.kind == TokenKind::Api)
        .count()
        >= MAX_PER_USER
    {
        return Err(Error::conflict(format!("a user has at most {MAX_PER_USER} tokens; revoke some")));
    }
    let (mut record, secret) = mint(Token { name, scope, expires_at, ..blank(&user, &caller.name) }, &user);
    record.holders.extend(parent.holders.iter().cloned());
    change.transaction.put(&record).await?;
    change.commit(&app, caller.did(&operation).change(None, Some(&record.token))).await?;
    Ok(Token { token: Some(secret), ..record.token })
}

pub async fn list(
    app: App,
    caller: Caller,
    ListTokens { user, cursor, limit }: ListTokens,
) -> Result<Page<Token>> {
    let user = match (grants::require_insight(&caller), user) {
        (Ok(()), user) => user,
        (Err(refusal), Some(user)) if !user.eq_ignore_ascii_case(&caller.name) => return Err(refusal),
        (Err(_), _) => require_whole(&caller).map(|()| Some(caller.name.clone()))?,
    };
    let directory = app.directory();
    let is_wanted = |token: &&Token| {
        user.as_ref().is_none_or(|user| user.eq_ignore_ascii_case(&token.user))
            && token.expires_at.is_none_or(|at| at > now())
    };
    Page::of(
        directory.all_tokens().map(|record| &record.token).filter(is_wanted).cloned().collect(),
        cursor,
        limit,
        |token| token.id.clone(),
    )
}

pub async fn revoke(app: App, caller: Caller, operation: RevokeToken) -> Result<Token> {
    let is_itself = caller.identity()?.1.token.id == operation.id;
    let may_revoke = |record: &TokenRecord| {
        is_itself
            || (caller.is_user(&record.user_id) && caller.rights.scope.is_none())
            || caller.rights.has_everywhere(Permission::ManageAccess)
    };
    let mut change = app.change_directory().await?;
    let record = change
        .transaction
        .document(&operation.id)
        .await?
        .filter(may_revoke)
        .ok_or_else(|| Error::not_found("there is no such token"))?;
    change.transaction.delete(&record).await?;
    change.commit(&app, caller.did(&operation).change(Some(&record.token), None)).await?;
    Ok(record.token)
}
