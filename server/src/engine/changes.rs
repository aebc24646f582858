//! What one turn has decided: stored in one transaction, and acted on only after that.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use drover_link::{Call, Link};
use drover_model::Error;
use drover_model::jobs::PING;
use drover_schema::Instruct;
use drover_schema::methods::{DataTransport, InvokeAsync, InvokeSync};
use drover_store::Result;
use drover_store::deliveries::DeliveryRow;
use drover_store::executions::ExecutionRow;
use drover_store::jobs::JobRow;
use tokio::sync::oneshot;

use super::Report;
use super::state::{Key, State};
use crate::app::App;
use crate::audit::Entry;
use crate::events::{EndedJob, Notice};

/// Even with nothing else to store: it keeps the ready clock, and finds a dead database or a new leader.
const LONGEST_WITHOUT_COMMIT: Duration = Duration::from_secs(5);
/// Well under the link's limit on a frame.
const MESSAGE_BYTES: usize = 2 << 20;
/// As many as fit on the page that a job is shown with.
const HANDED_OVER_EXECUTIONS: usize = 100;

#[derive(Default)]
pub struct Changes {
    pub to_advance: BTreeSet<Arc<str>>,

    pub new_jobs: BTreeSet<Arc<str>>,
    pub jobs: BTreeSet<Arc<str>>,
    pub executions: BTreeSet<Key>,
    pub output_bytes: u64,
    pub contacts: HashSet<String>,
    pub entries: Vec<Entry>,
    pub deliveries: Vec<DeliveryRow>,

    /// By host. A host's link is closed when another replaces it, so what was meant for it goes nowhere.
    pub instructs: HashMap<String, (Link, Vec<Instruct>)>,
    pub replies: Vec<(oneshot::Sender<drover_model::Result<()>>, drover_model::Result<()>)>,
    pub results_to_confirm: Vec<Call>,
    pub notices: Vec<Notice>,
    /// Jobs to drop from memory.
    pub ended: Vec<Arc<str>>,
    handed_over: HashMap<Arc<str>, EndedJob>,
}

impl State {
    /// `so_far` is whether the turn's reads went well.
    pub async fn commit(&mut self, so_far: Result<()>) -> Result<()> {
        let mut changes = take(&mut self.changes);
        let outcome = match so_far {
            Ok(()) => self.store(&mut changes).await,
            failed => failed,
        };
        match &outcome {
            Ok(()) => self.act(changes),
            Err(failure) => {
                let error = Error::unavailable(format!(
                    "the database failed, and this may not have been recorded: {failure}"
                ));
                changes.replies.into_iter().for_each(|(reply, _)| _ = reply.send(Err(error.clone())));
                changes.results_to_confirm.into_iter().for_each(|call| call.fail(&error.message));
            }
        }
        outcome
    }

