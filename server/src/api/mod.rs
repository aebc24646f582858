//! The interfaces: REST, GraphQL, Thrift, pages and probes. They translate, and decide nothing.

mod auth;
mod graphql;
mod install;
mod listener;
mod openapi;
mod pages;
mod rest;
mod sso;
pub mod thrift;

use actix_web::dev::{ServiceFactory, ServiceRequest, ServiceResponse};
use actix_web::http::{StatusCode, header};
use actix_web::middleware::DefaultHeaders;
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use drover_model::{API_ROOT, Error, ErrorKind, Problem};

pub use self::graphql::sdl as graphql_schema;
pub use self::listener::serve;
pub use self::openapi::document as openapi;
pub use self::pages::{Asset, NO_DASHBOARD};
use crate::app::App;
use crate::service;

const MAX_BODY_BYTES: usize = 4 << 20;

/// An error on its way out as a problem document.
#[derive(Debug)]
struct Failure(Error);

type Reply = Result<HttpResponse, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(out)
    }
}

impl std::error::Error for Failure {}

impl ResponseError for Failure {
    fn error_response(&self) -> HttpResponse {
        let mut response = problem(Problem::from(self.0.clone()));
        let advice = match self.0.kind {
            ErrorKind::Unauthenticated => Some((header::WWW_AUTHENTICATE, "Bearer")),
            ErrorKind::Unavailable => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            response.headers_mut().insert(name, header::HeaderValue::from_static(value));
        }
        response
    }
}

fn problem(problem: Problem) -> HttpResponse {
    HttpResponse::build(StatusCode::from_u16(problem.status).expect("a known status"))
        .content_type("application/problem+json")
        .json(problem)
}

fn header_text(request: &HttpRequest, name: impl header::AsHeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or_default())
}

async fn read_body(
    request: &HttpRequest,
    payload: web::Payload,
    limit: usize,
) -> drover_model::Result<web::Bytes> {
    let too_large = || Error::too_large(format!("this request's body is at most {limit} bytes"));
    if header_text(request, header::CONTENT_LENGTH)
        .and_then(|length| length.parse::<usize>().ok())
        .is_some_and(|length| length > limit)
    {
        return Err(too_large());
    }
    let reading = tokio::time::timeout(std::time::Duration::from_secs(60), payload.to_bytes_limited(limit));
    let read = reading.await.map_err(|_| Error::invalid("the body took over a minute to arrive"))?;
    read.map_err(|_| too_large())?.map_err(|error| Error::invalid(format!("cannot read the body: {error}")))
}

async fn readiness(app: Data<App>) -> Reply {
    app.why_unready()
        .map_or_else(|| Ok(HttpResponse::Ok().body("ready\n")), |why| Err(Error::unavailable(why).into()))
}

async fn metrics(app: Data<App>, request: HttpRequest) -> Reply {
    // A scheduler that has lost its database is the one to hear from.
    let _ = app.confirm().await;
    let text = service::system::metrics(&app, &auth::caller(&app, &request)?).await?;
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(text))
}

fn routes(
    app: App,
    dashboard: &'static [Asset],
) -> actix_web::App<
    impl ServiceFactory<
        ServiceRequest,
        Config = (),
        Response = ServiceResponse,
        Error = actix_web::Error,
        InitError = (),
    >,
> {
    let headers = DefaultHeaders::new()
        .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .add((header::CACHE_CONTROL, "no-store"))
        .add((header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"));
    let api = web::scope(API_ROOT)
        .configure(rest::routes)
        .configure(sso::routes)
        .route("/openapi.json", web::get().to(async || HttpResponse::Ok().json(openapi())))
        .route("/docs", web::get().to(async || pages::explorer("swagger-ui")))
        .default_service(web::to(async || {
            Reply::Err(Error::not_found("there is no such route; see /api/v1/docs").into())
        }));
    actix_web::App::new()
        .app_data(Data::new(app))
        .wrap(headers)
        .service(api)
        .configure(graphql::routes)
        .configure(install::routes)
        .route("/healthz", web::get().to(async || "ok\n"))
        .route("/readyz", web::get().to(readiness))
        .route("/metrics", web::get().to(metrics))
        .default_service(web::to(move |request: HttpRequest| {
            std::future::ready(pages::serve(&request, dashboard))
        }))
}
