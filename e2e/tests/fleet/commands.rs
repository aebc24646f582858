//! What happens to one command on one host.

use std::time::Duration;

use drover_e2e::*;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::*;

on_both!(bytes_come_back_unchanged);

fn pids(fleet: &Fleet) -> Vec<u32> {
    fleet.lines("pids").iter().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_command_ends_with_its_process_and_the_background_lives_on() {
    let mut fleet = Fleet::of(1);
    let command = format!(
        "sleep 300 & echo $! > @/pids; ({}; echo late; echo alive > @/after) & echo started",
        gate("go")
    );
    let execution = fleet.api.run("h1", &fleet.here(&command), NONE);
    assert_eq!((&execution["state"], &execution["stdout"]), (&json!("succeeded"), &json!("started\n")));

    fleet.agents[0].kill_with_keeper();
    open(&fleet, "go");
    eventually("the background process has written to its stdout and gone on", || {
        fleet.lines("after") == ["alive"]
    });
    assert!(is_alive(pids(&fleet)[0]));
    signal(pids(&fleet)[0], Signal::SIGKILL);
}

#[test]
fn a_timeout_ends_the_whole_tree() {
    let fleet = Fleet::of(1);
    let sleeper = "sh -c 'echo $$ >> @/pids; exec sleep 300'";
    let command = format!("(setsid {sleeper} &); setsid env -i {sleeper} & {sleeper} | cat");
    let execution = fleet.api.run("h1", &fleet.here(&command), json!({"timeout_s": 2}));
    assert_eq!((&execution["state"], &execution["exit_code"]), (&json!("timed_out"), &NONE));
    assert_eq!(pids(&fleet).into_iter().map(is_alive).collect::<Vec<_>>(), [false; 3]);
}

#[test]
fn a_cancelled_command_that_ignores_sigterm_is_killed() {
    let fleet = Fleet::of(1);
    let job =
        fleet.api.start("h1", &fleet.here("trap '' TERM; echo $$ > @/pids; while :; do sleep 1; done"), NONE);
    eventually("it runs", || !pids(&fleet).is_empty());
    let ended = fleet.api.post(&format!("/jobs/{job}/cancel?wait=60"), NONE).ok();
    assert_eq!((&ended["state"], &ended["counts"]), (&json!("cancelled"), &json!({"cancelled": 1})));
    assert!(!is_alive(pids(&fleet)[0]));
    fleet.api.post(&format!("/jobs/{job}/cancel"), NONE).refused(409, "has ended");
}

#[test]
fn a_flood_keeps_its_ends_in_flat_memory() {
    let fleet = Fleet::of(1);
    let execution =
        fleet.api.run("h1", "echo FIRST; yes | head -c 1073741824; echo LAST; echo END >&2; exit 3", NONE);
    let summary = ["exit_code", "stderr", "truncated", "stdout_bytes", "dropped_bytes"]
        .map(|field| execution[field].clone());
    assert_eq!(json!(summary), json!([3, "END\n", true, 1_073_741_835, 1_072_693_259]));
    let raw = fleet.api.get(&format!("/jobs/{}/executions/h1/stdout", execution["job_id"].as_str().unwrap()));
    assert!(
        raw.body.starts_with(b"FIRST\ny\n") && raw.body.ends_with(b"y\nLAST\n") && raw.body.len() == 1 << 20
    );
    assert_eq!(
        [&raw.headers["drover-dropped-bytes"], &raw.headers["drover-dropped-at"]],
        ["1072693259", "524288"]
    );
    for pid in [fleet.agents[0].keeper().unwrap(), fleet.agents[0].process.pid(), fleet.scheduler.pid()] {
        assert!(proc_field(pid, "status", "VmHWM") < 150 << 10);
    }
    assert_eq!(fleet.host("h1")["online"], true);
}

fn bytes_come_back_unchanged(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    let command = r"printf '\304\343\272\303\000end'";
    let job = fleet.api.wait(&fleet.api.start("h1", command, NONE));
    assert_eq!(job["state"], "succeeded");
    let bytes = b"\xc4\xe3\xba\xc3\0end";
    assert_eq!(fleet.api.get(&format!("/jobs/{}/executions/H1/stdout", id(&job))).body, bytes);
    assert_eq!(fleet.cli(&["run", "h1", "--", command]).raw_stdout, bytes);
    assert_eq!(fleet.cli(&["job", "logs", id(&job), "h1"]).raw_stdout, bytes);
}

#[test]
fn a_target_that_is_missing_empty_or_matches_nothing_is_refused_everywhere() {
    let fleet = Fleet::of(2);
    fleet.api.post("/jobs", json!({"module": "ping"})).refused(400, "missing field `target`");
    assert!(
        fleet
            .api
            .graphql(r#"mutation { createJob(input: {module: "ping"}) { id } }"#)
            .to_string()
            .contains("target")
    );
    assert_eq!(fleet.cli(&["run", "--", "true"]).code, 2);
    let address =
        fleet.host("h1")["facts"]["addresses"].as_str().map(|all| all.split(' ').next().unwrap().to_owned());
    let shared =
        address.as_deref().map_or(("10.9.8.7", "matches no host"), |address| (address, "several hosts"));
    for (target, cause) in [
        ("", "empty"),
        (" ", "empty"),
        ("db-*", "matches no host"),
        ("h1,h9", "h9"),
        ("* and not h9", "h9"),
        shared,
    ] {
        fleet.api.post("/jobs", Api::shell(target, "true", NONE)).refused(400, cause);
        let answer = fleet.api.graphql(&format!(
            r#"mutation {{ createJob(input: {{target: "{target}", module: "ping"}}) {{ id }} }}"#
        ));
        assert_eq!(
            (&answer["data"]["createJob"], &answer["errors"][0]["extensions"]["code"]),
            (&NONE, &json!("INVALID"))
        );
        assert_eq!(fleet.cli(&["run", target, "--", "true"]).code, 2);
    }
    fleet
        .api
        .post("/jobs", Api::shell("h1", "true", json!({"timeout": 5})))
        .refused(400, "unknown field `timeout`");
    fleet.api.post("/jobs", Api::shell("h1", &"x".repeat(200_000), NONE)).refused(413, "only `script`");
    assert_eq!(fleet.api.list("/jobs"), [NONE; 0]);
}

#[test]
fn parameters_arrive_as_variables_and_the_agents_own_do_not() {
    let fleet = Fleet::of(1);
    let text = "$(touch x); 'quoted' \"你好\"\n";
    let execution = fleet.api.run(
        "h1",
        "printf %s \"$DROVER_PARAM_TEXT\"; env | cut -d= -f1 | grep DROVER | sort >&2",
        json!({"params": {"text": text}}),
    );
    assert_eq!(execution["stdout"], text);
    assert_eq!(execution["stderr"], "DROVER_EXECUTION_ID\nDROVER_HOST\nDROVER_JOB_ID\nDROVER_PARAM_TEXT\n");
    assert_eq!(fleet.api.run("h1", "kill -9 $$", NONE)["exit_code"], 137);
}

#[test]
fn a_command_runs_as_the_user_asked_for_or_not_at_all() {
    let fleet = Fleet::of(1);
    let unknown = fleet.api.run("h1", "true", json!({"run_as": "no-such-user"}));
    assert_eq!(
        (&unknown["state"], &unknown["error"]),
        (&json!("failed"), &json!("not started: this host has no user `no-such-user`"))
    );
    let script = json!({"target": "h1", "module": "shell", "run_as": "nobody", "params": {"script": "id -un; id -G | grep -cw 0 >/dev/stderr; true"}});
    let execution = fleet.api.post("/jobs?wait=60", script).ok()["executions"]["items"][0].clone();
    if nix::unistd::geteuid().is_root() {
        assert_eq!(
            [&execution["stdout"], &execution["stderr"], &execution["user"]],
            ["nobody\n", "0\n", "nobody"]
        );
    } else {
        assert!(execution["error"].as_str().unwrap().contains("not root"));
    }
}

#[test]
fn output_can_be_read_and_followed_while_the_command_runs() {
    let fleet = Fleet::of(1);
    let job = fleet.api.start("h1", &fleet.here(&format!("echo one; {}; echo two", gate("go"))), NONE);
    let mut chunks = fleet.api.events(&format!("/jobs/{job}/output"));
    assert_eq!(chunks.next().unwrap()["base64"], "b25lCg==");
    assert_eq!(fleet.api.get(&format!("/jobs/{job}/executions/h1/stdout")).text(), "one\n");
    assert_eq!(fleet.api.get(&format!("/jobs/{job}?wait=1")).status, 202);
    open(&fleet, "go");
    assert_eq!(
        json!(
            chunks.map(|chunk| json!([chunk["offset"], chunk["base64"], chunk["ended"]])).collect::<Vec<_>>()
        ),
        json!([[4, "dHdvCg==", false], [0, "", true]])
    );
}

#[test]
fn a_host_runs_no_more_at_once_than_its_cap() {
    let mut fleet = Fleet::of(0);
    fleet.add(&["h1"], &["--max-running", "2"]);
    let command = fleet.here(&format!("echo $DROVER_JOB_ID >> @/ran; {}", gate("go")));
    let jobs: Vec<String> = (0..4).map(|_| fleet.api.start("h1", &command, NONE)).collect();
    fleet.await_states(&jobs[1], "running");
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!((fleet.lines("ran").len(), fleet.api.states(&jobs[2])), (2, "pending".into()));
    assert_eq!(fleet.api.post(&format!("/jobs/{}/cancel?wait=60", jobs[2]), NONE).ok()["state"], "cancelled");
    open(&fleet, "go");
    assert_eq!(fleet.api.wait(&jobs[3])["state"], "succeeded");
    assert!(fleet.lines("ran").len() == 3 && !fleet.lines("ran").contains(&jobs[2]));
}

#[test]
fn one_idempotency_key_starts_one_job() {
    let fleet = Fleet::of(1);
    let job = Api::shell("h1", &fleet.here("echo ran >> @/ran"), NONE);
    let post = |job| fleet.api.with_header("idempotency-key", "k").post("/jobs?wait=60", job);
    let ids: Vec<String> = std::thread::scope(|scope| {
        let posts: Vec<_> = (0..8).map(|_| scope.spawn(|| id(&post(job.clone()).ok()).to_owned())).collect();
        posts.into_iter().map(|post| post.join().unwrap()).collect()
    });
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(fleet.lines("ran"), ["ran"]);
    post(Api::shell("h1", "false", NONE)).refused(409, "different request");
}