    async fn store(&mut self, changes: &mut Changes) -> Result<()> {
        let has_rows = !(changes.jobs.is_empty()
            && changes.executions.is_empty()
            && changes.contacts.is_empty()
            && changes.entries.is_empty());
        if !has_rows && self.ready < self.stored_ready + LONGEST_WITHOUT_COMMIT {
            return Ok(());
        }
        let (app, jobs) = (&self.app, &mut self.work.jobs);
        let row = |id: &Arc<str>| jobs[id].row.clone();
        let inserted: Vec<JobRow> = changes.new_jobs.iter().map(row).collect();
        let updated: Vec<JobRow> = changes.jobs.difference(&changes.new_jobs).map(row).collect();
        let is_whole = |row: &ExecutionRow| {
            row.kept_bytes() == row.output.iter().map(|bytes| bytes.len() as u64).sum::<u64>()
        };
        for (id, job) in changes.ended.iter().map(|id| (id, &jobs[id])) {
            if job.executions.len() <= HANDED_OVER_EXECUTIONS
                && app.events.is_awaited(id)
                && job.executions.iter().all(is_whole)
            {
                changes.handed_over.insert(id.clone(), (job.row.clone(), job.executions.clone()).into());
            }
        }
        let executions = changes.executions.iter().map(|(id, position)| {
            let execution =
                &mut jobs.get_mut(id).expect("it stays until the turn ends").executions[*position as usize];
            ExecutionRow { output: take(&mut execution.output), ..execution.clone() }
        });
        let executions = executions.collect();
        let contacts: Vec<_> = {
            let hosts = app.fleet.read();
            changes
                .contacts
                .drain()
                .filter_map(|id| hosts.by_id.get(&id).map(|host| (id, host.contact.clone())))
                .collect()
        };
        let entries: Vec<_> = changes.entries.drain(..).map(|entry| entry.into_pending(&app.keys)).collect();
        let (has_entries, has_deliveries) = (!entries.is_empty(), !changes.deliveries.is_empty());

        let _timer = app.metrics.commit_seconds.start_timer();
        let mut transaction = app.store.begin_as(app.leadership, Some(self.ready.as_millis() as i64)).await?;
        transaction.insert_jobs(&inserted).await?;
        transaction.update_jobs(&updated).await?;
        transaction.put_executions(executions).await?;
        transaction.put_contacts(&contacts).await?;
        transaction.record_audit(entries).await?;
        transaction.put_deliveries(take(&mut changes.deliveries)).await?;
        transaction.commit().await?;
        self.stored_ready = self.ready;
        has_entries.then(|| app.audit.wake());
        has_deliveries.then(|| app.deliveries_due.notify_one());
        Ok(())
    }

    fn act(&mut self, mut changes: Changes) {
        for (host_id, (link, instructs)) in changes.instructs {
            send(&self.app, host_id, &link, instructs);
        }
        self.app.metrics.count_endings(&changes.notices);
        self.app.events.publish(changes.notices);
        changes.ended.iter().for_each(|id| self.app.events.end(id, changes.handed_over.remove(id)));
        changes.replies.into_iter().for_each(|(reply, outcome)| _ = reply.send(outcome));
        changes
            .results_to_confirm
            .into_iter()
            .for_each(|call| call.reply::<DataTransport>(&"committed".into()));
        for job in changes.ended.iter().filter_map(|id| self.work.jobs.remove(id)) {
            self.work.params_bytes -= job.params_bytes();
        }
        self.app.metrics.open_jobs.set(self.work.jobs.len() as i64);
    }
}

/// A call that fails is not repeated here: its link has closed, and the next one begins by comparing notes.
fn send(app: &App, host_id: String, link: &Link, instructs: Vec<Instruct>) {
    let (pings, mut commands): (Vec<_>, Vec<_>) =
        instructs.into_iter().partition(|instruct| instruct.instruct.as_deref() == Some(PING));
    for ping in pings {
        let (app, host_id, reply) = (app.clone(), host_id.clone(), link.call::<InvokeSync>(&ping));
        tokio::spawn(async move {
            if let Ok(result) = reply.await {
                app.engine.report(&host_id, Report::Result(result.into(), None)).await;
            }
        });
    }
    commands.sort_by_key(|instruct| instruct.cancel.is_none());
    while !commands.is_empty() {
        let mut bytes = 0;
        let fitting = commands.iter().take_while(|instruct| {
            let has_room = bytes < MESSAGE_BYTES;
            bytes += 256
                + instruct
                    .param
                    .iter()
                    .flatten()
                    .map(|(name, value)| name.len() + value.len())
                    .sum::<usize>();
            has_room
        });
        let count = fitting.count();
        let (app, host_id, reply) =
            (app.clone(), host_id.clone(), link.call::<InvokeAsync>(&commands.drain(..count).collect()));
        tokio::spawn(async move {
            if let Ok(ids) = reply.await {
                app.engine.report(&host_id, Report::Journalled(ids)).await;
            }
        });
    }
}
