//! Single sign-on by OpenID Connect: the code flow, with PKCE.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use drover_model::access::{Session, UserKind};
use drover_model::{API_ROOT, Error, Result, Timestamp, names};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use ureq::http::Response;

use super::{sessions, users};
use crate::app::App;
use crate::caller::Origin;
use crate::keys::random_secret;
use crate::now;
use crate::outbound::{HTTP, checked_url};

pub const START_PATH: &str = "/sso/start";
pub const CALLBACK_PATH: &str = "/sso/callback";
pub const ATTEMPT_S: u32 = 600;
const PURPOSE: &str = "sso attempt";
const DISCOVERY_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Deserialize)]
struct Provider {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
    userinfo_endpoint: Option<String>,
}

#[derive(Default)]
pub struct ProviderCache(tokio::sync::Mutex<Option<(Instant, Provider)>>);

/// Kept sealed in a cookie, which ties the provider's answer to the browser that asked.
#[derive(Serialize, Deserialize)]
struct Attempt {
    state: String,
    nonce: String,
    verifier: String,
    expires_at: Timestamp,
}

fn refused(why: impl std::fmt::Display) -> Error {
    Error::unauthenticated(format!("single sign-on failed: {why}"))
}

async fn ask<T: DeserializeOwned + Send + 'static>(
    send: impl FnOnce() -> Result<Response<ureq::Body>, ureq::Error> + Send + 'static,
) -> Result<T> {
    let asking = tokio::task::spawn_blocking(|| {
        let unreachable = |error| Error::unavailable(format!("cannot reach the identity provider: {error}"));
        let mut response = send().map_err(unreachable)?;
        let body = response.body_mut().read_to_string().map_err(unreachable)?;
        if !response.status().is_success() {
            return Err(refused(format!(
                "the provider answered {}: {}",
                response.status(),
                names::shorten(&body, 200)
            )));
        }
        serde_json::from_str(&body)
            .map_err(|error| refused(format!("the provider's answer cannot be read: {error}")))
    });
    asking.await.map_err(|error| Error::internal(error.to_string()))?
}

async fn provider(app: &App) -> Result<Provider> {
    let issuer = app
        .options
        .oidc
        .oidc_issuer
        .as_ref()
        .ok_or_else(|| Error::not_found("single sign-on is not set up"))?
        .trim_end_matches('/');
    let mut cached = app.guards.provider.0.lock().await;
    if let Some((_, provider)) = cached.as_ref().filter(|(at, _)| at.elapsed() < DISCOVERY_LIFE) {
        return Ok(provider.clone());
    }
    let url = format!("{issuer}/.well-known/openid-configuration");
    let provider: Provider = ask(|| HTTP.get(url).call()).await?;
    if provider.issuer.trim_end_matches('/') != issuer {
        return Err(refused(format!("the provider calls itself {}, not {issuer}", provider.issuer)));
    }
    [&provider.token_endpoint, &provider.jwks_uri]
        .into_iter()
        .chain(&provider.userinfo_endpoint)
        .try_for_each(|url| checked_url(url).map(drop))?;
    Ok(cached.insert((Instant::now(), provider)).1.clone())
}

fn redirect_uri(app: &App) -> String {
    format!("{}{API_ROOT}{CALLBACK_PATH}", app.scheduler.url)
}

/// Returns where to send the browser, and what it must bring back.
pub async fn start(app: &App) -> Result<(String, String)> {
    let (provider, oidc) = (provider(app).await?, &app.options.oidc);
    let attempt = Attempt {
        state: random_secret(),
        nonce: random_secret(),
        verifier: random_secret(),
        expires_at: now().plus_seconds(ATTEMPT_S),
    };
    let challenge = BASE64_URL_SAFE_NO_PAD
        .encode(ring::digest::digest(&ring::digest::SHA256, attempt.verifier.as_bytes()));
    let mut url = checked_url(&provider.authorization_endpoint)?;
    url.query_pairs_mut().extend_pairs([
        ("response_type", "code"),
        ("client_id", &oidc.oidc_client_id),
        ("redirect_uri", &redirect_uri(app)),
        ("scope", &oidc.oidc_scopes),
        ("state", &attempt.state),
        ("nonce", &attempt.nonce),
        ("code_challenge", &challenge),
        ("code_challenge_method", "S256"),
    ]);
    Ok((url.into(), app.keys.master.seal(PURPOSE, &attempt)))
}

/// What the provider sends the browser back with.
#[derive(Deserialize)]
pub struct Callback {
    state: Option<String>,
    code: Option<String>,
    error: Option<String>,
}

pub async fn finish(app: &App, origin: Origin, sealed_attempt: &str, callback: Callback) -> Result<Session> {
    let signed_in =
        async { sign_in(app, origin.clone(), claims(app, sealed_attempt, callback).await?).await };
    signed_in
        .await
        .inspect_err(|error| app.audit.count_refusal("session.sign_in", &origin, None, &error.message))
}

