//! A queue that has not ended, as the engine holds it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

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
    pub has_news_of_others: bool,
    /// The approval rules that hold over all of it without its having their approval, and as of when.
    pub unmet_rules: Option<((i64, u64), Vec<String>)>,
}

/// The steps of other queues that it waits for, by queue.
pub fn others(spec: &QueueSpec) -> BTreeMap<&str, Vec<&OtherStep>> {
    let mut others: BTreeMap<&str, Vec<&OtherStep>> = BTreeMap::new();
    spec.steps()
        .iter()
        .flat_map(|step| step.waits_for.iter().flatten())
        .for_each(|other| others.entry(&other.queue).or_default().push(other));
    others
}

/// How each of these steps of the queue stands, by its key.
pub fn states_of(
    queue: &QueueRow,
    steps: &[StepStatus],
    wanted: Vec<&OtherStep>,
) -> Vec<(String, StepState)> {
    let states: HashMap<&String, StepState> =
        queue.spec.steps().iter().zip(steps).map(|(spec, step)| (&spec.id, step.state)).collect();
    wanted
        .into_iter()
        .map(|other| (other_key(other), states.get(&other.step).copied().unwrap_or(StepState::Failed)))
        .collect()
}

pub fn other_key(other: &OtherStep) -> String {
    format!("{}/{}", other.queue, other.step)
}

pub fn lost_hosts(step: &StepStatus) -> impl Iterator<Item = &String> {
    step.results.values().filter(|result| result.state == ExecutionState::Lost).map(|result| &result.host)
}

pub fn require_verdict<'a>(lost: impl Iterator<Item = &'a String>, verdict: Option<LostAs>) -> Result<()> {
    let lost = names::some_of(lost, 5);
    if verdict.is_some() || lost.is_empty() {
        return Ok(());
    }
    Err(Error::conflict(format!(
        "it is not known what happened on {lost}; find out, and set `lost` (--lost) to succeeded, failed or retry"
    )))
}

pub fn settled(verdict: Option<LostAs>) -> ExecutionState {
    if verdict == Some(LostAs::Succeeded) { ExecutionState::Succeeded } else { ExecutionState::Failed }
}

/// Takes a person's word for what happened on the lost hosts, and refuses to go on without it.
pub fn settle_lost(steps: &mut [StepStatus], verdict: Option<LostAs>) -> Result<()> {
    require_verdict(steps.iter().flat_map(lost_hosts), verdict)?;
    let results = steps.iter_mut().flat_map(|step| step.results.values_mut());
    results
        .filter(|result| result.state == ExecutionState::Lost)
        .for_each(|result| result.state = settled(verdict));
    Ok(())
}

/// Makes pending again each step of an ended queue that failed or was kept from running, and all that comes
/// after such a step. The step itself keeps the hosts on which it succeeded and was not rolled back.
pub fn reopen_steps(spec: &QueueSpec, steps: &mut [StepStatus], lost: Option<LostAs>) -> Result<()> {
    settle_lost(steps, lost)?;
    let graph = spec.check()?;
    let is_rollback = |at: &usize| spec.steps()[*at].when == Some(When::Failure);
    for lane in steps.chunks_mut(spec.steps().len()) {
        for (undo, source) in
            (0..lane.len()).filter(is_rollback).filter_map(|undo| Some((undo, graph.hosts_from[undo]?)))
        {
            let undone: Vec<String> = lane[undo]
                .results
                .iter()
                .filter(|(_, result)| result.has_run)
                .map(|(id, _)| id.clone())
                .collect();
            if lane[source].state != StepState::Succeeded {
                undone.iter().for_each(|id| {
                    _ = lane[source].results.get_mut(id).map(|result| result.state = ExecutionState::Failed)
                });
            }
        }
        for at in graph.order.iter().copied() {
            let is_anew = graph.needs[at].iter().any(|need| lane[*need].state == StepState::Pending);
            let step = &mut lane[at];
            if is_anew || step.is_held_back || matches!(step.state, StepState::Failed | StepState::Cancelled)
            {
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
            has_news_of_others: false,
            unmet_rules: None,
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
            "FAILURES",
            is_listable.then(|| hosts(|result| result.state != ExecutionState::Succeeded)).flatten(),
        ),
        ("EXIT_CODE", own.and_then(|own| own.exit_code).map(|code| code.to_string())),
        ("STDOUT", own.and_then(|own| own.stdout.clone())),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name, value?)))
}
