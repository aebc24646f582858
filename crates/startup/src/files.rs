//! A program's private data folder.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::NamedTempFile;

use crate::os;
pub use crate::os::{default_folder, private, set_mode, sync_folder};

/// Makes the folder if need be, for its owner alone, and returns its absolute path.
pub fn make_folder(path: &Path) -> anyhow::Result<PathBuf> {
    os::make_folder(path).with_context(|| format!("cannot use {} as the data folder", path.display()))
}

/// Takes a lock that lasts as long as the returned file is open, unless another process holds it.
pub fn try_lock(path: &Path) -> anyhow::Result<Option<File>> {
    let context = || format!("cannot lock {}", path.display());
    let file = private().create(true).write(true).open(path).with_context(context)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(context),
    }
}

/// Replaces the file, with mode 0600. After a power cut it holds either the old bytes or the new.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    file.write_all(bytes)?;
    put_in_place(file, path)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Renames a file of the same folder, and returns once both its bytes and its new name are on disk.
pub fn put_in_place(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    let file = file.persist(path)?;
    // NTFS commits a rename when the file itself is flushed.
    if cfg!(windows) { file.sync_all() } else { sync_folder(folder_of(path)) }
}

/// Without byte order marks, of which files that were joined may have several.
pub fn read_pem(path: &Path) -> anyhow::Result<String> {
    // The comments between its blocks may be in any encoding.
    let text = String::from_utf8_lossy_owned(
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
    );
    anyhow::ensure!(text.contains("-----BEGIN "), "{} is not PEM in UTF-8", path.display());
    Ok(text.replace('\u{feff}', ""))
}

/// The file's bytes, or `None` if there is no such file.
pub fn read_if_present(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_pem_files_keep_every_block_at_the_start_of_a_line() {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(b"\xef\xbb\xbf-----BEGIN A\r\nsubject=\xc4\xe3\n\xef\xbb\xbf-----BEGIN B\n").unwrap();
        assert_eq!(
            read_pem(file.path()).unwrap().lines().filter(|line| line.starts_with("-----BEGIN")).count(),
            2
        );
    }
}
