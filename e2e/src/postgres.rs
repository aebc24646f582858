//! A PostgreSQL server of one's own.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::{User, geteuid};
use tempfile::TempDir;

use crate::{Process, eventually, free_port, signal};

pub struct Postgres {
    server: Option<Process>,
    folder: TempDir,
    port: u16,
}

impl Postgres {
    pub fn start() -> Self {
        let mut postgres = Self {
            server: None,
            folder: tempfile::tempdir().expect("a temporary folder"),
            port: free_port(),
        };
        if let Some(user) = unprivileged() {
            std::os::unix::fs::chown(postgres.folder.path(), Some(user.uid.as_raw()), None)
                .expect("root can give it away");
        }
        let made = postgres
            .tool("initdb")
            .args(["-D", "data", "-U", "drover", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"])
            .output();
        let made = made.expect("initdb runs");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        postgres.resume();
        postgres
    }

    fn tool(&self, name: &str) -> Command {
        let folder = std::env::var_os("POSTGRES_BIN")
            .expect("POSTGRES_BIN names the folder of initdb; `cargo xtask test` sets it");
        let mut command = Command::new(PathBuf::from(folder).join(name));
        command.current_dir(self.folder.path());
        if let Some(user) = unprivileged() {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("postgres://drover@{}/postgres", self.address())
    }

    pub fn resume(&mut self) {
        if self.server.is_some() {
            return;
        }
        let mut server = self.tool("postgres");
        server.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()]);
        self.server = Some(Process::start(&mut server, &self.folder.path().join("postgres.log")));
        eventually("PostgreSQL is ready", || {
            self.tool("pg_isready")
                .args(["-q", "-d", &self.url()])
                .status()
                .is_ok_and(|status| status.success())
        });
    }

    /// Without a checkpoint, as in a crash.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            signal(server.pid(), Signal::SIGQUIT);
            server.exit_code();
        }
    }

    pub fn execute(&self, sql: &str) {
        let done = self
            .tool("psql")
            .args(["-X", "-v", "ON_ERROR_STOP=1", "-c", sql, &self.url()])
            .output()
            .expect("psql runs");
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    }
}

/// PostgreSQL refuses to run as root.
fn unprivileged() -> Option<User> {
    geteuid().is_root().then(|| User::from_name("nobody").ok().flatten().expect("there is a user `nobody`"))
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
