//! Drover as a user gets it, run from outside the checkout.

use std::path::Path;
use std::process::Command;

use drover_e2e::*;

use crate::*;

/// Starts a scheduler and an agent from this folder, and has them run a command.
pub fn runs_a_command(bin: &Path) {
    let home = tempfile::tempdir().unwrap();
    let program = |name: &str| {
        let mut program = Command::new(bin.join(name));
        program.current_dir(home.path()).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home.path());
        program
    };
    let [http, thrift] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let flags = ["server", "--data=scheduler", "--listen", &http, "--thrift-listen", &thrift];
    let _scheduler = Process::start(program("drover").args(flags), &home.path().join("scheduler.log"));
    let api = Api::new(&format!("http://{http}"));
    eventually("the scheduler is ready", || {
        api.try_send("GET", "//readyz", "").is_ok_and(|reply| reply.status == 200)
    });
    assert!(api.get("//").body.starts_with(b"\x1f\x8b"), "it serves its dashboard, gzipped");
    let token = std::fs::read_to_string(home.path().join("scheduler/admin.token")).unwrap();
    let drover = |words: &[&str]| {
        Fleet::finish(
            program("drover").args(words).env("DROVER_URL", &api.url).env("DROVER_TOKEN", &token),
            "",
        )
        .ok()
    };
    let flags = ["--data=agent", "--name=h1", "--reboot-command=false", "--join", &drover(&["join-token"])];
    let _agent = Process::start(program("drover-agent").args(flags), &home.path().join("agent.log"));
    eventually("the host is online", || drover(&["hosts"]).contains("online"));
    assert!(drover(&["run", "h1", "--", "echo $((6 * 7))"]).contains("42"));
}

#[test]
fn what_cargo_installs_from_git_runs_a_command() {
    runs_a_command(&built("installed/bin"));
}
