//! A file's access list. A new file takes on its folder's, and a replaced one keeps its own.
#![allow(unsafe_code)]

use std::fs::{File, Metadata, OpenOptions};
use std::path::Path;

use anyhow::{Context, ensure};
use drover_startup::os::{checked, wide};
use windows_sys::Win32::Security::{DACL_SECURITY_INFORMATION, GetFileSecurityW, SetFileSecurityW};

use super::param;

pub fn reading(_follows_link: bool) -> OpenOptions {
    File::options().read(true).clone()
}

/// Nothing outlasts the end of a job object.
pub fn outlast_cancel() -> anyhow::Result<()> {
    Ok(())
}

/// The security descriptor of the file that is replaced.
pub struct Access(Option<Vec<u64>>);

impl Access {
    pub fn wanted(path: &Path, old: Option<&Metadata>) -> anyhow::Result<Self> {
        ensure!(param("MODE").or(param("OWNER")).is_none(), "a Windows host takes no `mode` or `owner`");
        let read = |_| {
            // An access list is at most 64 KiB.
            let (mut descriptor, mut needed) = (vec![0u64; 9 << 10], 0);
            let size = size_of_val(&descriptor[..]) as u32;
            // SAFETY: the path ends in NUL, and the size is the buffer's.
            checked(unsafe {
                GetFileSecurityW(
                    wide(path).as_ptr(),
                    DACL_SECURITY_INFORMATION,
                    descriptor.as_mut_ptr().cast(),
                    size,
                    &mut needed,
                )
            })
            .map(|()| descriptor)
        };
        Ok(Self(old.map(read).transpose().context("cannot read its access list")?))
    }

    pub fn is_that_of(&self, _: &Metadata) -> bool {
        true
    }

    /// Before any content is in it.
    pub fn guard(&self, fresh: &Path) -> anyhow::Result<()> {
        let Some(descriptor) = &self.0 else { return Ok(()) };
        // SAFETY: the path ends in NUL, and the descriptor is one that Windows wrote.
        checked(unsafe {
            SetFileSecurityW(
                wide(fresh).as_ptr(),
                DACL_SECURITY_INFORMATION,
                descriptor.as_ptr().cast_mut().cast(),
            )
        })
        .context("cannot copy its access list")
    }

    pub fn settle(&self, _: &File) -> anyhow::Result<()> {
        Ok(())
    }
}
