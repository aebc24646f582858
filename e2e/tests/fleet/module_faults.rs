//! Modules that misbehave, and the parts that run beside the scheduler.

use std::fs;

use drover_e2e::*;
use serde_json::{Value, json};

use crate::modules::{call, publish, service_account, write_module};
use crate::*;

on_both!(a_crash_between_a_result_and_its_processor_loses_nothing);

const UNRULY: &str = r#"
import os, time, drover, helper

def exec(call):
    how = call.text("how")
    if how == "raise": return 1 / 0
    if how == "exit": os._exit(3)
    if how == "hang": time.sleep(600)
    if how == "flood": print("x" * 20_000_000)
    if how == "huge": return "x" * 20_000_000
    if how == "fork": os.waitpid(os.fork() or exit(), 0)
    if how == "fail": raise drover.Failure("no good")
    print("a log")
    return {"pid": os.getpid(), "from": helper.WORD}
"#;

#[track_caller]
fn assert_has(text: &Value, part: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(part)), "{text}");
}

#[test]
fn a_module_that_misbehaves_harms_only_its_own_call_and_idle_pools_empty() {
    let fleet = Fleet::of(1);
    publish(
        &fleet,
        "m",
        "python",
        "[params.how]",
        &[("worker.py", UNRULY), ("helper.py", "WORD = 'a helper'")],
    );
    let try_to = |how: &str| call(&fleet.api, "h1", "m", json!({"how": how}));
    let first = try_to("work");
    assert_eq!((&first["result"]["from"], &first["stderr"]), (&json!("a helper"), &json!("a log\n")));
    let raised = try_to("raise");
    assert_has(&raised["error"], "ZeroDivisionError");
    assert_has(&raised["stderr"], "worker.py");
    assert_eq!(try_to("fork")["state"], "succeeded");
    assert_eq!(try_to("fail")["error"], "no good");
    let flooded = try_to("flood");
    assert_eq!((&flooded["result"], &flooded["truncated"]), (&first["result"], &json!(true)));

    let hung = fleet
        .api
        .post("/jobs", json!({"target": "h1", "module": "m", "params": {"how": "hang"}, "timeout_s": 3}))
        .ok();
    assert_has(&try_to("exit")["error"], "exited with 3");
    assert_has(&try_to("huge")["error"], "over");
    assert_eq!(fleet.api.wait(id(&hung))["executions"]["items"][0]["state"], "timed_out");
    let pid = try_to("work")["result"]["pid"].as_u64().unwrap() as u32;
    assert!(is_alive(pid));
    eventually("the idle process has ended", || !is_alive(pid));
}

#[test]
fn a_missing_runtime_is_named_and_makes_the_scheduler_unready() {
    let fleet = Fleet::of(1);
    let interpreter = fleet.here("interpreter = '@/sh'");
    publish(&fleet, "w", "shell", &interpreter, &[("worker.sh", "true")]);
    assert_has(&call(&fleet.api, "h1", "w", NONE)["error"], "runtime is missing");
    write_module(&fleet, "p", "shell", &interpreter, &[("worker.sh", "true"), ("processor.sh", "true")]);
    assert!(fleet.cli(&["module", "publish", "p"]).stderr.contains("the scheduler lacks"));
    std::os::unix::fs::symlink("/bin/sh", fleet.path("sh")).unwrap();
    fleet.cli(&["module", "publish", "p"]).ok();
    fs::remove_file(fleet.path("sh")).unwrap();
    fleet.api.get("//readyz").refused(503, "the scheduler lacks");
    fleet.cli(&["module", "deactivate", "p"]).ok();
    assert_eq!(fleet.api.get("//readyz").status, 200);
    assert_eq!(fleet.api.list("/schedulers")[0]["runtimes"], json!(["shell", "python", "java", "csharp"]));
}

