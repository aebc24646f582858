//! The update of schedulers.

use std::sync::atomic::{AtomicBool, Ordering};

use drover_e2e::*;
use serde_json::Value;

use crate::updates::next;
use crate::*;

fn roll_out(fleet: &Fleet, version: &str) -> (i32, Vec<Value>) {
    let ended = fleet.cli(&["release", "schedulers", version, "--json"]);
    let rollout: Value = serde_json::from_str(&ended.stdout).expect(&ended.stderr);
    (ended.code, rollout["schedulers"].as_array().expect(&ended.stdout).clone())
}

#[test]
fn a_standalone_scheduler_updates_and_rolls_back_around_a_running_command() {
    let mut fleet = Fleet::of(1);
    let long = fleet.api.start("h1", &fleet.here(&format!("echo a; {}; echo b", gate("go"))), NONE);
    fleet.publish("server", &next("drover"), NEXT);
    fleet.publish_script("server", "broken", "exit 3");
    assert_eq!(roll_out(&fleet, NEXT).0, 0);
    let (code, turns) = roll_out(&fleet, "broken");
    assert_eq!(
        (code, column(&turns, "error")),
        (1, "it was rolled back: it stopped by itself (exit status: 3)".into())
    );
    assert_eq!(fleet.scheduler.status(), None, "it has kept its process id");
    fleet.restart();
    assert_eq!(column(&fleet.api.list("/schedulers"), "version"), NEXT);
    open(&fleet, "go");
    assert_eq!(fleet.api.wait(&long)["executions"]["items"][0]["stdout"], "a\nb\n");
    assert_eq!(
        column(&fleet.api.list("/audit?action=scheduler_rollout.result"), "outcome"),
        "failed succeeded"
    );

    std::fs::write(fleet.scheduler.data.join("release.pub"), "ab".repeat(32)).unwrap();
    assert!(
        column(&roll_out(&fleet, "broken").1, "error").contains("not signed by the key that is pinned here")
    );
}

/// Runs one command on every host, through whichever scheduler answers, as a client behind a balancer would.
fn run_anywhere(fleet: &Fleet, number: usize) -> Value {
    let job = Api::shell("*", &fleet.here("echo $DROVER_EXECUTION_ID >> @/ran"), NONE).to_string();
    let (mut ended, mut members) = (NONE, fleet.members().cycle().skip(number % 3));
    eventually("a scheduler gives the job's end", || {
        let api = fleet.api_of(members.next().unwrap()).with_header("idempotency-key", &number.to_string());
        let reply = api.try_send("POST", "/jobs?wait=60", &job).ok().filter(|reply| reply.status != 503);
        reply.map(|reply| ended = reply.ok()).is_some()
    });
    ended
}

#[test]
fn a_cluster_updates_under_load_with_no_failed_job_and_its_leader_last() {
    let fleet = Fleet::cluster(4);
    let leader = fleet.api.list("/schedulers").into_iter().find(|one| one["leader"] == true).unwrap();
    fleet.publish("server", &next("drover"), NEXT);
    fleet.publish_script("server", "broken", "exit 3");
    let is_done = AtomicBool::new(false);
    let (jobs, (broken, good)) = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let numbers = (0..).take_while(|_| !is_done.load(Ordering::Relaxed));
            numbers.map(|number| run_anywhere(&fleet, number)["state"].clone()).collect::<Vec<_>>()
        });
        let rollouts = scope.spawn(|| {
            let broken = roll_out(&fleet, "broken");
            fleet.await_leader(&[0, 1, 2]);
            (broken, roll_out(&fleet, NEXT))
        });
        let rollouts = rollouts.join();
        is_done.store(true, Ordering::Relaxed);
        (load.join().unwrap(), rollouts.unwrap())
    });
    assert_eq!((broken.0, column(&broken.1, "state")), (1, "failed skipped skipped".into()));
    assert_eq!((good.0, column(&good.1, "state")), (0, "succeeded succeeded succeeded".into()));
    fleet.await_leader(&[0, 1, 2]);
    assert_eq!(column(&fleet.api.list("/schedulers"), "version"), [NEXT; 3].join(" "));
    assert_eq!(
        fleet.api.list("/audit?action=scheduler_rollout.turn")[0]["details"]["scheduler"]["address"],
        leader["address"]
    );

    assert!(jobs.len() > 20 && jobs.iter().all(|state| state == "succeeded"), "{jobs:?}");
    let ran = fleet.lines("ran");
    assert_eq!(
        (ran.len(), ran.iter().collect::<std::collections::HashSet<_>>().len()),
        (4 * jobs.len(), 4 * jobs.len())
    );
    eprintln!("{} jobs on 4 hosts ran during both rollouts", jobs.len());
}
