//! A ZooKeeper ensemble of one's own, with its default timing.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Process, eventually, free_port, tool};

pub struct ZooKeeper {
    pub nodes: Vec<Node>,
}

pub struct Node {
    pub address: String,
    pub process: Option<Process>,
    /// Lines for `zoo.cfg`, read at each start.
    pub settings: String,
    folder: TempDir,
}

impl ZooKeeper {
    /// Its nodes are not started yet.
    pub fn of(count: usize) -> Self {
        let member = |number| format!("server.{number}=127.0.0.1:{}:{}\n", free_port(), free_port());
        let members: String = (1..=count).filter(|_| count > 1).map(member).collect();
        let node = |number: usize| {
            let (folder, port) = (tempfile::tempdir().expect("a temporary folder"), free_port());
            std::fs::write(folder.path().join("myid"), number.to_string()).expect("a working disk");
            let own = format!("dataDir={}\nclientPort={port}\n", folder.path().display());
            let usual = "tickTime=2000\ninitLimit=10\nsyncLimit=2\nclientPortAddress=127.0.0.1\nmaxClientCnxns=0\nadmin.enableServer=false\n";
            Node {
                address: format!("127.0.0.1:{port}"),
                process: None,
                settings: [&own, usual, &members].concat(),
                folder,
            }
        };
        Self { nodes: (1..=count).map(node).collect() }
    }

    pub fn running() -> Self {
        let mut zookeeper = Self::of(1);
        zookeeper.resume();
        zookeeper
    }

    pub fn servers(&self) -> String {
        self.nodes.iter().map(|node| &*node.address).collect::<Vec<_>>().join(",")
    }

    /// Starts the nodes that are not running, and waits until all of them serve.
    pub fn resume(&mut self) {
        self.nodes.iter_mut().for_each(Node::resume);
        eventually("ZooKeeper is ready", || self.nodes.iter().all(Node::is_serving));
    }

    /// As `kill -9`.
    pub fn stop(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.process = None);
    }

    /// Stops it, and deletes all of its data.
    pub fn empty(&mut self) {
        self.stop();
        self.nodes
            .iter()
            .for_each(|node| std::fs::remove_dir_all(node.path("version-2")).expect("it has run"));
    }
}

impl Node {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn resume(&mut self) {
        if self.process.is_none() {
            std::fs::write(self.path("zoo.cfg"), &self.settings).expect("a working disk");
            let mut java = Command::new("java");
            java.args(["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-cp"])
                .arg(tool("ZOOKEEPER_CLASSPATH"));
            java.arg("org.apache.zookeeper.server.quorum.QuorumPeerMain").arg(self.path("zoo.cfg"));
            self.process = Some(Process::start(&mut java, &self.path("zookeeper.log")));
        }
    }

    fn is_serving(&self) -> bool {
        let mut answer = String::new();
        let asked = TcpStream::connect(&self.address).and_then(|mut stream| {
            stream.set_read_timeout(Some(Duration::from_secs(1)))?;
            stream.write_all(b"srvr").and_then(|()| stream.read_to_string(&mut answer))
        });
        asked.is_ok() && answer.contains("Mode:")
    }
}
