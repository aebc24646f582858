//! A queue that has not ended, as the engine holds it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use drover_model::batch::Rollout;
use drover_model::graph::{Progress, variable_name};
use drover_model::jobs::{Counts, ExecutionState};
use drover_model::queues::{LostAs, OtherStep, QueueSpec, StepSpec, StepState, When};
use drover_model::{Error, Result, names};
use drover_store::queues::{HostResult, QueueRow, StepStatus};

/// Of a variable that tells of an earlier step.
pub const MAX_VARIABLE_BYTES: usize = 16 << 10;
/// Linux limits a process's variables to 2 MiB in all.
const MAX_STEPS_TOLD_OF: usize = 32;

pub struct OpenQueue {
    pub row: QueueRow,
    pub steps: Vec<StepStatus>,
    pub progress: Progress,
    pub rollout: Rollout,
    /// Lanes are to a queue's batches what executions are to a job's.
    pub lanes: Counts,
    pub open_steps: usize,
    pub running_steps: usize,
    /// Free to start, but for the cap.
    pub ready: VecDeque<usize>,
    /// On the ready clock.
    pub retries: BTreeSet<(i64, usize)>,
    /// Due, but waiting for another queue.
    pub parked: Vec<usize>,
}

pub fn others(spec: &QueueSpec) -> impl Iterator<Item = &OtherStep> {
    spec.steps().iter().flat_map(|step| step.waits_for.iter().flatten())
}

pub fn other_key(other: &OtherStep) -> String {
    format!("{}/{}", other.queue, other.step)
}

pub fn lost_hosts(step: &StepStatus) -> impl Iterator<Item = &String> {
    step.results.values().filter(|result| result.state == ExecutionState::Lost).map(|result| &result.host)
}

/// Takes a person's word for what happened on the lost hosts, and refuses to go on without it.
pub fn settle_lost(steps: &mut [StepStatus], verdict: Option<LostAs>) -> Result<()> {
    let lost = names::some_of(steps.iter().flat_map(lost_hosts), 5);
    if verdict.is_none() && !lost.is_empty() {
        return Err(Error::conflict(format!(
            "it is not known what happened on {lost}; find out, and set `lost` (--lost) to succeeded, failed or retry"
        )));
    }
    let results = steps.iter_mut().flat_map(|step| step.results.values_mut());
    for result in results.filter(|result| result.state == ExecutionState::Lost) {
        result.state = if verdict == Some(LostAs::Succeeded) {
            ExecutionState::Succeeded
        } else {
            ExecutionState::Failed
        };
    }
    Ok(())
}

/// Makes pending again what did not succeed in an ended queue. A step keeps the hosts on which it did.
pub fn reopen_steps(spec: &QueueSpec, steps: &mut [StepStatus], lost: Option<LostAs>) -> Result<()> {
    settle_lost(steps, lost)?;
    for lane in steps.chunks_mut(spec.steps().len()) {
        let has = |state| lane.iter().any(|step| step.state == state);
        if has(StepState::Succeeded) && !has(StepState::Failed) && !has(StepState::Cancelled) {
            continue;
        }
        for (step, spec) in lane.iter_mut().zip(spec.steps()) {
            // What answers a failure must answer the next one too.
            let is_anew = spec.when == Some(When::Failure);
            if step.state != StepState::Succeeded || is_anew {
                let results = if is_anew { BTreeMap::new() } else { std::mem::take(&mut step.results) };
                *step = StepStatus {
                    job_ids: std::mem::take(&mut step.job_ids),
                    results,
                    ..StepStatus::default()
                };
            }
        }
    }
    Ok(())
}

impl OpenQueue {
    pub fn new(row: QueueRow, steps: Vec<StepStatus>) -> Result<Self> {
        let progress = Progress::new(row.spec.check()?, steps.iter().map(|step| step.state).collect());
        let lanes = progress.lanes() as u32;
        let rollout = row
            .spec
            .for_each
            .as_ref()
            .map_or_else(|| Rollout::new(None, None, 1), |each| each.rollout(lanes))?;
        let in_state = |state| steps.iter().enumerate().filter(move |(_, step)| step.state == state);
        let mut queue = Self {
            rollout,
            lanes: Counts([(ExecutionState::Pending, lanes)].into()),
            open_steps: steps.iter().filter(|step| !step.state.is_final()).count(),
            running_steps: in_state(StepState::Running).count(),
            ready: VecDeque::new(),
            retries: in_state(StepState::Retrying).map(|(slot, step)| (step.retry_at_ms, slot)).collect(),
            parked: Vec::new(),
            row,
            steps,
            progress,
        };
        (0..queue.row.status.released as usize).for_each(|lane| queue.release(lane));
        Ok(queue)
    }

