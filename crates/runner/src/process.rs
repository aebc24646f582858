//! One process, from its start to its end.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use tempfile::TempPath;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until};

use crate::os::pipe::{self, Pipe, discard, drain, follow};
use crate::os::{INHERITED, Tree};
use crate::{Account, Sandbox, script};

/// A process that has a channel finds the paths of its ends in these.
pub const CALLS_VARIABLE: &str = "DROVER_CALLS";
pub const REPLIES_VARIABLE: &str = "DROVER_REPLIES";

pub enum Program {
    Command(String),
    Script(String),
    /// A program and its arguments, and the folder to start in.
    Exec(Vec<String>, Option<PathBuf>),
    /// A file of PowerShell, which starts in its own folder.
    PowerShell(PathBuf),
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
    pipes: [Pipe; 2],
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
        let (mut command, script) = script::command(&spec.program, &spec.account)?;
        let (name, value) = spec.marker;
        let own: Vec<_> = command
            .as_std()
            .get_envs()
            .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
            .collect();
        // The rest of the environment is withheld: it may hold the agent's own secrets.
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        if spec.sandbox.is_some() {
            command
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
                .env("LANG", "C.UTF-8");
        }
        let folder = command.as_std().get_current_dir().map(PathBuf::from);
        spec.account.apply(&mut command);
        command.envs(spec.variables).envs(own).env(&name, &value);
        if let Some(folder) = folder {
            command.current_dir(folder);
        }
        spec.sandbox.map(|sandbox| sandbox.apply(&mut command)).transpose()?;
        prepare(&mut command);
        let ((stdout, stdout_writer), (stderr, stderr_writer)) =
            (pipe::open(&spec.account)?, pipe::open(&spec.account)?);
        command
            .stdin(spec.input.map_or(Stdio::null(), Stdio::from))
            .stdout(stdout_writer)
            .stderr(stderr_writer);
        let (child, tree) = Tree::spawn(&mut command, format!("{name}={value}")).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", command.as_std().get_program().display()))
        })?;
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
                status = child.wait() => return status.map(|status| Err(crate::os::end_of(status))),
                _ = cancel => End::Cancelled,
                () = sleep_until(deadline) => End::TimedOut,
            };
            tree.end().await?;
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
        self.tree.release();
        self.pipes
            .into_iter()
            .zip(self.is_open)
            .filter(|(_, is_open)| *is_open)
            .try_for_each(|(pipe, _)| discard(pipe))?;
        Ok(end)
    }

    /// Ends the whole tree.
    pub async fn end(mut self) {
        let _ = self.tree.end().await;
        let _ = self.child.try_wait();
    }
}
