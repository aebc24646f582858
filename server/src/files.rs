//! Stored files: their way to and from hosts, and their end.

use std::collections::HashSet;

use drover_model::files::{CHUNK_BYTES, MAX_FILE_BYTES, REFUSED};
use drover_model::jobs::GET;
use drover_model::{Error, ErrorKind, Result, Timestamp};
use drover_schema::{Chunk, ChunkRequest};
use drover_store::executions::{ExecutionFilter, ExecutionRow};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::app::App;
use crate::caller::Caller;
use crate::keys::sha256;
use crate::stock::ticket;

/// Unless a module, a release, a cron, a saved queue or open work still needs it.
pub const KEPT_S: u32 = 7 * 24 * 3600;

pub async fn chunk(app: &App, file_id: &str, position: i64) -> Result<Vec<u8>> {
    let chunk = app.store.read().await?.chunk(file_id, position).await?;
    chunk.ok_or_else(|| Error::not_found("the file is no longer kept"))
}

/// A stored file's chunks, in order.
pub fn chunks(app: &App, digest: &str) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
    let (app, record) = (app.clone(), app.directory().stock.file(digest)?);
    let positions = stream::iter(0..record.file.size.div_ceil(CHUNK_BYTES as u64) as i64);
    Ok(positions.then(move |position| {
        let (app, id) = (app.clone(), record.id.clone());
        async move { chunk(&app, &id, position).await }
    }))
}

/// For a package, which is small.
pub async fn whole(app: &App, digest: &str) -> Result<Vec<u8>> {
    let bytes: Vec<u8> = chunks(app, digest)?.try_concat().await?;
    if sha256(&bytes) == digest {
        Ok(bytes)
    } else {
        Err(Error::internal("the stored file does not match its checksum"))
    }
}

/// As a host is told of it. It tries again unless it is refused.
pub fn explain(error: Error) -> String {
    if error.kind == ErrorKind::Unavailable { error.message } else { format!("{REFUSED}{error}") }
}

pub async fn read_for(
    app: &App,
    host_id: &str,
    ChunkRequest { blob, position }: ChunkRequest,
) -> Result<Chunk> {
    // Hashed, so that the time of the comparison tells nothing.
    if sha256(&blob.ticket) != sha256(ticket(&app.keys, &blob.digest, host_id)) {
        return Err(Error::forbidden("this host was not given that file"));
    }
    let id = app.directory().stock.file(&blob.digest)?.id;
    Ok(Chunk { position, data: chunk(app, &id, position).await?, id: None })
}

pub async fn write_for(app: &App, host_id: &str, Chunk { position, data, id }: Chunk) -> Result<String> {
    let (id, unasked) = (id.unwrap_or_default(), || Error::forbidden("no open `get` waits for this file"));
    let (job_id, at) = ExecutionRow::parse_id(&id).ok_or_else(unasked)?;
    let mut reader = app.store.read().await?;
    let only = ExecutionFilter { from_position: Some(at), limit: Some(1), ..Default::default() };
    let is_waiting = |row: &ExecutionRow| {
        row.id() == id && row.host_id == host_id && !row.state.is_final() && row.status.sent_ms.is_some()
    };
    let is_asked = reader.executions(job_id, only).await?.iter().any(is_waiting)
        && reader.job(job_id).await?.is_some_and(|job| job.record.spec.module == GET);
    drop(reader);
    if !is_asked || data.len() > CHUNK_BYTES || position as u64 > MAX_FILE_BYTES / CHUNK_BYTES as u64 {
        return Err(unasked());
    }
    crate::storage::require_room(app.store.lacks_room())?;
    let mut transaction = app.store.begin().await?;
    transaction.put_chunks(&id, position, vec![data]).await?;
    transaction.commit().await?;
    app.checkpoint_due.notify_one();
    Ok(String::new())
}

/// In small transactions, so that commands do not wait for it.
pub async fn delete_chunks(app: &App, ids: std::ops::RangeInclusive<&str>, kept: &[String]) -> Result<()> {
    loop {
        let mut transaction = app.store.begin().await?;
        if transaction.prune_chunks(ids.clone(), kept).await? == 0 {
            return Ok(());
        }
        transaction.commit().await?;
    }
}

/// `ids_below` is above every id made before `cutoff`.
pub async fn prune(app: &App, cutoff: Timestamp, ids_below: &str) -> Result<()> {
    let mut reader = app.store.read().await?;
    let (jobs, queues) = (reader.open_jobs().await?, reader.open_queues().await?);
    drop(reader);
    let directory = app.directory();
    let mut stale: Vec<_> =
        directory.stock.files.all().filter(|record| record.file.uploaded_at < cutoff).collect();
    let packages = directory.stock.modules.values().flat_map(|module| module.versions.values());
    let releases = directory.stock.shelf.releases.iter().map(|release| &release.digest);
    let published: HashSet<&String> = packages.map(|version| &version.digest).chain(releases).collect();
    stale.retain(|record| !published.contains(&record.file.digest));
    if !stale.is_empty() {
        let mut users: Vec<_> = jobs
            .iter()
            .map(|job| json!(job.params))
            .chain(queues.iter().map(|queue| json!(queue.spec)))
            .collect();
        users.extend(app.crons.read().by_id.values().map(|cron| json!(cron.record.spec)));
        users.extend(app.definitions.latest.read().values().map(|definition| json!(definition.spec)));
        let users = json!(users).to_string();
        stale.retain(|record| !users.contains(&record.file.digest));
    }
    if !stale.is_empty() {
        let mut change = app.change_directory().await?;
        // Whatever has changed meanwhile may need one of them.
        if change.before.version != directory.version {
            return Ok(());
        }
        for record in &stale {
            change.transaction.delete(record).await?;
        }
        let digests: Vec<_> = stale.iter().map(|record| &record.file.digest).collect();
        change.commit(app, Caller::system().entry("file.prune").details(json!({"digests": digests}))).await?;
    }
    let mut kept: Vec<String> = app.directory().stock.files.all().map(|record| record.id).collect();
    for job in jobs.iter().filter(|job| job.record.spec.module == GET) {
        kept.extend((0..job.status.counts.total()).map(|position| format!("{}.{position}", job.record.id)));
    }
    delete_chunks(app, ""..=ids_below, &kept).await
}
