//! Salt and Ansible on the same machine, as the scripts in `bench/peers/` time them.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::Bench;
use crate::report::row;

fn script(subcommand: &str) -> Value {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/run.py");
    let output = Command::new("python3").args(["-B", script, subcommand]).stderr(Stdio::inherit()).output();
    let output = output.expect("Python starts");
    assert!(output.status.success(), "`{subcommand}` failed");
    serde_json::from_slice(&output.stdout).expect("it prints JSON")
}

/// Of a sample, the median.
fn show(path: &str, figures: &Value) {
    match figures.as_object() {
        Some(sample) if sample.contains_key("p50_ms") => row(path, format!("median {} ms", sample["p50_ms"])),
        Some(parts) => parts.iter().for_each(|(name, part)| show(&format!("{path} {name}"), part)),
        None => row(path, figures),
    }
}

pub fn salt_and_ansible(_: &Bench) {
    if !nix::unistd::geteuid().is_root() {
        return row("NOT MEASURED", "the peers need root, for namespaces of their own");
    }
    script("install");
    ["salt", "ansible"].iter().for_each(|peer| show(peer, &script(peer)));
}
