//! Queues: order, failure, retries, results, rolling over hosts, and outages.

use std::collections::BTreeSet;

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

on_both!(
    case_13_a_step_runs_once_after_all_that_it_needs,
    restarts_of_the_scheduler_change_nothing,
    results_that_come_during_large_commits_are_each_stored_once
);

/// Submits YAML, in which `@` is the fleet's folder, and returns the queue's id.
pub fn submit(fleet: &Fleet, api: &Api, yaml: &str) -> String {
    id(&api.try_send("POST", "/queues", &fleet.here(yaml)).unwrap().ok()).into()
}

/// The queue's state, then each step's.
pub fn states(fleet: &Fleet, queue: &str) -> String {
    let queue = fleet.api.get(&format!("/queues/{queue}")).ok();
    format!("{}: {}", queue["state"].as_str().unwrap(), column(queue["steps"].as_array().unwrap(), "state"))
}

#[track_caller]
pub fn await_states(fleet: &Fleet, queue: &str, wanted: &str) {
    eventually(&format!("the queue is `{wanted}`"), || {
        let found = states(fleet, queue);
        assert!(
            found == wanted
                || !["succeeded:", "failed:", "cancelled:"].iter().any(|end| found.starts_with(end)),
            "{found}"
        );
        found == wanted
    });
}

#[track_caller]
fn run(fleet: &Fleet, yaml: &str, wanted: &str) -> String {
    let queue = submit(fleet, &fleet.api, yaml);
    await_states(fleet, &queue, wanted);
    queue
}

fn sorted(mut lines: Vec<String>) -> String {
    lines.sort();
    lines.join(",")
}

fn case_13_a_step_runs_once_after_all_that_it_needs(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    let graph = |end_of_b: &str| {
        format!(
            "steps:
  - {{id: A, target: h1, run: 'while [ ! -e @/b ]; do sleep 0.05; done; sleep 1; echo A >> @/ran'}}
  - {{id: B, target: h1, run: 'touch @/b; sleep 3; echo B >> @/ran; {end_of_b}'}}
  - {{id: C, target: h1, run: 'echo C >> @/ran', needs: [A, B]}}"
        )
    };
    run(&fleet, &graph("true"), "succeeded: succeeded succeeded succeeded");
    run(&fleet, &graph("false"), "failed: succeeded failed skipped");
    assert_eq!(fleet.lines("ran").concat(), "ABCAB");

    std::fs::write(fleet.path("cycle.yaml"), graph("true").replace("id: B,", "id: B, needs: [C],")).unwrap();
    let refused = fleet.cli(&["queue", "submit", "cycle.yaml"]);
    assert!(
        refused.code == 2 && refused.stderr.contains("line 3") && refused.stderr.contains("B → C → B"),
        "{refused:?}"
    );
    fleet
        .api
        .try_send("POST", "/queues", "steps:\n- {id: a, target: h1, rnu: x}")
        .unwrap()
        .refused(400, "line 2");
    fleet
        .api
        .try_send("POST", "/queues", "steps: [{id: a, target: db-*, run: x}]")
        .unwrap()
        .refused(400, "matches no host");
    assert_eq!(fleet.api.list("/queues").len(), 2);
}

#[test]
fn a_rollback_runs_where_the_step_ran_and_resuming_repeats_only_what_it_undid() {
    let fleet = Fleet::of(4);
    let deploy = "name: deploy
steps:
  - {id: build, target: h4, run: 'echo build >> @/ran'}
  - {id: web, target: 'h1,h2,h3', run: 'echo web $DROVER_HOST >> @/ran; [ $DROVER_HOST != h2 -o -e @/fixed ]', needs: [build], batch: '1', max_failures: '0'}
  - {id: undo, target: {step: web}, run: 'echo undo $DROVER_HOST >> @/ran', needs: [web], when: failure}
  - {id: page, target: {step: web, states: [failed]}, run: 'echo page $DROVER_HOST >> @/ran', needs: [undo], when: always}
  - {id: done, target: h4, run: 'echo done >> @/ran', needs: [web]}";
    std::fs::write(fleet.path("deploy.yaml"), fleet.here(deploy)).unwrap();
    let first = fleet.cli(&["queue", "submit", "deploy.yaml"]);
    assert!(first.code == 1 && first.stdout.contains("web: failed: it did not succeed on h"), "{first:?}");
    assert_eq!(sorted(fleet.lines("ran")), "build,page h2,undo h1,undo h2,web h1,web h2");

    std::fs::remove_file(fleet.path("ran")).unwrap();
    open(&fleet, "fixed");
    let queue = id(&fleet.api.list("/queues")[0]).to_owned();
    fleet.cli(&["queue", "resume", &queue]).ok();
    assert_eq!(fleet.lines("ran"), ["web h1", "web h2", "web h3", "done"]);
    assert_eq!(states(&fleet, &queue), "succeeded: succeeded succeeded skipped skipped succeeded");
    fleet.api.post(&format!("/queues/{queue}/resume"), NONE).refused(409, "nothing to resume");
}

