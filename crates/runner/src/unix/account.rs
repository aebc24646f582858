//! The user that a process runs as.

use std::io;
use std::path::PathBuf;

use nix::unistd::{Gid, Uid, User, geteuid, setgid, setgroups, setuid};
use tokio::process::Command;

use super::users;

#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub(crate) home: PathBuf,
    pub(crate) switch: Option<Switch>,
}

/// The ids to take on, when they are not this process's own.
#[derive(Clone)]
pub(crate) struct Switch {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
}

impl Account {
    /// This process's own user. In a container it may have no name, and then its number stands for one.
    pub fn current() -> Self {
        match User::from_uid(geteuid()) {
            Ok(Some(user)) => Self { name: user.name, home: user.dir, switch: None },
            _ => Self { name: geteuid().to_string(), home: "/".into(), switch: None },
        }
    }

    /// May ask a directory service, and so block.
    pub fn named(name: &str) -> io::Result<Self> {
        let user =
            users::user(name)?.ok_or_else(|| io::Error::other(format!("this host has no user `{name}`")))?;
        let switch = if user.uid == geteuid().as_raw() {
            None
        } else if geteuid().is_root() {
            Some(Switch { uid: user.uid.into(), gid: user.gid.into(), groups: users::groups_of(&user)? })
        } else {
            return Err(io::Error::other(format!(
                "the agent is not root, so it cannot run commands as `{name}`"
            )));
        };
        Ok(Self { name: user.name, home: user.home, switch })
    }

    /// One that is this user's, or opening it anew, as `echo >/dev/stderr` does, would be denied.
    pub(crate) fn pipe(&self) -> io::Result<(io::PipeReader, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        self.give(&writer).map(|()| (reader, writer))
    }

    pub(crate) fn give(&self, file: impl std::os::fd::AsFd) -> io::Result<()> {
        self.switch.iter().try_for_each(|switch| {
            std::os::unix::fs::fchown(&file, Some(switch.uid.as_raw()), Some(switch.gid.as_raw()))
        })
    }

    pub(crate) fn apply(&self, command: &mut Command) {
        command.env("USER", &self.name).env("LOGNAME", &self.name).env("HOME", &self.home);
        command.current_dir(if self.home.is_dir() { self.home.as_path() } else { "/".as_ref() });
        if let Some(Switch { uid, gid, groups }) = self.switch.clone() {
            let switch =
                move || Ok(setgroups(&groups).and_then(|()| setgid(gid)).and_then(|()| setuid(uid))?);
            // SAFETY: the closure makes three system calls, and neither allocates nor locks.
            // `Command::uid` would do, but it drops the user's supplementary groups.
            #[allow(unsafe_code)]
            unsafe {
                command.pre_exec(switch)
            };
        }
    }
}
