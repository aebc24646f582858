//! What a new host downloads. It has no API token, and a build is found only by its checksum.

use std::fs::File;
use std::io::Read;

use actix_web::HttpResponse;
use actix_web::web::{self, Bytes, Data};
use drover_model::Error;
use drover_model::files::CHUNK_BYTES;
use drover_model::releases::Component;
use futures_util::{TryStreamExt, stream};

use super::{Failure, Reply};
use crate::app::App;
use crate::{files, installer};

pub fn routes(config: &mut web::ServiceConfig) {
    config
        .route("/install/install.sh", web::get().to(async || installer::SH.as_str()))
        .route("/install/install.ps1", web::get().to(async || installer::POWERSHELL))
        .route("/install/agent/{digest}", web::get().to(agent));
}

async fn agent(app: Data<App>, digest: web::Path<String>) -> Reply {
    let mut response = HttpResponse::Ok();
    response.content_type("application/octet-stream");
    if app.directory().stock.shelf.usable(Component::Agent).any(|release| release.digest == *digest) {
        return Ok(response.streaming(files::chunks(&app, &digest)?.map_ok(Bytes::from).map_err(Failure)));
    }
    let found = installer::bundled(&app).await?.into_iter().find(|build| build.digest == *digest);
    let file = found
        .and_then(|build| File::open(build.path).ok())
        .ok_or_else(|| Error::not_found("this scheduler has no such agent build"))?;
    let read = |file: File| {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        (&file)
            .take(CHUNK_BYTES as u64)
            .read_to_end(&mut chunk)
            .map(|count| (count > 0).then(|| (Bytes::from(chunk), file)))
    };
    Ok(response.streaming(stream::try_unfold(file, move |file| async move {
        tokio::task::spawn_blocking(move || read(file)).await?
    })))
}
