//! Hosts, schedulers, disks and databases that go away.

use std::io::Write;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use drover_e2e::*;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use serde_json::json;

use crate::*;

on_both!(a_command_outlives_the_scheduler_and_the_agent);

#[test]
fn a_stopped_host_is_unreachable_and_the_cli_says_so() {
    let mut fleet = Fleet::of(3);
    fleet.agents[1].kill_with_keeper();
    fleet.await_online("h2", false);
    let run = fleet.cli(&["run", "*", "--", "echo", "hi"]);
    assert_eq!(
        (run.code, run.stdout.as_str()),
        (1, "h1, h3 (2): succeeded\n  hi\nh2: unreachable: the host is offline\n")
    );
    assert_eq!(
        fleet.api.post("/jobs", Api::shell("h2", "true", NONE)).ok()["counts"],
        json!({"unreachable": 1})
    );
}

#[test]
fn work_is_delivered_only_to_a_host_that_is_back_in_time() {
    let mut fleet = Fleet::of(2);
    fleet.agents[0].kill_with_keeper();
    fleet.await_online("h1", false);
    signal(fleet.agents[1].process.pid(), SIGSTOP);
    let start = |seconds| {
        fleet.api.start(
            "*",
            &fleet.here(&format!("echo {seconds} >> @/ran")),
            json!({"deliver_within_s": seconds}),
        )
    };
    let (patient, hasty) = (start(60), start(5));
    sleep(Duration::from_secs(6));
    // The frozen host has it in its socket, so only its own word can show that it did not run.
    fleet.await_states(&hasty, "unreachable pending");
    sleep(Duration::from_secs(4));
    fleet.agents[0].restart();
    signal(fleet.agents[1].process.pid(), SIGCONT);
    fleet.await_states(&patient, "succeeded succeeded");
    fleet.await_states(&hasty, "unreachable unreachable");
    assert_eq!(fleet.lines("ran"), ["60", "60"]);
}

fn a_command_outlives_the_scheduler_and_the_agent(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    let command = fleet.here(&format!("echo ran >> @/ran; echo a; {}; echo b; exit 7", gate("go")));
    let mut cli = Process::start(&mut fleet.drover(&["run", "h1", "--", &command]), &fleet.path("cli.log"));
    eventually("the CLI shows the first line", || cli.log().contains("\na\n"));
    fleet.restart();
    fleet.await_online("h1", true);
    fleet.agents[0].restart();
    fleet.await_online("h1", true);

    // It ends with neither there, and the keeper leaves. The result waits on disk.
    let keeper = fleet.agents[0].keeper().unwrap();
    fleet.agents[0].process.kill();
    fleet.scheduler.kill();
    open(&fleet, "go");
    eventually("the keeper leaves", || !is_alive(keeper));
    fleet.restart();
    fleet.agents[0].restart();

    assert_eq!(cli.exit_code(), Some(1));
    assert_eq!(
        cli.log().lines().filter(|line| line.len() < 20).collect::<Vec<_>>(),
        ["a", "b", "h1: failed, exit 7"]
    );
    assert_eq!(fleet.api.job(id(&fleet.api.list("/jobs")[0]))["executions"]["items"][0]["stdout"], "a\nb\n");
    assert_eq!(fleet.lines("ran"), ["ran"]);
}

#[test]
fn a_silent_hosts_command_is_lost_until_its_result_arrives() {
    let fleet = Fleet::of(1);
    let job =
        fleet.api.start("h1", &fleet.here(&format!("{}; echo done", gate("go"))), json!({"timeout_s": 5}));
    fleet.await_states(&job, "running");
    signal(fleet.agents[0].process.pid(), SIGSTOP);
    open(&fleet, "go");
    fleet.await_online("h1", false);
    assert_eq!(fleet.api.wait(&job)["counts"], json!({"lost": 1}));
    signal(fleet.agents[0].process.pid(), SIGCONT);
    fleet.await_states(&job, "succeeded");
    let job = fleet.api.job(&job);
    assert_eq!(
        (&job["counts"], &job["executions"]["items"][0]["stdout"]),
        (&json!({"succeeded": 1}), &json!("done\n"))
    );
}

