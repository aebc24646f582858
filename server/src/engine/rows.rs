//! What a turn stores, apart from the engine's memory, so that the engine can go on while it is written.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::crons::CronRun;
use drover_store::audit::PendingEntry;
use drover_store::crons::{CronRecord, CronVersion, Standing};
use drover_store::deliveries::DeliveryRow;
use drover_store::documents::version_key;
use drover_store::executions::ExecutionRow;
use drover_store::hosts::Contact;
use drover_store::jobs::JobRow;
use drover_store::queues::{QueueRow, StepStatus};
use drover_store::records::RecordRow;
use drover_store::tallies::Tally;
use drover_store::{Leadership, Result, Transaction};
use futures_util::FutureExt;

use super::changes::Changes;
use super::state::Work;
use crate::app::App;
use crate::audit::Entry;

/// From here on, handing work to another thread costs less than it saves.
const MANY_ENTRIES: usize = 128;

pub struct Rows {
    new_jobs: Vec<JobRow>,
    jobs: Vec<JobRow>,
    executions: Vec<ExecutionRow>,
    tallies: Vec<Tally>,
    records: Vec<RecordRow>,
    contacts: Vec<(String, Contact)>,
    new_queues: Vec<QueueRow>,
    queues: Vec<QueueRow>,
    steps: Vec<(Arc<str>, usize, StepStatus)>,
    crons: Vec<(Arc<CronRecord>, bool)>,
    standings: Vec<(String, String, Option<Standing>)>,
    cron_runs: BTreeMap<(String, Timestamp, String), CronRun>,
    entries: Vec<Entry>,
    deliveries: Vec<DeliveryRow>,
}

impl Rows {
    /// Takes the output out of `work`, and what is only to be stored out of `changes`.
    pub fn take(app: &App, work: &mut Work, changes: &mut Changes) -> Self {
        let tallies = changes.ended.iter().filter_map(|id| Tally::of(&work.jobs[id].executions)).collect();
        let executions = changes.executions.iter().map(|(id, position)| {
            let job = work.jobs.get_mut(id).expect("it stays until the turn ends");
            let execution = &mut job.executions[*position as usize];
            ExecutionRow { output: take(&mut execution.output), ..execution.clone() }
        });
        let executions = executions.collect();
        let (hosts, crons) = (app.fleet.read(), app.crons.read());
        let (job, queue) =
            (|id: &Arc<str>| work.jobs[id].row.clone(), |id: &Arc<str>| work.queues[id].row.clone());
        let step = |(id, slot): &(Arc<str>, usize)| (id.clone(), *slot, work.queues[id].steps[*slot].clone());
        let contact = |id: String| hosts.by_id.get(&id).map(|host| (id, host.contact.clone()));
        let standing = |(cron_id, host_id): (String, String)| {
            let cron = crons.by_id.get(&cron_id);
            let standing = cron
                .and_then(|cron| if host_id.is_empty() { Some(&cron.own) } else { cron.hosts.get(&host_id) });
            (cron_id, host_id, standing.cloned())
        };
        Self {
            new_jobs: changes.new_jobs.iter().map(job).collect(),
            jobs: changes.jobs.difference(&changes.new_jobs).map(job).collect(),
            executions,
            tallies,
            records: take(&mut changes.records),
            contacts: changes.contacts.drain().filter_map(contact).collect(),
            new_queues: changes.new_queues.iter().map(queue).collect(),
            queues: changes.queues.difference(&changes.new_queues).map(queue).collect(),
            steps: changes.steps.iter().map(step).collect(),
            crons: take(&mut changes.crons),
            standings: take(&mut changes.standings).into_iter().map(standing).collect(),
            cron_runs: take(&mut changes.cron_runs),
            entries: take(&mut changes.entries),
            deliveries: take(&mut changes.deliveries),
        }
    }

    pub fn are_many(&self) -> bool {
        self.entries.len() >= MANY_ENTRIES
    }

    /// In one transaction.
    pub async fn store(mut self, app: App, leadership: Leadership, ready_ms: i64) -> Result<()> {
        let (has_entries, has_deliveries) = (!self.entries.is_empty(), !self.deliveries.is_empty());
        let entries = self.seal(&app);
        let _timer = app.metrics.commit_seconds.start_timer();
        let mut transaction = app.store.begin_as(leadership, Some(ready_ms)).await?;
        transaction.insert_jobs(&self.new_jobs).await?;
        transaction.update_jobs(&self.jobs).await?;
        transaction.put_executions(self.executions).await?;
        transaction.put_tallies(self.tallies).await?;
        transaction.insert_records(self.records).await?;
        transaction.put_contacts(&self.contacts).await?;
        transaction.insert_queues(&self.new_queues).await?;
        transaction.update_queues(&self.queues).await?;
        transaction
            .put_steps(self.steps.iter().map(|(id, slot, step)| (&**id, *slot, step)).collect())
            .await?;
        store_crons(&mut transaction, &self.crons).await?;
        transaction.put_standings(self.standings).await?;
        transaction.put_cron_runs(self.cron_runs).await?;
        transaction.record_audit(entries.await).await?;
        transaction.put_deliveries(self.deliveries).await?;
        transaction.commit().await?;
        has_entries.then(|| app.audit.wake());
        has_deliveries.then(|| app.deliveries_due.notify_one());
        Ok(())
    }

    /// Many are sealed on another thread, while the rest is stored.
    fn seal(&mut self, app: &App) -> impl Future<Output = Vec<PendingEntry>> + use<> {
        let (app, are_many, entries) = (app.clone(), self.are_many(), take(&mut self.entries));
        let work = move || entries.into_iter().map(|entry| entry.into_pending(&app.keys)).collect();
        match are_many {
            true => tokio::task::spawn_blocking(work)
                .map(|sealed| sealed.expect("sealing cannot fail"))
                .left_future(),
            false => std::future::ready(work()).right_future(),
        }
    }
}

async fn store_crons(transaction: &mut Transaction, crons: &[(Arc<CronRecord>, bool)]) -> Result<()> {
    for (record, is_removed) in crons {
        if *is_removed { transaction.delete(&**record).await } else { transaction.put(&**record).await }?;
        if record.spec.is_on_agents() && !is_removed {
            let key = version_key(&record.id, record.version);
            transaction.put(&CronVersion { key, record: (**record).clone() }).await?;
        }
    }
    Ok(())
}
