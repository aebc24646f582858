//! The keeper: a second process that owns the running commands and their results, so that the agent
//! can stop, crash or be replaced around it.

mod cache;
mod crons;
mod execution;
mod journal;
mod kept;
mod live_output;
mod policy;
mod records;
mod state;
mod transfer;

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use drover_link::{Calls, Link, Options};
use drover_startup::files;
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep};

pub use self::crons::forget as forget_crons;

const SOCKET: &str = "keeper.sock";
const START_TIME: Duration = Duration::from_secs(10);

/// Connects to this data folder's keeper, and starts one if there is none.
pub async fn connect(options: &crate::Options) -> anyhow::Result<(Link, Calls)> {
    let began = Instant::now();
    let mut child: Option<tokio::process::Child> = None;
    while began.elapsed() < START_TIME {
        if let Ok(stream) = UnixStream::connect(SOCKET).await {
            return Ok(Link::start(stream, Options::LOCAL));
        }
        match child.as_mut().map(|child| child.try_wait()).transpose()? {
            Some(None) => {}
            Some(Some(status)) if !status.success() => bail!("the keeper did not start ({status})"),
            // None yet, or ours found one that was just leaving.
            _ => child = Some(start(options).context("cannot start the keeper")?),
        }
        sleep(Duration::from_millis(5)).await;
    }
    bail!("the keeper does not answer")
}

fn start(options: &crate::Options) -> std::io::Result<tokio::process::Child> {
    // This path leads to our own binary even after an upgrade has replaced its file.
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command
        .arg0("drover-agent")
        .args(["--keeper", "--data"])
        .arg(std::env::current_dir()?)
        .arg("--boot-id-file")
        .arg(&options.boot_id_file)
        .arg(format!("--log={}", options.common.log));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"DROVER_")) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()
}

pub async fn serve(place: String, boot_id: String) -> anyhow::Result<()> {
    // In its own session, neither it nor its commands get the agent's Ctrl-C or can open its terminal.
    nix::unistd::setsid().context("the keeper is for the agent to start")?;
    nix::sys::prctl::set_name(c"drover-keeper")?;
    let Some(_lock) = files::try_lock("keeper.lock".as_ref())? else { return Ok(()) };
    let journal = journal::Journal::open("journal".as_ref()).context("cannot open the journal")?;
    let _ = std::fs::remove_file(SOCKET);
    // Whoever can connect can run commands. Those keep the usual mask.
    let usual = umask(Mode::from_bits_truncate(0o077));
    let listener = UnixListener::bind(SOCKET).context("cannot make the keeper's socket")?;
    umask(usual);
    state::Keeper::new(journal, place, boot_id).run(listener).await
}