#[test]
fn time_without_a_scheduler_does_not_count_against_a_host() {
    let mut fleet = Fleet::of(1);
    fleet.agents[0].kill_with_keeper();
    fleet.await_online("h1", false);
    let job = fleet.api.start("h1", "true", json!({"deliver_within_s": 8}));
    fleet.scheduler.kill();
    sleep(Duration::from_secs(9));
    fleet.restart();
    fleet.agents[0].restart();
    assert_eq!(fleet.api.wait(&job)["state"], "succeeded");
}

#[test]
fn a_journal_that_has_gone_backwards_loses_work_rather_than_repeating_it() {
    let mut fleet = Fleet::of(1);
    let journal = fleet.agents[0].data.join("journal");
    let snapshot = std::fs::read(&journal).unwrap();
    let running = fleet.api.start("h1", &fleet.here(&format!("echo ran >> @/ran; {}", gate("go"))), NONE);
    fleet.await_states(&running, "running");
    signal(fleet.agents[0].process.pid(), SIGSTOP);
    let in_flight = fleet.api.start("h1", &fleet.here("echo again >> @/ran"), NONE);
    fleet.agents[0].kill_with_keeper();
    std::fs::write(&journal, snapshot).unwrap();
    fleet.agents[0].restart();
    assert_eq!(
        [running, in_flight].map(|job| fleet.api.wait(&job)["counts"].clone()),
        [json!({"lost": 1}), json!({"lost": 1})]
    );
    assert_eq!(fleet.api.run("h1", "true", NONE)["state"], "succeeded");
    assert_eq!(fleet.lines("ran"), ["ran"]);
}

fn fill(folder: &Path) {
    let mut filler = std::fs::File::options().create(true).append(true).open(folder.join("filler")).unwrap();
    while filler.write_all(&[1; 4096]).is_ok() {}
}

#[test]
fn a_full_disk_on_the_scheduler_refuses_work_until_there_is_room() {
    let mut fleet = Fleet::start(Setup { hosts: 1, has_small_disk: true, ..Setup::default() });
    let running = fleet.api.start("h1", &fleet.here(&format!("{}; seq 100000", gate("go"))), NONE);
    fleet.await_states(&running, "running");
    fill(&fleet.data());
    let job = Api::shell("h1", &fleet.here("echo $DROVER_JOB_ID >> @/ran"), NONE);
    (0..1000)
        .map(|_| fleet.api.post("/jobs", job.clone()))
        .find(|reply| reply.status > 202)
        .unwrap()
        .refused(503, "full");
    open(&fleet, "go");
    sleep(Duration::from_secs(1));

    std::fs::remove_file(fleet.data().join("filler")).unwrap();
    fleet.await_ready();
    assert_eq!(fleet.api.wait(&running)["executions"]["items"][0]["stdout_bytes"], 588_895);
    assert_eq!(fleet.api.post("/jobs?wait=60", job).ok()["state"], "succeeded");
    let recorded: Vec<String> = fleet.api.list("/jobs").iter().map(|job| id(job).to_owned()).collect();
    assert!(fleet.lines("ran").iter().all(|id| recorded.contains(id)));
    assert!(fleet.cli(&["audit", "verify"]).ok().starts_with("OK"));
}

