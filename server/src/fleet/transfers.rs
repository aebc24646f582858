//! A host's files, on their way to or from the database. No result or heartbeat waits for them.

use std::sync::Arc;

use drover_link::Call;
use drover_schema::methods::{Method, ReadFile, WriteFile};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::app::App;
use crate::files;

const AT_ONCE: usize = 32;

pub struct Transfers {
    pub host_id: String,
    turns: Arc<Semaphore>,
}

impl Transfers {
    pub fn new(host_id: String) -> Self {
        Self { host_id, turns: Semaphore::new(AT_ONCE).into() }
    }

    pub fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.turns.clone().try_acquire_owned().ok()
    }

    pub fn take(&self, app: &App, call: Call) {
        match self.turn() {
            Some(turn) => _ = tokio::spawn(move_chunk(app.clone(), self.host_id.clone(), call, turn)),
            None => call.fail("too many chunks at once"),
        }
    }
}

async fn move_chunk(
    app: App,
    host_id: String,
    mut call: Call,
    _turn: OwnedSemaphorePermit,
) -> anyhow::Result<()> {
    // Or a file that has just been uploaded elsewhere would be refused for good.
    if let Err(error) = app.confirm().await {
        call.fail(&files::explain(error));
    } else if call.method() == ReadFile::NAME {
        let request = call.argument::<ReadFile>()?;
        call.answer::<ReadFile>(files::read_for(&app, &host_id, request).await.map_err(files::explain));
    } else {
        let chunk = call.argument::<WriteFile>()?;
        call.answer::<WriteFile>(files::write_for(&app, &host_id, chunk).await.map_err(files::explain));
    }
    Ok(())
}
