//! cmd.exe, and the code page that it reads and writes.

use std::io;
use std::ptr::{null, null_mut};

use tempfile::TempPath;
use tokio::process::Command;
use windows_sys::Win32::Globalization::{CP_OEMCP, GetOEMCP, MultiByteToWideChar, WideCharToMultiByte};

use crate::{Account, script};

/// cmd does not always end with the code that a batch file leaves, so the script is a subroutine of one that exits.
const PROLOGUE: [&str; 4] = ["@echo off", "call :drover_script", "exit %ERRORLEVEL%", ":drover_script"];

/// That of each new console.
pub fn code_page() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { GetOEMCP() }
}

/// As a console program would print it: a character that the code page lacks becomes a likeness or `?`.
pub fn in_code_page(text: &str) -> Vec<u8> {
    let (units, mut bytes): (Vec<u16>, _) = (text.encode_utf16().collect(), vec![0; 2 * text.len()]);
    // SAFETY: each length is its buffer's.
    let length = unsafe {
        WideCharToMultiByte(
            CP_OEMCP,
            0,
            units.as_ptr(),
            units.len() as i32,
            bytes.as_mut_ptr(),
            bytes.len() as i32,
            null(),
            null_mut(),
        )
    };
    bytes.truncate(length as usize);
    bytes
}

fn from_code_page(bytes: &[u8]) -> String {
    let mut units = vec![0; bytes.len()];
    // SAFETY: each length is its buffer's.
    let length = unsafe {
        MultiByteToWideChar(
            CP_OEMCP,
            0,
            bytes.as_ptr(),
            bytes.len() as i32,
            units.as_mut_ptr(),
            units.len() as i32,
        )
    };
    String::from_utf16_lossy(&units[..length as usize])
}

/// With `/s`, cmd takes all between the outer quotes as it stands. `/d` keeps AutoRun out.
fn cmd(line: &str) -> Command {
    let mut command = Command::new("cmd");
    command.raw_arg(format!("/d /s /c \"{line}\""));
    command
}

pub fn shell(text: &str) -> io::Result<(Command, Option<TempPath>)> {
    // cmd would run the first line of several, and drop the rest.
    match text.trim() {
        lines if lines.contains('\n') => batch(lines),
        line => Ok((cmd(line), None)),
    }
}

pub fn batch(text: &str) -> io::Result<(Command, Option<TempPath>)> {
    let text: String = PROLOGUE.into_iter().chain(text.lines()).flat_map(|line| [line, "\r\n"]).collect();
    let bytes = in_code_page(&text);
    // A `?` in place of a letter would be a wildcard.
    if from_code_page(&bytes) != text {
        return Err(io::Error::other(format!(
            "cmd reads scripts in this host's code page, {}, which lacks some of this one's characters; use PowerShell",
            code_page()
        )));
    }
    let file = script::write(&bytes, ".cmd", &Account::current())?;
    Ok((cmd(&format!("\"{}\"", file.display())), Some(file)))
}
