//! The user that a process runs as, which here is always the agent's own.

use std::io;

use tokio::process::Command;
use windows_sys::Win32::System::WindowsProgramming::GetUserNameW;

#[derive(Clone)]
pub struct Account {
    pub name: String,
}

impl Account {
    pub fn current() -> Self {
        let (mut name, mut length) = ([0; 257], 257);
        // SAFETY: the length is the buffer's.
        unsafe { GetUserNameW(name.as_mut_ptr(), &mut length) };
        Self { name: String::from_utf16_lossy(name.split(|unit| *unit == 0).next().unwrap_or_default()) }
    }

    pub fn named(name: &str) -> io::Result<Self> {
        let own = Self::current();
        if own.name.eq_ignore_ascii_case(name) {
            return Ok(own);
        }
        Err(io::Error::other(format!(
            "a Windows host cannot run commands as `{name}`, only as its agent's own user, {}",
            own.name
        )))
    }

    pub(crate) fn give<F>(&self, _file: F) -> io::Result<()> {
        Ok(())
    }

    /// Never the data folder, which a careless `del` would empty.
    pub(crate) fn apply(&self, command: &mut Command) {
        command.current_dir(
            std::env::home_dir().filter(|home| home.is_dir()).unwrap_or_else(std::env::temp_dir),
        );
    }
}

/// Only schedulers use one, and none runs on Windows.
#[derive(Clone)]
pub struct Sandbox {
    pub account: Account,
    never: std::convert::Infallible,
}

impl Sandbox {
    pub(crate) fn apply(&self, _: &mut Command) -> io::Result<()> {
        match self.never {}
    }
}
