//! Crons: slots, lateness, overlap, clocks and edits, in both modes.

use std::collections::BTreeSet;

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

on_both!(
    case_14_a_slot_that_passed_in_an_outage_is_missed,
    an_edit_or_a_change_of_mode_neither_doubles_nor_drops_a_slot
);

pub const EACH_SECOND: &str = "* * * * * *";
/// Appends the slot to the file `slots`.
pub const NOTE_SLOT: &str = "echo $DROVER_SCHEDULED_AT >> @/slots";

/// A cron that fires each second, with the fields of `options` put over that.
pub fn cron(fleet: &Fleet, target: &str, command: &str, options: Value) -> Value {
    let mut cron = json!({"rule": EACH_SECOND, "job": Api::shell(target, &fleet.here(command), NONE)});
    options.as_object().into_iter().flatten().for_each(|(name, value)| cron[name] = value.clone());
    cron
}

pub fn ms(time: &Value) -> i64 {
    chrono::DateTime::parse_from_rfc3339(time.as_str().unwrap()).unwrap().timestamp_millis()
}

/// Oldest first.
pub fn runs(fleet: &Fleet, name: &str) -> Vec<Value> {
    fleet.api.list(&format!("/crons/{name}/runs")).into_iter().rev().collect()
}

#[track_caller]
pub fn await_run(fleet: &Fleet, name: &str, state: &str) -> Value {
    let find = || runs(fleet, name).into_iter().find(|run| run["state"] == state);
    eventually(&format!("a run of {name} is {state}"), || find().is_some());
    find().unwrap()
}

#[track_caller]
pub fn await_more(fleet: &Fleet, file: &str, more: usize) {
    let wanted = fleet.lines(file).len() + more;
    eventually(&format!("{file} has {wanted} lines"), || fleet.lines(file).len() >= wanted);
}

/// Pauses a cron of `NOTE_SLOT` on one host, and checks that its history has every second and tells the truth.
pub fn assert_every_slot_is_accounted_for(fleet: &Fleet, name: &str) -> Vec<Value> {
    fleet.cli(&["cron", "pause", name]).ok();
    eventually("the host has let go", || {
        fleet.api.list(&format!("/crons/{name}/hosts")).iter().all(|host| host["current"] == true)
    });
    let succeeded = || {
        runs(fleet, name)
            .into_iter()
            .filter(|run| run["state"] == "succeeded")
            .map(|run| ms(&run["scheduled_at"]))
            .collect::<Vec<_>>()
    };
    let ran = || {
        let mut slots: Vec<i64> = fleet.lines("slots").iter().map(|line| ms(&json!(line))).collect();
        slots.sort();
        slots
    };
    eventually("the history agrees with the file", || {
        succeeded() == ran() && runs(fleet, name).iter().all(|run| run["state"] != "running")
    });
    assert!(ran().windows(2).all(|pair| pair[0] < pair[1]), "a slot ran twice: {:?}", ran());
    let runs = runs(fleet, name);
    for pair in runs
        .windows(2)
        .filter(|pair| !pair[0]["note"].as_str().is_some_and(|note| note.contains("nor could any other")))
    {
        assert!(ms(&pair[1]["scheduled_at"]) - ms(&pair[0]["scheduled_at"]) <= 1000, "a gap: {pair:?}");
    }
    runs
}

fn case_14_a_slot_that_passed_in_an_outage_is_missed(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    let until_one_tomorrow = 25 * 3600 - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 % 86_400;
    fleet.set_clock("scheduler", until_one_tomorrow);
    fleet.restart();
    for (name, catch_up) in [("plain", false), ("eager", true)] {
        let options = json!({"name": name, "rule": "0 2 * * *", "catch_up": catch_up});
        fleet.api.post("/crons", cron(&fleet, "h1", &format!("echo {name} >> @/ran"), options)).ok();
    }
    fleet.scheduler.kill();
    fleet.set_clock("scheduler", until_one_tomorrow + 8 * 3600);
    fleet.restart();
    await_run(&fleet, "eager", "succeeded");
    fleet.restart();
    let [missed] = &runs(&fleet, "plain")[..] else { panic!() };
    assert!(missed["state"] == "missed" && missed["scheduled_at"].as_str().unwrap().ends_with("T02:00:00Z"));
    assert_eq!(
        (fleet.lines("ran"), column(&fleet.api.list("/crons?troubled=true"), "name")),
        (vec!["eager".into()], "plain".into())
    );
}

