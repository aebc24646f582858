//! Two named pipes to a process, so that nothing that it prints can be taken for a reply.

use std::io;

use drover_startup::os::{pipe_path, private_pipe};
use tokio::net::windows::named_pipe::NamedPipeServer;

use crate::{CALLS_VARIABLE, Process, REPLIES_VARIABLE, Spec};

struct End {
    pipe: NamedPipeServer,
    is_open: bool,
}

impl End {
    async fn opened(&mut self) -> io::Result<&mut NamedPipeServer> {
        if !self.is_open {
            self.pipe.connect().await?;
            self.is_open = true;
        }
        Ok(&mut self.pipe)
    }
}

pub struct Channel {
    calls: End,
    replies: End,
}

/// Each waits until the process has opened its end.
impl Channel {
    pub async fn calls(&mut self) -> io::Result<&mut NamedPipeServer> {
        self.calls.opened().await
    }

    pub async fn replies(&mut self) -> io::Result<&mut NamedPipeServer> {
        self.replies.opened().await
    }
}

impl Process {
    pub fn start_with_channel(spec: Spec) -> io::Result<(Self, Channel)> {
        let [calls, replies] = [(); 2].map(|()| pipe_path(&uuid::Uuid::new_v4().to_string()));
        let end = |path: &str| private_pipe(path).map(|pipe| End { pipe, is_open: false });
        let channel = Channel { calls: end(&calls)?, replies: end(&replies)? };
        let process = Self::start_with(spec, |command| {
            _ = command.env(CALLS_VARIABLE, calls).env(REPLIES_VARIABLE, replies)
        })?;
        Ok((process, channel))
    }
}
