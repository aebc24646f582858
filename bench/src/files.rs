//! A large file to a host and back, beside `scp` on loopback.

use std::fs::{self, File};
use std::io::Read;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use drover_e2e::{Api, Fleet, Process, eventually, free_port, try_proc_field};
use serde_json::Value;

use crate::Bench;
use crate::commands::run;
use crate::report::{Timings, row, seconds};

const MIB: u64 = 1024;

fn succeed(command: &mut Command) {
    let output = command.output().expect("it is installed");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// To a server of its own, which knows one user and one key.
fn scp_seconds(file: &Path) -> f64 {
    let (folder, port) = (tempfile::tempdir().expect("a temporary folder"), free_port());
    let at = |name: &str| folder.path().join(name).display().to_string();
    succeed(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &at("key")]));
    fs::write(at("passwd"), format!("bench:x:1000:1000::{}:/bin/sh\n", at(""))).expect("it is ours");
    let unpacked = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/sshd");
    let with_own_users =
        r#"mount --bind "$0" /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@""#;
    let mut sshd = Command::new("unshare");
    sshd.args(["--map-root-user", "--mount", "sh", "-c", with_own_users, &at("passwd")]);
    sshd.arg(
        Some(unpacked.join("usr/sbin/sshd")).filter(|path| path.exists()).unwrap_or("/usr/sbin/sshd".into()),
    );
    sshd.env("LD_LIBRARY_PATH", unpacked.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)));
    let settings = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {0}\nAuthorizedKeysFile {0}.pub\nStrictModes no\nPasswordAuthentication no\nPidFile none\nSubsystem sftp internal-sftp\n",
        at("key")
    );
    fs::write(at("config"), settings).expect("it is ours");
    let _server = Process::start(sshd.args(["-D", "-e", "-f", &at("config")]), at("log").as_ref());
    eventually("sshd listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let to = format!("bench@127.0.0.1:{}", at("copy"));
    let options = [
        "-q",
        "-B",
        "-F",
        "none",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "-P",
        &port.to_string(),
        "-i",
        &at("key"),
    ];
    seconds(|| succeed(Command::new("scp").args(options).arg(file).arg(to))).0
}

/// The most that any of these processes, or of their children, holds now or has held.
fn peak_mib(pids: &[u32]) -> u64 {
    let listed =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let children: Vec<u32> =
        pids.iter().map(listed).collect::<String>().split(' ').filter_map(|pid| pid.parse().ok()).collect();
    // One may end at any moment.
    pids.iter()
        .chain(&children)
        .filter_map(|pid| try_proc_field(*pid, "status", "VmHWM"))
        .max()
        .unwrap_or_default()
        >> 10
}

/// Runs the CLI, and meanwhile a command every 50 ms. Returns its output.
fn measure(fleet: &Fleet, what: &str, arguments: &[&str]) -> (f64, String) {
    let (mut commands, mut peak) = (Vec::new(), 0);
    let mut cli = Process::start(&mut fleet.drover(arguments), &fleet.path(arguments[0]));
    let pids = [
        cli.pid(),
        fleet.scheduler.pid(),
        fleet.agents[0].process.pid(),
        fleet.agents[0].keeper().expect("a keeper"),
    ];
    let (time, ()) = seconds(|| {
        while cli.status().is_none() {
            peak = peak.max(peak_mib(&pids));
            commands.push(seconds(|| run(&fleet.api, &Api::shell("h1", "true", Value::Null))).0 * 1000.0);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    assert_eq!(cli.exit_code(), Some(0), "{}", cli.log());
    row(
        what,
        format!(
            "{:.0} MiB/s; largest process {peak} MiB; `true` meanwhile: {}",
            MIB as f64 / time,
            Timings::from_iter(commands)
        ),
    );
    (time, cli.log())
}

pub fn one_gibibyte(bench: &Bench) {
    let fleet = bench.fleet(1);
    let (local, remote) = (fleet.path("local"), fleet.here("@/remote"));
    let mut file = File::create(&local).expect("it is ours");
    File::open("/dev/urandom")
        .and_then(|noise| std::io::copy(&mut noise.take(MIB << 20), &mut file))
        .and_then(|_| file.sync_all())
        .expect("there is room");
    let scp_s = scp_seconds(&local);
    row("`scp`, 1 GiB, with no sync", format!("{:.0} MiB/s", MIB as f64 / scp_s));
    let (_, digest) = measure(&fleet, "to the scheduler", &["upload", "local"]);
    let (put_s, _) = measure(
        &fleet,
        "from there to the host",
        &["call", "h1", "put", &format!("digest={}", digest.trim()), &format!("path={remote}")],
    );
    row("that, beside `scp`", format!("{:.0}%", 100.0 * scp_s / put_s));
    measure(&fleet, "`put` again, unchanged", &["put", "h1", "local", &remote]);
    fs::remove_file(local).expect("it is ours");
    measure(&fleet, "`get`, host to CLI", &["get", "h1", &remote, "back"]);
}
