//! How the agent and its keeper find each other on Linux.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;

const SOCKET: &str = "keeper.sock";

/// This path leads to our own binary even after an upgrade has replaced its file.
pub fn own_program() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

pub fn prepare(keeper: &mut Command) {
    keeper.arg0("drover-agent");
}

/// In its own session, neither the keeper nor its commands get the agent's Ctrl-C or can open its terminal.
pub fn detach() -> anyhow::Result<()> {
    nix::unistd::setsid().context("the keeper is for the agent to start")?;
    Ok(nix::sys::prctl::set_name(c"drover-keeper")?)
}

/// `folder` is relative, which keeps the socket's path within the length limit.
pub async fn dial(folder: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(folder.join(SOCKET)).await
}

pub struct Listener(UnixListener);

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let _ = std::fs::remove_file(SOCKET);
        // Whoever can connect can run commands. Those keep the usual mask.
        let usual = umask(Mode::from_bits_truncate(0o077));
        let listener = UnixListener::bind(SOCKET);
        umask(usual);
        listener.map(Self)
    }

    /// It serves the keeper's own user alone, whatever the folder's mode.
    pub async fn accept(&mut self) -> io::Result<UnixStream> {
        loop {
            let (stream, _) = self.0.accept().await?;
            if stream.peer_cred().is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw()) {
                return Ok(stream);
            }
        }
    }
}
