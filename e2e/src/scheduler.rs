//! One scheduler's process, which can be started again with the same addresses.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::{Process, binary, command, with_clock};
use crate::{Api, Cable, eventually, free_port};

pub struct Scheduler {
    process: Process,
    pub url: String,
    /// What it advertises.
    pub address: String,
    /// Read at each start.
    pub flags: Vec<String>,
    pub data: PathBuf,
    /// In front of its Thrift port, and between it and the database.
    pub cables: Vec<Cable>,
}

fn spawn(data: &Path, flags: &[String], has_small_disk: bool) -> Process {
    let mut server = command("drover", has_small_disk.then_some(data));
    Process::start(
        with_clock(&mut server, &data.with_extension("clock")).arg("server").args(flags),
        &data.with_extension("log"),
    )
}

impl Scheduler {
    /// With `cabled`, the address of a PostgreSQL server, all but its HTTP passes through cables.
    pub fn start(data: PathBuf, mut flags: Vec<String>, has_small_disk: bool, cabled: Option<&str>) -> Self {
        let [http, mut address] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        flags.extend([
            format!("--data={}", data.display()),
            format!("--listen={http}"),
            format!("--thrift-listen={address}"),
        ]);
        let cables: Vec<Cable> =
            cabled.into_iter().flat_map(|database| [Cable::to(&address), Cable::to(database)]).collect();
        if let (Some(database), [thrift, to_database]) = (cabled, &cables[..]) {
            flags.iter_mut().for_each(|flag| *flag = flag.replace(database, &to_database.address));
            address.clone_from(&thrift.address);
            flags.push(format!("--advertise={address}"));
        }
        Self {
            process: spawn(&data, &flags, has_small_disk),
            url: format!("http://{http}"),
            address,
            flags,
            data,
            cables,
        }
    }

    /// Kills it if it runs, and starts it again.
    pub fn respawn(&mut self) {
        self.process.kill();
        self.process = spawn(&self.data, &self.flags, false);
    }

    /// The same, under a limit as `prlimit` takes it, such as `--nofile=512`.
    pub fn respawn_within(&mut self, limit: &str) {
        self.process.kill();
        let mut limited = Command::new("prlimit");
        limited.arg(limit).arg(binary("drover")).arg("server").args(&self.flags);
        self.process = Process::start(&mut limited, &self.data.with_extension("log"));
    }

    pub fn answers(&self, probe: &str) -> bool {
        Api::new(&self.url).try_send("GET", &format!("//{probe}"), "").is_ok_and(|reply| reply.status == 200)
    }

    pub fn await_ready(&mut self) {
        eventually("the scheduler is ready", || {
            assert_eq!(self.process.status(), None, "the scheduler has exited");
            self.answers("readyz")
        });
    }
}

impl Deref for Scheduler {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Scheduler {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
