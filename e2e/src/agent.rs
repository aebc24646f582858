//! An agent and its keeper.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::process::{Process, command, seen_by, with_clock};
use crate::{eventually, is_alive, signal};

pub struct Agent {
    pub name: String,
    pub data: PathBuf,
    pub process: Process,
    flags: Vec<String>,
}

fn spawn(data: &Path, flags: &[String], has_small_disk: bool) -> Process {
    let mut agent = command("drover-agent", has_small_disk.then_some(data));
    // No test may reboot the machine that it runs on.
    agent.env("DROVER_REBOOT_COMMAND", "false").arg("--data").arg(data).args(flags);
    Process::start(with_clock(&mut agent, &data.with_extension("clock")), &data.with_extension("log"))
}

impl Agent {
    pub fn start(name: &str, data: PathBuf, flags: &[&str], has_small_disk: bool) -> Self {
        let flags: Vec<String> = ["--name", name].iter().chain(flags).map(|flag| flag.to_string()).collect();
        Self { name: name.into(), process: spawn(&data, &flags, has_small_disk), data, flags }
    }

    /// For a program that the caller has started in its own way.
    pub fn of(name: &str, data: PathBuf, process: Process) -> Self {
        Self { name: name.into(), data, process, flags: Vec::new() }
    }

    /// Kills the agent if it runs, and starts it again. The keeper is left alone.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(&self.data, &self.flags, false);
    }

    /// The data folder, as the agent sees it.
    pub fn own_data(&self) -> PathBuf {
        seen_by(self.process.pid(), &self.data)
    }

    /// The process that listens on this agent's keeper socket.
    pub fn keeper(&self) -> Option<u32> {
        let socket = [self.own_data(), self.data.clone()]
            .into_iter()
            .find_map(|data| std::os::unix::net::UnixStream::connect(data.join("keeper.sock")).ok())?;
        Some(getsockopt(&socket, PeerCredentials).ok()?.pid() as u32)
    }

    /// As in a power cut, except that running commands live on.
    pub fn kill_with_keeper(&mut self) {
        // Stopped first, or it would start another keeper.
        if self.process.status().is_none() {
            signal(self.process.pid(), Signal::SIGSTOP);
        }
        let keeper = self.keeper();
        self.process.kill();
        if let Some(keeper) = keeper {
            signal(keeper, Signal::SIGKILL);
            eventually("the keeper is gone", || !is_alive(keeper));
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill_with_keeper();
    }
}
