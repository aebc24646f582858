//! Signing in and out, and telling who a bearer token belongs to.

use std::collections::BTreeSet;

use drover_model::access::{
    Credentials, GetMe, GetSignInMethods, Me, Permission, Session, SignIn, SignInMethods, SignOut, Token,
    TokenKind,
};
use drover_model::{API_ROOT, Error, Operation, Result};
use drover_store::documents::{TokenRecord, UserRecord};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{passwords, tokens};
use crate::app::App;
use crate::audit::Entry;
use crate::caller::{Caller, Origin};
use crate::directory::Change;
use crate::{new_id, now};

const SESSION_S: u32 = 12 * 3600;
const AUDIENCE: &str = "drover";

#[derive(Serialize, Deserialize)]
struct Claims {
    sub: String,
    aud: String,
    exp: i64,
    /// The session's record, without which the JWT is void. That is what lets a session be ended.
    jti: String,
}

/// `bearer` is an API token or a session's JWT.
pub fn authenticate(app: &App, bearer: &str, origin: Origin) -> Result<Caller> {
    let directory = app.directory();
    let token_id = if bearer.starts_with(tokens::PREFIX) {
        directory
            .token_by_secret(bearer)
            .filter(|record| record.token.kind == TokenKind::Api)
            .map(|record| record.token.id.clone())
    } else {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.set_audience(&[AUDIENCE]);
        validation.set_required_spec_claims(&["exp", "aud"]);
        let decoded = DecodingKey::from_secret(&app.keys.session_secret)
            .and_then(|key| jsonwebtoken::decode::<Claims>(bearer, &key, &validation));
        decoded.ok().map(|decoded| decoded.claims.jti)
    };
    Caller::of_token(&directory, &token_id.unwrap_or_default(), origin)
}

pub async fn methods(app: App, _: Caller, _: GetSignInMethods) -> Result<SignInMethods> {
    Ok(SignInMethods {
        sso_url: app
            .options
            .oidc
            .oidc_issuer
            .as_ref()
            .map(|_| format!("{}{API_ROOT}{}", app.scheduler.url, super::sso::START_PATH)),
    })
}

pub async fn sign_in(app: App, caller: Caller, SignIn { input }: SignIn) -> Result<Session> {
    match input {
        Credentials { name: Some(name), password: Some(password), code: None, .. } => {
            by_password(&app, caller.origin, &name, password).await
        }
        Credentials { name: None, password: None, code: Some(code), .. } => {
            by_link(&app, caller.origin, &code).await
        }
        _ => Err(Error::invalid("give `name` and `password`, or the `code` of a sign-in link")),
    }
}

/// Checks a password, within the limit on guesses. Returns the user's record as it was checked.
pub async fn check_password(
    app: &App,
    origin: &Origin,
    name: &str,
    password: String,
) -> Result<Option<UserRecord>> {
    let address = origin.address.as_deref().unwrap_or_default();
    app.guards.attempts.begin(name, address)?;
    let record =
        app.directory().find(name).map(|member| member.record.clone()).filter(|record| !record.user.disabled);
    let is_right =
        passwords::matches(password, record.as_ref().and_then(|record| record.password_hash.clone())).await?;
    Ok(record.filter(|_| is_right).inspect(|_| app.guards.attempts.succeeded(name, address)))
}

async fn by_password(app: &App, origin: Origin, name: &str, password: String) -> Result<Session> {
    let wrong = || Error::unauthenticated("the name or the password is wrong");
    let checked = check_password(app, &origin, name, password).await?.ok_or_else(wrong)?;
    let change = app.change_directory().await?;
    // The password may have been replaced while it was being checked.
    change
        .before
        .members
        .get(&checked.user.id)
        .filter(|member| member.record.password_hash == checked.password_hash)
        .ok_or_else(wrong)?;
    begin(app, change, origin, &checked, checked.password_known_to.clone(), json!({"method": "password"}))
        .await
}

async fn by_link(app: &App, origin: Origin, code: &str) -> Result<Session> {
    let spent = || Error::unauthenticated("this sign-in link has been used, or has expired");
    let is_usable = |record: &&std::sync::Arc<TokenRecord>| {
        record.token.kind == TokenKind::Link && record.token.expires_at > Some(now())
    };
    let link = app.directory().token_by_secret(code).filter(is_usable).ok_or_else(spent)?.clone();
    let mut change = app.change_directory().await?;
    let member = change
        .before
        .members
        .get(&link.user_id)
        .filter(|_| change.before.tokens.contains_key(&link.token.id))
        .ok_or_else(spent)?
        .clone();
    change.transaction.delete(&*link).await?;
    begin(app, change, origin, &member.record, link.holders.clone(), json!({"method": "link"})).await
}

/// `others` are the other users who could have signed in this way.
pub async fn begin(
    app: &App,
    mut change: Change<'_>,
    origin: Origin,
    record: &UserRecord,
    others: BTreeSet<String>,
    details: serde_json::Value,
) -> Result<Session> {
    let user = &record.user;
    if user.disabled {
        return Err(Error::unauthenticated("this user is disabled"));
    }
    let (id, expires_at) = (new_id(), now().plus_seconds(SESSION_S));
    let claims =
        Claims { sub: user.name.clone(), aud: AUDIENCE.into(), exp: expires_at.0 / 1000, jti: id.clone() };
    let jwt = EncodingKey::from_secret(&app.keys.session_secret)
        .and_then(|key| jsonwebtoken::encode(&Header::default(), &claims, &key));
    let jwt = jwt.map_err(|error| Error::internal(error.to_string()))?;
    let token = Token {
        id: id.clone(),
        kind: TokenKind::Session,
        expires_at: Some(expires_at),
        ..tokens::blank(user, &user.name)
    };
    let holders = others.into_iter().chain([user.id.clone()]).collect();
    change
        .transaction
        .put(&TokenRecord { token, user_id: user.id.clone(), secret_sha256: None, holders })
        .await?;
    change
        .commit(app, Entry::new(SignIn::ROUTE.action, &user.name, Some(id), origin).details(details))
        .await?;
    Ok(Session { token: Some(jwt), user: user.name.clone(), expires_at })
}

pub async fn sign_out(app: App, caller: Caller, operation: SignOut) -> Result<Token> {
    let (_, record) = caller.identity()?;
    if record.token.kind != TokenKind::Session {
        return Err(Error::conflict("this is an API token, not a session; revoke it instead"));
    }
    let mut change = app.change_directory().await?;
    change.transaction.delete(record).await?;
    change.commit(&app, caller.did(&operation)).await?;
    Ok(record.token.clone())
}

fn those(require: impl Fn(Permission) -> Result<()>) -> BTreeSet<Permission> {
    Permission::ALL.iter().copied().filter(|permission| require(*permission).is_ok()).collect()
}

pub async fn me(_: App, caller: Caller, _: GetMe) -> Result<Me> {
    let (member, record) = caller.identity()?;
    Ok(Me {
        user: member.user().clone(),
        token: record.token.clone(),
        grants: member.grants.clone(),
        permissions: those(|permission| caller.require_somewhere(permission)),
        unlimited_permissions: those(|permission| caller.require(permission)),
    })
}
