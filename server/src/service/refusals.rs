//! What the audit log keeps of a request that failed.

use drover_model::files::GetFile;
use drover_model::names::shorten;
use drover_model::target::Target;
use drover_model::{Error, ErrorKind, Operation};
use serde_json::{Value, json};

use super::Endpoint;
use crate::app::App;
use crate::caller::Caller;

const KEPT_VALUES: usize = 200;
const KEPT_DEPTH: usize = 8;
const KEPT_HOSTS: usize = 100;
const MALFORMED: &str = "a malformed request";

pub async fn note(app: &App, endpoint: &Endpoint, caller: &Caller, mut arguments: Value, error: &Error) {
    let route = endpoint.route;
    match error.kind {
        ErrorKind::Internal => return tracing::error!("{} failed: {error}", route.name),
        ErrorKind::Unavailable => return,
        // A mistyped search is no refusal. `NotFound` is, since that is how a hidden thing answers.
        ErrorKind::Invalid if !endpoint.is_change() => return,
        // Each upload begins by asking whether the file is there already.
        ErrorKind::NotFound if route.name == GetFile::ROUTE.name => return,
        // Also a token that lapsed while it waited for work that it had started.
        ErrorKind::Unauthenticated if !endpoint.is_public => {
            return app.audit.count_refusal("request.authenticate", &caller.origin, None, &error.message);
        }
        _ => {}
    }
    // A malformed request may have its password under any name, and the error may quote it.
    let takes_password = endpoint.is_public
        || route.path.starts_with("/users")
        || route.path == "/me/password"
        || route.path.starts_with("/secrets");
    let is_withheld = takes_password && error.kind == ErrorKind::Invalid;
    let unquoted = error.message.split_once("string \"").zip(error.message.rsplit_once("\", expected"));
    let unquoted = unquoted.map(|((before, _), (_, after))| format!("{before}text, expected{after}"));
    let why = if is_withheld { MALFORMED } else { unquoted.as_ref().unwrap_or(&error.message) };
    if endpoint.is_public {
        // A name that is no user's may be a password, typed into the wrong box.
        let name = arguments["input"]["name"].as_str().filter(|name| app.directory().find(name).is_some());
        return app.audit.count_refusal(route.action, &caller.origin, name, why);
    }
    let hosts =
        named_hosts(arguments["input"]["target"].as_str().or(arguments["input"]["job"]["target"].as_str()));
    // A crontab's variables are often secrets too.
    for path in ["/input/text", "/input/value", "/input/base64"] {
        arguments.pointer_mut(path).map(Value::take);
    }
    if is_withheld {
        arguments = json!({"name": arguments["name"]});
    }
    abridge(&mut arguments, &mut { KEPT_VALUES }, KEPT_DEPTH);
    let mut entry = caller
        .entry(route.action)
        .refused()
        .reason(caller.origin.reason.as_deref().map(|reason| shorten(reason, 1000)))
        .reason(arguments["input"]["reason"].as_str().map(Into::into));
    if let Some(id) = arguments["id"].as_str().filter(|_| route.path.starts_with("/jobs/")) {
        entry = entry.job(id);
    }
    if let Some(name) = arguments[if route.path.starts_with("/hosts/") { "name" } else { "host" }].as_str() {
        entry = entry.host(name);
    }
    let mut details = json!({"why": why, "code": error.kind, "request": arguments});
    if !hosts.is_empty() {
        details["hosts"] = hosts.into();
    }
    if let Err(failure) = app.record(entry.details(details)).await {
        tracing::warn!("cannot record that {} was refused {}: {failure}", caller.name, route.action);
    }
}

/// So that a search by host finds what was refused there.
fn named_hosts(target: Option<&str>) -> Vec<String> {
    match target.map(str::parse) {
        Some(Ok(Target::Names(names))) => names.into_iter().take(KEPT_HOSTS).collect(),
        _ => Vec::new(),
    }
}

/// Cuts a request down to what is worth keeping. `budget` is how many more values may stay.
fn abridge(value: &mut Value, budget: &mut usize, depth: usize) {
    let mut has_room = |value: &mut Value| {
        *budget = budget.saturating_sub(1);
        let has_room = *budget > 0 && depth > 0;
        has_room.then(|| abridge(value, budget, depth - 1)).is_some()
    };
    match value {
        Value::String(text) => *text = shorten(text, 2000),
        Value::Array(items) => items.retain_mut(has_room),
        // A webhook's URL is often a secret.
        Value::Object(fields) => {
            fields.retain(|name, value| name.len() < 256 && name != "url" && has_room(value))
        }
        _ => {}
    }
}
