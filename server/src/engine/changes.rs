//! What one turn has decided: stored in one transaction, and acted on only after that.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use drover_link::{Call, Link};
use drover_model::crons::CronRun;
use drover_model::jobs::PING;
use drover_model::system::EventKind;
use drover_model::{Error, Timestamp};
use drover_schema::methods::{DataTransport, InvokeAsync, InvokeSync};
use drover_schema::{CronSet, Instruct};
use drover_store::audit::PendingEntry;
use drover_store::crons::{CronRecord, CronVersion, Firing};
use drover_store::deliveries::DeliveryRow;
use drover_store::documents::version_key;
use drover_store::executions::ExecutionRow;
use drover_store::jobs::JobRow;
use drover_store::records::RecordRow;
use drover_store::tallies::Tally;
use drover_store::{Result, Transaction};
use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::Report;
use super::SentSettings;
use super::open_queue::OpenQueue;
use super::processing::Processing;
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
const SEALED_APART: usize = 128;

#[derive(Default)]
pub struct Changes {
    pub to_advance: BTreeSet<Arc<str>>,
    /// Ended jobs that a late result has changed.
    pub revised: BTreeSet<Arc<str>>,
    pub queues_to_advance: BTreeSet<Arc<str>>,
    /// The hosts that must be sent their crons again.
    pub hosts_to_assign: HashSet<String>,

    pub new_jobs: BTreeSet<Arc<str>>,
    pub jobs: BTreeSet<Arc<str>>,
    pub executions: BTreeSet<Key>,
    pub output_bytes: u64,
    pub new_queues: BTreeSet<Arc<str>>,
    pub queues: BTreeSet<Arc<str>>,
    pub steps: BTreeSet<(Arc<str>, usize)>,
    /// In order, each with whether it is removed.
    pub crons: Vec<(Arc<CronRecord>, bool)>,
    pub cron_runs: BTreeMap<(String, Timestamp, String), CronRun>,
    /// By cron and host.
    pub standings: BTreeSet<(String, String)>,
    pub contacts: HashSet<String>,
    pub entries: Vec<Entry>,
    pub deliveries: Vec<DeliveryRow>,
    pub records: Vec<RecordRow>,

    /// By host. A host's link is closed when another replaces it, so what was meant for it goes nowhere.
    pub instructs: HashMap<String, (Link, Vec<Instruct>)>,
    pub settings: Vec<(Link, SentSettings)>,
    pub processing: Vec<Processing>,
    /// Each with its module.
    pub taskers: Vec<(String, Firing)>,
    pub cron_sets: Vec<(String, Link, CronSet)>,
    pub replies: Vec<(oneshot::Sender<drover_model::Result<()>>, drover_model::Result<()>)>,
    pub results_to_confirm: Vec<Call>,
    pub notices: Vec<Notice>,
    /// To drop from memory.
    pub ended: Vec<Arc<str>>,
    pub ended_queues: Vec<Arc<str>>,
    handed_over: HashMap<Arc<str>, EndedJob>,
}

impl State {
    /// `so_far` is whether the turn's reads went well.
    pub async fn commit(&mut self, so_far: Result<()>) -> Result<()> {
        let mut changes = take(&mut self.changes);
        let has_cron_news =
            !(changes.crons.is_empty() && changes.standings.is_empty() && changes.cron_runs.is_empty());
        changes.notices.extend(has_cron_news.then(|| Notice::hint(EventKind::Cron)));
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
            && changes.queues.is_empty()
            && changes.steps.is_empty()
            && changes.cron_runs.is_empty()
            && changes.standings.is_empty()
            && changes.entries.is_empty());
        if !has_rows && self.ready < self.stored_ready + LONGEST_WITHOUT_COMMIT {
            return Ok(());
        }
        let (app, jobs) = (&self.app, &mut self.work.jobs);
        let (has_entries, has_deliveries) = (!changes.entries.is_empty(), !changes.deliveries.is_empty());
        let entries = seal(app, take(&mut changes.entries));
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
        let tallies = changes.ended.iter().filter_map(|id| Tally::of(&jobs[id].executions)).collect();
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

