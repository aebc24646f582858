//! Room that a program keeps for itself in its data folder, so that it can still record what matters most
//! when something else has filled the disk.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::{files, os};

pub struct Reserve {
    folder: PathBuf,
    file: File,
    /// What it holds when the disk has room.
    pub size: u64,
}

impl Reserve {
    /// It is never more than a quarter of the disk.
    pub fn open(folder: &Path, size: u64) -> io::Result<Self> {
        let file = files::private().create(true).write(true).truncate(false).open(folder.join("reserve"))?;
        let reserve = Self { folder: folder.into(), file, size: size.min(fs4::total_space(folder)? / 4) };
        reserve.set_aside_all_but(0);
        Ok(reserve)
    }

    /// A disk that cannot say, or that has no size, is taken to have room.
    fn free(&self) -> u64 {
        let known = fs4::statvfs(&self.folder).ok().filter(|disk| disk.total_space() > 0);
        known.map_or(u64::MAX, |disk| {
            if os::may_use_reserved_blocks() { disk.free_space() } else { disk.available_space() }
        })
    }

    fn held(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.len())
    }

    /// The free bytes, and those that it holds.
    pub fn room(&self) -> u64 {
        self.free().saturating_add(self.held())
    }

    /// Gives up only as much as it must for `bytes` to be free, since whatever filled the disk would take the
    /// rest too. It grows back when there is room.
    pub fn set_aside_all_but(&self, bytes: u64) {
        let (free, held) = (self.free(), self.held());
        // If either fails, the write that needs the room fails too, and says why.
        if free < bytes {
            let _ = self.file.set_len(held.saturating_sub(bytes - free));
        } else if held < self.size && free - bytes > 2 * (self.size - held) {
            let _ = fs4::FileExt::allocate(&self.file, self.size);
        }
    }
}
