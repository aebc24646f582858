//! The command path: one command, many at once, and what waiting for them costs.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use drover_e2e::{Agent, Api, Fleet, Process, binary};
use serde_json::{Value, json};

use crate::Bench;
use crate::report::{Timings, cpu_seconds, pss_mib, rate, row};
use crate::thrift::Thrift;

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

/// Calls `work` once for each number under `count`, from 16 clients at once.
pub fn in_parallel(fleet: &Fleet, count: usize, work: impl Fn(&Api, usize) + Sync) {
    let (clients, work) = (clients(fleet, 16), &work);
    std::thread::scope(|scope| {
        for (first, api) in clients.iter().enumerate() {
            let numbers = (first..count).step_by(clients.len());
            scope.spawn(move || numbers.for_each(|number| work(api, number)));
        }
    });
}

pub fn latency(bench: &Bench) {
    let fleet = bench.fleet(1);
    let show = |what: &str, timings: Timings| row(what, bench.floor.beside(&timings));
    let shell = |command: &str| Api::shell("h1", command, Value::Null);
    show("`true` over REST", Timings::of(3000, || run(&fleet.api, &shell("true"))));
    let mutation = r#"mutation { createJob(wait: 60, input: {target: "h1", module: "shell", params: {command: "true"}}) { state } }"#;
    let over_graphql = || assert_eq!(fleet.api.graphql(mutation)["data"]["createJob"]["state"], "SUCCEEDED");
    show("`true` over GraphQL", Timings::of(1000, over_graphql));
    let thrift = Thrift::connect(&fleet);
    show("`true` over Thrift", Timings::of(1000, || thrift.run("h1", "true")));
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

/// Of the agent as it ships, if `cargo xtask bench` has built that.
pub fn memory(bench: &Bench) {
    const IDLE_S: u64 = 20;
    let mut fleet = bench.fleet(0);
    let program = std::env::var_os("SHIPPED_AGENT").map_or(binary("drover-agent"), Into::into);
    let (token, data) = (fleet.join_token(json!({})), fleet.path("h1"));
    let mut command = Command::new(&program);
    command.args(["--name=h1", "--reboot-command=false", "--join", &token, "--data"]).arg(&data);
    fleet.agents.push(Agent::of("h1", data, Process::start(&mut command, &fleet.path("h1.log"))));
    fleet.await_online("h1", true);
    (0..100).for_each(|_| _ = run(&fleet.api, &Api::shell("h1", "true", Value::Null)));
    sleep(Duration::from_secs(2));
    let both = [fleet.agents[0].process.pid(), fleet.agents[0].keeper().expect("a keeper")];
    let sum = |measure: fn(u32) -> f64| both.map(measure).iter().sum::<f64>();
    let before = sum(cpu_seconds);
    sleep(Duration::from_secs(IDLE_S));
    let share = 100.0 * (sum(cpu_seconds) - before) / IDLE_S as f64;
    row("the only agent and its keeper, idle", format!("{:.1} MiB PSS, {share:.3}% of a core", sum(pss_mib)));
    row("the scheduler, idle", format!("{:.1} MiB PSS", pss_mib(fleet.scheduler.pid())));
}
