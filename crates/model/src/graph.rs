//! The order of a queue's steps: which is due, and whether it is to run.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::Error;
use crate::names::shorten;
use crate::queue_file::Flaw;
use crate::queues::{StepSpec, StepState, StepTarget, When};

/// Steps are known by their place in the file.
#[derive(Clone, Debug)]
pub struct Graph {
    pub needs: Vec<Vec<usize>>,
    pub needed_by: Vec<Vec<usize>>,
    /// The step whose hosts this one targets.
    pub hosts_from: Vec<Option<usize>>,
    /// Each step comes after all that it needs.
    pub order: Vec<usize>,
    when: Vec<When>,
}

/// How a step's id appears in the names of variables.
pub fn variable_name(id: &str) -> String {
    id.to_ascii_uppercase().replace(['-', '.'], "_")
}

impl Graph {
    pub fn new(steps: &[StepSpec]) -> Result<Self, Flaw> {
        let flaw =
            |at: usize, why: String| Flaw { step: Some(at), error: steps[at].blame(Error::invalid(why)) };
        let mut places = HashMap::new();
        for (at, step) in steps.iter().enumerate() {
            if let Some(other) = places.insert(variable_name(&step.id), at) {
                return Err(flaw(at, format!("an earlier step has the same id, `{}`", steps[other].id)));
            }
        }
        let find = |at: usize, id: &String| {
            let found = places.get(&variable_name(id)).copied();
            found.ok_or_else(|| flaw(at, format!("there is no step `{}`", shorten(id, 80))))
        };
        let mut graph = Self {
            needs: Vec::new(),
            needed_by: vec![Vec::new(); steps.len()],
            hosts_from: Vec::new(),
            order: Vec::new(),
            when: steps.iter().map(|step| step.when.unwrap_or_default()).collect(),
        };
        for (at, step) in steps.iter().enumerate() {
            let mut needs =
                step.needs.iter().flatten().map(|id| find(at, id)).collect::<Result<Vec<_>, _>>()?;
            needs.sort_unstable();
            needs.dedup();
            if needs.is_empty() && graph.when[at] == When::Failure {
                return Err(flaw(at, "with `when: failure` and no `needs` it would never run".into()));
            }
            needs.iter().for_each(|need| graph.needed_by[*need].push(at));
            graph.needs.push(needs);
            graph.hosts_from.push(match &step.target {
                Some(StepTarget::Step(source)) => Some(find(at, &source.step)?),
                _ => None,
            });
        }
        if let Err(cycle) = graph.sort() {
            let ids: Vec<&str> = cycle.iter().chain(&cycle[..1]).map(|at| &*steps[*at].id).collect();
            return Err(flaw(
                cycle[0],
                format!("it is in a cycle of `needs`: {}", shorten(&ids.join(" → "), 400)),
            ));
        }
        let mut later: HashMap<usize, HashSet<usize>> = HashMap::new();
        for (at, source) in
            graph.hosts_from.iter().enumerate().filter_map(|(at, source)| Some((at, (*source)?)))
        {
            let id = &steps[source].id;
            if !graph.needs[at].contains(&source)
                && !later.entry(source).or_insert_with(|| graph.after(source)).contains(&at)
            {
                return Err(flaw(at, format!("it targets the hosts of `{id}`, but does not need that step")));
            }
            if steps[source].module().is_none() {
                return Err(flaw(at, format!("it targets the hosts of `{id}`, which runs nothing")));
            }
        }
        Ok(graph)
    }

    /// Fills `order`, or returns a cycle.
    fn sort(&mut self) -> Result<(), Vec<usize>> {
        let mut unmet: Vec<usize> = self.needs.iter().map(Vec::len).collect();
        let mut free: VecDeque<usize> = (0..unmet.len()).filter(|at| unmet[*at] == 0).collect();
        while let Some(at) = free.pop_front() {
            self.order.push(at);
            for next in &self.needed_by[at] {
                unmet[*next] -= 1;
                free.extend((unmet[*next] == 0).then_some(next));
            }
        }
        let Some(mut at) = unmet.iter().position(|count| *count > 0) else { return Ok(()) };
        let (mut path, mut seen) = (Vec::new(), HashMap::new());
        while !seen.contains_key(&at) {
            seen.insert(at, path.len());
            path.push(at);
            at = *self.needs[at]
                .iter()
                .find(|need| unmet[**need] > 0)
                .expect("what is left needs what is left");
        }
        Err(path.split_off(seen[&at]))
    }

