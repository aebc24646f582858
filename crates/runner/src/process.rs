//! One process, from its start to its end.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use tempfile::TempPath;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::tree::Tree;
use crate::{Account, script};

/// How long a command has between SIGTERM and SIGKILL.
const KILL_GRACE: Duration = Duration::from_secs(5);
const READ_BYTES: usize = 64 << 10;
/// The rest of the environment is withheld: it may hold the agent's own secrets.
const INHERITED: [&str; 4] = ["PATH", "LANG", "LC_ALL", "TZ"];

pub enum Program {
    Command(String),
    Script(String),
}

pub struct Spec {
    pub program: Program,
    pub account: Account,
    pub variables: Vec<(String, String)>,
    /// A variable whose value no other process has. It marks the descendants.
    pub marker: (String, String),
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq)]
pub enum End {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    Cancelled,
}

pub struct Process {
    child: Child,
    pipes: [Receiver; 2],
    tree: Tree,
    timeout: Duration,
    _script: Option<TempPath>,
}

impl Process {
    pub fn start(spec: Spec) -> io::Result<Self> {
        let (mut command, script) = match &spec.program {
            Program::Command(text) => {
                let mut command = Command::new("/bin/sh");
                command.args(["-c", "--", text]);
                (command, None)
            }
            Program::Script(text) => {
                script::prepare(text, &spec.account).map(|(command, file)| (command, Some(file)))?
            }
        };
        let (name, value) = spec.marker;
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(spec.variables).env(&name, &value);
        spec.account.apply(&mut command);
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe(&spec.account)?, pipe(&spec.account)?);
        command.stdin(Stdio::null()).stdout(stdout_writer).stderr(stderr_writer).process_group(0);
        let child = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", command.as_std().get_program().display()))
        })?;
        let group = child.id().expect("nobody has waited for it yet") as i32;
        let tree = Tree::new(Some(group), format!("{name}={value}"));
        Ok(Self { child, pipes: [stdout, stderr], tree, timeout: spec.timeout, _script: script })
    }

    /// Passes output to `sink` until the process exits, whatever it leaves in the background.
    /// At the timeout, or when `cancel` ends, it ends the whole tree first.
    pub async fn wait(self, cancel: impl Future, sink: impl Fn(Output, &[u8])) -> io::Result<End> {
        let Self { mut child, pipes: [stdout, stderr], tree, timeout, _script } = self;
        let ending = async {
            let end = tokio::select! {
                biased;
                status = child.wait() => return status.map(End::from),
                _ = cancel => End::Cancelled,
                () = sleep(timeout) => End::TimedOut,
            };
            end_tree(tree).await?;
            Ok(end)
        };
        let end = tokio::select! {
            end = ending => end,
            Err(error) = follow(&stdout, |bytes| sink(Output::Stdout, bytes)) => Err(error),
            Err(error) = follow(&stderr, |bytes| sink(Output::Stderr, bytes)) => Err(error),
        };
        drain(stdout, |bytes| sink(Output::Stdout, bytes))?;
        drain(stderr, |bytes| sink(Output::Stderr, bytes))?;
        end
    }
}

impl From<ExitStatus> for End {
    fn from(status: ExitStatus) -> Self {
        status.code().map_or_else(|| Self::Signalled(status.signal().unwrap_or_default()), Self::Exited)
    }
}

/// The pipe is given to the command's user, or `echo >/dev/stderr` would be denied.
fn pipe(account: &Account) -> io::Result<(Receiver, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    if let Some(switch) = &account.switch {
        std::os::unix::fs::fchown(&writer, Some(switch.uid.as_raw()), None)?;
    }
    Ok((Receiver::from_owned_fd(reader.into())?, writer))
}

async fn follow(pipe: &Receiver, sink: impl Fn(&[u8])) -> io::Result<()> {
    loop {
        pipe.readable().await?;
        let mut buffer = Vec::with_capacity(READ_BYTES);
        match pipe.try_read_buf(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(_) => sink(&buffer),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        // A flood must not starve the other commands on this thread.
        tokio::task::coop::consume_budget().await;
    }
}

/// Takes what the pipe holds now. If a background process still has it open, `cat` reads it from here
/// on: closing it would kill that process at its next write.
fn drain(pipe: Receiver, sink: impl Fn(&[u8])) -> io::Result<()> {
    let pipe: OwnedFd = pipe.into_nonblocking_fd()?;
    let mut left = fcntl(&pipe, FcntlArg::F_GETPIPE_SZ)? as isize;
    let mut buffer = [0; 4096];
    while left >= 0 {
        match nix::unistd::read(&pipe, &mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => {
                sink(&buffer[..count]);
                left -= count as isize;
            }
            Err(_) => break,
        }
    }
    fcntl(&pipe, FcntlArg::F_SETFL(nix::fcntl::OFlag::empty()))?;
    let mut cat = Command::new("/bin/cat");
    cat.env_clear().current_dir("/").stdin(pipe).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    // The command's result stands even if this cannot start.
    let _ = cat.spawn();
    Ok(())
}

/// Returns once no process has this variable. After `timeout`, or when `cancel` ends, it ends those that do.
pub async fn outlast(marker: String, timeout: Duration, cancel: impl Future) {
    let watching = async {
        let mut tree = Tree::new(None, marker.clone());
        while let Ok((true, same)) = spawn_blocking(move || (tree.signal(None), tree)).await {
            tree = same;
            sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        () = watching => return,
        _ = cancel => {}
        () = sleep(timeout) => {}
    }
    let _ = end_tree(Tree::new(None, marker)).await;
}

async fn end_tree(mut tree: Tree) -> io::Result<()> {
    let started = Instant::now();
    let mut signal = Some(Signal::SIGTERM);
    let mut pause = Duration::from_millis(5);
    loop {
        let is_alive;
        (is_alive, tree) = spawn_blocking(move || (tree.signal(signal), tree)).await?;
        // A process stuck in the kernel outlives SIGKILL, and must not hold up the result for ever.
        if !is_alive || started.elapsed() > 2 * KILL_GRACE {
            return Ok(());
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
        signal = (started.elapsed() >= KILL_GRACE).then_some(Signal::SIGKILL);
    }
}
