//! Crons that hosts fire by themselves.

use drover_e2e::*;
use serde_json::json;

use crate::crons::{NOTE_SLOT, assert_every_slot_is_accounted_for, await_more, await_run, cron, runs};
use crate::queues::{add_rebootable, boot};
use crate::*;

on_both!(a_host_fires_with_no_scheduler_and_after_a_reboot_and_its_runs_join_the_history);

#[track_caller]
fn await_holders(fleet: &Fleet, name: &str, wanted: &str) {
    eventually(&format!("`{wanted}` have the cron"), || {
        let hosts = fleet.api.list(&format!("/crons/{name}/hosts"));
        column(&hosts, "host") == wanted
            && hosts.iter().all(|host| host["current"] == true && host["assigned"] == true)
    });
}

#[test]
fn a_host_with_many_crons_gets_each_new_one() {
    let fleet = Fleet::of(1);
    let add = |name: &str, rule: &str| {
        fleet
            .api
            .post(
                "/crons",
                cron(&fleet, "h1", NOTE_SLOT, json!({"name": name, "rule": rule, "mode": "agent"})),
            )
            .ok()
    };
    (0..100).for_each(|number| _ = add(&format!("c{number}"), "@yearly"));
    await_holders(&fleet, "c99", "h1");
    add("soon", "* * * * * *");
    add("later", "@yearly");
    await_holders(&fleet, "later", "h1");
    await_more(&fleet, "slots", 2);
}

fn a_host_fires_with_no_scheduler_and_after_a_reboot_and_its_runs_join_the_history(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { on_postgres, ..Setup::default() });
    add_rebootable(&mut fleet, "h1");
    fleet
        .cli(&[
            "cron",
            "add",
            "boot",
            "@reboot",
            "h1",
            "--mode",
            "agent",
            "--",
            &fleet.here("echo up; echo x >> @/boots"),
        ])
        .ok();
    fleet.api.post("/crons", cron(&fleet, "h1", NOTE_SLOT, json!({"name": "c", "mode": "agent"}))).ok();
    await_holders(&fleet, "c", "h1");
    fleet.scheduler.kill();
    await_more(&fleet, "slots", 2);
    // So that the power goes between two runs.
    sleep_s(0.3);
    fleet.agents[0].kill_with_keeper();
    fleet.agents[0].restart();
    await_more(&fleet, "slots", 2);
    assert_eq!(fleet.lines("boots").len(), 0);
    sleep_s(0.3);
    boot(&mut fleet, "h1");
    await_more(&fleet, "slots", 2);

    fleet.restart();
    let job = fleet.api.job(await_run(&fleet, "boot", "succeeded")["job_id"].as_str().unwrap());
    assert_eq!(
        json!([job["owner"], job["executions"]["items"][0]["stdout"], fleet.lines("boots").len()]),
        json!(["admin", "up\n", 1])
    );
    assert_eq!(
        column(&fleet.api.list(&format!("/audit?job_id={}&after_seq=0", id(&job))), "action"),
        "job.create execution.end job.end"
    );
    assert!(assert_every_slot_is_accounted_for(&fleet, "c").iter().all(|run| run["host"] == "h1"));
    assert_eq!(fleet.cli(&["cron", "add", "x", "@reboot", "h1", "--", "true"]).code, 2);
}

#[test]
fn the_target_is_live_and_a_host_that_is_behind_is_shown() {
    let mut fleet = Fleet::of(2);
    fleet.cli(&["host", "label", "h1", "role=db"]).ok();
    fleet
        .api
        .post(
            "/crons",
            cron(
                &fleet,
                "role=db or new*",
                "echo x >> @/$DROVER_HOST.ran",
                json!({"name": "c", "mode": "agent"}),
            ),
        )
        .ok();
    await_holders(&fleet, "c", "h1");
    fleet.cli(&["host", "label", "h2", "role=db"]).ok();
    fleet.cli(&["host", "label", "h1", "role-"]).ok();
    fleet.add(&["new"], &[]);
    await_holders(&fleet, "c", "h2 new");
    sleep_s(0.3);
    let on_h1 = fleet.lines("h1.ran").len();
    ["h2.ran", "new.ran"].iter().for_each(|file| await_more(&fleet, file, 2));
    assert_eq!(fleet.lines("h1.ran").len(), on_h1);

    fleet.agents[1].process.kill();
    fleet.await_online("h2", false);
    fleet.cli(&["cron", "edit", "c", "--lateness", "2s"]).ok();
    eventually("one host is current", || fleet.api.get("/crons/c").ok()["hosts_current"] == 1);
    let behind = &fleet.api.list("/crons/c/hosts")[0];
    assert_eq!(json!([behind["host"], behind["version"], behind["current"]]), json!(["h2", 1, false]));
    fleet.agents[1].restart();
    await_holders(&fleet, "c", "h2 new");

    fleet.cli(&["host", "revoke", "new"]).ok();
    fleet.agents[2].process.exit_code();
    assert!(!fleet.path("new/crons").exists());
}