#[test]
fn values_and_results_reach_commands_as_variables() {
    let fleet = Fleet::of(2);
    let queue = r#"
params: {text: {}, count: {type: integer, default: 2}}
steps:
  - {id: pick-one, target: h1, run: 'printf "%s\n\n" "$DROVER_PARAM_TEXT"; exit $DROVER_PARAM_COUNT'}
  - {id: each, target: "*", run: 'echo of $DROVER_HOST'}
  - {id: big, target: h1, run: 'yes | head -c 20000'}
  - id: show
    target: "*"
    needs: [pick-one, each, big]
    when: always
    run: echo "$DROVER_STEP_PICK_ONE_STDOUT|$DROVER_STEP_PICK_ONE_EXIT_CODE|$DROVER_STEP_PICK_ONE_FAILURES|$DROVER_STEP_EACH_STDOUT|$DROVER_STEP_EACH_HOSTS|${DROVER_STEP_BIG_STDOUT-unset}" >> @/ran
"#;
    std::fs::write(fleet.path("q.yaml"), fleet.here(queue)).unwrap();
    let text = fleet.here("$(touch @/spliced)'; `id`");
    assert_eq!(fleet.cli(&["queue", "submit", "q.yaml", &format!("text={text}")]).code, 1);
    assert_eq!(
        sorted(fleet.lines("ran")),
        format!("{text}|2|h1|of h1|h1 h2|unset,{text}|2|h1|of h2|h1 h2|unset")
    );
    assert!(!fleet.path("spliced").exists());
    assert_eq!(fleet.cli(&["queue", "submit", "q.yaml", "text=a", "count=two"]).code, 2);
}

#[test]
fn retries_back_off_and_leave_out_the_hosts_that_succeeded() {
    let fleet = Fleet::of(2);
    let command = "echo $DROVER_HOST >> @/ran; [ $DROVER_HOST = h1 -o $(grep -c h2 @/ran) = 3 ]";
    let queue = run(
        &fleet,
        &format!("steps: [{{id: a, target: '*', run: '{command}', retries: 5, backoff_s: 1}}]"),
        "succeeded: succeeded",
    );
    assert_eq!(sorted(fleet.lines("ran")), "h1,h2,h2,h2");
    let step = &fleet.api.get(&format!("/queues/{queue}")).ok()["steps"][0];
    let starts: Vec<i64> = step["job_ids"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| crons::ms(&fleet.api.job(job.as_str().unwrap())["created_at"]))
        .collect();
    assert!(starts[1] - starts[0] >= 990 && starts[2] - starts[1] >= 1990, "{starts:?}");
    run(
        &fleet,
        "steps: [{id: a, target: h1, run: 'echo x >> @/tries; false', retries: 2, backoff_s: 0}]",
        "failed: failed",
    );
    assert_eq!(fleet.lines("tries").len(), 3);
}

