//! A REST route for each endpoint of the catalogue.

use std::any::Any;
use std::collections::BTreeMap;
use std::time::Duration;

use actix_web::http::{StatusCode, header};
use actix_web::web::{self, Bytes, Data, Payload};
use actix_web::{HttpRequest, HttpResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::access::{Session, SignOut};
use drover_model::audit::{ExportAudit, ExportFormat};
use drover_model::files::{DownloadFile, FileChunk, MAX_FILE_BYTES, UploadFile};
use drover_model::jobs::{self, CreateJob, Job, RetryJob};
use drover_model::queues::{CreateQueue, Queue, SaveQueue, SubmitDraft};
use drover_model::releases::DownloadBackup;
use drover_model::{Error, Operation, Problem, Result, Route, names, queue_file};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::{Map, Value};

use super::{Failure, MAX_BODY_BYTES, Reply, auth, header_text, problem, read_body};
use crate::app::App;
use crate::caller::Caller;
use crate::service::{Answer, CATALOGUE, Endpoint, Output, files};

const UPLOAD_SILENCE: Duration = Duration::from_secs(60);
const MAX_PUBLIC_BODY_BYTES: usize = 16 << 10;
/// Keeps proxies from closing a quiet stream.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

/// Where in a request an argument goes.
#[derive(PartialEq)]
pub enum Place {
    Path,
    Query,
    Body,
    IdempotencyKey,
}

pub fn place(route: Route, argument: &str) -> Place {
    match argument {
        "input" => Place::Body,
        "idempotency_key" => Place::IdempotencyKey,
        _ if route.path.split('/').any(|segment| segment.strip_circumfix('{', '}') == Some(argument)) => {
            Place::Path
        }
        _ => Place::Query,
    }
}

/// Whether its pieces go out as one body of raw bytes.
pub fn is_raw(endpoint: &Endpoint) -> bool {
    [DownloadFile::ROUTE.name, DownloadBackup::ROUTE.name].contains(&endpoint.route.name)
}

pub fn routes(config: &mut web::ServiceConfig) {
    let mut by_path: BTreeMap<&str, Vec<&'static Endpoint>> = BTreeMap::new();
    CATALOGUE
        .endpoints
        .iter()
        .for_each(|endpoint| by_path.entry(endpoint.route.path).or_default().push(endpoint));
    for (path, endpoints) in by_path {
        let allowed =
            endpoints.iter().map(|endpoint| endpoint.route.method.as_str()).collect::<Vec<_>>().join(", ");
        let mut resource =
            web::resource(path).default_service(web::to(move || std::future::ready(wrong_method(&allowed))));
        for endpoint in endpoints {
            let method = endpoint.route.method.as_str().parse().expect("a known method");
            resource = resource.route(
                web::method(method).to(move |app, request, payload| handle(endpoint, app, request, payload)),
            );
        }
        config.service(resource);
    }
}

pub fn wrong_method(allowed: &str) -> HttpResponse {
    let detail = Problem::from(Error::invalid(format!("this route takes {allowed}")));
    let mut response = problem(Problem { status: 405, title: "Method Not Allowed".into(), ..detail });
    response.headers_mut().insert(header::ALLOW, allowed.parse().expect("names of methods"));
    response
}

/// The query and the path, as values of the types that the operation declares.
fn from_address(endpoint: &Endpoint, request: &HttpRequest) -> Result<Map<String, Value>> {
    let mut arguments = Map::new();
    for (name, text) in form_urlencoded::parse(request.query_string().as_bytes()) {
        let declared = &endpoint.arguments["properties"][&*name]["type"];
        let is_literal = ["integer", "boolean"].iter().any(|kind| declared == kind || declared[0] == *kind);
        let literal = serde_json::from_str(&text)
            .ok()
            .filter(|value: &Value| is_literal && (value.is_number() || value.is_boolean()));
        if place(endpoint.route, &name) != Place::Query
            || arguments.insert(name.to_string(), literal.unwrap_or(text.into())).is_some()
        {
            return Err(Error::invalid(format!("{name:?} is given twice, or does not belong in the query")));
        }
    }
    for (name, _) in request.match_info().iter() {
        // The router has decoded all but `%`, `/` and `+`.
        let text = percent_encoding::percent_decode_str(request.match_info().query(name)).decode_utf8_lossy();
        arguments.insert(name.into(), text.into());
    }
    Ok(arguments)
}

fn read_input(endpoint: &Endpoint, body: &[u8]) -> Result<Value> {
    if [CreateQueue::ROUTE.name, SaveQueue::ROUTE.name].contains(&endpoint.route.name) {
        let text = str::from_utf8(body)
            .map_err(|error| Error::invalid(format!("the body is not UTF-8: {error}")))?;
        return Ok(queue_file::parse(text)?.to_value());
    }
    let object = serde_json::from_slice(body).map(Value::Object);
    object.map_err(|error| Error::invalid(format!("the body must be a JSON object: {error}")))
}

async fn read_arguments(
    endpoint: &Endpoint,
    request: &HttpRequest,
    payload: Payload,
) -> Result<Map<String, Value>> {
    let mut arguments = from_address(endpoint, request)?;
    if let Some(key) = header_text(request, "idempotency-key").filter(|_| endpoint.takes("idempotency_key")) {
        arguments.insert("idempotency_key".into(), key.into());
    }
    let body =
        read_body(request, payload, if endpoint.is_public { MAX_PUBLIC_BODY_BYTES } else { MAX_BODY_BYTES })
            .await?;
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body).trim_ascii_end();
    let is_required =
        endpoint.arguments["required"].as_array().is_some_and(|names| names.contains(&"input".into()));
    if endpoint.takes("input") && (is_required || !body.is_empty()) {
        arguments.insert("input".into(), read_input(endpoint, body)?);
    } else if !matches!(body.trim_ascii(), b"" | b"{}") {
        return Err(Error::invalid("this route takes no body; a reason goes in the query"));
    }
    Ok(arguments)
}

