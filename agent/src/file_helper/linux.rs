//! A file's mode and owner.

use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::Context;
use drover_model::files;
use drover_runner::os::users;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::sys::signal::{SigSet, Signal};

use super::param;

/// For a new file, whose content may be private.
const DEFAULT_MODE: u32 = 0o600;

/// Without blocking, in case it is a FIFO.
pub fn reading(follows_link: bool) -> OpenOptions {
    File::options().read(true).custom_flags(O_NONBLOCK | if follows_link { 0 } else { O_NOFOLLOW }).clone()
}

/// A cancel also closes the pipe, and that way the temporary file is removed.
pub fn outlast_cancel() -> anyhow::Result<()> {
    Ok(SigSet::from(Signal::SIGTERM).thread_block()?)
}

/// `USER`, `USER:GROUP` or `:GROUP`. A user alone brings their own group.
fn owner(text: &str) -> anyhow::Result<(Option<u32>, Option<u32>)> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let user = (!user.is_empty())
        .then(|| users::user(user)?.with_context(|| format!("this host has no user `{user}`")))
        .transpose()?;
    let group = (!group.is_empty())
        .then(|| users::group(group)?.with_context(|| format!("this host has no group `{group}`")))
        .transpose()?;
    Ok((user.as_ref().map(|user| user.uid), group.or(user.map(|user| user.gid))))
}

pub struct Access {
    mode: u32,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl Access {
    /// What is not given stays as on the file that is replaced.
    pub fn wanted(_: &Path, old: Option<&Metadata>) -> anyhow::Result<Self> {
        let given = |name| param(name).as_deref().map(files::mode).transpose();
        let mode = given("MODE")?
            .or(old.map(|old| old.mode() & 0o7777))
            .or(given("NEW_MODE")?)
            .unwrap_or(DEFAULT_MODE);
        let (uid, gid) = owner(&param("OWNER").unwrap_or_default())?;
        Ok(Self { mode, uid: uid.or(old.map(MetadataExt::uid)), gid: gid.or(old.map(MetadataExt::gid)) })
    }

    pub fn is_that_of(&self, old: &Metadata) -> bool {
        (old.mode() & 0o7777, Some(old.uid()), Some(old.gid())) == (self.mode, self.uid, self.gid)
    }

    /// A temporary file is private already.
    pub fn guard(&self, _: &Path) -> anyhow::Result<()> {
        Ok(())
    }

    pub fn settle(&self, file: &File) -> anyhow::Result<()> {
        fchown(file, self.uid, self.gid).context("cannot set its owner")?;
        file.set_permissions(Permissions::from_mode(self.mode)).context("cannot set its mode")
    }
}
