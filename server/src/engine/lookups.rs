//! What a turn must first read from the database, because a message is about work that is not in memory.

use drover_model::jobs::ExecutionState;
use drover_model::queues::StepState;
use drover_schema::{Ending, Reinstruct, Slot};
use drover_store::Result;
use drover_store::crons::CronVersion;
use drover_store::documents::version_key;
use drover_store::executions::{ExecutionFilter, ExecutionRow};
use drover_store::queues::QueueRow;

use super::assignments::ticket;
use super::open_queue::{other_key, others, states_of};
use super::state::{OpenJob, State, damaged};

/// Past this on one host, a run joins the history only with its result.
const MAX_ADOPTED_OPEN: usize = 4096;

impl State {
    /// Brings an ended job back for this turn, if a late result is about to replace a `lost` in it.
    pub async fn reopen_for(&mut self, host_id: &str, execution_id: &str) -> Result<()> {
        let Some((job_id, position)) =
            ExecutionRow::parse_id(execution_id).filter(|(id, _)| !self.work.jobs.contains_key(*id))
        else {
            return Ok(());
        };
        let mut reader = self.app.store.read().await?;
        let only = ExecutionFilter { from_position: Some(position), limit: Some(1), ..Default::default() };
        let is_lost = |row: &ExecutionRow| {
            row.position == position && row.host_id == host_id && row.state == ExecutionState::Lost
        };
        if reader.executions(job_id, only).await?.iter().any(is_lost)
            && let Some(row) = reader.job(job_id).await?
        {
            let executions = reader.executions(job_id, ExecutionFilter::default()).await?;
            let id = self.work.insert(OpenJob::new(row, executions).map_err(damaged)?);
            self.changes.ended.push(id);
        }
        Ok(())
    }

    /// Notes how the steps that a queue waits for came out, where their own queues have ended.
    pub async fn look_up_others(&mut self, queue: &mut QueueRow) -> Result<()> {
        let spec = queue.spec.clone();
        for (id, wanted) in others(&spec)
            .into_iter()
            .filter(|(id, _)| !self.work.queues.contains_key(*id))
            .collect::<Vec<_>>()
        {
            let mut reader = self.app.store.read().await?;
            queue.status.others.extend(wanted.iter().map(|other| (other_key(other), false)));
            if let Some(theirs) = reader.queue(id).await? {
                let states = states_of(&theirs, &reader.steps(&theirs).await?, wanted);
                queue
                    .status
                    .others
                    .extend(states.into_iter().map(|(key, state)| (key, state == StepState::Succeeded)));
            }
        }
        Ok(())
    }

    /// Takes into the history what a host has fired by itself. `result` is `None` while it runs.
    pub async fn adopt(
        &mut self,
        host_id: &str,
        execution_id: &str,
        slot: &Slot,
        result: Option<&Reinstruct>,
    ) -> Result<()> {
        let version = slot.version as u32;
        let job_id = execution_id
            .strip_suffix(".0")
            .filter(|id| uuid::Uuid::try_parse(id).is_ok_and(|uuid| uuid.to_string() == *id));
        let Some(job_id) = job_id.filter(|id| !self.work.jobs.contains_key(*id)) else { return Ok(()) };
        if slot.ticket != Some(ticket(&self.app.keys, &slot.cron_id, version, host_id))
            || !(0..1 << 47).contains(&slot.scheduled_ms)
        {
            tracing::warn!("the host {host_id} reported a run of a cron that it was not given");
            return Ok(());
        }
        if result.is_none()
            && self.work.by_host.get(host_id).is_some_and(|work| work.open.len() >= MAX_ADOPTED_OPEN)
        {
            return Ok(());
        }
        let mut reader = self.app.store.read().await?;
        let current = self.app.crons.read().by_id.get(&slot.cron_id).map(|cron| cron.record.clone());
        let record = match current.filter(|record| record.version == version) {
            None => reader
                .document::<CronVersion>(&version_key(&slot.cron_id, version))
                .await?
                .map(|stored| stored.record.into()),
            current => current,
        };
        let Some(record) = record else { return Ok(()) };
        match result.filter(|result| matches!(result.ending, Some(Ending::MISSED | Ending::SKIPPED))) {
            Some(result) => self.decide(|turn| turn.adopt_unrun(host_id, slot, result)),
            None if reader.job(job_id).await?.is_none() => {
                self.decide(|turn| turn.adopt_job(host_id, job_id, slot, &record))
            }
            None => {}
        }
        Ok(())
    }
}
