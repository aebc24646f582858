//! Fills a scheduler with the largest things that the dashboard shows, and has a browser time them.

use std::process::Command;

use drover_e2e::{Api, eventually};
use serde_json::{Value, json};

use crate::report::{row, seconds};
use crate::{Bench, swarm};

const HOSTS: usize = 10_000;
const STEPS: usize = 500;
const LAYER: usize = 20;

pub fn in_a_browser(bench: &Bench) {
    let fleet = bench.fleet(1);
    let id = |made: Value| made["id"].as_str().expect("an id").to_owned();
    let log = fleet.api.start("h1", "seq 100000", Value::Null);
    let step = |at: usize| {
        let earlier = || format!("s{}", (at / LAYER - 1) * LAYER + fastrand::usize(..LAYER));
        let needs: std::collections::BTreeSet<String> =
            (0..2).filter(|_| at >= LAYER).map(|_| earlier()).collect();
        json!({"id": format!("s{at}"), "target": "h1", "run": "true", "needs": needs})
    };
    let steps: Vec<Value> = (0..STEPS).map(step).collect();
    let queue = id(fleet.api.post("/queues", json!({"name": "wide", "steps": steps})).ok());
    eventually("the queue ends", || fleet.api.get(&format!("/queues/{queue}")).ok()["state"] == "succeeded");

    let (took, _swarm) = seconds(|| swarm::start(&fleet, HOSTS));
    row(&format!("{HOSTS} simulated hosts enrol and connect"), format!("{took:.1} s"));
    let everywhere = Api::shell("web-*,db-*,cache-*", "versions", Value::Null);
    let (took, job) = seconds(|| fleet.api.post("/jobs?wait=60", everywhere).ok());
    row("a job on them all", format!("{took:.1} s, {}", job["counts"]));

    let ids = [("BENCH_JOB", id(job)), ("BENCH_LOG", log), ("BENCH_QUEUE", queue)];
    let printed = fleet.scheduler.log();
    let link = printed.split_whitespace().find(|word| word.contains("/sign-in#")).expect("a sign-in link");
    let status = Command::new("npx")
        .args(["playwright", "test", "--config", "bench/browser"])
        .envs(ids)
        .envs([("BENCH_LINK", link), ("BENCH_TOKEN", &fleet.token)])
        .status();
    assert!(status.expect("Playwright starts").success());
}
