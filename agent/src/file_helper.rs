//! The side of `put` and `get` that touches the host's files. It is a process of the job's user, so it can do
//! only what that user can. The keeper has the other end of its two pipes.

use std::env::var;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use drover_model::files::{self, CHUNK_BYTES};
use drover_runner::{CALLS_VARIABLE, REPLIES_VARIABLE};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Group, User};
use ring::digest;

/// What `put` writes to ask for the content.
pub const SEND: u8 = 1;
/// For a new file, whose content may be private.
const DEFAULT_MODE: u32 = 0o600;

fn param(name: &str) -> Option<String> {
    var(format!("DROVER_PARAM_{name}")).ok()
}

pub fn run(module: &str) -> ExitCode {
    let path = param("PATH").unwrap_or_default();
    let transfer = || {
        let replies = File::options().write(true).open(var(REPLIES_VARIABLE)?)?;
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

/// Without blocking, in case it is a FIFO.
fn open_plain(path: &Path, flags: i32) -> anyhow::Result<File> {
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK | flags).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a plain file");
    Ok(file)
}

fn get(path: &Path, mut replies: File) -> anyhow::Result<()> {
    let mut file = open_plain(path, 0)?;
    ensure!(file.metadata()?.len() <= files::MAX_FILE_BYTES, "it is over {} bytes", files::MAX_FILE_BYTES);
    Ok(io::copy(&mut file, &mut replies).map(drop)?)
}

/// Returns the digest of what it copied.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<String> {
    let (mut buffer, mut content) = (vec![0; CHUNK_BYTES], digest::Context::new(&digest::SHA256));
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(hex::encode(content.finish()));
        }
        content.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
    }
}

/// `USER`, `USER:GROUP` or `:GROUP`. A user alone brings their own group.
fn owner(text: &str) -> anyhow::Result<(Option<u32>, Option<u32>)> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let user = (!user.is_empty())
        .then(|| User::from_name(user)?.with_context(|| format!("this host has no user `{user}`")))
        .transpose()?;
    let group = (!group.is_empty())
        .then(|| Group::from_name(group)?.with_context(|| format!("this host has no group `{group}`")))
        .transpose()?;
    Ok((
        user.as_ref().map(|user| user.uid.as_raw()),
        group.map(|group| group.gid).or(user.map(|user| user.gid)).map(|gid| gid.as_raw()),
    ))
}

/// What is not given stays as on the file that is replaced. A link is replaced, never followed.
fn put(path: &Path, mut replies: File) -> anyhow::Result<()> {
    // A cancel also closes the pipe, and that way the temporary file is removed.
    SigSet::from(Signal::SIGTERM).thread_block()?;
    let (digest, size): (_, u64) = (param("DIGEST").unwrap_or_default(), var("DROVER_SIZE")?.parse()?);
    let old = fs::symlink_metadata(path).ok().filter(|old| !old.is_symlink());
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "it is not a plain file");
    let given = |name| param(name).as_deref().map(files::mode).transpose();
    let mode = given("MODE")?
        .or(old.as_ref().map(|old| old.mode() & 0o7777))
        .or(given("NEW_MODE")?)
        .unwrap_or(DEFAULT_MODE);
    let (uid, gid) = owner(&param("OWNER").unwrap_or_default())?;
    let (uid, gid) = (uid.or(old.as_ref().map(MetadataExt::uid)), gid.or(old.as_ref().map(MetadataExt::gid)));
    let settle = |file: &File| {
        fchown(file, uid, gid).context("cannot set its owner")?;
        file.set_permissions(Permissions::from_mode(mode))
            .and_then(|()| file.sync_all())
            .context("cannot set its mode and sync it")
    };
    let same = old
        .as_ref()
        .filter(|old| old.len() == size)
        .and_then(|_| open_plain(path, nix::libc::O_NOFOLLOW).ok());
    let same = same.filter(|file| copy(file, io::sink()).is_ok_and(|found| found == digest));
    let is_settled =
        old.is_some_and(|old| (old.mode() & 0o7777, Some(old.uid()), Some(old.gid())) == (mode, uid, gid));
    match &same {
        Some(_) if is_settled => {}
        Some(file) => settle(file)?,
        None => {
            let folder = path.parent().context("it has no folder")?;
            let fresh = tempfile::Builder::new()
                .prefix(".drover-")
                .tempfile_in(folder)
                .context("cannot write in its folder")?;
            replies.write_all(&[SEND])?;
            let arrived = copy(File::open(var(CALLS_VARIABLE)?)?.take(size), fresh.as_file())?;
            ensure!(arrived == digest, "what arrived does not match its checksum; the file is unchanged");
            settle(fresh.as_file())?;
            fresh.persist(path)?;
            File::open(folder)?.sync_all()?;
        }
    }
    let is_changed = same.is_none() || !is_settled;
    Ok(writeln!(
        io::stdout(),
        "{}",
        serde_json::json!({"changed": is_changed, "sent_bytes": if same.is_some() { 0 } else { size }})
    )?)
}
