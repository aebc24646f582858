//! An execution's bytes. While it runs they are read from its host, so the scheduler holds none of them.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::jobs::{ExecutionState, FollowOutput, GetOutput, Output, OutputChunk, Stream};
use drover_model::system::EventKind;
use drover_model::{Error, Result};
use drover_schema::methods::ReadOutput;
use drover_schema::{OutputRequest, OutputSlice, slice_output};
use drover_store::executions::{ExecutionFilter, ExecutionRow};
use drover_store::jobs::JobRow;
use serde_json::json;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc::Sender;
use tokio::time::{sleep, timeout};

use super::gate::{Feed, feed};
use super::job_views;
use crate::app::App;
use crate::caller::Caller;
use crate::code_page::Decoder;

/// A head and a tail together, which is all that is ever kept.
const READ_BYTES: usize = drover_model::host_config::MAX_OUTPUT_LIMIT_BYTES as usize;
const HOST_TIME: Duration = Duration::from_secs(5);
/// Between looks at a job, so that a flood of output costs a viewer a bounded rate.
const FOLLOW_PAUSE: Duration = Duration::from_millis(20);

/// The executions whose output the caller may read, on one host or all.
pub async fn readable(
    app: &App,
    caller: &Caller,
    job: &JobRow,
    host: Option<&str>,
) -> Result<Vec<ExecutionRow>> {
    let ids = app.fleet.read().visible_ids(&caller.rights, host);
    let mut rows = app
        .store
        .read()
        .await?
        .executions(&job.record.id, ExecutionFilter { host_ids: ids.as_deref(), ..Default::default() })
        .await?;
    if rows.is_empty() {
        return Err(Error::not_found("the job has no such host"));
    }
    rows.retain(|row| job_views::may_read(app, caller, job, row));
    if rows.is_empty() {
        Err(Error::forbidden(format!("you may not read the output of `{}` there", job.record.spec.module)))
    } else {
        Ok(rows)
    }
}

/// What is kept of a stream from `offset` on: one slice, or two with a gap between them.
/// An ended execution must have its output filled. `None` if its host cannot say.
async fn slices(app: &App, row: &ExecutionRow, stream: Stream, mut offset: u64) -> Option<Vec<OutputSlice>> {
    let mut slices = Vec::new();
    while row.state != ExecutionState::Pending && slices.len() < 2 {
        let slice = if row.state.is_final() {
            let sizes = row.status.streams[stream as usize];
            let (head, tail) = row.output[stream as usize].split_at_checked(sizes.head as usize)?;
            slice_output(head, tail, sizes.total as i64, offset as i64, READ_BYTES)
        } else {
            let request = OutputRequest {
                id: row.id(),
                stderr: stream == Stream::Stderr,
                offset: offset as i64,
                limit: READ_BYTES as i32,
            };
            let slice = timeout(HOST_TIME, app.fleet.link(&row.host_id)?.call::<ReadOutput>(&request))
                .await
                .ok()?
                .ok()?;
            Some(slice).filter(|slice| (request.offset..i64::MAX / 2).contains(&slice.offset))?
        };
        offset = slice.offset as u64 + slice.data.len() as u64;
        let is_last = slice.data.is_empty() || offset as i64 >= slice.total;
        slices.extend(Some(slice).filter(|slice| !slice.data.is_empty()));
        if is_last {
            break;
        }
    }
    Some(slices)
}

pub async fn get(app: App, caller: Caller, operation: GetOutput) -> Result<Output> {
    let GetOutput { id, host, stream } = &operation;
    let job = job_views::find(&app, &caller, id).await?;
    // Twice, since an execution may end between the look at it and the question to its host.
    for _ in 0..2 {
        let mut row = readable(&app, &caller, &job, Some(host)).await?.remove(0);
        app.store.read().await?.fill_output(vec![&mut row]).await?;
        let Some(slices) = slices(&app, &row, *stream, 0).await else { continue };
        let bytes: Vec<u8> = slices.iter().flat_map(|slice| &slice.data).copied().collect();
        let dropped_bytes =
            slices.last().map_or(0, |last| last.offset as u64 + last.data.len() as u64 - bytes.len() as u64);
        app.record(
            caller
                .did(&operation)
                .job(id)
                .host(&row.host)
                .details(json!({"stream": stream, "bytes": bytes.len()})),
        )
        .await?;
        let dropped_at = slices.first().filter(|_| dropped_bytes > 0).map(|head| head.data.len() as u64);
        return Ok(Output { base64: BASE64_STANDARD.encode(bytes), dropped_bytes, dropped_at });
    }
    Err(Error::conflict("the host does not answer; its output will come with its result"))
}

