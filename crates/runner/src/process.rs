//! One process, from its start to its end.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use tempfile::TempPath;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};

use crate::tree::Tree;
use crate::{Account, Sandbox, script};

/// How long a command has between SIGTERM and SIGKILL.
const KILL_GRACE: Duration = Duration::from_secs(5);
const READ_BYTES: usize = 64 << 10;
/// The rest of the environment is withheld: it may hold the agent's own secrets.
const INHERITED: [&str; 4] = ["PATH", "LANG", "LC_ALL", "TZ"];

pub enum Program {
    Command(String),
    Script(String),
    /// A program and its arguments, and the folder to start in.
    Exec(Vec<String>, Option<PathBuf>),
}

pub struct Spec {
    pub program: Program,
    pub account: Account,
    pub variables: Vec<(String, String)>,
    /// A variable whose value no other process has. It marks the descendants.
    pub marker: (String, String),
    pub input: Option<File>,
    pub sandbox: Option<Sandbox>,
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
    /// Whether anything could still write to each, when that was last looked at.
    is_open: [bool; 2],
    tree: Tree,
    _script: Option<TempPath>,
}

impl Process {
    pub fn start(spec: Spec) -> io::Result<Self> {
        Self::start_with(spec, |_| {})
    }

    pub(crate) fn start_with(spec: Spec, prepare: impl FnOnce(&mut Command)) -> io::Result<Self> {
        let (mut command, script) = match &spec.program {
            Program::Command(text) => {
                let mut command = Command::new("/bin/sh");
                command.args(["-c", "--", text]);
                (command, None)
            }
            Program::Exec(words, _) => {
                let mut command = Command::new(&words[0]);
                command.args(&words[1..]);
                (command, None)
            }
            Program::Script(text) => {
                script::prepare(text, &spec.account).map(|(command, file)| (command, Some(file)))?
            }
        };
        let (name, value) = spec.marker;
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        if spec.sandbox.is_some() {
            command
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
                .env("LANG", "C.UTF-8");
        }
        spec.account.apply(&mut command);
        command.envs(spec.variables).env(&name, &value);
        if let Program::Exec(_, Some(folder)) = &spec.program {
            command.current_dir(folder);
        }
        spec.sandbox.map(|sandbox| sandbox.apply(&mut command)).transpose()?;
        prepare(&mut command);
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe(&spec.account)?, pipe(&spec.account)?);
        command
            .stdin(spec.input.map_or(Stdio::null(), Stdio::from))
            .stdout(stdout_writer)
            .stderr(stderr_writer)
            .process_group(0);
        let child = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", command.as_std().get_program().display()))
        })?;
        let group = child.id().expect("nobody has waited for it yet") as i32;
        let tree = Tree::new(Some(group), format!("{name}={value}"));
        Ok(Self { child, pipes: [stdout, stderr], is_open: [true; 2], tree, _script: script })
    }

    /// Whether it still runs. What it has written since it was last attended to belongs to no call.
    pub(crate) fn is_ready_again(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None)) && self.pipes.iter().all(|pipe| drain(pipe, |_| {}).is_ok())
    }

    /// Passes output to `sink` until `work` is done or the process exits, whatever it leaves in the background.
    /// At the deadline, or when `cancel` ends, it drops `work` and ends the whole tree.
    pub async fn attend<T>(
        &mut self,
        work: impl Future<Output = T>,
        deadline: Instant,
        cancel: impl Future,
        sink: impl Fn(Output, &[u8]),
    ) -> io::Result<Result<T, End>> {
        let Self { child, pipes: [stdout, stderr], tree, .. } = self;
        let ending = async {
            let end = tokio::select! {
                biased;
                done = work => return Ok(Ok(done)),
                status = child.wait() => return status.map(|status| Err(status.into())),
                _ = cancel => End::Cancelled,
                () = sleep_until(deadline) => End::TimedOut,
            };
            end_tree(tree.clone()).await?;
            Ok(Err(end))
        };
        let end = tokio::select! {
            end = ending => end,
            Err(error) = follow(stdout, |bytes| sink(Output::Stdout, bytes)) => Err(error),
            Err(error) = follow(stderr, |bytes| sink(Output::Stderr, bytes)) => Err(error),
        };
        self.is_open = [
            drain(stdout, |bytes| sink(Output::Stdout, bytes))?,
            drain(stderr, |bytes| sink(Output::Stderr, bytes))?,
        ];
        end
    }

    /// As `attend`, for a process that is there to exit.
    pub async fn wait(
        mut self,
        deadline: Instant,
        cancel: impl Future,
        sink: impl Fn(Output, &[u8]),
    ) -> io::Result<End> {
        let Err(end) = self.attend(std::future::pending::<Infallible>(), deadline, cancel, sink).await?;
        self.pipes
            .into_iter()
            .zip(self.is_open)
            .filter(|(_, is_open)| *is_open)
            .try_for_each(|(pipe, _)| discard(pipe))?;
        Ok(end)
    }

    /// Ends the whole tree.
    pub async fn end(mut self) {
        let _ = end_tree(self.tree.clone()).await;
        let _ = self.child.try_wait();
    }
}

impl From<ExitStatus> for End {
    fn from(status: ExitStatus) -> Self {
        status.code().map_or_else(|| Self::Signalled(status.signal().unwrap_or_default()), Self::Exited)
    }
}

fn pipe(account: &Account) -> io::Result<(Receiver, io::PipeWriter)> {
    let (reader, writer) = account.pipe()?;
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

/// Takes what the pipe holds now. Returns whether something still has it open.
fn drain(pipe: &Receiver, sink: impl Fn(&[u8])) -> io::Result<bool> {
    let (mut buffer, mut taken) = ([0; 4096], 0);
    // What a background process goes on writing is no part of the result.
    while taken == 0 || taken <= fcntl(pipe, FcntlArg::F_GETPIPE_SZ)? as usize {
        match nix::unistd::read(pipe, &mut buffer) {
            Ok(0) => return Ok(false),
            Ok(count) => {
                sink(&buffer[..count]);
                taken += count;
            }
            Err(_) => break,
        }
    }
    Ok(true)
}

/// Has `cat` read a pipe that a background process has open: closing it would kill that at its next write.
fn discard(pipe: Receiver) -> io::Result<()> {
    let pipe: OwnedFd = pipe.into_blocking_fd()?;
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
