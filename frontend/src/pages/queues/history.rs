//! A queue's steps by its recent runs, so that a recurring failure looks unlike a one-off.

use drover_model::queues::{GetQueue, ListQueues, Queue};
use std::collections::HashMap;

use super::steps::paints;
use crate::pages::prelude::*;

const RUNS: u32 = 16;
const ROW_PX: usize = 32;

pub fn grid(queue: Remote<Queue>) -> View {
    let queue = queue.get().unwrap_or_default();
    let Some(name) = queue.name.clone() else {
        return panel(empty(
            "This queue has no name",
            "Runs are compared by their name. Give it one in its file.",
            link_button("button", &address::to("/queues/new", &[("from", &queue.id)]), "Open in the editor"),
        ));
    };
    let steps: Vec<String> =
        queue.spec.iter().flat_map(|spec| spec.steps()).map(|step| step.id.clone()).collect();
    let runs = load(live::QUEUES, move || ListQueues {
        name: Some(name.clone()),
        limit: Some(RUNS),
        ..ListQueues::default()
    });
    let oldest_first = move || {
        runs.get().map(|page| page.items.iter().rev().cloned().collect::<Vec<_>>()).unwrap_or_default()
    };
    // By run, and then by step.
    let states = RwSignal::new(HashMap::<String, HashMap<String, &'static str>>::new());
    let read_run = move |id: String| {
        let run = load(live::QUEUES.of(&id), move || GetQueue { id: id.clone(), ..GetQueue::default() });
        Effect::new(move || {
            let Some(run) = run.get() else { return };
            let ids = run.spec.iter().flat_map(|spec| spec.steps()).map(|step| step.id.clone());
            states.update(|states| {
                _ = states.insert(
                    run.id.clone(),
                    ids.zip(paints(&run).into_iter().map(|(state, _)| state)).collect(),
                )
            });
        });
        None::<View>.view()
    };
    let header = runs.show(move |_| {
        let squares = oldest_first()
            .iter()
            .map(|run| {
                status::square(
                    run.state.as_str(),
                    &format!("The run of {}", run.created_at),
                    format!("/queues/{}", run.id),
                )
            })
            .collect();
        block("grid-line headers", parts![span("", "Whole run, oldest first"), block("map", squares)])
    });
    let total = steps.len();
    let row = move |at: usize| {
        let square = |run: &Queue| {
            let state = states.with(|states| states.get(&run.id)?.get(&steps[at]).copied());
            let href = address::to(&format!("/queues/{}", run.id), &[("step", &steps[at])]);
            state.map_or_else(
                || span("square", ""),
                |state| {
                    status::square(state, &format!("{} in the run of {}", steps[at], run.created_at), href)
                },
            )
        };
        block(
            "grid-line",
            parts![span("", &steps[at]), block("map", oldest_first().iter().map(square).collect())],
        )
    };
    let rows =
        Scroller::new(ROW_PX, total.into()).show("", "region", "Steps by recent runs".into(), false, row);
    block(
        "card run-grid",
        parts![header, rows, each(move || oldest_first().into_iter().map(|run| run.id).collect(), read_run)],
    )
}
