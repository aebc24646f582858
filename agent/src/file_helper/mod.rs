//! The side of `put` and `get` that touches the host's files. It is a process of the job's user, so it can do
//! only what that user can. The keeper has the other end of its two pipes.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use std::env::var;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use drover_model::files;
use drover_runner::{CALLS_VARIABLE, REPLIES_VARIABLE};
use drover_update::checksum;

/// What `put` writes to ask for the content.
pub const SEND: u8 = 1;
const SYNCED_BYTES: usize = 8 << 20;

fn param(name: &str) -> Option<String> {
    var(format!("DROVER_PARAM_{name}")).ok()
}

pub fn run(module: &str) -> ExitCode {
    let path = param("PATH").unwrap_or_default();
    let transfer = || {
        let replies = File::options().write(true).open(var(REPLIES_VARIABLE)?)?;
        ensure!(
            Path::new(&path).is_absolute(),
            "it is not an absolute path on a {} host",
            std::env::consts::OS
        );
        if module == drover_model::jobs::PUT {
            put(path.as_ref(), replies)
        } else {
            get(path.as_ref(), replies)
        }
    };
    transfer()
        .inspect_err(|error| eprintln!("{path}: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn open_plain(path: &Path, follows_link: bool) -> anyhow::Result<File> {
    let file = os::reading(follows_link).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a plain file");
    Ok(file)
}

fn get(path: &Path, mut replies: File) -> anyhow::Result<()> {
    let mut file = open_plain(path, true)?;
    ensure!(file.metadata()?.len() <= files::MAX_FILE_BYTES, "it is over {} bytes", files::MAX_FILE_BYTES);
    Ok(io::copy(&mut file, &mut replies).map(drop)?)
}

/// Syncs as it goes. One sync of a whole large file would hold up all others on its disk, the journal's too.
struct Steady<'a> {
    file: &'a File,
    unsynced: usize,
}

impl Write for Steady<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= SYNCED_BYTES {
            self.flush()?;
        }
        self.file.write(bytes).inspect(|written| self.unsynced += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unsynced = 0;
        self.file.sync_data()
    }
}

/// A link is replaced, never followed.
fn put(path: &Path, mut replies: File) -> anyhow::Result<()> {
    os::outlast_cancel()?;
    let (digest, size): (_, u64) = (param("DIGEST").unwrap_or_default(), var("DROVER_SIZE")?.parse()?);
    let old = fs::symlink_metadata(path).ok().filter(|old| !old.is_symlink());
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "it is not a plain file");
    let access = os::Access::wanted(path, old.as_ref())?;
    let same = old.as_ref().filter(|old| old.len() == size).and_then(|_| open_plain(path, false).ok());
    let same = same.filter(|file| checksum::of(file).is_ok_and(|found| found == digest));
    let is_settled = old.is_some_and(|old| access.is_that_of(&old));
    match &same {
        Some(_) if is_settled => {}
        Some(file) => access.settle(file).and_then(|()| Ok(file.sync_all()?))?,
        None => {
            let folder = path.parent().context("it has no folder")?;
            let fresh = tempfile::Builder::new()
                .prefix(".drover-")
                .tempfile_in(folder)
                .context("cannot write in its folder")?;
            access.guard(fresh.path())?;
            let content = File::open(var(CALLS_VARIABLE)?)?;
            replies.write_all(&[SEND])?;
            let arrived = checksum::copy(content.take(size), Steady { file: fresh.as_file(), unsynced: 0 })?;
            ensure!(arrived == digest, "what arrived does not match its checksum; the file is unchanged");
            access.settle(fresh.as_file())?;
            drover_startup::files::put_in_place(fresh, path)?;
        }
    }
    let is_changed = same.is_none() || !is_settled;
    Ok(writeln!(
        io::stdout(),
        "{}",
        serde_json::json!({"changed": is_changed, "sent_bytes": if same.is_some() { 0 } else { size }})
    )?)
}
