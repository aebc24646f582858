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
use drover_store::crons::{CronRecord, Firing};
use drover_store::deliveries::DeliveryRow;
use drover_store::executions::ExecutionRow;
use drover_store::records::RecordRow;
use drover_store::{Result, StoreError};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Report;
use super::SentSettings;
use super::inbox::Inbox;
use super::processing::Processing;
use super::rows::Rows;
use super::state::{Key, State};
use crate::app::App;
use crate::audit::Entry;
use crate::events::{EndedJob, Notice};

/// Even with nothing else to store: it keeps the ready clock, and finds a dead database or a new leader.
const LONGEST_WITHOUT_COMMIT: Duration = Duration::from_secs(5);
const LARGE_OUTPUT_BYTES: u64 = 256 << 10;
/// Well under the link's limit on a frame.
const MESSAGE_BYTES: usize = 2 << 20;
/// As many as fit on the page that a job is shown with.
const HANDED_OVER_EXECUTIONS: usize = 100;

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

impl Changes {
    fn has_rows(&self) -> bool {
        !(self.jobs.is_empty()
            && self.executions.is_empty()
            && self.contacts.is_empty()
            && self.queues.is_empty()
            && self.steps.is_empty()
            && self.cron_runs.is_empty()
            && self.standings.is_empty()
            && self.entries.is_empty())
    }

    fn fail(self, failure: &StoreError) {
        let error = Error::unavailable(format!(
            "the database failed, and this may not have been recorded: {failure}"
        ));
        self.replies.into_iter().for_each(|(reply, _)| _ = reply.send(Err(error.clone())));
        self.results_to_confirm.into_iter().for_each(|call| call.fail(&error.message));
    }
}

impl State {
    /// `so_far` is whether the turn's reads went well.
    pub async fn commit(&mut self, so_far: Result<()>, inbox: &mut Inbox) -> Result<()> {
        let mut changes = take(&mut self.changes);
        let has_cron_news =
            !(changes.crons.is_empty() && changes.standings.is_empty() && changes.cron_runs.is_empty());
        changes.notices.extend(has_cron_news.then(|| Notice::hint(EventKind::Cron)));
        let outcome = match so_far {
            Ok(()) => self.store(&mut changes, inbox).await,
            failed => failed,
        };
        match &outcome {
            Ok(()) => self.act(changes),
            Err(failure) => {
                [changes, take(&mut self.changes)].into_iter().for_each(|changes| changes.fail(failure))
            }
        }
        outcome
    }

    async fn store(&mut self, changes: &mut Changes, inbox: &mut Inbox) -> Result<()> {
        if !changes.has_rows() && self.ready < self.stored_ready + LONGEST_WITHOUT_COMMIT {
            return Ok(());
        }
        self.hand_over(changes);
        let (rows, ready) = (Rows::take(&self.app, &mut self.work, changes), self.ready);
        let are_many = rows.are_many();
        let storing = rows.store(self.app.clone(), self.leadership, ready.as_millis() as i64);
        if are_many {
            // A set ends its task when the engine is dropped.
            let mut writer = JoinSet::new();
            writer.spawn(storing);
            self.take_results_during(writer.join_next(), inbox)
                .await
                .expect("just added")
                .expect("it does not panic")?;
        } else {
            storing.await?;
        }
        self.stored_ready = ready;
        (are_many || changes.output_bytes >= LARGE_OUTPUT_BYTES)
            .then(|| self.app.checkpoint_due.notify_one());
        Ok(())
    }

    fn hand_over(&self, changes: &mut Changes) {
        let is_whole = |row: &ExecutionRow| {
            row.kept_bytes() == row.output.iter().map(|bytes| bytes.len() as u64).sum::<u64>()
        };
        for (id, job) in changes.ended.iter().map(|id| (id, &self.work.jobs[id])) {
            if job.executions.len() <= HANDED_OVER_EXECUTIONS
                && self.app.events.is_awaited(id)
                && job.executions.iter().all(is_whole)
            {
                changes.handed_over.insert(id.clone(), (job.row.clone(), job.executions.clone()).into());
            }
        }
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

/// A call that fails is not repeated here: its link has closed, and the next one begins by comparing notes.
fn send(app: &App, host_id: String, link: &Link, mut commands: Vec<Instruct>) {
    for ping in commands.extract_if(.., |instruct| instruct.instruct.as_deref() == Some(PING)) {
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
