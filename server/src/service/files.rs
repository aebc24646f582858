//! Uploading a file, and downloading one that `get` has fetched.

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::access::Permission;
use drover_model::files::{CHUNK_BYTES, DownloadFile, File, FileChunk, GetFile, MAX_FILE_BYTES, UploadFile};
use drover_model::jobs::{ExecutionState, GET, PUT};
use drover_model::{Error, Operation, Result};
use drover_store::files::FileRecord;
use drover_store::jobs::Params;
use futures_util::{Stream, TryStreamExt};
use ring::digest;
use serde::Deserialize;
use serde_json::json;

use super::gate::{Feed, feed};
use super::output;
use crate::app::App;
use crate::caller::Caller;
use crate::stock::no_such_file;
use crate::{files, new_id, now};

/// Commands wait for no more than this to be written.
const CHUNKS_PER_COMMIT: usize = 4;

/// A digest shows in jobs and in the audit log, so knowing one gives no right to the file.
pub fn own(app: &App, caller: &Caller, digest: &str) -> Result<File> {
    let is_theirs = |record: &FileRecord| {
        record.uploaders.iter().any(|id| caller.is_user(id))
            || caller.rights.has_everywhere(Permission::ManageAccess)
    };
    app.directory()
        .stock
        .file(digest)
        .ok()
        .filter(is_theirs)
        .map(|record| record.file)
        .ok_or_else(|| no_such_file(digest))
}

pub fn require_own(app: &App, caller: &Caller, module: &str, params: &Option<Params>) -> Result<()> {
    let digest = params.as_ref().and_then(|params| params.get("digest")).filter(|_| module == PUT);
    digest.map(|digest| own(app, caller, digest)).transpose().map(drop)
}

fn require_uploader(caller: &Caller) -> Result<()> {
    if caller.rights.may_upload() {
        Ok(())
    } else {
        Err(Error::forbidden("files are for those who may run `put`, publish a module or save a queue"))
    }
}

pub fn too_large() -> Error {
    Error::too_large(format!("a file is at most {MAX_FILE_BYTES} bytes"))
}

async fn store_chunks(
    app: &App,
    id: &str,
    content: impl Stream<Item = Result<impl AsRef<[u8]>>>,
) -> Result<File> {
    let (mut content, mut hasher) = (std::pin::pin!(content), digest::Context::new(&digest::SHA256));
    let (mut buffer, mut size, mut position) = (Vec::new(), 0, 0);
    loop {
        let piece = content.try_next().await?;
        let bytes = piece.as_ref().map_or(&[][..], AsRef::as_ref);
        size += bytes.len() as u64;
        if size > MAX_FILE_BYTES {
            return Err(too_large());
        }
        hasher.update(bytes);
        buffer.extend_from_slice(bytes);
        if piece.is_none() || buffer.len() >= CHUNKS_PER_COMMIT * CHUNK_BYTES {
            let ready =
                if piece.is_none() { buffer.len() } else { buffer.len() - buffer.len() % CHUNK_BYTES };
            let chunks = buffer[..ready].chunks(CHUNK_BYTES).map(Vec::from).collect();
            buffer.drain(..ready);
            crate::storage::require_room(app.store.lacks_room())?;
            let mut transaction = app.store.begin().await?;
            transaction.put_chunks(id, position, chunks).await?;
            transaction.commit().await?;
            app.checkpoint_due.notify_one();
            position += (ready / CHUNK_BYTES) as i64;
        }
        if piece.is_none() {
            return Ok(File { digest: hex::encode(hasher.finish()), size, uploaded_at: now() });
        }
    }
}

/// Returns whether the chunks under `id` are now the file's. It may have had others already.
async fn register(app: &App, caller: &Caller, id: &str, file: &File) -> Result<bool> {
    let mut change = app.change_directory().await?;
    let caller = caller.refreshed(&change.before)?;
    require_uploader(&caller)?;
    let fresh = || FileRecord { file: file.clone(), id: id.into(), uploaders: Default::default() };
    let mut record = FileRecord {
        file: file.clone(),
        ..change.before.stock.file(&file.digest).unwrap_or_else(|_| fresh())
    };
    record.uploaders.insert(caller.identity()?.1.user_id.clone());
    change.transaction.put(&record).await?;
    change.commit(app, caller.entry(UploadFile::ROUTE.action).details(json!(file))).await?;
    Ok(record.id == id)
}

pub async fn receive(
    app: &App,
    caller: &Caller,
    content: impl Stream<Item = Result<impl AsRef<[u8]>>>,
) -> Result<File> {
    require_uploader(caller)?;
    let id = new_id();
    let stored = store_chunks(app, &id, content).await;
    // After a failure to register, they may be the file's all the same. If not, they are pruned in time.
    let is_kept = match &stored {
        Ok(file) => register(app, caller, &id, file).await?,
        Err(_) => false,
    };
    if !is_kept {
        let app = app.clone();
        tokio::spawn(async move { files::delete_chunks(&app, &*id..=&*id, &[]).await });
    }
    stored
}

pub async fn upload(app: App, caller: Caller, UploadFile { input }: UploadFile) -> Result<File> {
    let bytes = BASE64_STANDARD
        .decode(input.unwrap_or_default().base64)
        .map_err(|error| Error::invalid(format!("`base64` is not base64: {error}")));
    receive(&app, &caller, futures_util::stream::iter([bytes])).await
}

pub async fn get(app: App, caller: Caller, GetFile { digest }: GetFile) -> Result<File> {
    require_uploader(&caller)?;
    own(&app, &caller, &digest)
}

/// What `get` prints.
#[derive(Deserialize)]
struct Fetched {
    digest: String,
    size: u64,
}

pub async fn download(app: App, caller: Caller, operation: DownloadFile) -> Result<Feed<FileChunk>> {
    let job = super::job_views::find(&app, &caller, &operation.id).await?;
    let mut execution = output::readable(&app, &caller, &job, Some(&operation.host)).await?.swap_remove(0);
    if job.record.spec.module != GET || execution.state != ExecutionState::Succeeded {
        return Err(Error::conflict("only a `get` that has succeeded has a file"));
    }
    // A file is more than output: it is for those who could have fetched it.
    if !super::jobs::covers(&app, &caller, Permission::Run, &job, std::slice::from_ref(&execution))
        && !caller.is_whole(&job.record.owner)
    {
        return Err(Error::forbidden("you may not run this `get` there"));
    }
    app.store.read().await?.fill_output(vec![&mut execution]).await?;
    let Fetched { digest, size } = serde_json::from_slice(&execution.output[0])
        .map_err(|_| Error::conflict("the host did not say what it had sent"))?;
    let (id, last) = (execution.id(), (size / CHUNK_BYTES as u64) as i64);
    files::chunk(&app, &id, last).await?;
    let details = json!({"path": job.params.get("path"), "digest": digest, "size": size});
    app.record(caller.did(&operation).job(&job.record.id).host(&execution.host).details(details)).await?;
    Ok(feed(|out| async move {
        let mut hasher = digest::Context::new(&digest::SHA256);
        for position in 0..=last {
            let data = files::chunk(&app, &id, position).await?;
            hasher.update(&data);
            if position == last && hex::encode(hasher.clone().finish()) != digest {
                return Err(Error::internal("the stored file does not match its checksum"));
            }
            let _ = out.send(Ok(FileChunk { base64: BASE64_STANDARD.encode(data) })).await;
        }
        Ok(())
    }))
}
