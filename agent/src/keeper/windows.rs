//! How the agent and its keeper find each other on Windows.

pub use std::env::current_exe as own_program;
use std::io;
use std::path::Path;

use drover_startup::os::{pipe_path, private_pipe};
use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeClient, NamedPipeServer};
use tokio::process::Command;
use windows_sys::Win32::System::Threading::{CREATE_NEW_PROCESS_GROUP, DETACHED_PROCESS};

/// With no console, it gets no Ctrl-C and outlives the agent's window.
pub fn prepare(keeper: &mut Command) {
    keeper.creation_flags(DETACHED_PROCESS | CREATE_NEW_PROCESS_GROUP);
}

pub fn detach() -> anyhow::Result<()> {
    Ok(())
}

fn path(folder: &Path) -> io::Result<String> {
    Ok(pipe_path(&crate::facts::place(&folder.canonicalize()?)))
}

pub async fn dial(folder: &Path) -> io::Result<NamedPipeClient> {
    ClientOptions::new().open(path(folder)?)
}

/// The instance of the pipe that the next agent will get.
pub struct Listener(NamedPipeServer);

impl Listener {
    pub fn bind() -> io::Result<Self> {
        private_pipe(&path(".".as_ref())?).map(Self)
    }

    pub async fn accept(&mut self) -> io::Result<NamedPipeServer> {
        self.0.connect().await?;
        Ok(std::mem::replace(self, Self::bind()?).0)
    }
}