    pub fn spec(&self, slot: usize) -> &StepSpec {
        &self.row.spec.steps()[self.progress.lane_and_step(slot).1]
    }

    /// The id and name of the slot's subject.
    pub fn subject(&self, slot: usize) -> Option<&(String, String)> {
        self.row.record.subjects.get(self.progress.lane_and_step(slot).0)
    }

    pub fn release(&mut self, lane: usize) {
        self.progress.release(lane);
        self.lanes.shift(ExecutionState::Pending, ExecutionState::Running);
        self.count_if_ended(lane);
    }

    fn count_if_ended(&mut self, lane: usize) {
        if let Some(has_succeeded) = self.progress.outcome(lane) {
            self.lanes.shift(
                ExecutionState::Running,
                if has_succeeded { ExecutionState::Succeeded } else { ExecutionState::Failed },
            );
        }
    }

    /// For a step that has not ended.
    pub fn set(&mut self, slot: usize, state: StepState) {
        let before = std::mem::replace(&mut self.steps[slot].state, state);
        self.running_steps = self.running_steps + usize::from(state == StepState::Running)
            - usize::from(before == StepState::Running);
        self.progress.set(slot, state);
        if state.is_final() {
            (self.open_steps, self.steps[slot].ended_at) = (self.open_steps - 1, Some(crate::now()));
            let lane = self.progress.lane_and_step(slot).0;
            if lane < self.row.status.released as usize {
                self.count_if_ended(lane);
            }
        }
    }

    /// What a step's command on this host is told of its queue and of the steps that it needs.
    pub fn variables(&self, slot: usize, host_id: &str) -> BTreeMap<String, String> {
        let spec = self.spec(slot);
        let mut variables = BTreeMap::from([
            ("DROVER_QUEUE_ID".into(), self.row.record.id.clone()),
            ("DROVER_STEP".into(), spec.id.clone()),
        ]);
        variables.extend(self.subject(slot).map(|(_, name)| ("DROVER_SUBJECT_HOST".into(), name.clone())));
        let (needs, texts) = (self.progress.needs(slot), || {
            spec.run.iter().chain(spec.params.iter().flat_map(BTreeMap::values))
        });
        let has_room_for_all = needs.len() <= MAX_STEPS_TOLD_OF;
        let prefixed = needs
            .map(|need| (format!("DROVER_STEP_{}_", variable_name(&self.spec(need).id)), &self.steps[need]));
        let wanted =
            prefixed.filter(|(prefix, _)| has_room_for_all || texts().any(|text| text.contains(prefix)));
        for (prefix, step) in wanted.take(MAX_STEPS_TOLD_OF) {
            variables.extend(outcome(step, host_id).map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        variables
    }
}

/// A host gets its own output of an earlier step, or that of the step's only host, and never any other's.
fn outcome(step: &StepStatus, host_id: &str) -> impl Iterator<Item = (&'static str, String)> {
    let hosts = |is_wanted: fn(&&HostResult) -> bool| {
        let names: BTreeSet<&str> =
            step.results.values().filter(is_wanted).map(|result| &*result.host).collect();
        Some(Vec::from_iter(names).join(" ")).filter(|names| names.len() <= MAX_VARIABLE_BYTES)
    };
    // Too many to fit, and listing them for each host of a large step would be slow.
    let is_listable = step.results.len() <= 1000;
    let own = step.results.get(host_id).or(step.results.values().next().filter(|_| step.results.len() == 1));
    let values = [
        ("STATE", Some(step.state.to_string())),
        ("JOB_ID", step.job_ids.last().cloned()),
        ("HOSTS", is_listable.then(|| hosts(|_| true)).flatten()),
        (
            "FAILED_HOSTS",
            is_listable.then(|| hosts(|result| result.state != ExecutionState::Succeeded)).flatten(),
        ),
        ("EXIT_CODE", own.and_then(|own| own.exit_code).map(|code| code.to_string())),
        ("STDOUT", own.and_then(|own| own.stdout.clone())),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name, value?)))
}