        let _timer = app.metrics.commit_seconds.start_timer();
        let mut transaction =
            app.store.begin_as(self.leadership, Some(self.ready.as_millis() as i64)).await?;
        transaction.insert_jobs(&inserted).await?;
        transaction.update_jobs(&updated).await?;
        transaction.put_executions(executions).await?;
        transaction.put_tallies(tallies).await?;
        transaction.insert_records(take(&mut changes.records)).await?;
        transaction.put_contacts(&contacts).await?;
        store_queues(&mut transaction, changes, &self.work.queues).await?;
        store_crons(&mut transaction, changes, app).await?;
        transaction.record_audit(entries.await).await?;
        transaction.put_deliveries(take(&mut changes.deliveries)).await?;
        transaction.commit().await?;
        self.stored_ready = self.ready;
        has_entries.then(|| app.audit.wake());
        has_deliveries.then(|| app.deliveries_due.notify_one());
        Ok(())
    }

    fn act(&mut self, mut changes: Changes) {
        SentSettings::send_all(&self.app, changes.settings);
        // Before instructions, so that a host gives a cron up before the scheduler's first run of it arrives.
        for (host_id, link, set) in changes.cron_sets {
            super::assignments::send(&self.app, host_id, &link, &set);
        }
        for (host_id, (link, instructs)) in changes.instructs {
            send(&self.app, host_id, &link, instructs);
        }
        changes
            .processing
            .into_iter()
            .for_each(|processing| _ = tokio::spawn(processing.run(self.app.clone())));
        for (module, firing) in changes.taskers {
            tokio::spawn(super::taskers::run(self.app.clone(), module, firing));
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
        for id in &changes.ended_queues {
            self.work.queues.remove(id);
            self.app.events.end(id, None);
        }
        self.app.metrics.open_jobs.set(self.work.jobs.len() as i64);
    }
}

/// Many are sealed on another thread, while the rest of the turn is stored.
fn seal(app: &App, entries: Vec<Entry>) -> impl Future<Output = Vec<PendingEntry>> + use<> {
    let (app, are_many) = (app.clone(), entries.len() >= SEALED_APART);
    let work = move || entries.into_iter().map(|entry| entry.into_pending(&app.keys)).collect();
    match are_many {
        true => {
            tokio::task::spawn_blocking(work).map(|sealed| sealed.expect("sealing cannot fail")).left_future()
        }
        false => std::future::ready(work()).right_future(),
    }
}

async fn store_queues(
    transaction: &mut Transaction,
    changes: &Changes,
    queues: &HashMap<Arc<str>, OpenQueue>,
) -> Result<()> {
    let row = |id: &Arc<str>| queues[id].row.clone();
    transaction.insert_queues(&changes.new_queues.iter().map(row).collect::<Vec<_>>()).await?;
    transaction
        .update_queues(&changes.queues.difference(&changes.new_queues).map(row).collect::<Vec<_>>())
        .await?;
    transaction
        .put_steps(changes.steps.iter().map(|(id, slot)| (&**id, *slot, &queues[id].steps[*slot])).collect())
        .await
}

async fn store_crons(transaction: &mut Transaction, changes: &mut Changes, app: &App) -> Result<()> {
    for (record, is_removed) in &changes.crons {
        if *is_removed { transaction.delete(&**record).await } else { transaction.put(&**record).await }?;
        if record.spec.is_on_agents() && !is_removed {
            transaction
                .put(&CronVersion {
                    key: version_key(&record.id, record.version),
                    record: (**record).clone(),
                })
                .await?;
        }
    }
    let standing = |(cron_id, host_id): (String, String)| {
        let crons = app.crons.read();
        let standing = crons
            .by_id
            .get(&cron_id)
            .and_then(|cron| if host_id.is_empty() { Some(&cron.own) } else { cron.hosts.get(&host_id) });
        let standing = standing.cloned();
        (cron_id, host_id, standing)
    };
    transaction.put_standings(take(&mut changes.standings).into_iter().map(standing).collect()).await?;
    transaction.put_cron_runs(take(&mut changes.cron_runs)).await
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
                    .chain(&instruct.variables)
                    .chain(&instruct.secrets)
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