#[test]
fn case_15_there_are_never_two_copies_across_crashes() {
    let mut fleet = Fleet::of(1);
    for mode in ["scheduler", "agent"] {
        let command = format!(
            "mkdir @/{mode}.lock || echo {mode} >> @/copies; echo x >> @/{mode}.ran; sleep 2.5; rmdir @/{mode}.lock"
        );
        fleet.api.post("/crons", cron(&fleet, "h1", &command, json!({"name": mode, "mode": mode}))).ok();
    }
    await_more(&fleet, "scheduler.ran", 1);
    fleet.restart();
    await_more(&fleet, "scheduler.ran", 1);
    fleet.agents[0].restart();
    await_more(&fleet, "scheduler.ran", 1);
    fleet.agents[0].kill_with_keeper();
    fleet.agents[0].restart();
    for mode in ["scheduler", "agent"] {
        await_more(&fleet, &format!("{mode}.ran"), 2);
        await_run(&fleet, mode, "skipped");
    }
    assert_eq!(fleet.lines("copies"), [""; 0]);
}

#[test]
fn slots_that_overlap_wait_their_turn_or_run_side_by_side_on_request() {
    let fleet = Fleet::of(1);
    let names = ["scheduler-queue", "agent-queue", "scheduler-allow", "agent-allow"];
    for (name, (mode, overlap)) in names.map(|name| (name, name.split_once('-').unwrap())) {
        let command = format!("echo $DROVER_SCHEDULED_AT >> @/{name}; {}", gate("go"));
        fleet
            .api
            .post(
                "/crons",
                cron(
                    &fleet,
                    "h1",
                    &command,
                    json!({"name": name, "mode": mode, "overlap": overlap, "lateness_s": 1}),
                ),
            )
            .ok();
    }
    names[2..].iter().for_each(|name| await_more(&fleet, name, 3));
    fleet.api.post("/crons/scheduler-queue/run", NONE).refused(409, "allows no overlap");
    assert!(fleet.cli(&["cron", "run", "agent-queue"]).stderr.contains("the run before had not ended"));
    assert_eq!((fleet.lines(names[0]).len(), fleet.lines(names[1]).len()), (1, 1));
    open(&fleet, "go");
    for name in &names[..2] {
        await_more(&fleet, name, 4);
        let slots: Vec<i64> = fleet.lines(name).iter().map(|line| ms(&json!(line))).collect();
        assert!(slots.windows(2).all(|pair| pair[1] - pair[0] == 1000), "{slots:?}");
    }
}

#[test]
fn case_16_a_step_of_the_clock_brings_no_burst_and_no_repeat() {
    for (mode, clock) in [("scheduler", "scheduler"), ("agent", "h1")] {
        let mut fleet = Fleet::of(0);
        fleet.set_clock(clock, 0);
        fleet.restart();
        fleet.add(&["h1"], &[]);
        fleet
            .api
            .post(
                "/crons",
                cron(&fleet, "h1", NOTE_SLOT, json!({"name": "c", "mode": mode, "overlap": "allow"})),
            )
            .ok();
        await_more(&fleet, "slots", 1);
        let (outlives, times_out) = (
            fleet.api.start("h1", "sleep 3", json!({"timeout_s": 600})),
            fleet.api.start("h1", "sleep 600", json!({"timeout_s": 6})),
        );
        let began = std::time::Instant::now();
        let before = fleet.lines("slots").len();
        fleet.set_clock(clock, 7200);
        await_more(&fleet, "slots", 2);
        assert!(fleet.lines("slots").len() - before <= began.elapsed().as_secs() as usize + 3);
        fleet.set_clock(clock, 7200 - 30);
        assert_eq!(fleet.api.wait(&outlives)["state"], "succeeded");
        let timed_out = &fleet.api.wait(&times_out)["executions"]["items"][0];
        assert!(
            timed_out["state"] == "timed_out" && timed_out["duration_ms"].as_u64().unwrap() >= 6000,
            "{timed_out}"
        );
        // Close to where the clock had been, to spare the test the rest of the 30 s.
        fleet.set_clock(clock, 7200 - 8);
        await_more(&fleet, "slots", 1);
        let runs = assert_every_slot_is_accounted_for(&fleet, "c");
        assert!(runs.iter().filter(|run| run["state"] == "missed").count() >= 100);
    }
}

