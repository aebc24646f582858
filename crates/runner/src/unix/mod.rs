//! Processes on Linux.

mod account;
mod channel;
pub(crate) mod pipe;
mod sandbox;
mod tree;
pub mod users;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use tempfile::TempPath;
use tokio::process::Command;

pub use self::account::Account;
pub use self::channel::Channel;
pub use self::sandbox::Sandbox;
pub(crate) use self::tree::Tree;
pub use self::tree::outlast;
use crate::End;

pub(crate) const INHERITED: &[&str] = &["PATH", "LANG", "LC_ALL", "TZ"];
pub(crate) const POWERSHELL: &str = "pwsh";
/// For a script that names none.
pub(crate) const INTERPRETER: &str = "/bin/sh";

pub(crate) fn end_of(status: ExitStatus) -> End {
    status.code().map_or_else(|| End::Signalled(status.signal().unwrap_or_default()), End::Exited)
}

pub(crate) fn shell(text: &str) -> io::Result<(Command, Option<TempPath>)> {
    let mut command = Command::new(INTERPRETER);
    command.args(["-c", "--", text]);
    Ok((command, None))
}

pub(crate) fn batch(_: &str) -> io::Result<(Command, Option<TempPath>)> {
    Err(io::Error::other("cmd is only on Windows hosts"))
}
