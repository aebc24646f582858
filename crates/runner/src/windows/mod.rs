//! Processes on Windows.
#![allow(unsafe_code)]

mod account;
mod channel;
mod cmd;
pub(crate) mod pipe;
mod tree;

use std::process::ExitStatus;

pub use self::account::{Account, Sandbox};
pub use self::channel::Channel;
pub use self::cmd::code_page;
pub(crate) use self::cmd::{batch, in_code_page, shell};
pub(crate) use self::tree::Tree;
pub use self::tree::outlast;
use crate::End;

/// What Windows itself sets for a session. Many programs fail without one or another.
#[rustfmt::skip]
pub(crate) const INHERITED: &[&str] = &[
    "ALLUSERSPROFILE", "APPDATA", "CommonProgramFiles", "CommonProgramFiles(x86)", "CommonProgramW6432", "COMPUTERNAME",
    "ComSpec", "DriverData", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "NUMBER_OF_PROCESSORS", "OS", "PATH", "PATHEXT",
    "PROCESSOR_ARCHITECTURE", "PROCESSOR_IDENTIFIER", "PROCESSOR_LEVEL", "PROCESSOR_REVISION", "ProgramData", "ProgramFiles",
    "ProgramFiles(x86)", "ProgramW6432", "PSModulePath", "PUBLIC", "SystemDrive", "SystemRoot", "TEMP", "TMP", "USERDOMAIN",
    "USERNAME", "USERPROFILE", "windir",
];
pub(crate) const POWERSHELL: &str = "powershell";
/// For a script that names none.
pub(crate) const INTERPRETER: &str = POWERSHELL;

/// All 32 bits, read as signed, as `%ERRORLEVEL%` shows them.
pub(crate) fn end_of(status: ExitStatus) -> End {
    End::Exited(status.code().expect("every process here has a code"))
}