#[test]
fn the_cap_holds_a_person_lets_a_step_go_on_and_stopping_cancels() {
    let fleet = Fleet::of(1);
    let step = |id: &str| {
        format!("- {{id: {id}, target: h1, run: 'echo {id} >> @/ran; {}', needs: [ask]}}\n", gate("go"))
    };
    let mut events = fleet.api.events("/events?kind=step");
    let queue = run(
        &fleet,
        &format!(
            "max_parallel: 2\nsteps:\n- {{id: ask, confirm: true}}\n{}",
            ["a", "b", "c"].map(step).concat()
        ),
        "running: waiting pending pending pending",
    );
    assert_eq!(
        events.nth(1).unwrap(),
        json!({"kind": "step", "queue_id": queue, "step": "ask", "state": "waiting", "host": null, "job_id": null})
    );
    assert_eq!(fleet.cli(&["queue", "confirm", &queue, "a"]).code, 2);
    fleet.cli(&["queue", "confirm", &queue, "ask"]).ok();
    eventually("two steps run", || fleet.lines("ran").len() == 2);
    assert_eq!(states(&fleet, &queue), "running: succeeded running running pending");
    fleet.cli(&["queue", "stop", &queue]).ok();
    await_states(&fleet, &queue, "cancelled: succeeded cancelled cancelled cancelled");
    assert_eq!(fleet.lines("ran").len(), 2);
    open(&fleet, "go");
    assert_eq!(fleet.api.post(&format!("/queues/{queue}/resume?wait=60"), NONE).ok()["state"], "succeeded");
}

/// Hosts whose stand-in for a reboot writes their name to `rebooting`, and leaves the rest to `boot`.
pub fn add_rebootable(fleet: &mut Fleet, name: &str) {
    std::fs::write(fleet.path(&format!("{name}.boot")), "first").unwrap();
    let (file, command) =
        (fleet.here(&format!("@/{name}.boot")), fleet.here("echo $DROVER_HOST >> @/rebooting"));
    fleet.add(&[name], &["--boot-id-file", &file, "--reboot-command", &command]);
}

pub fn boot(fleet: &mut Fleet, name: &str) {
    let file = fleet.path(&format!("{name}.boot"));
    let agent = fleet.agents.iter_mut().find(|agent| agent.name == name).unwrap();
    agent.kill_with_keeper();
    std::fs::write(file, fastrand::u64(..).to_string()).unwrap();
    agent.restart();
}

#[test]
fn for_each_takes_hosts_through_the_graph_and_a_reboot_waits_for_a_new_boot_id() {
    let mut fleet = Fleet::of(1);
    ["w1", "w2", "w3"].iter().for_each(|name| add_rebootable(&mut fleet, name));
    let patch = r#"name: patch
for_each: {target: "w*", batch: "1,5%", max_failures: "0"}
steps:
  - {id: drain, target: h1, run: 'echo drain "$DROVER_SUBJECT_HOST" >> @/ran'}
  - {id: patch, run: 'echo patch $DROVER_HOST >> @/ran; [ $DROVER_HOST != w2 -o -e @/fixed ]', needs: [drain]}
  - {id: reboot, module: reboot, needs: [patch]}
  - {id: undrain, target: h1, run: 'echo undrain "$DROVER_SUBJECT_HOST" >> @/ran', needs: [reboot]}"#;
    let queue = submit(&fleet, &fleet.api, patch);
    eventually("w1 reboots", || fleet.lines("rebooting") == ["w1"]);
    // Coming back is not enough, nor does an outage of the scheduler make it run again.
    fleet.agents[1].kill_with_keeper();
    fleet.agents[1].restart();
    fleet.restart();
    ["h1", "w1", "w2", "w3"].iter().for_each(|name| fleet.await_online(name, true));
    assert!(states(&fleet, &queue).starts_with("running: succeeded succeeded running pending pending"));
    boot(&mut fleet, "w1");
    let lanes = [
        "succeeded succeeded succeeded succeeded",
        "succeeded failed skipped skipped",
        "skipped skipped skipped skipped",
    ];
    await_states(&fleet, &queue, &format!("failed: {}", lanes.join(" ")));

    open(&fleet, "fixed");
    fleet.cli(&["queue", "resume", &queue, "--async"]).ok();
    for (count, name) in [(2, "w2"), (3, "w3")] {
        eventually("the next host reboots", || fleet.lines("rebooting").len() == count);
        boot(&mut fleet, name);
    }
    fleet.cli(&["queue", "wait", &queue]).ok();
    let expected =
        "drain w1,patch w1,undrain w1,drain w2,patch w2,patch w2,undrain w2,drain w3,patch w3,undrain w3";
    assert_eq!(
        (fleet.lines("ran").join(","), fleet.lines("rebooting").concat()),
        (expected.into(), "w1w2w3".into())
    );

    let reboot = |target: &str| {
        fleet.api.post("/jobs?wait=60", json!({"target": target, "module": "reboot", "timeout_s": 1})).ok()
    };
    assert_eq!(reboot("w1")["executions"]["items"][0]["error"], "the host has not rebooted");
    assert_eq!(reboot("h1")["counts"], json!({"failed": 1}));
}

