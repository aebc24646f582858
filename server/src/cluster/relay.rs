//! An agent whose link is to a scheduler that does not lead. Its calls pass through to the leader, but for
//! the heavy ones: its files and large output go straight to the database, and its Processors run here.

use std::time::{Duration, Instant};

use drover_link::{Call, Calls, Link, Trunk};
use drover_runner::Part;
use drover_schema::methods::{
    Beat, DataTransport, Enrol, Method, Process, ReadFile, ReportProgress, SayHello, TransportStored,
    WriteFile,
};
use drover_schema::{Captured, ChunkRequest, Opening, Reinstruct, StoredResult, StoredStream, Verdict};
use tokio::sync::OwnedSemaphorePermit;

use crate::app::App;
use crate::engine::MAX_VARIABLE_BYTES;
use crate::fleet::{Transfers, Visitor};
use crate::keys::sha256;
use crate::workshop::missing_runtime;

/// Less output than this is stored with its result, in the leader's one commit for many.
const STORED_FROM_BYTES: usize = MAX_VARIABLE_BYTES;
/// Past any of these an agent waits, so that none can flood the link that all share. A keeper stays well under them.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
const MAX_UNANSWERED: usize = 28;
const MAX_NOTICES_PER_SECOND: usize = 200;

pub async fn serve(
    app: &App,
    trunk: &Trunk,
    visitor: &Visitor,
    mut first: Call,
    mut calls: Calls,
) -> anyhow::Result<()> {
    let opening =
        Opening { channel: 0, address: visitor.origin.address.clone(), public_key: visitor.key.clone() };
    let (leader, mut from_leader) = trunk.open(opening);
    if first.method() == Enrol::NAME {
        let enrolled = leader.call::<Enrol>(&first.argument::<Enrol>()?).await?;
        first.reply::<Enrol>(&enrolled);
        return Ok(());
    }
    // Work may come before the welcome.
    let mut welcoming = std::pin::pin!(leader.call::<SayHello>(&first.argument::<SayHello>()?));
    let welcome = loop {
        tokio::select! {
            welcome = &mut welcoming => break welcome?,
            Ok(call) = from_leader.next() => take_from_leader(app, &visitor.link, call),
        }
    };
    first.reply::<SayHello>(&welcome);
    let Some(host_id) = welcome.host_id else { return Ok(()) };
    let (transfers, _counted) = (Transfers::new(host_id), app.cluster.count_agent());
    let (mut second, mut notices) = (Instant::now(), 0);
    loop {
        let from_agent = async {
            loop {
                if second.elapsed().as_secs() > 0 {
                    (second, notices) = (Instant::now(), 0);
                }
                let is_over = notices > MAX_NOTICES_PER_SECOND || leader.unanswered() >= MAX_UNANSWERED;
                if !is_over && trunk.link().unsent_bytes() <= MAX_BACKLOG_BYTES {
                    break calls
                        .next()
                        .await
                        .inspect(|call| notices += usize::from(call.method() == ReportProgress::NAME));
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            call = from_agent => take_from_agent(app, &transfers, &leader, call.inspect_err(|why| leader.close(&why.to_string()))?),
            call = from_leader.next() => take_from_leader(app, &visitor.link, call?),
        }
    }
}

fn take_from_leader(app: &App, agent: &Link, call: Call) {
    match call.method() {
        Process::NAME => _ = tokio::spawn(process(app.clone(), call)),
        _ => agent.relay(call),
    }
}

fn take_from_agent(app: &App, transfers: &Transfers, leader: &Link, call: Call) {
    let has_database = || app.cluster.sight.borrow().failure.is_none();
    match call.method() {
        DataTransport::NAME => match (call.bytes() > STORED_FROM_BYTES && has_database())
            .then(|| transfers.turn())
            .flatten()
        {
            Some(turn) => {
                _ = tokio::spawn(deliver(app.clone(), transfers.host_id.clone(), leader.clone(), call, turn))
            }
            None => leader.relay(call),
        },
        ReadFile::NAME if has_database() && knows_file(app, &call) => transfers.take(app, call),
        WriteFile::NAME if has_database() => transfers.take(app, call),
        ReadFile::NAME | WriteFile::NAME | ReportProgress::NAME | Beat::NAME => leader.relay(call),
        _ => call.refuse_unknown(),
    }
}

/// What this scheduler has read of the database may be older than the upload.
fn knows_file(app: &App, call: &Call) -> bool {
    let request = call.field::<ChunkRequest>(1).ok().flatten();
    request.is_some_and(|request| app.directory().stock.file(&request.blob.digest).is_ok())
}

async fn deliver(app: App, host_id: String, leader: Link, mut call: Call, _turn: OwnedSemaphorePermit) {
    let Ok(mut result) = call.argument::<DataTransport>() else { return };
    let committed = match store_output(&app, &host_id, &result).await {
        Some(streams) => {
            // A later step of a queue may be given a short stdout.
            result.stdout.take_if(|stdout| stdout.head.len() + stdout.tail.len() > MAX_VARIABLE_BYTES);
            result.stderr = None;
            leader.call::<TransportStored>(&StoredResult { result, streams }).await
        }
        None => leader.call::<DataTransport>(&result).await,
    };
    call.answer::<DataTransport>(committed);
}

/// `None` if the result must go to the leader whole.
async fn store_output(app: &App, host_id: &str, result: &Reinstruct) -> Option<Vec<StoredStream>> {
    let (instruct, directory) = (result.ins.as_ref()?, app.directory());
    if let Some(version) = &instruct.module_version {
        directory
            .stock
            .version(instruct.instruct.as_ref()?, Some(version))
            .filter(|version| !version.manifest.has_processor())?;
    }
    let mut streams = Vec::new();
    let output = [result.stdout.as_ref()?, result.stderr.as_ref()?].map(|Captured { head, tail, total }| {
        let bytes = [&head[..], tail].concat();
        streams.push(StoredStream {
            head: head.len() as i64,
            tail: tail.len() as i64,
            total: *total,
            sha256: sha256(&bytes),
        });
        bytes
    });
    app.store.put_output(result.execution_id(), host_id, output).await.ok()?.then_some(streams)
}

/// What fails here, the leader does itself.
async fn process(app: App, mut call: Call) {
    let Ok(shown) = call.argument::<Process>() else { return };
    let (instruct, directory) = (shown.ins.clone().unwrap_or_default(), app.directory());
    let version =
        directory.stock.version(&instruct.instruct.unwrap_or_default(), instruct.module_version.as_ref());
    let Some(version) = version.filter(|version| missing_runtime(version).is_none()) else {
        return call.fail("this scheduler cannot run that Processor");
    };
    let answer = app.workshop.call(&app, version, Part::Processor(&shown)).await;
    call.answer::<Process>(
        answer.map(|answer| Verdict { has_failed: answer.is_err(), text: answer.unwrap_or_else(|why| why) }),
    );
}
