//! GraphQL over HTTP and over a WebSocket. The schema is made from the same catalogue as REST.

mod limits;
mod schema;
mod shapes;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use actix_web::http::header;
use actix_web::web::{self, Data, Payload};
use actix_web::{HttpRequest, HttpResponse, guard};
use actix_ws::{AggregatedMessage, CloseReason};
use async_graphql::dynamic::Schema;
use async_graphql::http::{WebSocket, WebSocketProtocols, WsMessage};
use async_graphql::{Executor, Pos, Request, Response};
use drover_model::Error;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use tokio::sync::Semaphore;

use self::schema::{Session, to_graphql_error};
use super::{MAX_BODY_BYTES, Reply, auth, header_text, pages, read_body, rest};
use crate::app::App;
use crate::caller::Caller;
use crate::service::sessions;

const PROTOCOL: &str = "graphql-transport-ws";
const RESPONSE_TYPE: &str = "application/graphql-response+json";
const MAX_MESSAGE_BYTES: usize = 256 << 10;
const MAX_OPERATIONS_PER_SOCKET: usize = 100;
const INIT_TIME: Duration = Duration::from_secs(10);

static SCHEMA: LazyLock<Schema> = LazyLock::new(schema::build);

pub fn sdl() -> String {
    SCHEMA.sdl()
}

pub fn routes(config: &mut web::ServiceConfig) {
    let is_upgrade = guard::fn_guard(|context| context.head().upgrade());
    let graphql =
        web::resource("/graphql").route(web::post().to(post)).route(web::get().guard(is_upgrade).to(socket));
    config.service(graphql.default_service(web::to(async || rest::wrong_method("POST"))));
    config.route("/graphiql", web::get().to(async || pages::explorer("graphiql")));
}

fn refusal(error: Error) -> Response {
    let mut error = to_graphql_error(error).into_server_error(Pos::default());
    error.locations.clear();
    Response::from_errors(vec![error])
}

/// Checks the request's limits, and gives it its caller.
fn prepare(app: &App, caller: Caller, mut request: Request) -> Result<Request, Box<Response>> {
    limits::check(&mut request).map_err(refusal)?;
    Ok(request.data(Session::new(app.clone(), caller)))
}

async fn post(app: Data<App>, request: HttpRequest, payload: Payload) -> Reply {
    let caller = auth::caller(&app, &request)?;
    let body = read_body(&request, payload, MAX_BODY_BYTES).await?;
    let operation = serde_json::from_slice::<serde_json::Map<_, _>>(&body)
        .and_then(|fields| serde_json::from_value::<Request>(fields.into()));
    let is_well_formed = operation.as_ref().is_ok_and(|operation| !operation.query.is_empty());
    let operation = operation.map_err(|error| {
        refusal(Error::invalid(format!("the body is not a GraphQL request: {error}"))).into()
    });
    let response = match operation.and_then(|operation| prepare(&app, caller, operation)) {
        Ok(operation) => SCHEMA.execute(operation).await,
        Err(refusal) => *refusal,
    };
    // Every root field may be null, so no data at all means that nothing was executed.
    let was_executed = response.data != async_graphql::Value::Null;
    let is_modern = header_text(&request, header::ACCEPT).is_some_and(|types| types.contains(RESPONSE_TYPE));
    let mut reply = if was_executed || (is_well_formed && !is_modern) {
        HttpResponse::Ok()
    } else {
        HttpResponse::BadRequest()
    };
    reply.content_type(format!(
        "{}; charset=utf-8",
        if is_modern { RESPONSE_TYPE } else { "application/json" }
    ));
    Ok(if was_executed {
        reply.json(response)
    } else {
        reply.json(serde_json::json!({"errors": response.errors}))
    })
}

/// Runs the operations of one WebSocket.
#[derive(Clone)]
struct SocketExecutor {
    app: App,
    slots: Arc<Semaphore>,
}

impl Executor for SocketExecutor {
    async fn execute(&self, _: Request) -> Response {
        unreachable!("a WebSocket runs every operation as a stream")
    }

