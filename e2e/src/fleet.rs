//! A scheduler with its agents.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Process, command, seen_by, with_clock};
use crate::{Agent, Api, Postgres, eventually, free_port};

#[derive(Default)]
pub struct Setup {
    /// Named h1, h2 and so on.
    pub hosts: usize,
    pub on_postgres: bool,
    pub has_small_disk: bool,
    pub flags: Vec<String>,
}

pub struct Fleet {
    pub agents: Vec<Agent>,
    pub scheduler: Process,
    pub postgres: Option<Postgres>,
    /// As the admin.
    pub api: Api,
    pub token: String,
    pub thrift_address: String,
    flags: Vec<String>,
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

    pub fn start(Setup { hosts, on_postgres, has_small_disk, mut flags }: Setup) -> Self {
        let (folder, postgres) =
            (tempfile::tempdir().expect("a temporary folder"), on_postgres.then(Postgres::start));
        let [http, thrift_address] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let data = folder.path().join("scheduler");
        flags.extend([
            format!("--data={}", data.display()),
            format!("--listen={http}"),
            format!("--thrift-listen={thrift_address}"),
        ]);
        flags.extend(postgres.as_ref().map(|postgres| format!("--database={}", postgres.url())));
        let scheduler = Process::start(
            command("drover", has_small_disk.then_some(&data)).arg("server").args(&flags),
            &data.with_extension("log"),
        );
        let api = Api::new(&format!("http://{http}"));
        let mut fleet = Self {
            agents: Vec::new(),
            scheduler,
            postgres,
            api,
            token: String::new(),
            thrift_address,
            flags,
            folder,
        };
        fleet.await_ready();
        fleet.token = std::fs::read_to_string(fleet.data().join("admin.token"))
            .expect("the first start writes it")
            .trim()
            .into();
        fleet.api = fleet.api.with_token(&fleet.token);
        fleet.add(&(1..=hosts).map(|number| format!("h{number}")).collect::<Vec<_>>(), &[]);
        fleet
    }

    pub fn await_ready(&mut self) {
        eventually("the scheduler is ready", || {
            assert_eq!(self.scheduler.status(), None, "the scheduler has exited");
            self.api.try_send("GET", "//readyz", "").is_ok_and(|reply| reply.status == 200)
        });
    }

    /// Kills the scheduler if it runs, and starts it again.
    pub fn restart(&mut self) {
        self.scheduler.kill();
        self.scheduler = Process::start(
            with_clock(&mut command("drover", None), &self.path("scheduler.clock"))
                .arg("server")
                .args(&self.flags),
            &self.path("scheduler.log"),
        );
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
