//! A cluster loses its leader, its ZooKeeper or its database.

use std::collections::BTreeSet;

use drover_e2e::*;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP, SIGTERM};
use serde_json::{Value, json};

use crate::cluster::pin;
use crate::crons::ms;
use crate::*;

const ALL: &[usize] = &[0, 1, 2];

/// Each second, on h1, it appends its slot to the file `slots`. Returns the path of its runs.
fn each_second(fleet: &Fleet) -> String {
    let cron = crons::cron(fleet, "h1", "echo $DROVER_SCHEDULED_AT >> @/slots", json!({"overlap": "allow"}));
    format!("/crons/{}/runs", id(&fleet.api.post("/crons", cron).ok()))
}

fn await_firings(fleet: &Fleet) {
    let before = fleet.lines("slots").len();
    eventually("the cron fires", || fleet.lines("slots").len() >= before + 3);
}

/// Every slot has one run, and none has run twice.
fn whole_history(fleet: &Fleet, runs: &str) -> Vec<Value> {
    let (ran, runs) = (fleet.lines("slots"), fleet.api.list(runs));
    assert!(
        runs.windows(2).all(|pair| ms(&pair[0]["scheduled_at"]) - ms(&pair[1]["scheduled_at"]) == 1000),
        "{runs:?}"
    );
    assert_eq!(ran.iter().collect::<BTreeSet<_>>().len(), ran.len());
    for run in runs.iter().filter(|run| run["state"] != "running") {
        assert_eq!(
            ran.iter().any(|slot| ms(&json!(slot)) == ms(&run["scheduled_at"])),
            run["state"] == "succeeded",
            "{run}"
        );
    }
    runs
}

fn held(fleet: &Fleet, name: &str) -> String {
    fleet.here(&format!("echo $DROVER_EXECUTION_ID >> @/{name}; {}; echo done", gate("go")))
}

#[test]
fn batches_queues_and_waiting_calls_carry_on_after_the_leader_dies() {
    let mut fleet = Fleet::cluster(4);
    let leader = fleet.await_leader(ALL);
    let others: Vec<usize> = fleet.members().filter(|number| *number != leader).collect();
    let api = fleet.api_of(others[0]);
    let batched = api.start("*", &held(&fleet, "batched"), json!({"batch": "1"}));
    let steps = json!([{"id": "a", "target": "h2", "run": held(&fleet, "steps")}, {"id": "b", "target": "h3", "needs": ["a"], "run": held(&fleet, "steps")}]);
    let queue = api.post("/queues", json!({"steps": steps})).ok();
    let (own, job) = (fleet.api_of(others[0]), Api::shell("h4", &held(&fleet, "awaited"), NONE));
    let waiting = std::thread::spawn(move || own.post("/jobs?wait=120", job).ok());
    let counts = |fleet: &Fleet| ["batched", "steps", "awaited"].map(|name| fleet.lines(name).len());
    eventually("all three have begun", || counts(&fleet) == [1, 1, 1]);

    fleet.member(leader).kill();
    open(&fleet, "go");
    assert_eq!(waiting.join().unwrap()["executions"]["items"][0]["stdout"], "done\n");
    assert_eq!(api.wait(&batched)["counts"], json!({"succeeded": 4}));
    assert_eq!(api.get(&format!("/queues/{}?wait=120", id(&queue))).ok()["state"], "succeeded");
    assert_eq!(counts(&fleet), [4, 2, 1]);

    // One that stops cleanly is not missed.
    let second = fleet.await_leader(&others);
    signal(fleet.member(second).pid(), SIGTERM);
    assert_eq!(fleet.member(second).exit_code(), Some(0));
    let api = fleet.api_of(fleet.await_leader(&[others[0] + others[1] - second]));
    assert_eq!(api.get("/cluster").ok()["silent"], json!([fleet.member(leader).address]));
    assert_eq!(api.post("/jobs?wait=60", Api::shell("*", "true", NONE)).ok()["state"], "succeeded");
}

/// Case 18.
#[test]
fn a_leader_that_is_frozen_past_its_lease_fires_no_slot_twice() {
    let mut fleet = Fleet::cluster(0);
    let leader = fleet.await_leader(ALL);
    pin(&mut fleet, "h1", (leader + 1) % 3);
    let runs = each_second(&fleet);
    await_firings(&fleet);
    signal(fleet.member(leader).pid(), SIGSTOP);
    let heir = fleet.await_leader(&[(leader + 1) % 3, (leader + 2) % 3]);
    await_firings(&fleet);
    signal(fleet.member(leader).pid(), SIGCONT);
    assert_eq!(fleet.await_leader(ALL), heir);
    await_firings(&fleet);
    assert!(whole_history(&fleet, &runs).iter().any(|run| run["state"] == "missed"));
    assert_eq!(fleet.api_of(leader).run("h1", "true", NONE)["state"], "succeeded");
    assert!(fleet.cli(&["audit", "verify"]).ok().starts_with("OK"));
}

