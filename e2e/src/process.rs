//! Child processes, ports and waiting.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Generous, since tests share a busy machine. It only limits how long a failure takes to show.
const PATIENCE: Duration = Duration::from_secs(90);

/// One of the workspace's binaries, from the same build as the running test or benchmark.
pub fn binary(name: &str) -> PathBuf {
    let this = std::env::current_exe().expect("this program has a path");
    // A test is in `build/PACKAGE/HASH/out`, below the folder that has the programs.
    this.ancestors()
        .skip(1)
        .take(5)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .expect("run `cargo build` first")
}

/// From below the range that the kernel gives to outgoing connections, and never the same one twice, so it stays
/// free across a restart.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let mut given = GIVEN.lock().expect("nothing panics while it is held");
    std::iter::repeat_with(|| fastrand::u16(10_000..32_000))
        .find(|port| given.insert(*port) && TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("endless")
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid as i32), signal);
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// `VmHWM` of the file `status`, say, or `Pss` of `smaps_rollup`. Memory is in KiB.
pub fn proc_field(pid: u32, file: &str, field: &str) -> u64 {
    try_proc_field(pid, file, field).expect("the process is alive")
}

pub fn try_proc_field(pid: u32, file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.trim().trim_end_matches(" kB").parse().ok()
}

/// Is killed when dropped, and then shows the end of its log if a test is failing.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = || File::options().create(true).append(true).open(log).expect("the log can be opened");
        let child =
            command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn().expect("the program starts");
        Self { child, log: log.into() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("it is our child")
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("the process exits", || self.status().is_some());
        self.status()?.code()
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- {}\n{}", self.log.display(), lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }
}

/// A command for one of our binaries, which none of the user's own `DROVER_*` settings reach.
/// With `small_disk`, that folder is a file system of 40 MiB that only this process and its children see.
pub fn command(name: &str, small_disk: Option<&Path>) -> Command {
    let mut command = Command::new(small_disk.map_or(binary(name), |_| "unshare".into()));
    if let Some(folder) = small_disk {
        fs::create_dir_all(folder).expect("the folder can be made");
        let mount = r#"mount -t tmpfs -o size=40m,mode=700 drover "$0" && exec "$@""#;
        command.args(["--map-root-user", "--mount", "sh", "-c", mount]).arg(folder).arg(binary(name));
    }
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("DROVER_")) {
        command.env_remove(name);
    }
    command
}

/// If the file exists, the process's wall clock is off by what that says at each moment, such as `+2h`.
pub fn with_clock<'a>(command: &'a mut Command, file: &Path) -> &'a mut Command {
    if file.exists() {
        command.env("LD_PRELOAD", tool("LIBFAKETIME")).env("FAKETIME_TIMESTAMP_FILE", file);
        command.envs(["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC"].map(|name| (name, "1")));
    }
    command
}

/// The path of something that the test task has set up.
pub fn tool(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run `cargo xtask test`"))
        .into()
}

/// A path as the process sees it, mounts of its own included.
pub fn seen_by(pid: u32, path: &Path) -> PathBuf {
    format!("/proc/{pid}/root{}", path.display()).into()
}
