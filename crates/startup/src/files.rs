//! A program's private data folder.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// `/var/lib/NAME` for root, `~/.local/share/NAME` for anyone else.
pub fn default_folder(name: &str) -> PathBuf {
    match std::env::home_dir() {
        Some(home) if !nix::unistd::geteuid().is_root() => home.join(".local/share").join(name),
        _ => Path::new("/var/lib").join(name),
    }
}

/// Makes the folder if need be, for its owner alone, and returns its absolute path.
pub fn make_folder(path: &Path) -> anyhow::Result<PathBuf> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| path.canonicalize());
    made.with_context(|| format!("cannot use {} as the data folder", path.display()))
}

/// Takes a lock that lasts as long as the returned file is open, unless another process holds it.
pub fn try_lock(path: &Path) -> anyhow::Result<Option<File>> {
    let context = || format!("cannot lock {}", path.display());
    let file = File::options().create(true).append(true).mode(0o600).open(path).with_context(context)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(context),
    }
}

/// Replaces the file, with mode 0600. After a power cut it holds either the old bytes or the new.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

/// The file's bytes, or `None` if there is no such file.
pub fn read_if_present(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}