async fn handle(
    endpoint: &'static Endpoint,
    app: Data<App>,
    request: HttpRequest,
    payload: Payload,
) -> Reply {
    let mut caller =
        if endpoint.is_public { auth::anonymous(&app, &request) } else { auth::caller(&app, &request)? };
    if endpoint.route.name == UploadFile::ROUTE.name {
        return upload(endpoint, &app, caller, &request, payload).await;
    }
    let mut arguments = read_arguments(endpoint, &request, payload).await;
    let (mut waits, mut wants_cookie, mut is_csv) = (false, false, false);
    if let Ok(arguments) = &mut arguments {
        let reason = endpoint.is_change().then(|| arguments.remove("reason")).flatten();
        caller.origin.reason = reason.and_then(|reason| reason.as_str().map(Into::into));
        waits = arguments.contains_key("wait")
            || [
                CreateJob::ROUTE.name,
                RetryJob::ROUTE.name,
                CreateQueue::ROUTE.name,
                SubmitDraft::ROUTE.name,
            ]
            .contains(&endpoint.route.name);
        wants_cookie =
            endpoint.is_public && arguments.get("input").is_some_and(|input| input["cookie"] == true);
        is_csv = arguments.get("format").is_some_and(|format| format == ExportFormat::Csv.as_str());
    }
    if wants_cookie {
        arguments = auth::require_own_page(&request).and(arguments);
    }
    let mut output = match endpoint.call(App::clone(&app), caller, arguments.map(Value::Object)).await? {
        Answer::Many(pieces) if endpoint.route.name == ExportAudit::ROUTE.name => {
            return download(pieces, is_csv).await;
        }
        Answer::Many(pieces) if is_raw(endpoint) => {
            let bytes = |piece: Box<dyn Output>| {
                let chunk = (piece as Box<dyn Any>).downcast::<FileChunk>().expect("a piece of a file");
                Bytes::from(BASE64_STANDARD.decode(chunk.base64).expect("encoded just now"))
            };
            // An empty piece would end the body.
            let pieces = pieces
                .map_ok(bytes)
                .try_filter(|bytes| std::future::ready(!bytes.is_empty()))
                .map_err(Failure);
            return Ok(HttpResponse::Ok().content_type("application/octet-stream").streaming(pieces));
        }
        Answer::Many(events) => return Ok(event_stream(events)),
        Answer::One(output) => output,
    };
    let mut response = HttpResponse::Ok();
    let any: &mut dyn Any = &mut *output;
    if let Some(output) = any.downcast_ref::<jobs::Output>() {
        return Ok(raw_output(output));
    }
    let has_ended = any.downcast_ref::<Job>().map(|job| job.state.is_final());
    if waits && has_ended.or(any.downcast_ref::<Queue>().map(|queue| queue.state.is_final())) == Some(false) {
        response.status(StatusCode::ACCEPTED);
    }
    if wants_cookie || endpoint.route.name == SignOut::ROUTE.name {
        response.cookie(auth::session_cookie(&app, any.downcast_mut::<Session>()));
    }
    Ok(response.content_type("application/json").body((*output).to_json()))
}

