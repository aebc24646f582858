//! The line that installs an agent.

use std::process::Command;

use drover_e2e::*;
use nix::sys::signal::Signal;

use crate::*;

/// With a /run of its own, so that it never finds this machine's systemd.
fn paste(fleet: &Fleet, line: &str) -> Cli {
    let mut shell = Command::new("unshare");
    shell.args(["--map-root-user", "--mount", "sh", "-c", &format!("mount -t tmpfs drover /run && {line}")]);
    shell
        .env("DROVER_BIN", fleet.path("bin"))
        .env("DROVER_DATA", fleet.path("new"))
        .env("TMPDIR", fleet.path(""));
    Fleet::finish(shell.env("DROVER_NAME", "new").env("DROVER_REBOOT_COMMAND", "false"), "")
}

#[test]
fn one_pasted_line_checks_what_it_downloads_and_enrols_the_host() {
    let fleet = Fleet::of(0);
    let line = fleet.cli(&["join-token", "--install", "sh"]).ok();
    let token = line.rsplit(' ').next().unwrap();
    assert_ne!(paste(&fleet, &line.replace("install.sh'", "install.ps1'")).code, 0, "another script");
    let swapped = line.replace(
        &format!("\"$f\" '{}'", fleet.api.url),
        &format!("\"$f\" '{}/install/install.ps1?'", fleet.api.url),
    );
    assert!(paste(&fleet, &swapped).stderr.contains("does not match its checksum"));
    assert!(paste(&fleet, &line.replace(token, "drj_cut")).stderr.contains("not a whole join token"));
    assert_eq!(std::fs::read_dir(fleet.path("bin")).unwrap().count(), 0);

    let said = paste(&fleet, &line).ok();
    let pid = said.split([' ', ',']).find_map(|word| word.parse().ok()).unwrap();
    let ran =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| fleet.api.run("new", "echo here", NONE)));
    signal(pid, Signal::SIGTERM);
    assert_eq!(ran.unwrap()["stdout"], "here\n");
    Api::new(&fleet.api.url)
        .get(&format!(
            "//install/agent/{}",
            fleet.api.post("/files", "private".into()).ok()["digest"].as_str().unwrap()
        ))
        .refused(404, "no such agent");
}
