//! A call of the API on its way to the leader, whose memory is the only one that knows the open work.

use std::borrow::Cow;
use std::time::Duration;

use drover_link::{Calls, Link, LinkError, Trunk};
use drover_model::{Error, ErrorKind, Problem, Result};
use drover_schema::methods::{CallApi, Pull};
use drover_schema::{ApiAnswer, ApiCall, Opening};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use serde_json::Value;
use tokio::time::timeout;

use super::Way;
use crate::app::App;
use crate::caller::{ANONYMOUS, Caller};
use crate::service::{Answer, CATALOGUE, Endpoint, Output, Venue};

/// How many leaders one call may outlive.
const MAX_ATTEMPTS: usize = 5;
/// In the leader's timeouts: a change of leader takes a little over one.
const PATIENCE: u32 = 5;
const ITEMS_AT_ONCE: usize = 16;

type Items = BoxStream<'static, Result<Box<dyn Output>>>;

fn stream_broken() -> Error {
    Error::unavailable("the leader has changed; open the stream again")
}

/// A read, and a change that has an idempotency key, is made again if the leader changes under it.
pub async fn call(
    app: &App,
    endpoint: &'static Endpoint,
    caller: &Caller,
    arguments: &Value,
) -> Result<Answer> {
    let confirmed = app.confirm().await;
    if endpoint.venue != Venue::Always {
        confirmed?;
    }
    if app.cluster.is_standalone() || endpoint.venue != Venue::Leader {
        return endpoint.run(app, caller, arguments).await;
    }
    let (mut arguments, takes_key) = (Cow::Borrowed(arguments), endpoint.takes("idempotency_key"));
    if takes_key && arguments["idempotency_key"].is_null() {
        arguments.to_mut()["idempotency_key"] = format!("scheduler {}", crate::new_id()).into();
    }
    let unknown = |why: &str| {
        Error::unavailable(format!(
            "the leader changed meanwhile, and this may or may not have been done{why}"
        ))
    };
    for attempts in 0..if endpoint.is_change() && !takes_key { 1 } else { MAX_ATTEMPTS } {
        // A later attempt that fails says nothing of what an earlier one did.
        let honest = |error: Error| {
            if attempts > 0 && endpoint.is_change() && error.kind == ErrorKind::Unavailable {
                unknown(&format!("; {error}"))
            } else {
                error
            }
        };
        let way = app.cluster.way(PATIENCE * app.cluster.timeout).await.map_err(honest)?;
        let attempt = async {
            match &way.trunk {
                Some(trunk) => ask(app, trunk, endpoint, caller, &arguments).await.ok(),
                None => Some(endpoint.run(app, caller, &arguments).await),
            }
        };
        match way.while_open(attempt).await.flatten() {
            Some(Ok(Answer::Many(items))) => return Ok(Answer::Many(bound(items, way))),
            Some(outcome) => return outcome.map_err(honest),
            None => _ = timeout(Duration::from_secs(1), way.closed()).await,
        }
    }
    Err(unknown(""))
}

fn bound(items: Items, way: Way) -> Items {
    let next = async |open: Option<(Items, Way)>| {
        let (mut items, way) = open?;
        match way.while_open(items.next()).await {
            Some(item) => Some((item?, Some((items, way)))),
            None => Some((Err(stream_broken()), None)),
        }
    };
    stream::unfold(Some((items, way)), next).boxed()
}

async fn ask(
    app: &App,
    trunk: &Trunk,
    endpoint: &'static Endpoint,
    caller: &Caller,
    arguments: &Value,
) -> Result<Result<Answer>, LinkError> {
    let (channel, calls) = trunk.open(Opening::default());
    let request = ApiCall {
        operation: endpoint.route.name.into(),
        arguments: arguments.to_json(),
        origin: caller.origin.to_json(),
        directory_version: app.directory().version,
        token_id: caller.identity().ok().map(|(_, record)| record.token.id.clone()),
    };
    let first = unpack(endpoint, channel.call::<CallApi>(&request).await?).pop();
    let pull = move |open: Option<(Link, Calls)>| async move {
        let (channel, calls) = open?;
        match channel.call::<Pull>(&String::new()).await.map(|answer| unpack(endpoint, answer)) {
            Ok(items) => (!items.is_empty()).then_some((items, Some((channel, calls)))),
            Err(_) => Some((vec![Err(stream_broken())], None)),
        }
    };
    Ok(match first {
        Some(output) => output.map(Answer::One),
        None => Ok(Answer::Many(stream::unfold(Some((channel, calls)), pull).flat_map(stream::iter).boxed())),
    })
}

fn pack(outputs: impl IntoIterator<Item = Result<Box<dyn Output>>>) -> ApiAnswer {
    let mut answer = ApiAnswer::default();
    for output in outputs {
        match output {
            Ok(output) => answer.items.push((*output).to_json()),
            Err(error) => answer.problem = Some(Problem::from(error).to_json()),
        }
    }
    answer
}

fn unpack(endpoint: &Endpoint, ApiAnswer { items, problem }: ApiAnswer) -> Vec<Result<Box<dyn Output>>> {
    let failure = problem.map(|problem| Err(Error::from_response(500, &problem)));
    items.iter().map(|item| (endpoint.read_output)(item)).chain(failure).collect()
}

/// On the leader. The scheduler that took the call records a refusal.
pub async fn answer(app: &App, mut calls: Calls) -> Result<(), LinkError> {
    let mut call = calls.next().await?;
    let ApiCall { operation, arguments, origin, directory_version, token_id } = call.argument::<CallApi>()?;
    let endpoint = CATALOGUE.named(&operation);
    let running = async {
        let endpoint = endpoint
            .ok_or_else(|| Error::unavailable("the leader's version does not have this operation"))?;
        app.confirm().await?;
        app.directory.catch_up(&app.store, directory_version).await?;
        let unreadable = |error: serde_json::Error| Error::internal(error.to_string());
        let origin = serde_json::from_slice(&origin).map_err(unreadable)?;
        let caller = match token_id {
            Some(id) => Caller::of_token(&app.directory(), &id, origin)?,
            None => Caller::outsider(ANONYMOUS, origin),
        };
        endpoint.run(app, &caller, &serde_json::from_slice(&arguments).map_err(unreadable)?).await
    };
    // A change goes on to its end even if nobody waits for it.
    let outcome = tokio::select! {
        outcome = running => outcome,
        _ = calls.next(), if !endpoint.is_some_and(Endpoint::is_change) => return Ok(()),
    };
    let mut items = match outcome {
        Ok(Answer::Many(items)) => items.ready_chunks(ITEMS_AT_ONCE),
        single => {
            call.reply::<CallApi>(&pack([single.map(Answer::into_one)]));
            return Ok(());
        }
    };
    call.reply::<CallApi>(&ApiAnswer::default());
    loop {
        let pull = calls.next().await?;
        tokio::select! {
            some = items.next() => pull.reply::<Pull>(&pack(some.unwrap_or_default())),
            _ = calls.next() => return Ok(()),
        }
    }
}
