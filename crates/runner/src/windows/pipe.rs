//! The keeper's end of a process's stdout or stderr. It is polled: a read that waited would hold bytes
//! out of sight, and then nobody could tell when all that a process wrote before its exit has been taken.

use std::io::{self, PipeReader, Read};
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::time::Duration;

use drover_startup::os::checked;
use windows_sys::Win32::System::Pipes::{CreatePipe, PeekNamedPipe};

use crate::Account;

const CAPACITY_BYTES: u32 = 1 << 20;
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];

pub type Pipe = PipeReader;

pub fn open(_: &Account) -> io::Result<(Pipe, OwnedHandle)> {
    let (mut reader, mut writer) = (null_mut(), null_mut());
    // SAFETY: on success both handles are new, and each gets one owner.
    unsafe {
        checked(CreatePipe(&mut reader, &mut writer, null(), CAPACITY_BYTES))?;
        Ok((Pipe::from_raw_handle(reader), OwnedHandle::from_raw_handle(writer)))
    }
}

/// How many bytes the pipe held. `None` if it is empty and nothing has it open.
fn take(mut pipe: &Pipe, sink: impl Fn(&[u8])) -> io::Result<Option<u32>> {
    let mut count = 0;
    // SAFETY: the handle is open, and only the count is written.
    match checked(unsafe {
        PeekNamedPipe(pipe.as_raw_handle(), null_mut(), 0, null_mut(), &mut count, null_mut())
    }) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(None),
        peeked => peeked?,
    }
    if count > 0 {
        let mut bytes = vec![0; count as usize];
        pipe.read_exact(&mut bytes)?;
        sink(&bytes);
    }
    Ok(Some(count))
}

pub async fn follow(pipe: &Pipe, sink: impl Fn(&[u8])) -> io::Result<()> {
    let [shortest, longest] = PAUSES;
    let mut pause = shortest;
    while let Some(count) = take(pipe, &sink)? {
        pause = if count > 0 { shortest } else { longest.min(pause * 2) };
        tokio::time::sleep(pause).await;
    }
    Ok(())
}

/// Takes what the pipe holds now. Returns whether something may still have it open.
pub fn drain(pipe: &Pipe, sink: impl Fn(&[u8])) -> io::Result<bool> {
    Ok(take(pipe, sink)?.is_some())
}

/// Reads a pipe that a background process has open, or that would block once it was full.
pub fn discard(mut pipe: Pipe) -> io::Result<()> {
    // The command's result stands even if this cannot start.
    let _ = std::thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
    Ok(())
}
