//! Two pipes to a process besides its usual three, so that nothing that it prints can be taken for a reply.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::{CALLS_VARIABLE, Process, REPLIES_VARIABLE, Spec};

pub struct Channel {
    calls: Sender,
    replies: Receiver,
}

impl Channel {
    pub async fn calls(&mut self) -> io::Result<&mut Sender> {
        Ok(&mut self.calls)
    }

    pub async fn replies(&mut self) -> io::Result<&mut Receiver> {
        Ok(&mut self.replies)
    }
}

impl Process {
    pub fn start_with_channel(spec: Spec) -> io::Result<(Self, Channel)> {
        let ((their_calls, calls), (replies, their_replies)) = (spec.account.pipe()?, spec.account.pipe()?);
        let theirs: [OwnedFd; 2] = [their_calls.into(), their_replies.into()];
        let process = Self::start_with(spec, |command| {
            for (variable, end) in [CALLS_VARIABLE, REPLIES_VARIABLE].iter().zip(&theirs) {
                command.env(variable, format!("/dev/fd/{}", end.as_raw_fd()));
            }
            let inherit = move || {
                theirs.iter().try_for_each(|end| {
                    fcntl(end, FcntlArg::F_SETFD(FdFlag::empty())).map(drop).map_err(Into::into)
                })
            };
            // SAFETY: the closure makes two system calls, and neither allocates nor locks.
            #[allow(unsafe_code)]
            unsafe {
                command.pre_exec(inherit)
            };
        })?;
        Ok((
            process,
            Channel {
                calls: Sender::from_owned_fd(calls.into())?,
                replies: Receiver::from_owned_fd(replies.into())?,
            },
        ))
    }
}
