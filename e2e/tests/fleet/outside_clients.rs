//! Checks by programs that share no code with Drover: Apache's Thrift client, and another reading of cron rules.

use std::process::Command;

use drover_e2e::*;
use serde_json::json;

pub fn run_python(fleet: &Fleet, script: &str, variables: &[(&str, &str)]) {
    let mut python = Command::new(tool("PYTHON"));
    python
        .arg("-B")
        .arg(format!("{}/clients/{script}", env!("CARGO_MANIFEST_DIR")))
        .current_dir(fleet.path(""));
    python.env("URL", &fleet.api.url).env("TOKEN", &fleet.token).envs(variables.iter().copied());
    Fleet::finish(&mut python, "").ok();
}

#[test]
fn apaches_client_can_use_every_public_thrift_method() {
    let fleet = Fleet::of(2);
    let contract = concat!(env!("CARGO_MANIFEST_DIR"), "/../schema/drover.thrift");
    Fleet::finish(Command::new("thrift").args(["--gen", "py", "-out"]).arg(fleet.path("")).arg(contract), "")
        .ok();
    let token = |name: &str, grants: &[_]| fleet.user(name, grants).headers[0].1.replace("Bearer ", "");
    let (nobody, viewer) = (token("nobody", &[]), token("viewer", &[json!({"role": "viewer"})]));
    let variables = [
        ("PYTHONPATH", "."),
        ("ADDRESS", &fleet.scheduler.address),
        ("NOBODY", &nobody),
        ("VIEWER", &viewer),
    ];
    run_python(&fleet, "thrift_client.py", &variables);
}

#[test]
fn random_rules_fire_when_cronsim_says() {
    run_python(&Fleet::of(0), "cron_rules.py", &[]);
}