async fn claims(app: &App, sealed_attempt: &str, callback: Callback) -> Result<Map<String, Value>> {
    #[derive(Deserialize)]
    struct Tokens {
        id_token: String,
        access_token: Option<String>,
    }
    let attempt = app.keys.master.open::<Attempt>(PURPOSE, sealed_attempt);
    let attempt = attempt
        .filter(|attempt| attempt.expires_at > now() && Some(&attempt.state) == callback.state.as_ref());
    let attempt =
        attempt.ok_or_else(|| refused("this browser did not start it, or took too long; start again"))?;
    let code = callback.code.ok_or_else(|| {
        refused(format!("the provider said {:?}", names::shorten(&callback.error.unwrap_or_default(), 100)))
    })?;
    let (provider, oidc) = (provider(app).await?, &app.options.oidc);

    let mut form = vec![
        ("grant_type", "authorization_code".into()),
        ("code", code),
        ("redirect_uri", redirect_uri(app)),
        ("code_verifier", attempt.verifier),
    ];
    let mut request = HTTP.post(&provider.token_endpoint);
    match &oidc.oidc_client_secret {
        Some(secret) => {
            // RFC 6749, 2.3.1: each half is form-encoded first.
            let [id, secret] = [&oidc.oidc_client_id, secret]
                .map(|half| form_urlencoded::byte_serialize(half.as_bytes()).collect::<String>());
            request = request.header(
                "authorization",
                format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}"))),
            );
        }
        None => form.push(("client_id", oidc.oidc_client_id.clone())),
    }
    let tokens: Tokens = ask(|| request.send_form(form)).await?;
    let mut claims = verify(&provider, &oidc.oidc_client_id, &tokens.id_token).await?;
    if claims.get("nonce") != Some(&attempt.nonce.into()) {
        return Err(refused("the ID token is from another sign-in"));
    }
    // Many providers give the name and groups only here.
    if let (Some(url), Some(access_token)) = (provider.userinfo_endpoint, tokens.access_token) {
        let more: Map<String, Value> =
            ask(move || HTTP.get(url).header("authorization", format!("Bearer {access_token}")).call())
                .await?;
        if more.get("sub") != claims.get("sub") {
            return Err(refused("the provider describes another user than it signed in"));
        }
        claims = more.into_iter().chain(claims).collect();
    }
    Ok(claims)
}

/// The keys are fetched for each sign-in, so the provider can rotate them at any time.
async fn verify(provider: &Provider, client_id: &str, id_token: &str) -> Result<Map<String, Value>> {
    #[derive(Deserialize)]
    struct Keys {
        keys: Vec<Value>,
    }
    let header = jsonwebtoken::decode_header(id_token).map_err(refused)?;
    let url = provider.jwks_uri.clone();
    let keys = ask::<Keys>(|| HTTP.get(url).call())
        .await?
        .keys
        .into_iter()
        .filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
    let keys = keys
        .filter(|key| header.kid.is_none() || key.common.key_id == header.kid)
        .filter_map(|key| DecodingKey::from_jwk(&key).ok());
    let mut validation = Validation::new(header.alg);
    validation.set_issuer(&[&provider.issuer]);
    validation.set_audience(&[client_id]);
    // Without this, a token that lacks the issuer or the audience would pass.
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    let mut outcome = Err(refused("the provider has no key for the ID token"));
    for key in keys.filter(|key| key.family() != AlgorithmFamily::Hmac) {
        outcome = outcome.or_else(|_| {
            jsonwebtoken::decode::<Map<String, Value>>(id_token, &key, &validation).map_err(refused)
        });
    }
    Some(outcome?.claims)
        .filter(|claims| claims.get("azp").is_none_or(|party| party == client_id))
        .ok_or_else(|| refused("the ID token is for another client"))
}

/// A user is known by issuer and subject, never by name, so nobody takes over an account by choosing one.
async fn sign_in(app: &App, origin: Origin, claims: Map<String, Value>) -> Result<Session> {
    let text = |claim: &str| claims.get(claim).and_then(Value::as_str);
    let subject = format!("{} {}", text("iss").unwrap_or_default(), text("sub").unwrap_or_default());
    let groups: BTreeSet<String> = match claims.get(&app.options.oidc.oidc_groups_claim) {
        Some(Value::Array(groups)) => groups.iter().filter_map(Value::as_str).map(Into::into).collect(),
        other => other.and_then(Value::as_str).map(Into::into).into_iter().collect(),
    };
    let mut change = app.change_directory().await?;
    let known = change
        .before
        .members
        .values()
        .find(|member| member.record.sso_subject.as_ref() == Some(&subject))
        .cloned();
    let mut record = match &known {
        Some(member) => member.record.clone(),
        None => {
            let mut offered = ["preferred_username", "email", "sub"].into_iter().filter_map(text);
            let name = offered
                .find(|name| names::identifier("a name", name).is_ok())
                .ok_or_else(|| refused("the provider gave no usable name"))?;
            if change.before.find(name).is_some() {
                return Err(refused(format!("the name {name} belongs to another user here")));
            }
            users::new_record(name, UserKind::Sso)?
        }
    };
    (record.sso_subject, record.user.groups) =
        (Some(subject), groups.into_iter().filter(|group| names::group(group).is_ok()).collect());
    if known.as_ref().is_none_or(|member| *member.user() != record.user) {
        change.transaction.put(&record).await?;
    }
    let details = json!({"method": "sso", "subject": record.sso_subject, "before": known.as_ref().map(|member| member.user()), "after": record.user});
    sessions::begin(app, change, origin, &record, BTreeSet::new(), details).await
}
