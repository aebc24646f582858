//! The keeper: a second process that owns the running commands and their results, so that the agent
//! can stop, crash or be replaced around it.

mod cache;
mod crons;
mod execution;
mod journal;
mod kept;
mod live_output;
#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod policy;
mod records;
mod state;
mod transfer;
mod update;

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use drover_link::{Calls, Link, Options};
use drover_startup::files;
use tokio::time::{Instant, sleep};

pub use self::crons::forget as forget_crons;

const START_TIME: Duration = Duration::from_secs(10);

/// Connects to a folder's keeper, and starts one if there is none.
pub async fn connect(options: &crate::Options, folder: &Path) -> anyhow::Result<(Link, Calls)> {
    let began = Instant::now();
    let mut child: Option<tokio::process::Child> = None;
    while began.elapsed() < START_TIME {
        if let Ok(stream) = os::dial(folder).await {
            return Ok(Link::start(stream, Options::LOCAL));
        }
        match child.as_mut().map(|child| child.try_wait()).transpose()? {
            Some(None) => {}
            Some(Some(status)) if !status.success() => bail!("the keeper did not start ({status})"),
            // None yet, or ours found one that was just leaving.
            _ => child = Some(start(options, folder).context("cannot start the keeper")?),
        }
        sleep(Duration::from_millis(5)).await;
    }
    bail!("the keeper does not answer")
}

fn start(options: &crate::Options, folder: &Path) -> std::io::Result<tokio::process::Child> {
    let mut command = tokio::process::Command::new(os::own_program()?);
    os::prepare(&mut command);
    command
        .args(["--keeper", "--data"])
        .arg(std::path::absolute(folder)?)
        .arg(format!("--log={}", options.common.log));
    if let Some(file) = &options.boot_id_file {
        command.arg("--boot-id-file").arg(file);
    }
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"DROVER_")) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()
}

pub async fn serve(place: String, boot_id: String) -> anyhow::Result<()> {
    os::detach()?;
    let Some(_lock) = files::try_lock("keeper.lock".as_ref())? else { return Ok(()) };
    let journal = journal::Journal::open("journal".as_ref()).context("cannot open the journal")?;
    let listener = os::Listener::bind().context("cannot make the keeper's socket")?;
    state::Keeper::new(journal, place, boot_id).run(listener).await
}