    /// The steps that come after this one and target its hosts.
    fn after(&self, step: usize) -> HashSet<usize> {
        let (mut is_seen, mut to_visit) = (vec![false; self.needs.len()], vec![step]);
        let mut found = HashSet::new();
        let wanted = self.hosts_from.iter().filter(|source| **source == Some(step)).count();
        while found.len() < wanted
            && let Some(at) = to_visit.pop()
        {
            found.extend((self.hosts_from[at] == Some(step)).then_some(at));
            to_visit.extend(
                self.needed_by[at].iter().filter(|next| !std::mem::replace(&mut is_seen[**next], true)),
            );
        }
        found
    }
}

/// How far a run has got. It has a lane for each subject, or just one, and each lane has every step.
/// A slot is one step in one lane: `lane * steps + step`.
pub struct Progress {
    pub graph: Graph,
    states: Vec<StepState>,
    unmet: Vec<usize>,
    open_in_lane: Vec<usize>,
    due: VecDeque<usize>,
}

impl Progress {
    pub fn new(graph: Graph, states: Vec<StepState>) -> Self {
        let mut progress =
            Self { graph, states, unmet: Vec::new(), open_in_lane: Vec::new(), due: VecDeque::new() };
        let is_open = |slot: &usize| !progress.states[*slot].is_final();
        let unmet =
            (0..progress.states.len()).map(|slot| progress.needs(slot).filter(is_open).count()).collect();
        let open = (0..progress.lanes()).map(|lane| progress.slots(lane).filter(is_open).count()).collect();
        (progress.unmet, progress.open_in_lane) = (unmet, open);
        progress
    }

    pub fn lanes(&self) -> usize {
        self.states.len() / self.graph.needs.len()
    }

    pub fn slots(&self, lane: usize) -> std::ops::Range<usize> {
        lane * self.graph.needs.len()..(lane + 1) * self.graph.needs.len()
    }

    pub fn lane_and_step(&self, slot: usize) -> (usize, usize) {
        (slot / self.graph.needs.len(), slot % self.graph.needs.len())
    }

