//! Settings from the scheduler, and the host's own list of modules.

use drover_e2e::*;
use serde_json::json;

use crate::modules::{call, publish};
use crate::*;

#[test]
fn a_narrower_scope_wins_and_no_command_runs_on_older_settings() {
    let mut fleet = Fleet::of(2);
    let seen = |fleet: &Fleet, host| fleet.api.run(host, "printf %s \"$A $B\"", NONE)["stdout"].clone();
    fleet.cli(&["host", "config", "*", "--var", "A=all", "--var", "B=all"]).ok();
    fleet.cli(&["host", "config", "env=prod", "--var", "B=prod"]).ok();
    fleet.cli(&["host", "label", "h2", "env=prod"]).ok();
    assert_eq!([seen(&fleet, "h1"), seen(&fleet, "h2")], ["all all", "all prod"]);
    for round in 0..30 {
        fleet.api.send("PUT", "/host-configs/h2", json!({"variables": {"A": round.to_string()}})).ok();
        assert_eq!(seen(&fleet, "h2"), format!("{round} prod"));
    }
    fleet.api.send("PUT", "/host-configs/h2?version=1", json!({})).refused(409, "version 30");
    fleet.api.send("PUT", "/host-configs/h3", json!({})).refused(404, "h3");
    fleet
        .api
        .send("PUT", "/host-configs/h2", json!({"variables": {"DROVER_HOST": "x"}}))
        .refused(400, "DROVER_");
    fleet.agents[1].kill_with_keeper();
    fleet.await_online("h2", false);
    fleet.cli(&["host", "config", "h2", "--unset", "A"]).ok();
    assert_eq!(fleet.api.get("/hosts/h2/config").ok()["applied"], false);
    fleet.agents[1].restart();
    fleet.await_online("h2", true);
    assert_eq!(seen(&fleet, "h2"), "all prod");
    assert_eq!(fleet.api.get("/hosts/h2/config").ok()["scopes"], json!(["*", "env=prod"]));
}

#[test]
fn limits_apply_with_no_restart() {
    let fleet = Fleet::of(1);
    fleet
        .cli(&[
            "host",
            "config",
            "h1",
            "--max-running",
            "1",
            "--output-limit",
            "2000",
            "--log-level",
            "debug",
        ])
        .ok();
    eventually("the host has them", || fleet.api.get("/hosts/h1/config").ok()["applied"] == true);
    assert_eq!(fleet.api.run("h1", "yes | head -c 5000", NONE)["dropped_bytes"], 3000);
    assert!(fleet.agents[0].process.log().contains("starting execution"));
    let first = fleet.api.start("h1", &fleet.here(&gate("go")), NONE);
    fleet.await_states(&first, "running");
    let second = fleet.api.start("h1", "yes | head -c 3000000", NONE);
    sleep_s(0.5);
    assert_eq!(fleet.api.states(&second), "pending");
    fleet.cli(&["host", "config", "h1", "--max-running", "2", "--output-limit", "3145728"]).ok();
    fleet.api.wait(&second);
    assert_eq!(fleet.api.get(&format!("/jobs/{second}/executions/h1/stdout")).body.len(), 3_000_000);
    open(&fleet, "go");
}

#[test]
fn a_host_runs_only_the_modules_on_its_own_list() {
    let mut fleet = Fleet::of(0);
    std::fs::write(fleet.path("allowed"), "\u{feff}# only these\r\nm\r\n").unwrap();
    fleet.add(&["h1"], &["--allowed-modules", &fleet.here("@/allowed")]);
    publish(&fleet, "m", "shell", "", &[("worker.sh", "true")]);
    assert_eq!(call(&fleet.api, "h1", "m", NONE)["state"], "succeeded");
    let is_refused = |module, params, cause| {
        call(&fleet.api, "h1", module, params)["error"].as_str().is_some_and(|error| error.contains(cause))
    };
    assert!(is_refused("shell", json!({"command": "true"}), "does not allow `shell`"));
    assert!(is_refused("get", json!({"path": fleet.path("allowed")}), "does not allow `get`"));
    fleet.cli(&["host", "config", "h1", "--var", "LD_PRELOAD=/none"]).ok();
    assert!(is_refused("m", NONE, "LD_PRELOAD"));
    std::fs::write(fleet.path("allowed"), format!("m@{}", "0".repeat(64))).unwrap();
    assert!(is_refused("m", NONE, "does not allow `m@"));
}

#[test]
fn whoever_is_not_shown_a_variable_can_change_the_settings_beside_it() {
    let fleet = Fleet::of(0);
    fleet.api.send("PUT", "/roles/keeper", json!({"permissions": ["manage_hosts"]})).ok();
    let keeper = fleet.user("kim", &[json!({"role": "keeper"})]);
    fleet.cli(&["host", "config", "*", "--var", "DB_PASSWORD=hunter2"]).ok();
    let mut settings = keeper.list("/host-configs")[0]["settings"].clone();
    settings["max_running"] = 4.into();
    assert_eq!(
        keeper.send("PUT", "/host-configs/*", settings).ok()["settings"]["variables"]["DB_PASSWORD"],
        "[removed]"
    );
    let stored = &fleet.api.list("/host-configs")[0]["settings"];
    assert_eq!((&stored["max_running"], &stored["variables"]["DB_PASSWORD"]), (&json!(4), &json!("hunter2")));
    keeper.send("PUT", "/host-configs/*", json!({"variables": {"DB_PASSWORD": "mine"}})).refused(403, "run");
}
