//! A backup over the API.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::access::Permission;
use drover_model::files::{CHUNK_BYTES, FileChunk};
use drover_model::releases::DownloadBackup;
use drover_model::{Error, Result};
use tokio::sync::Semaphore;

use super::gate::{Feed, feed};
use crate::app::App;
use crate::caller::Caller;

/// Each takes as much disk as the database.
static AT_ONCE: Semaphore = Semaphore::const_new(1);

/// It holds all that anyone may read, so it is for those who could grant themselves that.
pub async fn download(app: App, caller: Caller, operation: DownloadBackup) -> Result<Feed<FileChunk>> {
    caller.require(Permission::ManageAccess)?;
    let turn =
        AT_ONCE.try_acquire().map_err(|_| Error::conflict("this scheduler is already taking a backup"))?;
    app.record(caller.did(&operation)).await?;
    let failed = |error: anyhow::Error| Error::internal(format!("the backup failed: {error:#}"));
    // On its own, so that a caller who hangs up leaves no half copy behind.
    let taking = tokio::spawn(async move {
        (crate::backup::take(&app.store, &app.options.storage.folder().join("backup.tmp")).await, turn)
    });
    let (backup, turn) = taking.await.map_err(|error| failed(error.into()))?;
    let mut backup = backup.map_err(failed)?;
    Ok(feed(|out| async move {
        let pass_on = move || loop {
            let (_turn, mut chunk) = (&turn, Vec::with_capacity(CHUNK_BYTES));
            let count = (&mut backup).take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
            if count == 0
                || out.blocking_send(Ok(FileChunk { base64: BASE64_STANDARD.encode(chunk) })).is_err()
            {
                return anyhow::Ok(());
            }
        };
        tokio::task::spawn_blocking(pass_on).await.map_err(|error| failed(error.into()))?.map_err(failed)
    }))
}