fn restarts_of_the_scheduler_change_nothing(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { hosts: 2, on_postgres, ..Setup::default() });
    let mut random = fastrand::Rng::with_seed(6);
    let needs: Vec<Vec<usize>> =
        (0..120).map(|at: usize| (at.saturating_sub(6)..at).filter(|_| random.bool()).collect()).collect();
    let step = |(at, needs): (usize, &Vec<usize>)| {
        let needs: Vec<String> = needs.iter().map(usize::to_string).collect();
        json!({"id": at.to_string(), "target": format!("h{}", at % 2 + 1), "run": "sleep 0.05; echo $DROVER_STEP >> @/ran", "needs": needs})
    };
    let queue = submit(
        &fleet,
        &fleet.api,
        &json!({"steps": needs.iter().enumerate().map(step).collect::<Value>()}).to_string(),
    );
    for lines in [5, 30, 60, 90] {
        eventually("more steps have run", || fleet.lines("ran").len() >= lines);
        fleet.restart();
    }
    assert_eq!(fleet.api.get(&format!("/queues/{queue}?wait=120")).ok()["state"], "succeeded");
    let order: Vec<usize> = fleet.lines("ran").iter().map(|line| line.parse().unwrap()).collect();
    assert_eq!(order.len(), needs.len());
    for (step, needs) in needs.iter().enumerate() {
        let before = &order[..order.iter().position(|ran| *ran == step).unwrap()];
        assert!(needs.iter().all(|need| before.contains(need)), "{step} in {order:?}");
    }
}

#[test]
fn a_lost_step_pauses_the_queue_and_is_neither_retried_nor_rolled_back() {
    let mut fleet = Fleet::of(2);
    let yaml = format!(
        "steps:
  - {{id: a, target: h1, run: 'echo a >> @/ran; {}', retries: 3, backoff_s: 0}}
  - {{id: undo, target: h2, run: 'echo undo >> @/ran', needs: [a], when: failure}}
  - {{id: next, target: h2, run: 'echo next >> @/ran', needs: [a]}}",
        gate("go")
    );
    for (verdict, end, ran) in [
        ("succeeded", "succeeded: succeeded skipped succeeded", "a next"),
        ("failed", "failed: failed succeeded skipped", "a undo"),
        ("retry", "succeeded: succeeded skipped succeeded", "a a next"),
    ] {
        let queue = submit(&fleet, &fleet.api, &yaml);
        eventually("the step runs", || fleet.lines("ran").len() == 1);
        fleet.agents[0].kill_with_keeper();
        fleet.agents[0].restart();
        await_states(&fleet, &queue, "paused: lost pending pending");
        fleet.api.post(&format!("/queues/{queue}/resume"), NONE).refused(409, "what happened on h1");
        open(&fleet, "go");
        fleet.cli(&["queue", "resume", &queue, "--lost", verdict]);
        assert_eq!((states(&fleet, &queue), fleet.lines("ran").join(" ")), (end.into(), ran.into()));
        ["go", "ran"].iter().for_each(|name| std::fs::remove_file(fleet.path(name)).unwrap());
    }
}

#[test]
fn a_late_result_settles_a_lost_step() {
    let mut fleet = Fleet::of(1);
    let yaml = "steps: [{id: a, target: h1, run: 'touch @/began; sleep 1', timeout_s: 2}, {id: b, target: h1, run: 'true', needs: [a]}]";
    let queue = submit(&fleet, &fleet.api, yaml);
    eventually("the step runs", || fleet.path("began").exists());
    fleet.agents[0].process.kill();
    await_states(&fleet, &queue, "paused: lost pending");
    fleet.agents[0].restart();
    await_states(&fleet, &queue, "paused: succeeded pending");
    fleet.cli(&["queue", "resume", &queue]).ok();
}

