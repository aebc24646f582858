//! Kills the scheduler, agents and keepers at random under thousands of commands, and holds what was
//! reported against what really ran. `CHAOS_SEED` picks another series of faults.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use drover_e2e::*;
use serde_json::json;

use crate::*;

on_both!(nothing_runs_twice_and_no_report_is_false);

const HOSTS: usize = 4;
const JOBS: usize = 750;
const SUBMITTERS: usize = 3;

/// Repeats each request under one key until it is answered, as a careful client would.
fn submit(api: &Api, next: &AtomicUsize, command: &str) {
    while let number @ ..JOBS = next.fetch_add(1, Ordering::Relaxed) {
        let batches = (number % 4 == 0).then(|| json!({"batch": "2", "max_failures": "100%"}));
        let mut job = Api::shell(
            "*",
            &format!("{command}; sleep 0.0{}; exit {}", number % 7, number % 5 / 4),
            json!(batches),
        );
        job["deliver_within_s"] = json!((number % 2 == 0).then_some(600));
        let api = api.with_header("idempotency-key", &number.to_string());
        let mut reply = None;
        eventually("the job is accepted", || {
            reply = api
                .try_send("POST", if number % 3 == 0 { "/jobs?wait=1" } else { "/jobs" }, &job.to_string())
                .ok();
            reply.is_some()
        });
        let job = reply.unwrap().ok();
        if number % 25 == 0 {
            let _ = api.try_send("POST", &format!("/jobs/{}/cancel", id(&job)), "");
        }
    }
}

fn nothing_runs_twice_and_no_report_is_false(on_postgres: bool) {
    let seed = std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut fleet = Fleet::start(Setup { hosts: HOSTS, on_postgres, ..Setup::default() });
    let (api, next, command) =
        (fleet.api.clone(), AtomicUsize::new(0), fleet.here("echo $DROVER_EXECUTION_ID | tee -a @/ran"));
    let mut faults = [0; 3];
    std::thread::scope(|scope| {
        let submitters: Vec<_> =
            (0..SUBMITTERS).map(|_| scope.spawn(|| submit(&api, &next, &command))).collect();
        while !submitters.iter().all(|submitter| submitter.is_finished()) {
            sleep(Duration::from_millis(random.u64(100..600)));
            let (fault, agent) = ([0, 1, 1, 2][random.usize(..4)], random.usize(..HOSTS));
            faults[fault] += 1;
            match fault {
                0 => fleet.restart(),
                1 => fleet.agents[agent].restart(),
                _ => {
                    fleet.agents[agent].kill_with_keeper();
                    fleet.agents[agent].restart();
                }
            }
        }
    });
    eventually("every job has ended", || {
        let jobs = fleet.api.list("/jobs");
        jobs.iter()
            .filter(|job| job["state"] == "paused")
            .for_each(|job| _ = fleet.api.post(&format!("/jobs/{}/resume", id(job)), NONE));
        jobs.iter().all(|job| job["ended_at"].is_string())
    });

    let lines = fleet.lines("ran");
    let mut ran: HashSet<&str> = lines.iter().map(String::as_str).collect();
    assert_eq!(ran.len(), lines.len(), "a command ran twice (seed {seed})");
    let (jobs, mut states) = (fleet.api.list("/jobs"), BTreeMap::<String, usize>::new());
    let audited: BTreeMap<_, _> = fleet
        .api
        .list("/audit?action=execution.end")
        .iter()
        .rev()
        .map(|entry| (format!("{} {}", entry["job_id"], entry["host"]), entry["outcome"].clone()))
        .collect();
    for job in &jobs {
        for execution in fleet.api.list(&format!("/jobs/{}/executions", id(job))) {
            let (state, did_run) = (execution["state"].as_str().unwrap(), ran.remove(id(&execution)));
            let is_whole = did_run && execution["stdout"] == format!("{}\n", id(&execution));
            let is_true = match state {
                "succeeded" => is_whole && job["summary"].as_str().unwrap().ends_with("exit 0"),
                "failed" => is_whole && job["summary"].as_str().unwrap().ends_with("exit 1"),
                "unreachable" | "skipped" => !did_run,
                "cancelled" => job["state"] == "cancelled" && (execution["user"].is_string() || !did_run),
                // Only the death of a keeper may lose a result.
                "lost" => execution["error"] == "the host or its keeper stopped while this ran",
                _ => false,
            };
            assert!(is_true, "a false report (seed {seed}, ran: {did_run}): {execution}");
            assert_eq!(audited[&format!("{} {}", job["id"], execution["host"])], state);
            *states.entry(state.into()).or_default() += 1;
        }
    }
    println!("seed {seed}: {states:?}; kills of scheduler, agent and keeper: {faults:?}");
    assert!(ran.is_empty(), "these ran unrecorded: {ran:?}");
    assert!(jobs.len() == JOBS && states["succeeded"] > JOBS * HOSTS / 2);
    assert!(fleet.cli(&["audit", "verify"]).ok().starts_with("OK"));
}
