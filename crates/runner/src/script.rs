//! A script, as a file and the interpreter that reads it.

use std::io::{self, Write};

use tempfile::TempPath;
use tokio::process::Command;

use crate::Account;

/// The interpreter is started directly, so a temporary folder mounted `noexec` is no obstacle.
pub fn prepare(script: &str, account: &Account) -> io::Result<(Command, TempPath)> {
    let script = with_unix_lines(script);
    let mut file = tempfile::Builder::new().prefix("drover-").tempfile()?;
    file.write_all(script.as_bytes())?;
    account.give(&file)?;
    let (interpreter, argument) = interpreter(&script);
    let mut command = Command::new(interpreter);
    command.args(argument).arg(file.path());
    Ok((command, file.into_temp_path()))
}

/// Undoes what a Windows editor adds. A script whose first line ends in LF keeps any CR that it holds.
fn with_unix_lines(script: &str) -> String {
    let script = script.trim_start_matches('\u{feff}');
    let is_from_windows = script.split_once('\n').is_some_and(|(first, _)| first.ends_with('\r'));
    if is_from_windows { script.replace("\r\n", "\n") } else { script.to_owned() }
}

/// Reads a `#!` line as Linux does: a path, then at most one argument.
fn interpreter(script: &str) -> (&str, Option<&str>) {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
    match line.filter(|line| !line.is_empty()) {
        Some(line) => {
            line.split_once([' ', '\t']).map_or((line, None), |(path, rest)| (path, Some(rest.trim())))
        }
        None => ("/bin/sh", None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_saved_on_windows_reads_like_a_clean_one() {
        let script = with_unix_lines("\u{feff}#! /usr/bin/env  bash \r\necho 你好\r\n");
        assert_eq!(script, "#! /usr/bin/env  bash \necho 你好\n");
        assert_eq!(interpreter(&script), ("/usr/bin/env", Some("bash")));
        assert_eq!(with_unix_lines("cat <<E\nline\r\nE\n"), "cat <<E\nline\r\nE\n");
        assert_eq!(interpreter("echo"), ("/bin/sh", None));
    }
}
