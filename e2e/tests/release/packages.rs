//! What `cargo xtask dist` makes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use drover_e2e::*;

use crate::*;

fn succeeds(command: &mut Command) -> String {
    Fleet::finish(command, "").ok()
}

/// Returns the folder that it holds.
fn unpack(name: &str, into: &Path) -> PathBuf {
    let version = succeeds(Command::new(built("drover-agent")).arg("--version")).replace("drover-agent ", "");
    let name = format!("{name}-{version}-linux-{}", std::env::consts::ARCH);
    succeeds(
        Command::new("tar").arg("-xzf").arg(tool("DIST").join(format!("{name}.tar.gz"))).current_dir(into),
    );
    into.join(name)
}

#[test]
fn the_tarball_runs_a_command() {
    succeeds(Command::new("sha256sum").args(["-c", "SHA256SUMS"]).current_dir(tool("DIST")));
    let folder = tempfile::tempdir().unwrap();
    installed::runs_a_command(&unpack("drover", folder.path()));
}

#[test]
fn the_agent_needs_no_library() {
    let folder = tempfile::tempdir().unwrap();
    let root = unpack("drover-agent", folder.path());
    assert!(
        succeeds(Command::new("chroot").arg(root).args(["/drover-agent", "--version"]))
            .starts_with("drover-agent ")
    );
}

#[test]
fn case_21_from_a_debug_build_on_glibc_to_the_static_one() {
    let fleet = Fleet::of(3);
    fs::write(fleet.path("broken"), "#!/bin/sh\nexit 3\n").unwrap();
    let waiting = fleet.here("echo a; while [ ! -e @/go ] && [ -d @ ]; do sleep 0.05; done; echo b");
    fleet.check_update_and_rollback(&built("next"), &fleet.path("broken"), &waiting);
}

#[test]
fn the_debs_work_under_systemd() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("debian");
    succeeds(Command::new("cp").arg("-a").arg(tool("DEBIAN_ROOT")).arg(&root));
    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/packages/on-debian.sh"), root.join("check.sh")).unwrap();
    let mut container = Command::new("timeout");
    container
        .args([
            "600",
            "systemd-nspawn",
            "--quiet",
            "--boot",
            "--private-network",
            "--register=no",
            "--keep-unit",
            "--directory",
        ])
        .arg(&root);
    container.args(
        [(tool("DIST"), "dist"), (built(""), "built")]
            .map(|(path, name)| format!("--bind-ro={}:/{name}", path.display())),
    );
    container.args(["--", "systemd.run=/check.sh", "systemd.run_failure_action=exit"]);
    let ended = Fleet::finish(&mut container, "");
    let log = fs::read_to_string(root.join("check.log")).unwrap_or(ended.stdout + &ended.stderr);
    assert!(root.join("root/passed").exists(), "{log}");
}
