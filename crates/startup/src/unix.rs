//! What differs on Linux.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tokio::signal::unix::{SignalKind, signal};

/// `/var/lib/NAME` for root, `~/.local/share/NAME` for anyone else.
pub fn default_folder(name: &str) -> PathBuf {
    match std::env::home_dir() {
        Some(home) if !nix::unistd::geteuid().is_root() => home.join(".local/share").join(name),
        _ => Path::new("/var/lib").join(name),
    }
}

pub(crate) fn make_folder(path: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| path.canonicalize())
}

/// A file that these create is for its owner alone.
pub fn private() -> OpenOptions {
    File::options().mode(0o600).clone()
}

/// Whether it exists, and this process's user owns it.
pub fn is_own(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.uid() == nix::unistd::geteuid().as_raw())
}

pub(crate) fn may_use_reserved_blocks() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn set_mode(path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Ends at SIGINT or SIGTERM.
pub async fn stop_signal() -> io::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// Raises the limit on open files as far as it may go: the usual 1,024 is too few for a fleet. Returns it.
pub fn raise_open_files_limit() -> nix::Result<u64> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map(|()| hard)
}