pub async fn follow(
    app: App,
    caller: Caller,
    FollowOutput { id, host }: FollowOutput,
) -> Result<Feed<OutputChunk>> {
    let job = job_views::find(&app, &caller, &id).await?;
    readable(&app, &caller, &job, host.as_deref()).await?;
    job_views::record_reading(&app, &caller, &job).await?;
    Ok(feed(|out| {
        let (readable, open, as_of, offsets, consoles) = Default::default();
        Following { app, caller, job, host, readable, open, as_of, offsets, consoles, out }.run()
    }))
}

struct Following {
    app: App,
    caller: Caller,
    job: JobRow,
    host: Option<String>,
    /// The ids of the hosts that are followed, and of those among them that have not ended.
    readable: BTreeSet<String>,
    open: BTreeSet<String>,
    /// The versions of the directory and the fleet that `readable` is right for.
    as_of: Option<(i64, u64)>,
    /// By position and stream.
    offsets: HashMap<(u32, Stream), u64>,
    /// For streams in a code page: how many more bytes their text has had than they.
    consoles: HashMap<(u32, Stream), (Decoder, i64)>,
    out: Sender<Result<OutputChunk>>,
}

impl Following {
    async fn run(mut self) -> Result<()> {
        let mut notices = self.app.events.subscribe();
        // The hosts that have news. `None` is all.
        let mut changed: Option<BTreeSet<String>> = None;
        loop {
            for row in self.rows(changed.as_ref()).await? {
                if row.state.is_final() {
                    self.open.remove(&row.host_id);
                } else if changed.as_ref().is_some_and(|ids| !ids.contains(&row.host_id)) {
                    continue;
                }
                self.send_news(row).await?;
            }
            if self.open.is_empty() {
                let _ = self.out.send(Ok(OutputChunk { ended: true, ..OutputChunk::default() })).await;
                return Ok(());
            }
            sleep(FOLLOW_PAUSE).await;
            changed = Some(BTreeSet::new());
            while changed.as_ref().is_some_and(BTreeSet::is_empty) || !notices.is_empty() {
                match notices.recv().await {
                    Ok(batch) if batch.iter().all(|notice| notice.event.kind != EventKind::Resync) => {
                        let ours = batch
                            .iter()
                            .filter(|notice| notice.event.job_id.as_ref() == Some(&self.job.record.id));
                        changed.iter_mut().for_each(|ids| {
                            ids.extend(ours.clone().flat_map(|notice| notice.host_ids.iter().cloned()))
                        });
                    }
                    Ok(_) | Err(RecvError::Lagged(_)) => changed = None,
                    Err(RecvError::Closed) => return Ok(()),
                }
            }
        }
    }

    /// Only those of the hosts that have news, unless there may be a change in what the caller can read.
    async fn rows(&mut self, changed: Option<&BTreeSet<String>>) -> Result<Vec<ExecutionRow>> {
        let directory = self.app.directory();
        self.caller = self.caller.refreshed(&directory)?;
        let Self { app, caller, job, .. } = &*self;
        let as_of = Some((directory.version, app.fleet.read().generation));
        let Some(changed) = changed.filter(|_| self.as_of == as_of) else {
            let rows = readable(app, caller, job, self.host.as_deref()).await?;
            (self.open, self.as_of) = (rows.iter().map(|row| row.host_id.clone()).collect(), as_of);
            self.readable.clone_from(&self.open);
            return Ok(rows);
        };
        let ids: Vec<String> = changed.intersection(&self.readable).cloned().collect();
        let filter = ExecutionFilter { host_ids: Some(&ids), ..Default::default() };
        Ok(app.store.read().await?.executions(&job.record.id, filter).await?)
    }

    async fn send_news(&mut self, mut row: ExecutionRow) -> Result<()> {
        let position = row.position;
        if row.state.is_final() {
            let is_sent = |stream: &Stream| {
                self.offsets.get(&(position, *stream)).copied().unwrap_or_default()
                    >= row.status.streams[*stream as usize].total
            };
            if Stream::ALL.iter().all(is_sent) {
                return Ok(());
            }
            self.app.store.read().await?.fill_output(vec![&mut row]).await?;
        }
        for stream in Stream::ALL.iter().copied() {
            let offset = self.offsets.entry((position, stream)).or_default();
            for OutputSlice { offset: mut at, mut data, .. } in
                slices(&self.app, &row, stream, *offset).await.unwrap_or_default()
            {
                *offset = at as u64 + data.len() as u64;
                if let Some(code_page) = row.status.code_page {
                    let (decoder, growth) = self
                        .consoles
                        .entry((position, stream))
                        .or_insert_with(|| (Decoder::new(code_page), 0));
                    let text = decoder.push(&data, false);
                    at += *growth;
                    *growth += text.len() as i64 - data.len() as i64;
                    data = text.into();
                }
                let chunk = OutputChunk {
                    host: row.host.clone(),
                    stream,
                    offset: at as u64,
                    base64: BASE64_STANDARD.encode(data),
                    ended: false,
                };
                let _ = self.out.send(Ok(chunk)).await;
            }
        }
        Ok(())
    }
}