#[test]
fn a_host_that_is_cut_off_during_a_change_of_mode_does_not_run_a_slot_twice() {
    let mut fleet = Fleet::of(1);
    fleet
        .api
        .post(
            "/crons",
            cron(&fleet, "h1", NOTE_SLOT, json!({"name": "c", "mode": "agent", "overlap": "allow"})),
        )
        .ok();
    await_holders(&fleet, "c", "h1");
    fleet.agents[0].process.kill();
    let mut cut_off = Process::start(
        std::process::Command::new(binary("drover-agent"))
            .arg("--data")
            .arg(fleet.path("h1"))
            .arg(format!("--scheduler=127.0.0.1:{}", free_port())),
        &fleet.path("cut-off.log"),
    );
    fleet.await_online("h1", false);
    fleet.cli(&["cron", "edit", "c", "--mode", "scheduler", "--deliver-within", "10m"]).ok();
    await_more(&fleet, "slots", 3);
    cut_off.kill();
    fleet.agents[0].restart();
    await_more(&fleet, "slots", 3);
    assert_every_slot_is_accounted_for(&fleet, "c");
    assert!(fleet.api.list("/jobs").iter().any(|job| job["counts"] == json!({"skipped": 1})));
}

#[test]
fn a_run_that_a_host_fired_can_be_followed_and_cancelled() {
    let fleet = Fleet::of(1);
    fleet
        .api
        .post(
            "/crons",
            cron(
                &fleet,
                "h1",
                &format!("echo $DROVER_JOB_ID; {}", gate("never")),
                json!({"name": "c", "mode": "agent"}),
            ),
        )
        .ok();
    let job = await_run(&fleet, "c", "running")["job_id"].as_str().unwrap().to_owned();
    eventually("its output shows", || {
        fleet.api.get(&format!("/jobs/{job}/executions/h1/stdout")).text().trim() == job
    });
    fleet.cli(&["job", "cancel", &job]).ok();
    assert_eq!(runs(&fleet, "c")[0]["state"], "cancelled");
}

#[test]
fn a_copy_of_a_host_fires_none_of_its_crons() {
    let mut fleet = Fleet::of(1);
    fleet.api.post("/crons", cron(&fleet, "h1", NOTE_SLOT, json!({"name": "c", "mode": "agent"}))).ok();
    await_holders(&fleet, "c", "h1");
    std::fs::create_dir(fleet.path("copy")).unwrap();
    for file in ["identity.json", "journal", "crons"] {
        std::fs::copy(fleet.path("h1").join(file), fleet.path("copy").join(file)).unwrap();
    }
    fleet.agents.push(Agent::start("h1", fleet.path("copy"), &[], false));
    await_more(&fleet, "slots", 3);
    assert_every_slot_is_accounted_for(&fleet, "c");
}

#[test]
fn a_host_that_comes_back_runs_neither_what_was_paused_nor_what_its_damaged_journal_forgot() {
    let mut fleet = Fleet::of(0);
    add_rebootable(&mut fleet, "h1");
    for (name, command) in [("paused", "echo x >> @/paused"), ("c", NOTE_SLOT)] {
        fleet
            .api
            .post(
                "/crons",
                cron(&fleet, "h1", command, json!({"name": name, "mode": "agent", "catch_up": true})),
            )
            .ok();
    }
    fleet
        .api
        .post(
            "/crons",
            cron(
                &fleet,
                "h1",
                "echo x >> @/paused",
                json!({"name": "boot", "mode": "agent", "rule": "@reboot"}),
            ),
        )
        .ok();
    await_more(&fleet, "slots", 3);
    fleet.cli(&["cron", "edit", "boot", "--mode", "scheduler", "--rule", "@yearly"]).ok();
    sleep_s(0.3);
    fleet.agents[0].kill_with_keeper();
    fleet.cli(&["cron", "pause", "paused"]).ok();
    sleep_s(2.0);
    let before = fleet.lines("paused").len();
    boot(&mut fleet, "h1");
    await_more(&fleet, "slots", 4);
    assert_eq!(fleet.lines("paused").len(), before);

    fleet.scheduler.kill();
    fleet.agents[0].kill_with_keeper();
    let mut journal = std::fs::read(fleet.path("h1/journal")).unwrap();
    journal[700] ^= 1;
    std::fs::write(fleet.path("h1/journal"), journal).unwrap();
    fleet.agents[0].restart();
    await_more(&fleet, "slots", 2);
    let slots = fleet.lines("slots");
    assert!(slots.windows(2).all(|pair| pair[0] < pair[1]), "{slots:?}");
}
