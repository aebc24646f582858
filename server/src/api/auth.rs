//! Who an HTTP request is from: a bearer token, or a browser's session cookie.

use actix_web::HttpRequest;
use actix_web::cookie::{Cookie, SameSite, time::Duration};
use actix_web::http::{Method, header};
use drover_model::audit::Interface;
use drover_model::{Error, Result};

use super::header_text;
use crate::app::App;
use crate::caller::{ANONYMOUS, Caller, Origin};
use crate::service::sessions;

const SESSION_COOKIE: &str = "drover_session";
/// A page of another origin cannot send this without a CORS preflight, which is never granted.
const CSRF_HEADER: &str = "x-drover-csrf";

pub fn origin(app: &App, request: &HttpRequest) -> Origin {
    // Only the last entry was written by the proxy; the rest are the client's own word.
    let forwarded = request.headers().get_all("x-forwarded-for").last().filter(|_| app.options.behind_proxy);
    let forwarded = forwarded.and_then(|list| list.to_str().ok()?.rsplit(',').next()?.trim().parse().ok());
    let interface = if request.path() == "/graphql" {
        Interface::Graphql
    } else if request.headers().contains_key(CSRF_HEADER)
        || !request.headers().contains_key(header::AUTHORIZATION) && request.cookie(SESSION_COOKIE).is_some()
    {
        Interface::Dashboard
    } else if header_text(request, header::USER_AGENT).is_some_and(|agent| agent.starts_with("drover-cli/")) {
        Interface::Cli
    } else {
        Interface::Rest
    };
    let address = forwarded
        .or(request.peer_addr().map(|peer| peer.ip()))
        .map(|address| address.to_canonical().to_string());
    Origin { interface, address, reason: None }
}

pub fn anonymous(app: &App, request: &HttpRequest) -> Caller {
    Caller::outsider(ANONYMOUS, origin(app, request))
}

pub fn bearer_token(authorization: &str) -> &str {
    authorization
        .trim()
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token.trim())
}

pub fn require_own_page(request: &HttpRequest) -> Result<()> {
    if request.headers().contains_key(CSRF_HEADER) {
        return Ok(());
    }
    Err(Error::forbidden("a change made with the session cookie needs the header X-Drover-CSRF"))
}

/// A WebSocket cannot carry the header, so there the browser's `Origin` must be this scheduler.
fn require_own_origin(app: &App, request: &HttpRequest) -> Result<()> {
    let origin = header_text(request, header::ORIGIN).unwrap_or_default();
    let is_own = origin == app.scheduler.url
        || origin.split_once("://").is_some_and(|(_, host)| Some(host) == header_text(request, header::HOST));
    if is_own {
        Ok(())
    } else {
        Err(Error::forbidden("the session cookie is good only on this scheduler's own pages"))
    }
}

/// From now on, its connection is never cut to make room.
pub fn vouch_for(request: &HttpRequest) {
    request.conn_data().inspect(|stranger: &&crate::strangers::Stranger| stranger.known());
}

pub fn identify(app: &App, request: &HttpRequest) -> Result<Caller> {
    authenticate(app, request).inspect(|_| vouch_for(request))
}

fn authenticate(app: &App, request: &HttpRequest) -> Result<Caller> {
    let origin = origin(app, request);
    match (header_text(request, header::AUTHORIZATION), request.cookie(SESSION_COOKIE)) {
        (Some(authorization), _) => sessions::authenticate(app, bearer_token(authorization), origin),
        (None, Some(cookie)) => {
            if request.headers().contains_key(header::UPGRADE) {
                require_own_origin(app, request)?;
            } else if request.method() != Method::GET {
                require_own_page(request)?;
            }
            sessions::authenticate(app, cookie.value(), origin)
        }
        (None, None) => Err(Error::unauthenticated("sign in, or send `Authorization: Bearer TOKEN`")),
    }
}

pub fn count_refusal(app: &App, origin: &Origin, error: &Error) {
    app.audit.count_refusal("request.authenticate", origin, None, &error.message);
}

pub fn caller(app: &App, request: &HttpRequest) -> Result<Caller> {
    identify(app, request).inspect_err(|error| count_refusal(app, &origin(app, request), error))
}

pub fn cookie(app: &App, name: &'static str, value: String, seconds: i64) -> Cookie<'static> {
    let is_https = app.scheduler.url.starts_with("https:") || app.options.behind_proxy;
    Cookie::build(name, value)
        .path("/")
        .http_only(true)
        .same_site(SameSite::Strict)
        .secure(is_https)
        .max_age(Duration::seconds(seconds))
        .finish()
}

/// With no session, the cookie that deletes it.
pub fn session_cookie(app: &App, session: Option<&mut drover_model::access::Session>) -> Cookie<'static> {
    let (jwt, seconds) = session
        .map(|session| {
            (session.token.take().unwrap_or_default(), (session.expires_at.0 - crate::now().0) / 1000)
        })
        .unwrap_or_default();
    cookie(app, SESSION_COOKIE, jwt, seconds)
}
