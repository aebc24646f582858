//! What a step costs, in queues of different lengths and shapes.

use serde_json::{Value, json};

use crate::Bench;
use crate::report::{Timings, row};

/// `needs` gives the steps that each step needs.
fn queue(steps: usize, needs: fn(usize) -> Vec<usize>) -> Value {
    let id = |at: usize| format!("s{at}");
    let step = |at: usize| json!({"id": id(at), "target": "h1", "run": "true", "needs": needs(at).into_iter().map(id).collect::<Value>()});
    json!({"steps": (0..steps).map(step).collect::<Value>()})
}

pub fn chains(bench: &Bench) {
    let fleet = bench.fleet(1);
    let show = |what: &str, steps: usize, timings: Timings| {
        let (whole, each) = (timings.median(), timings.median() / steps as f64);
        row(what, format!("{whole:.0} ms: {each:.2} ms a step ({:.1} floors)", each / bench.floor.ms));
    };
    let over_rest = |runs: usize, queue: Value| {
        Timings::of(runs, || {
            assert_eq!(fleet.api.post("/queues?wait=170", queue.clone()).ok()["state"], "succeeded")
        })
    };
    let chain = |at: usize| Vec::from_iter(at.checked_sub(1));
    for (steps, runs) in [(50, 30), (1000, 3), (10_000, 1)] {
        show(&format!("a chain of {steps} steps over REST"), steps, over_rest(runs, queue(steps, chain)));
    }
    std::fs::write(fleet.path("chain.json"), queue(50, chain).to_string()).expect("a temporary file");
    show(
        "a chain of 50 steps from the CLI",
        50,
        Timings::of(20, || fleet.cli(&["queue", "submit", "chain.json"]).ok()),
    );
    let layers = |at: usize| {
        (at / 10).checked_sub(1).map(|layer| (layer * 10..layer * 10 + 10).collect()).unwrap_or_default()
    };
    for steps in [1000, 10_000] {
        show(&format!("{steps} steps in layers of 10"), steps, over_rest(1, queue(steps, layers)));
        show(&format!("{steps} independent steps"), steps, over_rest(1, queue(steps, |_| Vec::new())));
    }
    let latest = format!("/queues/{}", fleet.api.list("/queues")[0]["id"].as_str().expect("an id"));
    row("reading a queue of 10000 steps", Timings::of(10, || fleet.api.get(&latest).status));
}
