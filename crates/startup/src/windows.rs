//! What differs on Windows. Files have no modes here: each takes on the access list of the data folder.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use tokio::net::windows::named_pipe::{NamedPipeServer, ServerOptions};
pub use tokio::signal::ctrl_c as stop_signal;
use windows_sys::Win32::Foundation::LocalFree;
use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    DACL_SECURITY_INFORMATION, EqualSid, GetFileSecurityW, GetSecurityDescriptorOwner, IsWellKnownSid,
    OWNER_SECURITY_INFORMATION, PROTECTED_DACL_SECURITY_INFORMATION, PSECURITY_DESCRIPTOR,
    SECURITY_ATTRIBUTES, SetFileSecurityW, WinBuiltinAdministratorsSid, WinLocalSystemSid,
};

/// Owned by Administrators. They and SYSTEM have full access, which is handed down, and none is inherited.
const ADMINISTRATORS_ONLY: &str = "O:BAD:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)";

/// Text as the Windows API takes it.
pub fn wide(text: impl AsRef<OsStr>) -> Vec<u16> {
    text.as_ref().encode_wide().chain([0]).collect()
}

/// For a call that returns 0 when it fails.
pub fn checked(returned: i32) -> io::Result<()> {
    if returned == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn for_administrators<T>(apply: impl FnOnce(PSECURITY_DESCRIPTOR) -> io::Result<T>) -> io::Result<T> {
    let (text, mut descriptor) = (wide(ADMINISTRATORS_ONLY), null_mut());
    // SAFETY: the text ends in NUL, and the descriptor is freed once, after its last use.
    unsafe {
        checked(ConvertStringSecurityDescriptorToSecurityDescriptorW(
            text.as_ptr(),
            SDDL_REVISION_1,
            &mut descriptor,
            null_mut(),
        ))?;
        let outcome = apply(descriptor);
        LocalFree(descriptor);
        outcome
    }
}

/// Not under ProgramData, where any user could make the folder first and leave a program in it.
pub fn default_folder(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("ProgramFiles").unwrap_or(r"C:\Program Files".into()))
        .join("Drover")
        .join(name)
}

pub(crate) fn make_folder(path: &Path) -> io::Result<PathBuf> {
    const PARTS: u32 =
        OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION;
    // Not `canonicalize`, whose form of path cmd.exe refuses.
    let path = std::path::absolute(path)?;
    // SAFETY: the path ends in NUL, and the descriptor outlives the call.
    let restrict = |descriptor| checked(unsafe { SetFileSecurityW(wide(&path).as_ptr(), PARTS, descriptor) });
    fs::create_dir_all(&path).and_then(|()| for_administrators(restrict)).map_err(|error| {
        io::Error::new(error.kind(), format!("{error}; the agent must run as an administrator"))
    })?;
    Ok(path)
}

pub fn private() -> OpenOptions {
    File::options()
}

/// Whether it exists, and belongs to Administrators, to SYSTEM or to the owner of this program's own file.
pub fn is_own(path: &Path) -> bool {
    // SAFETY: the path ends in NUL, the size is the buffer's, and each id points into a buffer that outlives it.
    unsafe {
        let owner = |path: &Path, buffer: &mut [u64; 32]| {
            let (descriptor, mut needed, mut id, mut is_default) =
                (buffer.as_mut_ptr().cast(), 0, null_mut(), 0);
            let is_read = GetFileSecurityW(
                wide(path).as_ptr(),
                OWNER_SECURITY_INFORMATION,
                descriptor,
                256,
                &mut needed,
            ) != 0
                && GetSecurityDescriptorOwner(descriptor, &mut id, &mut is_default) != 0;
            (is_read && !id.is_null()).then_some(id)
        };
        let (mut of_file, mut of_program) = ([0; 32], [0; 32]);
        let installer = std::env::current_exe().ok().and_then(|program| owner(&program, &mut of_program));
        owner(path, &mut of_file).is_some_and(|id| {
            [WinBuiltinAdministratorsSid, WinLocalSystemSid]
                .iter()
                .any(|known| IsWellKnownSid(id, *known) != 0)
                || installer.is_some_and(|installer| EqualSid(id, installer) != 0)
        })
    }
}

pub(crate) fn may_use_reserved_blocks() -> bool {
    false
}

pub fn set_mode(_: impl AsRef<Path>, _: u32) -> io::Result<()> {
    Ok(())
}

/// NTFS logs changes of a folder in order, and commits them with the next flush of a file.
pub fn sync_folder(_: &Path) -> io::Result<()> {
    Ok(())
}

/// Only administrators can make a pipe under this prefix, so no user can pose as the agent.
pub fn pipe_path(name: &str) -> String {
    format!(r"\\.\pipe\ProtectedPrefix\Administrators\drover-{name}")
}

/// One that only administrators can open. By default anyone could read from it.
pub fn private_pipe(path: &str) -> io::Result<NamedPipeServer> {
    for_administrators(|descriptor| {
        let mut attributes = SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: descriptor,
            bInheritHandle: 0,
        };
        // SAFETY: the attributes and their descriptor outlive the call.
        unsafe {
            ServerOptions::new().create_with_security_attributes_raw(path, (&raw mut attributes).cast())
        }
    })
}