#[test]
fn case_16_a_slow_clock_on_a_host_is_shown_and_harms_nothing() {
    let mut fleet = Fleet::of(0);
    fleet.set_clock("h1", -600);
    fleet.add(&["h1"], &[]);
    assert!((-605_000..-595_000).contains(&fleet.host("h1")["clock_skew_ms"].as_i64().unwrap()));
    let mut spec = cron(&fleet, "h1", NOTE_SLOT, json!({"name": "c", "overlap": "allow"}));
    spec["job"]["deliver_within_s"] = 20.into();
    fleet.api.post("/crons", spec).ok();
    await_more(&fleet, "slots", 2);
    // When the host's clock comes to the slots that the scheduler has fired, it must not fire them again.
    fleet
        .api
        .send(
            "PATCH",
            "/crons/c",
            json!({"mode": "agent", "job": Api::shell("h1", &fleet.here(NOTE_SLOT), NONE)}),
        )
        .ok();
    fleet.set_clock("h1", -4);
    await_more(&fleet, "slots", 2);
    // And it owes the slots up to the scheduler's taking over, though it is told of that before they come.
    fleet.cli(&["cron", "edit", "c", "--mode", "scheduler"]).ok();
    await_more(&fleet, "slots", 10);
    assert_every_slot_is_accounted_for(&fleet, "c");
}

fn an_edit_or_a_change_of_mode_neither_doubles_nor_drops_a_slot(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    fleet
        .cli(&["cron", "add", "c", EACH_SECOND, "h1", "--overlap", "allow", "--", &fleet.here(NOTE_SLOT)])
        .ok();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..40 {
        let change = match random.u8(..3) {
            0 => json!({"rule": ([EACH_SECOND, "0-59 * * * * *"][random.usize(..2)])}),
            _ => json!({"mode": (["scheduler", "agent"][random.usize(..2)])}),
        };
        fleet.api.send("PATCH", "/crons/c", change).ok();
        sleep_s(random.f64() * 0.6);
    }
    let runs = assert_every_slot_is_accounted_for(&fleet, "c");
    let firers: BTreeSet<_> = runs.iter().map(|run| run["host"].is_null()).collect();
    assert_eq!(firers.len(), 2, "both the scheduler and the host should have fired");
}

#[test]
fn case_17_the_preview_gives_the_listed_firings() {
    let fleet = Fleet::of(0);
    for line in include_str!("../../../crates/model/cases/cron.tsv").lines().skip(1) {
        let cells: Vec<&str> = line.split('\t').collect();
        let printed = fleet
            .cli(&["cron", "next", cells[0], "--zone", cells[1], "--after", cells[2], "--count", "3"])
            .ok();
        assert_eq!(printed, cells[3..].join("\n"), "{line}");
    }
    fleet.api.get("/cron-preview?rule=0+0+30+2+*").refused(400, "no such day");
}

#[test]
fn a_run_starts_within_its_splay_and_a_paused_cron_runs_only_on_request() {
    let fleet = Fleet::of(1);
    fleet
        .cli(&[
            "cron",
            "add",
            "c",
            EACH_SECOND,
            "h1",
            "--paused",
            "--splay",
            "3s",
            "--param",
            "word=hello",
            "--",
            "echo $DROVER_PARAM_WORD",
        ])
        .ok();
    fleet.cli(&["cron", "edit", "c", "--timeout", "9s", "--", "echo $DROVER_PARAM_WORD again"]).ok();
    assert_eq!(fleet.cli(&["cron", "run", "c"]).ok(), "hello again");
    sleep_s(1.2);
    assert_eq!(runs(&fleet, "c").iter().map(|run| &run["manual"]).collect::<Vec<_>>(), [true]);
    assert_eq!(fleet.cli(&["cron", "add", "C", "@daily", "h1", "--", "true"]).code, 2);
    fleet.api.send("PATCH", "/crons/c", json!({"version": 1, "rule": "@daily"})).refused(409, "version 2");

    for number in 0..8 {
        fleet
            .api
            .post("/crons", cron(&fleet, "h1", "true", json!({"name": format!("s{number}"), "splay_s": 3})))
            .ok();
    }
    let delay = |number: usize| {
        let job =
            fleet.api.job(await_run(&fleet, &format!("s{number}"), "succeeded")["job_id"].as_str().unwrap());
        ms(&job["created_at"]) - ms(&job["scheduled_at"])
    };
    assert!((0..8).map(delay).max().unwrap() > 300);
    fleet.cli(&["cron", "rm", "c"]).ok();
    assert_eq!(fleet.api.get("/crons/c").status, 404);
}

#[test]
fn a_cron_follows_a_clock_that_was_a_year_ahead_back() {
    for (mode, clock) in [("scheduler", "scheduler"), ("agent", "h1")] {
        let mut fleet = Fleet::of(0);
        fleet.set_clock(clock, 0);
        fleet.restart();
        fleet.add(&["h1"], &[]);
        fleet.api.post("/crons", cron(&fleet, "h1", NOTE_SLOT, json!({"name": "c", "mode": mode}))).ok();
        for days in [0, 365, 0] {
            fleet.set_clock(clock, days * 86_400);
            await_more(&fleet, "slots", 3);
        }
        assert_eq!(fleet.lines("slots").iter().collect::<BTreeSet<_>>().len(), fleet.lines("slots").len());
    }
}
