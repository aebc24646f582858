//! The command path: one command, many at once, and what waiting for them costs.

use std::time::Duration;

use drover_e2e::{Api, Fleet, memory_kib};
use serde_json::{Value, json};

use crate::Bench;
use crate::report::{Timings, rate, row};

const AGENTS: usize = 50;

/// Returns on how many hosts it ran.
pub fn run(api: &Api, job: &Value) -> usize {
    let ended = api.post("/jobs?wait=120", job.clone()).ok();
    assert_eq!(ended["state"], "succeeded", "{ended}");
    ended["total"].as_u64().expect("a count") as usize
}

/// Clients with a connection each.
pub fn clients(fleet: &Fleet, count: usize) -> Vec<Api> {
    (0..count).map(|_| fleet.api.with_token(&fleet.token)).collect()
}

pub fn latency(bench: &Bench) {
    let fleet = bench.fleet(1);
    let show = |what: &str, timings: Timings| row(what, bench.floor.beside(&timings));
    let shell = |command: &str| Api::shell("h1", command, Value::Null);
    show("`true` over REST", Timings::of(3000, || run(&fleet.api, &shell("true"))));
    let mutation = r#"mutation { createJob(wait: 60, input: {target: "h1", module: "shell", params: {command: "true"}}) { state } }"#;
    let over_graphql = || assert_eq!(fleet.api.graphql(mutation)["data"]["createJob"]["state"], "SUCCEEDED");
    show("`true` over GraphQL", Timings::of(1000, over_graphql));
    show("`true` from the CLI", Timings::of(300, || fleet.cli(&["run", "h1", "--", "true"]).ok()));
    show("ping over REST", Timings::of(1000, || run(&fleet.api, &json!({"target": "h1", "module": "ping"}))));
    row("1 MB of output over REST", Timings::of(50, || run(&fleet.api, &shell("yes | head -c 1000000"))));
}

pub fn throughput(bench: &Bench) {
    let fleet = bench.fleet(AGENTS);
    let clients = clients(&fleet, AGENTS);
    let show = |what: &str, rate: f64| {
        row(
            what,
            format!("{rate:.0}/s ({:.0}% of bare spawns)", 100.0 * rate / bench.floor.spawns_per_second),
        );
    };
    let on = |target: &str| Api::shell(target, "true", Value::Null);
    show("`true` on all 50 agents, 8 jobs at a time", rate(8, 15, |at| run(&clients[at], &on("*"))));
    show(
        "`true` on one agent a job, 50 at a time",
        rate(AGENTS, 15, |at| run(&clients[at], &on(&format!("h{}", at + 1)))),
    );
}

pub fn memory(bench: &Bench) {
    let fleet = bench.fleet(1);
    (0..100).for_each(|_| _ = run(&fleet.api, &Api::shell("h1", "true", Value::Null)));
    std::thread::sleep(Duration::from_secs(6));
    let mib = |pid: u32| memory_kib(pid, "smaps_rollup", "Pss") as f64 / 1024.0;
    let agent = &fleet.agents[0];
    let both = mib(agent.process.pid()) + mib(agent.keeper().expect("a keeper"));
    row("the only agent and its keeper, idle, PSS", format!("{both:.1} MiB"));
    row("the scheduler, idle, PSS", format!("{:.1} MiB", mib(fleet.scheduler.pid())));
}
