//! The two addresses that a browser passes through for single sign-on.

use actix_web::cookie::SameSite;
use actix_web::http::header;
use actix_web::web::{self, Data, Query};
use actix_web::{HttpRequest, HttpResponse};
use drover_model::Error;

use super::{Reply, auth};
use crate::app::App;
use crate::service::sso;

const ATTEMPT_COOKIE: &str = "drover_sso";

pub fn routes(config: &mut web::ServiceConfig) {
    config.route(sso::START_PATH, web::get().to(start)).route(sso::CALLBACK_PATH, web::get().to(callback));
}

async fn start(app: Data<App>) -> Reply {
    let (url, attempt) = sso::start(&app).await?;
    let mut cookie = auth::cookie(&app, ATTEMPT_COOKIE, attempt, sso::ATTEMPT_S.into());
    // It must come back with the provider's redirect, which is from another site.
    cookie.set_same_site(SameSite::Lax);
    Ok(HttpResponse::SeeOther().insert_header((header::LOCATION, url)).cookie(cookie).finish())
}

async fn callback(app: Data<App>, request: HttpRequest) -> Reply {
    let callback = Query::<sso::Callback>::from_query(request.query_string())
        .map_err(|error| Error::invalid(error.to_string()))?
        .into_inner();
    let attempt = request.cookie(ATTEMPT_COOKIE).map(|cookie| cookie.value().to_owned()).unwrap_or_default();
    let origin = crate::caller::Origin {
        interface: drover_model::audit::Interface::Dashboard,
        ..auth::origin(&app, &request)
    };
    let app = App::clone(&app);
    // Spawned like every change, so that a browser that leaves cannot cut it short.
    let finishing = tokio::spawn({
        let app = app.clone();
        async move { sso::finish(&app, origin, &attempt, callback).await }
    });
    let mut session = finishing.await.map_err(|error| Error::internal(error.to_string()))??;
    let (spent, session) = (
        auth::cookie(&app, ATTEMPT_COOKIE, String::new(), 0),
        auth::session_cookie(&app, Some(&mut session)),
    );
    Ok(HttpResponse::SeeOther().insert_header((header::LOCATION, "/")).cookie(spent).cookie(session).finish())
}
