//! A new build's trial: it runs as a child of the one that is known to work, until it says that it is ready.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use crate::Candidate;

pub(crate) const TRIAL_VARIABLE: &str = "DROVER_ON_TRIAL";
pub(crate) const SUPERVISED_VARIABLE: &str = "DROVER_SUPERVISED";
const READY: &str = "ready as version ";
/// That it must go on running, once it has said that it is ready.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const STOPPING_TIME: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(10);

pub fn is_on_trial() -> bool {
    std::env::var_os(TRIAL_VARIABLE).is_some()
}

/// Whether another build runs this one, and has done the launching.
pub fn has_parent() -> bool {
    is_on_trial() || std::env::var_os(SUPERVISED_VARIABLE).is_some()
}

/// For a build on trial, once it does its work.
pub fn report_ready(version: &str) {
    let _ = writeln!(io::stdout(), "{READY}{version}");
}

/// Ends at a signal, or when the program that runs this one closes its input or dies.
pub async fn stop_signal() -> io::Result<()> {
    let (open, closed) = tokio::sync::oneshot::channel::<()>();
    if has_parent() {
        spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            drop(open);
        });
    }
    tokio::select! {
        signalled = drover_startup::os::stop_signal() => signalled,
        _ = closed, if has_parent() => Ok(()),
    }
}

/// The build has stopped again by the time that this returns.
pub(crate) fn run(mut command: Command, candidate: &Candidate) -> anyhow::Result<()> {
    command.env(TRIAL_VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
    // SAFETY: the closure makes one system call. Without it, a build that hangs could outlive this process.
    #[cfg(unix)]
    #[allow(unsafe_code)]
    unsafe {
        let die_too = || Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?);
        std::os::unix::process::CommandExt::pre_exec(&mut command, die_too)
    };
    let mut child = command.spawn().context("it did not start")?;
    let verdict = watch(&mut child, candidate);
    drop(child.stdin.take());
    let began = Instant::now();
    while verdict.is_ok() && matches!(child.try_wait(), Ok(None)) && began.elapsed() < STOPPING_TIME {
        sleep(POLL);
    }
    let _ = child.kill().and_then(|()| child.wait());
    verdict
}

fn watch(child: &mut Child, Candidate { build, within_s, .. }: &Candidate) -> anyhow::Result<()> {
    let ((sender, reports), output) = (mpsc::channel(), BufReader::new(child.stdout.take().expect("piped")));
    spawn(move || {
        for line in output.lines().map_while(Result::ok) {
            line.strip_prefix(READY).map(|version| sender.send(version.to_owned()));
        }
    });
    let (began, mut ready_at) = (Instant::now(), None::<Instant>);
    loop {
        if let Some(status) = child.try_wait()? {
            bail!("it stopped by itself ({status})");
        }
        #[cfg(windows)]
        ensure!(!crate::launch::is_dismissed(), "the service was stopped");
        if let Ok(version) = reports.try_recv() {
            ensure!(version == build.version, "it says that it is version {version}");
            ready_at.get_or_insert_with(Instant::now);
        }
        match ready_at {
            Some(at) if at.elapsed() >= SETTLING_TIME => return Ok(()),
            Some(_) => {}
            None => ensure!(
                began.elapsed().as_secs() < u64::from(*within_s),
                "it was not back at work within {within_s} s"
            ),
        }
        sleep(POLL);
    }
}
