//! Secrets: who may use them, and where their values never show.

use std::path::Path;

use drover_e2e::*;
use serde_json::json;

use crate::*;

const VALUE: &str = "it's a s3cr3t-value";
const TELLTALE: &str = "s3cr3t-value";

fn set(fleet: &Fleet, name: &str, hosts: &str, value: &str) {
    Fleet::finish(&mut fleet.drover(&["secret", "set", name, "--hosts", hosts]), &format!("{value}\r\n"))
        .ok();
}

/// The files under `folder` that hold the value.
fn holders(folder: &Path) -> String {
    let found = std::process::Command::new("grep")
        .args(["-rlaF", "--devices=skip", TELLTALE, "."])
        .current_dir(folder)
        .output()
        .unwrap();
    String::from_utf8(found.stdout).unwrap()
}

#[test]
fn case_12_a_value_is_in_no_output_log_audit_entry_or_argument() {
    let mut fleet = Fleet::start(Setup { flags: vec!["--log=trace".into()], ..Setup::default() });
    fleet.add(&["h1"], &["--log", "trace"]);
    set(&fleet, "db", "h1", VALUE);
    fleet.api.send("PUT", "/secrets/db", json!({"valeu": VALUE, "hosts": "h1"})).refused(400, "valeu");
    fleet
        .user("other", &operator("*"))
        .send("PUT", "/secrets/db", json!({"value": VALUE, "hosts": "*"}))
        .refused(403, "manage_secrets");
    let command = r#"set -x; echo "$S"; printf %s "$S" | cut -c1-9 | tr -d '\n'; sleep 0.2; printf %s "$S" | cut -c10-; echo ${#S}"#;
    let secrets = json!({"secrets": {"S": "db"}});
    let result = fleet.api.run("h1", command, secrets.clone());
    assert_eq!(result["stdout"], "***\n***\n19\n");
    assert!(result["stderr"].as_str().unwrap().contains("***"));

    let job =
        fleet.api.start("h1", &fleet.here(&format!("echo \"$S\" live; {}", gate("go"))), secrets.clone());
    eventually("the live output is masked", || {
        fleet.api.get(&format!("/jobs/{job}/executions/h1/stdout")).text() == "*** live\n"
    });
    let arguments = std::process::Command::new("ps").args(["-eww", "-o", "args"]).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&arguments).lines().all(|line| !line.contains(VALUE)));
    open(&fleet, "go");
    fleet.api.wait(&job);

    modules::publish(
        &fleet,
        "m",
        "python",
        "",
        &[("worker.py", "def exec(call):\n    print(call.secrets)\n    raise Exception(call.secrets['S'])")],
    );
    let raised =
        fleet.api.post("/jobs?wait=60", json!({"target": "h1", "module": "m", "secrets": {"S": "db"}})).ok();
    assert_eq!(raised["executions"]["items"][0]["error"], "Exception: ***");
    assert_eq!(fleet.api.list("/audit?action=job.create")[0]["details"]["secret_names"], json!(["db"]));
    assert!(!fleet.api.get("/secrets").text().contains(TELLTALE));
    assert_eq!(holders(&fleet.path("")), "");
}

#[test]
fn a_secret_needs_a_grant_that_names_it_and_stays_on_its_own_hosts() {
    let fleet = Fleet::of(2);
    set(&fleet, "db", "h1", VALUE);
    let job = |target| Api::shell(target, "test -n \"$S\"", json!({"secrets": {"S": "db"}}));
    let plain = fleet.user("plain", &operator("*"));
    plain.post("/jobs", job("h1")).refused(403, "with the secret db");
    plain
        .post(
            "/queues",
            json!({"steps": [{"id": "a", "target": "h1", "run": "true", "secrets": {"S": "db"}}]}),
        )
        .refused(403, "with the secret db");
    assert!(plain.list("/secrets").is_empty());
    let trusted = fleet
        .user("trusted", &[json!({"role": "operator", "hosts": "*", "run_as": ["*"], "secrets": ["db"]})]);
    assert_eq!(trusted.post("/jobs?wait=60", job("h1")).ok()["state"], "succeeded");
    trusted.post("/jobs", job("*")).refused(403, "not for h2");

    let held = trusted.post("/queues", json!({"steps": [{"id": "a", "confirm": true, "target": "h1", "run": "true", "secrets": {"S": "db"}}]})).ok();
    set(&fleet, "db", "h2", VALUE);
    assert_eq!(
        trusted.post(&format!("/queues/{}/steps/a/confirm?wait=60", id(&held)), NONE).ok()["state"],
        "failed"
    );
}

#[test]
fn a_host_keeps_a_crons_secret_on_disk_only_while_it_has_the_cron() {
    let fleet = Fleet::of(1);
    set(&fleet, "db", "h1", "first");
    fleet
        .cli(&[
            "cron",
            "add",
            "c",
            "* * * * * *",
            "h1",
            "--mode",
            "agent",
            "--secret",
            "S=db",
            "--",
            &fleet.here("echo ${#S} >> @/lengths"),
        ])
        .ok();
    eventually("it has the first value", || {
        fleet.lines("lengths").last().is_some_and(|length| length == "5")
    });
    set(&fleet, "db", "h1", VALUE);
    eventually("it has the second", || fleet.lines("lengths").last().is_some_and(|length| length == "19"));
    assert_eq!(holders(&fleet.path("")), "./h1/crons\n");
    fleet.cli(&["secret", "rm", "db"]).ok();
    eventually("the host has dropped it", || holders(&fleet.path("")).is_empty());
    assert_eq!(fleet.api.get("/crons/c").ok()["failing"], true);
}
