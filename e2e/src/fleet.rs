//! A scheduler, or a cluster of them, with its agents.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{command, seen_by};
use crate::{Agent, Api, Postgres, Scheduler, ZooKeeper, eventually};

#[derive(Default)]
pub struct Setup {
    /// Named h1, h2 and so on.
    pub hosts: usize,
    pub on_postgres: bool,
    pub has_small_disk: bool,
    pub flags: Vec<String>,
    /// More schedulers, which makes it a cluster on PostgreSQL. The first of them leads at first.
    pub peers: usize,
    /// For the cluster [default: one node, which is started].
    pub zookeeper: Option<ZooKeeper>,
    pub has_cables: bool,
}

pub struct Fleet {
    pub agents: Vec<Agent>,
    pub scheduler: Scheduler,
    pub peers: Vec<Scheduler>,
    pub zookeeper: Option<ZooKeeper>,
    pub postgres: Option<Postgres>,
    /// As the admin.
    pub api: Api,
    pub token: String,
    folder: TempDir,
}

/// What a run of the CLI came to.
#[derive(Debug)]
pub struct Cli {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub raw_stdout: Vec<u8>,
}

impl Cli {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout.trim_end().into()
    }
}

impl Fleet {
    pub fn of(hosts: usize) -> Self {
        Self::start(Setup { hosts, ..Setup::default() })
    }

    /// Unless `flags` name a ZooKeeper, a cluster uses that of the setup.
    pub fn start(
        Setup { hosts, on_postgres, has_small_disk, mut flags, peers, zookeeper, has_cables }: Setup,
    ) -> Self {
        // So that any test can be run through a scheduler that does not lead.
        let peers = peers.max(std::env::var_os("BEHIND_A_LEADER").is_some().into());
        let (folder, postgres) = (
            tempfile::tempdir().expect("a temporary folder"),
            (on_postgres || peers > 0).then(Postgres::start),
        );
        flags.extend(postgres.as_ref().map(|postgres| format!("--database={}", postgres.url())));
        let zookeeper = zookeeper.or_else(|| (peers > 0).then(ZooKeeper::running));
        if let Some(zookeeper) = &zookeeper {
            flags.push(format!("--key-file={}", folder.path().join("master.key").display()));
            if !flags.iter().any(|flag| flag.starts_with("--zookeeper=")) {
                flags.push(format!("--zookeeper={}", zookeeper.servers()));
            }
        }
        let cabled = postgres.as_ref().filter(|_| has_cables).map(Postgres::address);
        let start = |name: String| {
            let mut scheduler =
                Scheduler::start(folder.path().join(name), flags.clone(), has_small_disk, cabled.as_deref());
            scheduler.await_ready();
            scheduler
        };
        let peers: Vec<Scheduler> = (1..=peers).map(|number| start(format!("scheduler-{number}"))).collect();
        let scheduler = start("scheduler".into());
        let first = peers.first().unwrap_or(&scheduler);
        let token = std::fs::read_to_string(seen_by(first.pid(), &first.data).join("admin.token"))
            .expect("the first start writes it");
        let (api, token) = (Api::new(&scheduler.url).with_token(token.trim()), token.trim().into());
        let mut fleet =
            Self { agents: Vec::new(), scheduler, peers, zookeeper, postgres, api, token, folder };
        if !fleet.peers.is_empty() {
            fleet.await_leader(&fleet.members().collect::<Vec<_>>());
        }
        fleet.add(&(1..=hosts).map(|number| format!("h{number}")).collect::<Vec<_>>(), &[]);
        fleet
    }

    pub fn await_ready(&mut self) {
        self.scheduler.await_ready();
    }

    /// Kills the scheduler if it runs, and starts it again.
    pub fn restart(&mut self) {
        self.scheduler.respawn();
        self.api = self.api.with_token(&self.token);
        self.await_ready();
    }

    /// Puts the wall clock of a host, or of `scheduler`, this far ahead. The first time, it holds from their next start.
    pub fn set_clock(&self, name: &str, seconds: i64) {
        let (fresh, file) = (self.path("clock.new"), self.path(&format!("{name}.clock")));
        std::fs::write(&fresh, format!("{seconds:+}\n"))
            .and_then(|()| std::fs::rename(fresh, file))
            .expect("a working disk");
    }

    /// A place for a file of this fleet's own.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The lines of such a file, or none if it does not exist.
    pub fn lines(&self, name: &str) -> Vec<String> {
        std::fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(Into::into).collect()
    }

    /// `text`, with `@` standing for the folder of `path`.
    pub fn here(&self, text: &str) -> String {
        text.replace('@', &self.folder.path().to_string_lossy())
    }

    /// The scheduler's data folder, as it sees it.
    pub fn data(&self) -> PathBuf {
        seen_by(self.scheduler.pid(), &self.path("scheduler"))
    }

    pub fn join_token(&self, options: Value) -> String {
        self.api.post("/join-tokens", options).ok()["token"].as_str().expect("a token").into()
    }

    /// Enrols hosts, and waits until they are online.
    pub fn add(&mut self, names: &[impl AsRef<str>], flags: &[&str]) {
        if names.is_empty() {
            return;
        }
        let token = self.join_token(json!({"uses": names.len()}));
        for name in names.iter().map(AsRef::as_ref) {
            self.agents.push(Agent::start(
                name,
                self.path(name),
                &[&["--join", &token], flags].concat(),
                false,
            ));
        }
        names.iter().for_each(|name| self.await_online(name.as_ref(), true));
    }

    pub fn host(&self, name: &str) -> Value {
        self.api.get(&format!("/hosts/{name}")).json()
    }

    #[track_caller]
    pub fn await_online(&self, name: &str, is_online: bool) {
        eventually(&format!("{name} has online={is_online}"), || self.host(name)["online"] == is_online);
    }

    #[track_caller]
    pub fn await_states(&self, job_id: &str, states: &str) {
        eventually(&format!("the job's states are `{states}`"), || self.api.states(job_id) == states);
    }

    /// Adds a user with these grants, and returns a client with their token.
    pub fn user(&self, name: &str, grants: &[Value]) -> Api {
        self.api.post("/users", json!({"name": name})).ok();
        for mut grant in grants.iter().cloned() {
            grant["user"] = name.into();
            self.api.post("/grants", grant).ok();
        }
        self.api.with_token(
            self.api.post("/tokens", json!({"user": name})).ok()["token"].as_str().expect("a token"),
        )
    }

    /// The CLI, as the admin.
    pub fn drover(&self, arguments: &[&str]) -> Command {
        let mut drover = command("drover", None);
        drover.args(arguments).current_dir(self.folder.path());
        drover
            .env("DROVER_URL", &self.api.url)
            .env("DROVER_TOKEN", &self.token)
            .env("XDG_CONFIG_HOME", self.path("config"));
        drover
    }

    pub fn cli(&self, arguments: &[&str]) -> Cli {
        Self::finish(&mut self.drover(arguments), "")
    }

    pub fn finish(command: &mut Command, input: &str) -> Cli {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("the program starts");
        let _ = child.stdin.take().expect("piped").write_all(input.as_bytes());
        let output = child.wait_with_output().expect("it is our child");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Cli {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            raw_stdout: output.stdout,
        }
    }
}