/// The body is the file, and is stored as it arrives.
async fn upload(
    endpoint: &'static Endpoint,
    app: &App,
    mut caller: Caller,
    request: &HttpRequest,
    payload: Payload,
) -> Reply {
    let content = stream::try_unfold(payload, async |mut payload| {
        let piece = tokio::time::timeout(UPLOAD_SILENCE, payload.try_next())
            .await
            .map_err(|_| Error::invalid("the body stopped arriving"))?;
        Ok(piece
            .map_err(|error| Error::invalid(format!("cannot read the body: {error}")))?
            .map(|piece| (piece, payload)))
    });
    let stored = async {
        let mut arguments = from_address(endpoint, request)?;
        caller.origin.reason = arguments.remove("reason").and_then(|reason| reason.as_str().map(Into::into));
        names::text("the reason", caller.origin.reason.as_deref())?;
        if !arguments.is_empty() {
            return Err(Error::invalid("this route's query takes only `reason`"));
        }
        if header_text(request, header::CONTENT_LENGTH).and_then(|length| length.parse().ok())
            > Some(MAX_FILE_BYTES)
        {
            return Err(files::too_large());
        }
        files::receive(app, &caller, content).await
    };
    let stored = stored.await;
    match stored {
        Ok(file) => Ok(HttpResponse::Ok().json(file)),
        Err(error) => {
            // Which records the refusal.
            let _ = endpoint.call(app.clone(), caller, Err(error.clone())).await;
            Err(error.into())
        }
    }
}

fn raw_output(output: &jobs::Output) -> HttpResponse {
    let mut response = HttpResponse::Ok();
    response
        .content_type("application/octet-stream")
        .insert_header(("drover-dropped-bytes", output.dropped_bytes));
    if let Some(at) = output.dropped_at {
        response.insert_header(("drover-dropped-at", at));
    }
    response.body(BASE64_STANDARD.decode(&output.base64).expect("encoded just now"))
}

/// A failure after the first piece breaks the connection off, so a partial export never looks whole.
async fn download(pieces: BoxStream<'static, Result<Box<dyn Output>>>, is_csv: bool) -> Reply {
    let text = |piece: Box<dyn Output>| {
        Bytes::from(*(piece as Box<dyn Any>).downcast::<String>().expect("an export is text"))
    };
    let mut pieces = pieces.map_ok(text).map_err(Failure);
    let first = pieces.next().await.transpose()?;
    let (content_type, name) = if is_csv {
        ("text/csv; charset=utf-8", "audit.csv")
    } else {
        ("application/x-ndjson", "audit.jsonl")
    };
    let mut response = HttpResponse::Ok();
    Ok(response
        .content_type(content_type)
        .insert_header(header::ContentDisposition::attachment(name))
        .streaming(stream::iter(first.map(Ok)).chain(pieces)))
}

/// A failure ends the stream with an event named `problem`.
fn event_stream(events: BoxStream<'static, Result<Box<dyn Output>>>) -> HttpResponse {
    let frames = stream::unfold(events, async |mut events| {
        let frame = match tokio::time::timeout(KEEPALIVE_INTERVAL, events.next()).await {
            Ok(Some(Ok(event))) => [b"data: ", &(*event).to_json()[..], b"\n\n"].concat(),
            Ok(Some(Err(error))) => {
                [b"event: problem\ndata: ", &Problem::from(error).to_json()[..], b"\n\n"].concat()
            }
            Ok(None) => return None,
            Err(_) => b":\n\n".to_vec(),
        };
        Some((Ok::<_, Failure>(Bytes::from(frame)), events))
    });
    // The comment makes the headers leave before there is any event.
    let frames = stream::iter([Ok(Bytes::from_static(b":\n\n"))]).chain(frames);
    HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header(("x-accel-buffering", "no"))
        .streaming(frames)
}
