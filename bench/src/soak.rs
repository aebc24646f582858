//! An hour of mixed load, which must leave memory, open files and the journals as they were.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use drover_e2e::{Api, Fleet, proc_field};
use serde_json::{Value, json};

use crate::Bench;
use crate::commands::run;
use crate::report::row;

const HOSTS: usize = 5;
const SAMPLES: usize = 12;
const SAMPLE_INTERVAL: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(500);

/// Each is repeated by a client of its own.
const LOADS: [fn(&Fleet, &Api); 6] = [commands, failures, queue, module_and_file, reading, administration];

fn commands(_: &Fleet, api: &Api) {
    run(api, &Api::shell("*", "seq 2000", Value::Null));
    run(api, &json!({"target": "*", "module": "ping"}));
}

fn failures(_: &Fleet, api: &Api) {
    assert_eq!(api.run("h1", "sleep 9", json!({"timeout_s": 1}))["state"], "timed_out");
    assert_eq!(api.run("h2", "echo no >&2; false", Value::Null)["state"], "failed");
    let id = api.start("h3", "sleep 9", Value::Null);
    assert_eq!(api.post(&format!("/jobs/{id}/cancel?wait=60"), Value::Null).ok()["state"], "cancelled");
}

fn queue(_: &Fleet, api: &Api) {
    let steps = json!([
        {"id": "a", "target": "h1", "run": "echo a"},
        {"id": "b", "target": "h2,h3", "run": "true", "needs": ["a"]},
    ]);
    assert_eq!(api.post("/queues?wait=60", json!({"steps": steps})).ok()["state"], "succeeded");
}

fn module_and_file(fleet: &Fleet, api: &Api) {
    run(api, &json!({"target": "h4", "module": "greet"}));
    fs::write(fleet.path("sent"), fastrand::u64(..).to_string().repeat(1000)).expect("a temporary file");
    fleet.cli(&["put", "h5", "sent", &fleet.here("@/received")]).ok();
}

/// On a new connection each time, with a viewer that leaves without a word.
fn reading(fleet: &Fleet, _: &Api) {
    let api = fleet.api.with_token(&fleet.token);
    ["/jobs", "/hosts", "/audit", "/crons"].iter().for_each(|path| _ = api.get(path).ok());
    api.graphql("{ queues { nodes { id state } } }");
    assert_eq!(api.events("/events").take(3).count(), 3);
}

fn administration(_: &Fleet, api: &Api) {
    let id = api.post("/tokens", json!({})).ok()["id"].take();
    let removed = api.send("DELETE", &format!("/tokens/{}", id.as_str().expect("an id")), Value::Null);
    assert!(removed.status < 300, "{}", removed.text());
    api.send("PATCH", "/hosts/h1", json!({"labels": {"turn": fastrand::u32(..).to_string()}})).ok();
    api.with_token("drv_wrong").get("/jobs").refused(401, "");
}

/// Memory that is the process's own, since its share of the program's pages depends on what else runs.
fn state_of(pids: &[u32]) -> String {
    let kib: u64 = pids.iter().map(|pid| proc_field(*pid, "status", "RssAnon")).sum();
    let files: usize =
        pids.iter().map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count)).sum();
    format!("{:.1} MiB, {files} files", kib as f64 / 1024.0)
}

pub fn an_hour(bench: &Bench) {
    let fleet = bench.fleet(HOSTS);
    fleet.cli(&["module", "new", "greet", "--language", "python"]).ok();
    fleet.cli(&["module", "publish", "greet"]).ok();
    fleet.api.send("PATCH", "/settings", json!({"job_retention_s": 600})).ok();
    for mode in ["scheduler", "agent"] {
        let job = Api::shell("*", "date", Value::Null);
        fleet.api.post("/crons", json!({"rule": "* * * * * *", "mode": mode, "job": job})).ok();
    }
    let agents =
        fleet.agents.iter().flat_map(|agent| [agent.process.pid(), agent.keeper().expect("a keeper")]);
    let (agents, is_over, rounds) = (agents.collect::<Vec<_>>(), AtomicBool::new(false), AtomicU64::new(0));
    let kib = |path: std::path::PathBuf| path.metadata().map_or(0, |file| file.len() >> 10);
    std::thread::scope(|scope| {
        let repeat = |load: fn(&Fleet, &Api)| {
            let (api, fleet, is_over, rounds) =
                (fleet.api.with_token(&fleet.token), &fleet, &is_over, &rounds);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    load(fleet, &api);
                    rounds.fetch_add(1, Relaxed);
                    sleep(PAUSE);
                }
            })
        };
        let clients = LOADS.map(repeat);
        for sample in (1..=SAMPLES).take_while(|_| clients.iter().all(|client| !client.is_finished())) {
            sleep(SAMPLE_INTERVAL);
            let journals: u64 = fleet.agents.iter().map(|agent| kib(agent.data.join("journal"))).sum();
            let (minutes, log) =
                (sample as u64 * SAMPLE_INTERVAL.as_secs() / 60, kib(fleet.data().join("drover.db-wal")));
            row(
                &format!(
                    "{minutes} min, {} rounds, {} audit entries",
                    rounds.load(Relaxed),
                    fleet.api.get("/audit/checkpoint").ok()["seq"]
                ),
                format!(
                    "scheduler {}, log {log} KiB; agents {}, journals {journals} KiB",
                    state_of(&[fleet.scheduler.pid()]),
                    state_of(&agents)
                ),
            );
        }
        is_over.store(true, Relaxed);
    });
}
