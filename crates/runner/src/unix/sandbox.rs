//! Keeps a process from the scheduler's own files: by Landlock, and under root by being `nobody` as well.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};
use nix::errno::Errno;
use tempfile::TempDir;
use tokio::process::Command;

use crate::Account;

const VERSION: ABI = ABI::V6;

#[derive(Clone)]
pub struct Sandbox {
    pub account: Account,
    hidden: Vec<PathBuf>,
    /// The only place where it can write.
    scratch: Arc<TempDir>,
}

impl Sandbox {
    pub fn new(hidden: &[PathBuf]) -> io::Result<Self> {
        let account =
            if nix::unistd::geteuid().is_root() { Account::named("nobody")? } else { Account::current() };
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let scratch = tempfile::Builder::new().prefix("drover-scratch-").permissions(private).tempdir()?;
        account.give(fs::File::open(scratch.path())?)?;
        Ok(Self {
            account,
            hidden: hidden.iter().map(fs::canonicalize).collect::<io::Result<_>>()?,
            scratch: scratch.into(),
        })
    }

    /// Landlock only allows, so this is all that stands beside the way to something hidden.
    fn readable(&self) -> Vec<PathBuf> {
        let on_the_way: BTreeSet<&Path> = self.hidden.iter().flat_map(|path| path.ancestors()).collect();
        let folders =
            on_the_way.iter().filter(|folder| !self.hidden.iter().any(|hidden| folder.starts_with(hidden)));
        let entries = folders.flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
        // A link would allow whatever it leads to.
        let plain =
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_file()));
        plain.map(|entry| entry.path()).filter(|path| !on_the_way.contains(path.as_path())).collect()
    }

    pub(crate) fn apply(&self, command: &mut Command) -> io::Result<()> {
        command.env("HOME", self.scratch.path()).env("TMPDIR", self.scratch.path());
        let rules = || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(VERSION))?
                .scope(Scope::from_all(VERSION))?
                .create()?
                .add_rules(path_beneath_rules(self.readable(), AccessFs::from_read(VERSION)))?
                .add_rules(path_beneath_rules(
                    [self.scratch.path(), "/dev/null".as_ref()],
                    AccessFs::from_all(VERSION),
                ))
        };
        let (mut rules, is_another_user) =
            (Some(rules().map_err(io::Error::other)?), self.account.switch.is_some());
        let restrict = move || match rules.take().map(|rules| rules.restrict_self()) {
            Some(Ok(status)) if is_another_user || status.ruleset != RulesetStatus::NotEnforced => Ok(()),
            _ => Err(Errno::ENOSYS.into()),
        };
        // SAFETY: the rules are made already, and enforcing them takes only system calls.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(restrict)
        };
        Ok(())
    }
}