    pub fn needs(&self, slot: usize) -> impl ExactSizeIterator<Item = usize> + use<'_> {
        let step = self.lane_and_step(slot).1;
        self.graph.needs[step].iter().map(move |need| slot - step + need)
    }

    /// Gives the lane its turn.
    pub fn release(&mut self, lane: usize) {
        let due = self
            .slots(lane)
            .filter(|slot| self.states[*slot] == StepState::Pending && self.unmet[*slot] == 0);
        self.due.extend(due);
    }

    /// The next step all of whose needs have ended, and whether it is to run rather than be skipped.
    pub fn next_due(&mut self) -> Option<(usize, bool)> {
        let slot = std::iter::from_fn(|| self.due.pop_front())
            .find(|slot| self.states[*slot] == StepState::Pending)?;
        let mut needs = self.needs(slot).map(|need| self.states[need]);
        let is_to_run = match self.graph.when[self.lane_and_step(slot).1] {
            When::Success => needs.all(|state| state == StepState::Succeeded),
            When::Failure => needs.any(|state| state == StepState::Failed),
            When::Always => true,
        };
        Some((slot, is_to_run))
    }

    /// For a step that has not ended.
    pub fn set(&mut self, slot: usize, state: StepState) {
        self.states[slot] = state;
        if state.is_final() {
            let (lane, step) = self.lane_and_step(slot);
            self.open_in_lane[lane] -= 1;
            for next in self.graph.needed_by[step].iter().map(|next| slot - step + next) {
                self.unmet[next] -= 1;
                self.due.extend((self.unmet[next] == 0).then_some(next));
            }
        }
    }

    /// Once the lane has ended: whether it succeeded. A failure stands, whatever ran because of it.
    pub fn outcome(&self, lane: usize) -> Option<bool> {
        let is_bad = |slot: usize| matches!(self.states[slot], StepState::Failed | StepState::Cancelled);
        (self.open_in_lane[lane] == 0).then(|| !self.slots(lane).any(is_bad))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queues::StepState::*;

    fn random_steps(random: &mut fastrand::Rng) -> Vec<StepSpec> {
        let mut steps: Vec<StepSpec> = (0..random.usize(1..12))
            .map(|at| {
                let needs: Vec<String> =
                    (0..at).filter(|_| random.u8(..3) == 0).map(|need| need.to_string()).collect();
                let when = (!needs.is_empty()).then(|| When::ALL[random.usize(..3)]);
                StepSpec { id: at.to_string(), needs: Some(needs), when, ..StepSpec::default() }
            })
            .collect();
        random.shuffle(&mut steps);
        steps
    }

    #[test]
    fn each_step_is_due_once_after_its_needs_and_every_run_ends_across_restarts() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let (steps, lanes) = (random_steps(&mut random), random.usize(1..4));
            let mut states = vec![Pending; steps.len() * lanes];
            let restart = |states: &[StepState]| {
                let mut progress = Progress::new(Graph::new(&steps).unwrap(), states.into());
                (0..lanes).for_each(|lane| progress.release(lane));
                progress
            };
            let (mut progress, mut running) = (restart(&states), Vec::new());
            loop {
                while let Some((slot, is_to_run)) = progress.next_due() {
                    let (step, lane_start) = (&steps[slot % steps.len()], slot - slot % steps.len());
                    let place = |id: &String| steps.iter().position(|step| step.id == *id).unwrap();
                    let needs: Vec<_> =
                        step.needs.iter().flatten().map(|id| states[lane_start + place(id)]).collect();
                    assert!(states[slot] == Pending && needs.iter().all(|state| state.is_final()));
                    let expected = match step.when {
                        Some(When::Always) => true,
                        Some(When::Failure) => needs.contains(&Failed),
                        _ => !needs.contains(&Failed) && !needs.contains(&Skipped),
                    };
                    assert_eq!(is_to_run, expected);
                    states[slot] = if is_to_run { Running } else { Skipped };
                    progress.set(slot, states[slot]);
                    running.extend(is_to_run.then_some(slot));
                }
                if running.is_empty() {
                    break;
                }
                let slot = running.swap_remove(random.usize(..running.len()));
                states[slot] = if random.u8(..4) == 0 { Failed } else { Succeeded };
                progress.set(slot, states[slot]);
                if random.u8(..5) == 0 {
                    progress = restart(&states);
                }
            }
            for (lane, states) in states.chunks(steps.len()).enumerate() {
                assert!(states.iter().all(|state| state.is_final()));
                assert_eq!(progress.outcome(lane), Some(!states.contains(&Failed)));
            }
        }
    }

    #[test]
    fn a_cycle_is_always_found_and_each_step_named_needs_the_next() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let mut steps = random_steps(&mut random);
            let id = steps[0].id.clone();
            let need = steps[0].needs.iter().flatten().next().unwrap_or(&id).clone();
            steps.iter_mut().find(|step| step.id == need).unwrap().needs.get_or_insert_default().push(id);
            let message = Graph::new(&steps).unwrap_err().error.message;
            let cycle: Vec<&str> = message.rsplit(": ").next().unwrap().split(" → ").collect();
            let needs = |id: &str| steps.iter().find(|step| step.id == id).unwrap().needs.clone().unwrap();
            assert!(
                cycle.first() == cycle.last()
                    && cycle.windows(2).all(|pair| needs(pair[0]).contains(&pair[1].into()))
            );
        }
    }
}