#[test]
fn on_a_full_disk_cancel_and_revoke_work_and_nothing_new_starts() {
    let mut fleet = Fleet::start(Setup { hosts: 2, has_small_disk: true, ..Setup::default() });
    let (api, viewer) = (fleet.api.clone(), fleet.user("viewer", &[json!({"role": "viewer"})]));
    let held = fleet.here(&format!("echo $DROVER_HOST >> @/ran; {}", gate("go")));
    let endless = api.start("h1", &fleet.here(&gate("never")), NONE);
    let batched = api.start("*", &held, json!({"batch": "1"}));
    let steps = json!([{"id": "a", "target": "h1", "run": held}, {"id": "b", "target": "h1", "run": held, "needs": ["a"]}]);
    let queue = api.post("/queues", json!({"steps": steps})).ok();
    eventually("the first of each runs", || fleet.lines("ran").len() == 2);

    // Again before each call, as a runaway log would take whatever is freed.
    let full = || (fill(&fleet.data()), &api).1;
    full().post("/jobs", Api::shell("h1", "true", NONE)).refused(503, "disk is full");
    full().post("/files", json!("a file")).refused(503, "disk is full");
    assert_eq!(full().post(&format!("/jobs/{endless}/cancel?wait=60"), NONE).ok()["state"], "cancelled");
    let token = api.list("/tokens?user=viewer").remove(0);
    full().send("DELETE", &format!("/tokens/{}", id(&token)), NONE).ok();
    assert_eq!(viewer.get("/hosts").status, 401);
    open(&fleet, "go");
    fleet.await_states(&batched, "succeeded pending");
    sleep(Duration::from_secs(1));
    assert_eq!(fleet.lines("ran").len(), 2);

    std::fs::remove_file(fleet.data().join("filler")).unwrap();
    fleet.await_ready();
    assert_eq!(api.wait(&batched)["state"], "succeeded");
    assert_eq!(api.get(&format!("/queues/{}?wait=60", id(&queue))).ok()["state"], "succeeded");
    fill(&fleet.data());
    assert_eq!(api.post("/hosts/h2/revoke", NONE).ok()["revoked"], true);
}

#[test]
fn a_full_disk_on_a_host_starts_only_what_has_room_for_its_result() {
    let fleet = Fleet::of(0);
    let agent = Agent::start("h1", fleet.path("h1"), &["--join", &fleet.join_token(NONE)], true);
    fleet.await_online("h1", true);
    fill(&agent.own_data());
    let largest = fleet.here(&format!("echo ran >> @/ran; {}; seq 1000000; seq 1000000 >&2", gate("go")));
    let jobs: Vec<String> = (0..5).map(|_| fleet.api.start("h1", &largest, NONE)).collect();
    for refused in &jobs[3..] {
        let error = &fleet.api.wait(refused)["executions"]["items"][0]["error"];
        assert!(error.to_string().contains("has no room for a result"), "{error}");
    }
    open(&fleet, "go");
    jobs[..3].iter().for_each(|id| assert_eq!(fleet.api.wait(id)["state"], "succeeded"));
    assert_eq!(fleet.lines("ran").len(), 3);
    assert!(!agent.process.log().contains("in memory"), "each result was on disk");
    let clear = format!("rm {}/filler", agent.data.display());
    assert_eq!(fleet.api.run("h1", &clear, NONE)["state"], "succeeded");
}

#[test]
fn a_command_outlives_the_database() {
    let mut fleet = Fleet::start(Setup { hosts: 1, on_postgres: true, ..Setup::default() });
    let job = fleet.api.start("h1", &fleet.here(&format!("{}; echo done", gate("go"))), NONE);
    fleet.await_states(&job, "running");
    fleet.postgres.as_mut().unwrap().stop();
    open(&fleet, "go");
    fleet.api.post("/jobs", Api::shell("h1", "true", NONE)).refused(503, "database");
    eventually("the scheduler is not ready", || fleet.api.get("//readyz").status == 503);
    fleet.postgres.as_mut().unwrap().resume();
    fleet.await_ready();
    assert_eq!(fleet.api.wait(&job)["executions"]["items"][0]["stdout"], "done\n");
    assert_eq!(fleet.api.list("/jobs").len(), 1);
}

#[test]
fn a_scheduler_whose_epoch_has_passed_sends_nothing_more() {
    let mut fleet = Fleet::start(Setup { hosts: 1, on_postgres: true, ..Setup::default() });
    fleet.postgres.as_ref().unwrap().execute("UPDATE leader SET epoch = epoch + 1");
    let reply = fleet.api.try_send(
        "POST",
        "/jobs",
        &Api::shell("h1", &fleet.here("echo ran >> @/ran"), NONE).to_string(),
    );
    assert!(!reply.is_ok_and(|reply| reply.status != 503));
    assert_eq!(fleet.scheduler.exit_code(), Some(1));
    assert!(fleet.scheduler.log().contains("taken over") && fleet.lines("ran").is_empty());
}