#[test]
fn resuming_keeps_the_order_and_leaves_out_the_hosts_that_succeeded_or_are_gone() {
    let fleet = Fleet::of(3);
    let yaml = "steps:
  - {id: build, target: h3, run: 'echo build >> @/ran'}
  - {id: stop, target: 'h1,h2', run: 'echo stop $DROVER_HOST >> @/ran; [ $DROVER_HOST = h1 -o -e @/fixed ]', needs: [build]}
  - {id: start, target: h1, run: 'echo start >> @/ran', needs: [stop], when: always}
  - {id: check, target: h1, run: 'echo check >> @/ran; [ -e @/fixed ]', needs: [start]}";
    let queue = run(&fleet, yaml, "failed: succeeded failed succeeded failed");
    std::fs::remove_file(fleet.path("ran")).unwrap();
    open(&fleet, "fixed");
    fleet.cli(&["host", "rm", "h3"]).ok();
    fleet.cli(&["queue", "resume", &queue]).ok();
    assert_eq!(fleet.lines("ran"), ["stop h2", "start", "check"]);
}

#[test]
fn the_word_on_a_lost_canary_decides_whether_the_rollout_goes_on() {
    let mut fleet = Fleet::of(2);
    let yaml = format!(
        "steps: [{{id: a, target: '*', batch: 1, run: 'echo $DROVER_HOST >> @/ran; {}'}}]",
        gate("go")
    );
    for (verdict, end, ran) in
        [("failed", "failed", "h1"), ("succeeded", "succeeded", "h1 h2"), ("retry", "succeeded", "h1 h1 h2")]
    {
        let queue = submit(&fleet, &fleet.api, &yaml);
        eventually("the canary runs", || fleet.lines("ran").len() == 1);
        fleet.agents[0].kill_with_keeper();
        fleet.agents[0].restart();
        await_states(&fleet, &queue, "paused: running");
        fleet.api.post(&format!("/queues/{queue}/resume"), NONE).refused(409, "what happened on h1");
        open(&fleet, "go");
        let ended = fleet.api.post(&format!("/queues/{queue}/resume?wait=60"), json!({"lost": verdict})).ok();
        assert_eq!((ended["state"].as_str(), fleet.lines("ran").join(" ")), (Some(end), ran.into()));
        ["go", "ran"].iter().for_each(|name| std::fs::remove_file(fleet.path(name)).unwrap());
    }
}

#[test]
fn a_failure_passes_down_a_long_chain_of_queues() {
    let fleet = Fleet::of(1);
    let first = submit(&fleet, &fleet.api, "steps: [{id: a, confirm: true}]");
    let last = (0..4000).fold(first.clone(), |before, _| {
        submit(
            &fleet,
            &fleet.api,
            &json!({"steps": [{"id": "a", "confirm": true, "waits_for": [{"queue": before, "step": "a"}]}]})
                .to_string(),
        )
    });
    fleet.api.post(&format!("/queues/{first}/stop"), NONE).ok();
    await_states(&fleet, &last, "failed: failed");
}

fn results_that_come_during_large_commits_are_each_stored_once(on_postgres: bool) {
    const STEPS: usize = 2000;
    let mut fleet = Fleet::start(Setup { hosts: 2, on_postgres, ..Setup::default() });
    let steps: Value =
        (0..STEPS).map(|at| json!({"id": format!("s{at}"), "target": "*", "module": "ping"})).collect();
    let queue = submit(&fleet, &fleet.api, &json!({"steps": steps}).to_string());
    eventually("some have ended", || {
        fleet.api.get("/jobs?state=succeeded&limit=1").ok()["items"][0].is_object()
    });
    fleet.restart();
    assert_eq!(fleet.api.get(&format!("/queues/{queue}?wait=120&brief=true")).ok()["state"], "succeeded");
    let ends = fleet.api.list("/audit?action=execution.end");
    let distinct: BTreeSet<String> =
        ends.iter().map(|end| format!("{} {}", end["job_id"], end["host"])).collect();
    assert_eq!((ends.len(), distinct.len()), (2 * STEPS, 2 * STEPS));
    let jobs = fleet.api.list("/jobs");
    assert!(jobs.len() == STEPS && jobs.iter().all(|job| job["counts"] == json!({"succeeded": 2})));
}