#[test]
fn a_processor_reads_none_of_the_schedulers_files_or_variables_and_its_crash_is_shown() {
    let fleet = Fleet::of(1);
    // So that only the sandbox stands in the way.
    assert!(
        std::process::Command::new("chmod")
            .args(["-R", "a+rX"])
            .arg(fleet.path(""))
            .status()
            .unwrap()
            .success()
    );
    fs::write(fleet.path("open"), "open").unwrap();
    let processor = r#". ./drover.sh
        drover_record "$(drover_object read "$(cat @/open @/scheduler/* /proc/$PPID/environ; ls @/scheduler)" variables "$(env)")""#;
    publish(&fleet, "m", "shell", "", &[("worker.sh", "true"), ("processor.sh", processor)]);
    assert_eq!(call(&fleet.api, "h1", "m", NONE)["state"], "succeeded");
    let record = &fleet.api.list("/modules/m/records")[0]["data"];
    assert_eq!(record["read"], "open");
    assert!(
        std::env::var_os("CARGO_MANIFEST_DIR").is_some()
            && !record["variables"].as_str().unwrap().contains("CARGO_"),
        "{record}"
    );

    publish(
        &fleet,
        "p",
        "python",
        "",
        &[
            ("worker.py", "def exec(call): return 'done'"),
            ("processor.py", "def exec(result): return {}['k']"),
        ],
    );
    let result = call(&fleet.api, "h1", "p", NONE);
    assert_eq!((&result["state"], &result["stdout"]), (&json!("failed"), &json!("done")));
    assert_has(&result["error"], "processor.py");
    publish(&fleet, "long", "shell", "", &[("worker.sh", "yes | head -c 2000000"), ("processor.sh", "true")]);
    assert_has(&call(&fleet.api, "h1", "long", NONE)["error"], "output limit");
}

fn a_crash_between_a_result_and_its_processor_loses_nothing(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { hosts: 2, on_postgres, ..Setup::default() });
    let files = [
        ("worker.sh", "echo x >> @/ran"),
        ("processor.sh", r#"sleep 3; echo "{\"record\": {\"on\": \"$DROVER_HOST\"}}""#),
    ];
    publish(&fleet, "m", "shell", "", &files);
    let job = fleet.api.post("/jobs", json!({"target": "*", "module": "m"})).ok();
    eventually("the Workers have run", || fleet.lines("ran").len() == 2);
    sleep_s(0.5);
    fleet.restart();
    assert_eq!(fleet.api.wait(id(&job))["state"], "succeeded");
    assert_eq!((fleet.lines("ran").len(), fleet.api.list("/modules/m/records").len()), (2, 2));
    let of_h2 = fleet.api.list("/modules/m/records?host=h2");
    assert_eq!((of_h2.len(), &of_h2[0]["data"], &of_h2[0]["job_id"]), (1, &json!({"on": "h2"}), &job["id"]));
    let around = |bound: &str| {
        fleet
            .api
            .list(&format!("/modules/m/records?host=h2&{bound}={}", of_h2[0]["at"].as_str().unwrap()))
            .len()
    };
    assert_eq!([around("since"), around("until")], [1, 0]);
    assert_eq!(column(&fleet.user("one", &operator("h1")).list("/modules/m/records"), "host"), "h1");
}

#[test]
fn a_tasker_has_only_its_accounts_rights_and_no_run_of_it_stays_open() {
    let mut fleet = Fleet::of(2);
    let rule = "[tasker]\nrule = '* * * * * *'";
    publish(
        &fleet,
        "m",
        "shell",
        rule,
        &[("worker.sh", "true"), ("tasker.sh", "echo 'steps: [{id: a, target: h2, run: touch @/ran}]'")],
    );
    publish(&fleet, "slow", "shell", rule, &[("worker.sh", "true"), ("tasker.sh", "sleep 14")]);
    fleet.api.send("PUT", "/modules/m/tasker", json!({"account": "admin"})).refused(400, "service account");
    service_account(&fleet, "bot", "h1");
    for name in ["m", "slow"] {
        fleet.cli(&["module", "tasker", name, "--account", "bot"]).ok();
    }
    eventually("both have fired", || {
        crons::runs(&fleet, "m:tasker").iter().any(|run| run["state"] == "failed")
            && !crons::runs(&fleet, "slow:tasker").is_empty()
    });
    assert!(!fleet.path("ran").exists() && fleet.api.list("/queues").is_empty());
    fleet.api.post("/crons/m:tasker/run", NONE).refused(409, "Tasker");
    fleet.restart();
    eventually("the run that was cut off has failed", || {
        column(&crons::runs(&fleet, "slow:tasker"), "note").contains("the scheduler stopped")
    });
    fleet.cli(&["module", "tasker", "m", "--off"]).ok();
    fleet.cli(&["module", "deactivate", "slow"]).ok();
    assert!(fleet.api.list("/crons").is_empty());
}

#[test]
fn a_slow_processor_holds_up_no_other_result() {
    let fleet = Fleet::of(1);
    publish(&fleet, "m", "shell", "", &[("worker.sh", "echo x >> @/ran"), ("processor.sh", "sleep 14")]);
    (0..24).for_each(|_| _ = fleet.api.post("/jobs", json!({"target": "h1", "module": "m"})).ok());
    eventually("the Workers have run", || fleet.lines("ran").len() == 24);
    assert_eq!(fleet.api.run("h1", "true", NONE)["state"], "succeeded");
    assert!(fleet.api.list("/jobs?state=running").len() >= 20);
}

#[test]
fn a_crons_module_is_not_run_again_beside_one_that_outlived_its_keeper() {
    let mut fleet = Fleet::of(1);
    let worker = "import os, time\ndef exec(call):\n    print('x', file=open('@/ran', 'a'), flush=True)\n    while os.path.exists('@/ran') and not os.path.exists('@/go'): time.sleep(0.05)";
    publish(&fleet, "m", "python", "", &[("worker.py", worker)]);
    fleet
        .api
        .post(
            "/crons",
            json!({"rule": "* * * * * *", "mode": "agent", "job": {"target": "h1", "module": "m"}}),
        )
        .ok();
    eventually("it runs", || fleet.lines("ran").len() == 1);
    fleet.agents[0].kill_with_keeper();
    fleet.agents[0].restart();
    sleep_s(5.0);
    assert_eq!(fleet.lines("ran").len(), 1);
    open(&fleet, "go");
    crons::await_more(&fleet, "ran", 1);
}
