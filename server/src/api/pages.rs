//! The files that browsers load: the dashboard and the API explorers.

use actix_web::http::{Method, header};
use actix_web::{HttpRequest, HttpResponse};
use drover_model::Error;

use super::Reply;

pub const NO_DASHBOARD: &str = "This build of Drover has no dashboard, because Rust's wasm target was missing. The API and the CLI work. \
    To get it, run `rustup target add wasm32-unknown-unknown` and install Drover again.";

const DASHBOARD_POLICY: &str = "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";
const EXPLORER_POLICY: &str = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; font-src data:; base-uri 'none'; frame-ancestors 'none'";

/// A file that is built into the binary.
pub struct Asset {
    pub path: &'static str,
    pub bytes: &'static [u8],
    pub is_gzipped: bool,
}

macro_rules! explorer_assets {
    ($($name:literal $suffix:literal),*) => {
        &[$(Asset {
            path: concat!("/explorer/", $name),
            bytes: include_bytes!(concat!("../../assets/", $name, $suffix)),
            is_gzipped: !$suffix.is_empty(),
        }),*]
    };
}

const EXPLORERS: &[Asset] = explorer_assets!["graphiql.js" ".gz", "graphiql.css" ".gz", "swagger-ui.js" ".gz", "swagger-ui.css" ".gz", "start.js" ""];

pub fn explorer(tool: &str) -> HttpResponse {
    let page = include_str!("../../assets/explorer.html").replace("{tool}", tool);
    HttpResponse::Ok()
        .content_type("text/html; charset=utf-8")
        .insert_header((header::CONTENT_SECURITY_POLICY, EXPLORER_POLICY))
        .body(page)
}

pub fn serve(request: &HttpRequest, dashboard: &'static [Asset]) -> Reply {
    let path = request.path();
    // Any other path is one of the dashboard's own pages.
    let is_page =
        !["/assets/", "/explorer/", "/api/", "/favicon"].iter().any(|folder| path.starts_with(folder));
    let wanted = if is_page { "/index.html" } else { path };
    let asset = dashboard.iter().chain(EXPLORERS).find(|asset| asset.path == wanted);
    let Some(asset) = asset.filter(|_| [Method::GET, Method::HEAD].contains(request.method())) else {
        return if is_page && dashboard.is_empty() {
            Ok(HttpResponse::Ok().content_type("text/plain; charset=utf-8").body(format!("{NO_DASHBOARD}\n")))
        } else {
            Err(Error::not_found("there is nothing here").into())
        };
    };
    let content_type = match asset.path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("wasm") => "application/wasm",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let mut response = HttpResponse::Ok();
    response.content_type(content_type).insert_header((header::CONTENT_SECURITY_POLICY, DASHBOARD_POLICY));
    if asset.is_gzipped {
        response.insert_header(header::ContentEncoding::Gzip);
    }
    if path.starts_with("/assets/") {
        // Their paths hold a digest of the build.
        response.insert_header((header::CACHE_CONTROL, "public, max-age=31536000, immutable"));
    }
    Ok(response.body(asset.bytes))
}