    fn execute_stream(
        &self,
        request: Request,
        data: Option<Arc<async_graphql::Data>>,
    ) -> BoxStream<'static, Response> {
        let start = || {
            let slot = self.slots.clone().try_acquire_owned();
            let slot = slot.map_err(|_| {
                refusal(Error::too_many(format!(
                    "a socket runs at most {MAX_OPERATIONS_PER_SOCKET} operations at once"
                )))
            })?;
            let caller = data
                .as_ref()
                .and_then(|data| data.get(&std::any::TypeId::of::<Caller>())?.downcast_ref::<Caller>());
            let caller = caller
                .ok_or_else(|| Error::unauthenticated("send connection_init first"))
                .and_then(|caller| caller.refreshed(&self.app.directory()));
            Ok::<_, Box<Response>>(prepare(&self.app, caller.map_err(refusal)?, request)?.data(slot))
        };
        match start() {
            Ok(request) => SCHEMA.execute_stream(request).boxed(),
            Err(refusal) => stream::once(future::ready(*refusal)).boxed(),
        }
    }
}

/// The token comes with the upgrade, or as `authorization` in the payload of `connection_init`.
async fn socket(app: Data<App>, request: HttpRequest, payload: Payload) -> Reply {
    if !header_text(&request, header::SEC_WEBSOCKET_PROTOCOL)
        .is_some_and(|offered| offered.split(',').any(|name| name.trim() == PROTOCOL))
    {
        return Err(Error::invalid(format!("the WebSocket's protocol must be {PROTOCOL}")).into());
    }
    let (app, origin, upgraded_as) =
        (App::clone(&app), auth::origin(&app, &request), auth::identify(&app, &request));
    let (mut response, mut session, incoming) =
        actix_ws::handle(&request, payload).map_err(|error| Error::invalid(error.to_string()))?;
    response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, header::HeaderValue::from_static(PROTOCOL));

    let incoming = incoming
        .max_frame_size(MAX_MESSAGE_BYTES)
        .aggregate_continuations()
        .max_continuation_size(MAX_MESSAGE_BYTES);
    let texts = stream::unfold((incoming, session.clone()), async |(mut incoming, mut session)| {
        loop {
            match incoming.next().await?.ok()? {
                AggregatedMessage::Text(text) => return Some((text.into_bytes(), (incoming, session))),
                AggregatedMessage::Ping(bytes) => session.pong(&bytes).await.ok()?,
                AggregatedMessage::Pong(_) => {}
                AggregatedMessage::Binary(_) | AggregatedMessage::Close(_) => return None,
            }
        }
    });
    let executor =
        SocketExecutor { app: app.clone(), slots: Semaphore::new(MAX_OPERATIONS_PER_SOCKET).into() };
    let authenticate = async move |payload: serde_json::Value| {
        let given = payload
            .as_object()
            .into_iter()
            .flatten()
            .find(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let caller = given.map_or(upgraded_as, |(_, value)| {
            sessions::authenticate(
                &app,
                auth::bearer_token(value.as_str().unwrap_or_default()),
                origin.clone(),
            )
        });
        let mut data = async_graphql::Data::default();
        data.insert(
            caller
                .inspect_err(|error| auth::count_refusal(&app, &origin, error))
                .map_err(to_graphql_error)?,
        );
        Ok(data)
    };
    let outgoing =
        WebSocket::new(executor, texts, WebSocketProtocols::GraphQLWS).on_connection_init(authenticate);
    actix_web::rt::spawn(async move {
        let mut outgoing = std::pin::pin!(outgoing);
        // A stranger may hold the socket only for a moment: until it is acknowledged, nothing extends its time.
        let (deadline, mut is_acknowledged) = (tokio::time::Instant::now() + INIT_TIME, false);
        let reason = loop {
            let message = if is_acknowledged {
                Ok(outgoing.next().await)
            } else {
                tokio::time::timeout_at(deadline, outgoing.next()).await
            };
            match message {
                Ok(Some(WsMessage::Text(text))) => {
                    if !is_acknowledged && text.contains("connection_ack") {
                        is_acknowledged = true;
                        auth::vouch_for(&request);
                    }
                    if session.text(text).await.is_err() {
                        return;
                    }
                }
                // The library closes with 1002 when it is told to refuse a client; the protocol has 4403.
                Ok(Some(WsMessage::Close(1002, why))) if !is_acknowledged => break Some((4403, why)),
                Ok(Some(WsMessage::Close(code, why))) => break Some((code, why)),
                Ok(None) => break None,
                Err(_) => break Some((4408, "Connection initialisation timeout".into())),
            }
        };
        let reason = reason.map(|(code, why)| CloseReason {
            code: code.into(),
            description: Some(drover_model::names::shorten(&why, 100)),
        });
        let _ = session.close(reason).await;
    });
    Ok(response)
}
