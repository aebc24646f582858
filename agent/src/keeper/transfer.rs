//! Files to and from the scheduler, a few chunks at a time so that nothing else on the link waits long.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use drover_link::{Link, LinkError};
use drover_model::files::{CHUNK_BYTES, MAX_FILE_BYTES, REFUSED};
use drover_runner::Channel;
use drover_schema::methods::{Method, ReadFile, WriteFile};
use drover_schema::{Blob, Chunk, ChunkRequest};
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use ring::digest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

use crate::file_helper::SEND;

/// For all of a host's transfers together.
const CHUNKS_IN_FLIGHT: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// The way to the scheduler, over whichever link there is.
#[derive(Clone)]
pub struct Uplink {
    pub link: watch::Sender<Option<Link>>,
    in_flight: Arc<Semaphore>,
}

/// Says now and then how far a transfer has got.
struct Meter<F> {
    tell: F,
    bytes: u64,
    told_at: Instant,
}

impl<F: Fn(String)> Meter<F> {
    fn new(tell: F) -> Self {
        Self { tell, bytes: 0, told_at: Instant::now() }
    }

    fn add(&mut self, bytes: usize, total: Option<i64>) {
        self.bytes += bytes as u64;
        if self.told_at.elapsed() >= PROGRESS_INTERVAL {
            self.told_at = Instant::now();
            (self.tell)(format!(
                "{} MiB{}\n",
                self.bytes >> 20,
                total.map(|total| format!(" of {}", total >> 20)).unwrap_or_default()
            ));
        }
    }
}

impl Uplink {
    pub fn new() -> Self {
        Self { link: watch::Sender::new(None), in_flight: Semaphore::new(CHUNKS_IN_FLIGHT).into() }
    }

    /// Sits out any outage. It runs by itself, so a transfer that is held up keeps no other waiting.
    fn call<M: Method>(
        &self,
        argument: M::Argument,
    ) -> impl Future<Output = anyhow::Result<M::Reply>> + use<M>
    where
        M::Argument: Sync,
    {
        let (Self { link, in_flight }, mut task) = (self.clone(), tokio::task::JoinSet::new());
        task.spawn(async move {
            let _turn = in_flight.acquire().await?;
            loop {
                let current = link.subscribe().wait_for(Option::is_some).await?.clone().expect("waited for");
                match current.call::<M>(&argument).await {
                    Ok(reply) => return Ok(reply),
                    Err(LinkError::Remote(why)) if why.starts_with(REFUSED) => bail!("the scheduler {why}"),
                    Err(_) => sleep(RETRY_PAUSE).await,
                }
            }
        });
        async move { task.join_next().await.expect("just spawned")? }
    }

    pub fn fetch(&self, blob: &Blob) -> impl Stream<Item = anyhow::Result<Vec<u8>>> {
        let positions = stream::iter(0..(blob.size as u64).div_ceil(CHUNK_BYTES as u64) as i64);
        let chunks =
            positions.map(|position| self.call::<ReadFile>(ChunkRequest { blob: blob.clone(), position }));
        chunks.buffered(CHUNKS_IN_FLIGHT).map_ok(|chunk| chunk.data)
    }

    /// Feeds the helper of `put`, if it asks. Should it hang up, its exit says why.
    pub async fn feed(&self, blob: &Blob, mut helper: Channel, tell: impl Fn(String)) -> anyhow::Result<()> {
        let (mut chunks, mut meter) = (std::pin::pin!(self.fetch(blob)), Meter::new(tell));
        if helper.replies().await?.read_u8().await.ok() == Some(SEND) {
            while let Some(data) = chunks.try_next().await?
                && helper.calls().await?.write_all(&data).await.is_ok()
            {
                meter.add(data.len(), Some(blob.size));
            }
        }
        Ok(())
    }

    /// Sends all that the helper of `get` writes. Returns its digest and size.
    pub async fn upload(
        &self,
        id: &str,
        mut helper: Channel,
        tell: impl Fn(String),
    ) -> anyhow::Result<(String, u64)> {
        let (mut content, mut meter, mut sent) =
            (digest::Context::new(&digest::SHA256), Meter::new(tell), FuturesUnordered::new());
        let mut position = 0;
        loop {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            helper.replies().await?.take(CHUNK_BYTES as u64).read_to_end(&mut data).await?;
            content.update(&data);
            meter.add(data.len(), None);
            ensure!(meter.bytes <= MAX_FILE_BYTES, "the file is over {MAX_FILE_BYTES} bytes");
            let digest = (data.len() < CHUNK_BYTES).then(|| hex::encode(content.clone().finish()));
            if sent.len() >= CHUNKS_IN_FLIGHT {
                sent.try_next().await?;
            }
            sent.push(self.call::<WriteFile>(Chunk { position, data, id: Some(id.into()) }));
            if let Some(digest) = digest {
                return sent.try_collect::<Vec<_>>().await.map(|_| (digest, meter.bytes));
            }
            position += 1;
        }
    }
}
