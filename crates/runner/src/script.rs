//! A command or a script, as the program that reads it.

use std::io::{self, Write};
use std::path::Path;

use tempfile::TempPath;
use tokio::process::Command;

use crate::{Account, Program, os};

/// `-File` would report success after a cmdlet's error or a program's failure, and a bare `-Command` would
/// turn every exit code into 1. The path is in a variable, so that it needs no quoting.
const POWERSHELL_CALL: &str = "$ErrorActionPreference = 'Stop'; $ProgressPreference = 'SilentlyContinue'; \
    $global:LASTEXITCODE = 0; & $env:DROVER_SCRIPT; exit $LASTEXITCODE";

/// With the file that it reads, if one had to be written.
pub fn command(program: &Program, account: &Account) -> io::Result<(Command, Option<TempPath>)> {
    match program {
        Program::Command(text) => os::shell(text),
        Program::Script(text) => script(&with_unix_lines(text), account),
        Program::Exec(words, folder) => {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]);
            folder.iter().for_each(|folder| _ = command.current_dir(folder));
            Ok((command, None))
        }
        Program::PowerShell(file) => {
            let mut command = powershell(os::POWERSHELL, file);
            command.current_dir(file.parent().expect("a file is in a folder"));
            Ok((command, None))
        }
    }
}

pub fn write(bytes: &[u8], suffix: &str, account: &Account) -> io::Result<TempPath> {
    let mut file = tempfile::Builder::new().prefix("drover-").suffix(suffix).tempfile()?;
    file.write_all(bytes)?;
    account.give(&file).map(|()| file.into_temp_path())
}

fn powershell(program: &str, file: &Path) -> Command {
    let mut command = Command::new(program);
    command.args([
        "-NoProfile",
        "-NonInteractive",
        "-ExecutionPolicy",
        "Bypass",
        "-Command",
        POWERSHELL_CALL,
    ]);
    command.env("DROVER_SCRIPT", file).env("NO_COLOR", "1");
    command
}

/// The interpreter is started directly, so a temporary folder mounted `noexec` is no obstacle.
fn script(text: &str, account: &Account) -> io::Result<(Command, Option<TempPath>)> {
    let (interpreter, argument) = interpreter(text);
    let (command, file) = match interpreter.to_ascii_lowercase().trim_end_matches(".exe") {
        "cmd" => {
            return os::batch(
                text.split_once('\n').filter(|_| text.starts_with("#!")).map_or(text, |(_, rest)| rest),
            );
        }
        name @ ("powershell" | "pwsh") if argument.is_none() => {
            // Without the mark, Windows PowerShell reads a file in the host's ANSI code page.
            let file = write(format!("\u{feff}{text}").as_bytes(), ".ps1", account)?;
            (powershell(if name == "pwsh" { name } else { os::POWERSHELL }, &file), file)
        }
        _ => {
            let (mut command, file) = (Command::new(interpreter), write(text.as_bytes(), "", account)?);
            command.args(argument).arg(&file);
            (command, file)
        }
    };
    Ok((command, Some(file)))
}

/// Undoes what a Windows editor adds. A script whose first and last line breaks are LF keeps any CR that it holds.
fn with_unix_lines(script: &str) -> String {
    let script = script.trim_start_matches('\u{feff}');
    let ends = [script.split_once('\n'), script.rsplit_once('\n')];
    let is_from_windows = ends.iter().flatten().any(|(line, _)| line.ends_with('\r'));
    if is_from_windows { script.replace("\r\n", "\n") } else { script.to_owned() }
}

/// Reads a `#!` line as Linux does: a path, then at most one argument.
fn interpreter(script: &str) -> (&str, Option<&str>) {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
    match line.filter(|line| !line.is_empty()) {
        Some(line) => {
            line.split_once([' ', '\t']).map_or((line, None), |(path, rest)| (path, Some(rest.trim())))
        }
        None if cfg!(windows) && script.trim_start().to_ascii_lowercase().starts_with("@echo ") => {
            ("cmd", None)
        }
        None => (os::INTERPRETER, None),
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
        assert_eq!(with_unix_lines("#!/bin/sh\nD=out\r\nmkdir $D"), "#!/bin/sh\nD=out\nmkdir $D");
        assert_eq!(interpreter("echo"), ("/bin/sh", None));
    }
}