/// Case 19.
#[test]
fn work_goes_on_without_zookeeper_and_all_register_again() {
    let mut fleet = Fleet::cluster(3);
    let (job, runs) = (fleet.api.start("*", &held(&fleet, "ran"), NONE), each_second(&fleet));
    let await_all_registered = |fleet: &Fleet| {
        fleet.await_registered();
        eventually("the schedulers are registered", || {
            fleet.api.list("/schedulers").iter().all(|one| one["registered"] == true)
        });
        fleet.await_leader(ALL)
    };
    for outage in 0..3 {
        await_all_registered(&fleet);
        match outage {
            2 => fleet.zookeeper().empty(),
            _ => fleet.zookeeper().stop(),
        }
        // Twice a scheduler's session timeout, and once twice an agent's.
        sleep_s(if outage == 1 { 24.0 } else { 8.0 });
        assert_eq!(fleet.api.get("/cluster").ok()["zookeeper"]["ok"], false);
        assert_eq!(fleet.host("h1")["registered"], NONE);
        assert_eq!(fleet.api.run("h2", "true", NONE)["state"], "succeeded");
        await_firings(&fleet);
        fleet.zookeeper().resume();
    }
    let leader = await_all_registered(&fleet);

    // Even with the leader gone as well.
    fleet.zookeeper().stop();
    fleet.member(leader).kill();
    fleet.api = fleet.api_of(fleet.await_leader(&[(leader + 1) % 3, (leader + 2) % 3]));
    await_firings(&fleet);
    open(&fleet, "go");
    assert_eq!(
        (fleet.api.wait(&job)["counts"].clone(), fleet.lines("ran").len()),
        (json!({"succeeded": 3}), 3)
    );
    whole_history(&fleet, &runs);
}

#[test]
fn without_the_database_work_is_refused_and_results_wait() {
    let mut fleet = Fleet::cluster(3);
    let job = fleet.api.start("*", &held(&fleet, "ran"), NONE);
    fleet.await_states(&job, "running running running");
    fleet.postgres.as_mut().unwrap().stop();
    open(&fleet, "go");
    for pause in [0.0, 5.0] {
        sleep_s(pause);
        for api in fleet.members().map(|number| fleet.api_of(number)) {
            api.post("/jobs", Api::shell("h1", "true", NONE)).refused(503, "database");
            eventually("it is not ready", || api.get("//readyz").status == 503);
            eventually("it says why", || api.get("/cluster").ok()["database"]["ok"] == false);
        }
    }
    assert_eq!(fleet.cli(&["cluster"]).code, 1);
    fleet.postgres.as_mut().unwrap().resume();
    fleet.await_leader(ALL);
    assert_eq!(
        column(fleet.api.wait(&job)["executions"]["items"].as_array().unwrap(), "stdout"),
        "done\n done\n done\n"
    );
    assert_eq!((fleet.api.list("/jobs").len(), fleet.lines("ran").len()), (1, 3));
}

#[test]
fn a_leader_that_the_others_cannot_reach_gives_way() {
    let mut fleet = Fleet::start(Setup { hosts: 3, peers: 2, has_cables: true, ..Setup::default() });
    let leader = fleet.await_leader(ALL);
    fleet.member(leader).cables[0].set(Flow::Cut);
    eventually("another leads", || fleet.await_leader(ALL) != leader);
    assert_eq!(fleet.api.post("/jobs?wait=60", Api::shell("*", "true", NONE)).ok()["state"], "succeeded");

    // One that has lost only the database passes its agents' files on to the leader.
    let follower = 3 - leader - fleet.await_leader(ALL);
    pin(&mut fleet, "pinned", follower);
    fleet.member(follower).cables[1].set(Flow::Cut);
    fleet.api = fleet.api_of(leader);
    std::fs::write(fleet.path("sent"), "text").unwrap();
    fleet.cli(&["put", "pinned", "sent", &fleet.here("@/arrived")]).ok();
    assert_eq!(fleet.api.run("pinned", "seq 50000 | cut -c1", NONE)["stdout_bytes"], 100_000);
}
