//! How many of a job's executions are in each state, also on only some of its hosts.

use std::collections::{BTreeMap, HashMap};

use drover_model::jobs::{Counts, ExecutionState};
use uuid::Uuid;

use crate::executions::ExecutionRow;
use crate::jobs::JobRow;
use crate::sql::{Row, json, query, values};
use crate::{Reader, Result, Transaction};

/// The executions of a narrower job are counted in no time worth saving.
pub const WIDE_FROM_HOSTS: u32 = 16;
/// How many hosts of a tally are read in the time of one look-up of an execution.
const HOSTS_PER_LOOKUP: usize = 128;
const TALLIES_AT_ONCE: usize = 16;

type HostId = [u8; 16];

/// The hosts of an ended job, in the order of their ids, by state.
pub struct Tally {
    job_id: String,
    hosts: BTreeMap<ExecutionState, Vec<HostId>>,
}

fn packed(host_id: &str) -> Option<HostId> {
    Uuid::try_parse(host_id).ok().map(Uuid::into_bytes)
}

impl Tally {
    /// `None` for a narrow job.
    pub fn of(executions: &[ExecutionRow]) -> Option<Self> {
        let job_id = executions.get(WIDE_FROM_HOSTS as usize - 1)?.job_id.clone();
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for execution in executions {
            hosts.entry(execution.state).or_default().push(packed(&execution.host_id)?);
        }
        hosts.values_mut().for_each(|ids| ids.sort_unstable_by_key(|id| u128::from_be_bytes(*id)));
        Some(Self { job_id, hosts })
    }
}

/// Both are in order.
fn count_shared(ids: &[HostId], mut wanted: &[u128]) -> u32 {
    let is_wanted = |id: &u128| {
        wanted = &wanted[wanted.iter().take_while(|other| *other < id).count()..];
        wanted.first() == Some(id)
    };
    ids.iter().copied().map(u128::from_be_bytes).filter(is_wanted).count() as u32
}

/// The counts of the whole job, and of the wanted hosts.
fn read_tally(row: &Row, wanted: &[u128]) -> Result<(String, [Counts; 2])> {
    let sizes: Vec<(ExecutionState, u32)> = row.json(1)?;
    let mut ids: &[HostId] = row.get::<&[u8]>(2)?.as_chunks().0;
    let (mut whole, mut part) = (Counts::default(), Counts::default());
    for (state, size) in sizes {
        let theirs = ids.split_off(..size as usize).unwrap_or_default();
        whole.0.insert(state, theirs.len() as u32);
        part.0.extend(Some((state, count_shared(theirs, wanted))).filter(|(_, count)| *count > 0));
    }
    Ok((row.get(0)?, [whole, part]))
}

impl Reader {
    /// For each of the jobs that has executions on these hosts, or on any.
    pub async fn counts(
        &mut self,
        jobs: &[&JobRow],
        host_ids: Option<&[String]>,
    ) -> Result<HashMap<String, Counts>> {
        let mut counts = match host_ids {
            Some(host_ids) => self.tallied(jobs, host_ids).await?,
            None => HashMap::new(),
        };
        // A look-up costs about as much as reading past four rows.
        let (wide, narrow): (Vec<&JobRow>, Vec<_>) = jobs
            .iter()
            .filter(|job| !counts.contains_key(&job.record.id))
            .partition(|job| host_ids.is_some_and(|ids| 4 * ids.len() < job.status.counts.total() as usize));
        // An expression in place of a column keeps the planner from the index that starts with it.
        let ways = [(wide, "job_id || ''", "host_id"), (narrow, "job_id", "host_id || ''")];
        for (jobs, job, host) in ways.iter().filter(|(jobs, ..)| !jobs.is_empty()) {
            let select =
                format!("SELECT {job}, state, COUNT(*) FROM executions WHERE {}", self.is_among("job_id"));
            let query = query!(select, json(&ids_of(jobs)))
                .and(&self.is_among(host), host_ids.as_ref().map(json))
                .then(query!("GROUP BY 1, 2"));
            for (job_id, state, count) in
                self.all(query, |row| Ok((row.get(0)?, row.word(1)?, row.get::<i64>(2)?))).await?
            {
                counts.entry(job_id).or_default().0.insert(state, count as u32);
            }
        }
        counts.retain(|_, counts| counts.total() > 0);
        Ok(counts)
    }

    /// For the jobs that have a tally, where reading it is the quicker way.
    async fn tallied(&mut self, jobs: &[&JobRow], host_ids: &[String]) -> Result<HashMap<String, Counts>> {
        let widths = WIDE_FROM_HOSTS as usize..HOSTS_PER_LOOKUP * host_ids.len();
        let is_worth_it = |job: &&JobRow| {
            job.status.state.is_final() && widths.contains(&(job.status.counts.total() as usize))
        };
        let (jobs, mut counts) =
            (jobs.iter().copied().filter(is_worth_it).collect::<Vec<_>>(), HashMap::new());
        if jobs.is_empty() {
            return Ok(counts);
        }
        let mut wanted: Vec<u128> =
            host_ids.iter().filter_map(|id| packed(id)).map(u128::from_be_bytes).collect();
        wanted.sort_unstable();
        for some in jobs.chunks(TALLIES_AT_ONCE) {
            let select =
                format!("SELECT job_id, sizes, host_ids FROM tallies WHERE {}", self.is_among("job_id"));
            let tallies =
                self.all(query!(select, json(&ids_of(some))), |row| read_tally(row, &wanted)).await?;
            for (job_id, [whole, part]) in tallies {
                // A scheduler that knows no tallies may have taken a late result.
                if some.iter().any(|job| job.record.id == job_id && job.status.counts == whole) {
                    counts.insert(job_id, part);
                }
            }
        }
        Ok(counts)
    }
}

fn ids_of<'a>(jobs: &[&'a JobRow]) -> Vec<&'a str> {
    jobs.iter().map(|job| &*job.record.id).collect()
}

impl Transaction {
    pub async fn put_tallies(&mut self, tallies: Vec<Tally>) -> Result<()> {
        let rows = tallies.into_iter().map(|Tally { job_id, hosts }| {
            let sizes: Vec<_> = hosts.iter().map(|(state, ids)| (*state, ids.len())).collect();
            values![job_id, json(&sizes), hosts.into_values().flatten().flatten().collect::<Vec<u8>>()]
        });
        let replace =
            "ON CONFLICT (job_id) DO UPDATE SET sizes = excluded.sizes, host_ids = excluded.host_ids";
        self.for_rows("INSERT INTO tallies (job_id, sizes, host_ids)", rows.collect(), replace).await
    }
}
