//! The keeper's end of a process's stdout or stderr.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use nix::fcntl::{FcntlArg, fcntl};
pub use tokio::net::unix::pipe::Receiver as Pipe;
use tokio::process::Command;

use crate::Account;

const READ_BYTES: usize = 64 << 10;

pub fn open(account: &Account) -> io::Result<(Pipe, io::PipeWriter)> {
    let (reader, writer) = account.pipe()?;
    Ok((Pipe::from_owned_fd(reader.into())?, writer))
}

pub async fn follow(pipe: &Pipe, sink: impl Fn(&[u8])) -> io::Result<()> {
    loop {
        pipe.readable().await?;
        let mut buffer = Vec::with_capacity(READ_BYTES);
        match pipe.try_read_buf(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(_) => sink(&buffer),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        // A flood must not starve the other commands on this thread.
        tokio::task::coop::consume_budget().await;
    }
}

/// Takes what the pipe holds now. Returns whether something still has it open.
pub fn drain(pipe: &Pipe, sink: impl Fn(&[u8])) -> io::Result<bool> {
    let (mut buffer, mut taken) = ([0; 4096], 0);
    // What a background process goes on writing is no part of the result.
    while taken == 0 || taken <= fcntl(pipe, FcntlArg::F_GETPIPE_SZ)? as usize {
        match nix::unistd::read(pipe, &mut buffer) {
            Ok(0) => return Ok(false),
            Ok(count) => {
                sink(&buffer[..count]);
                taken += count;
            }
            Err(_) => break,
        }
    }
    Ok(true)
}

/// Has `cat` read a pipe that a background process has open: closing it would kill that at its next write.
pub fn discard(pipe: Pipe) -> io::Result<()> {
    let pipe: OwnedFd = pipe.into_blocking_fd()?;
    let mut cat = Command::new("/bin/cat");
    cat.env_clear().current_dir("/").stdin(pipe).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    // The command's result stands even if this cannot start.
    let _ = cat.spawn();
    Ok(())
}
