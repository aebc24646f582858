//! Finds and signals everything that a command started.

use std::collections::HashSet;
use std::time::Duration;
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

/// How long a command has between SIGTERM and SIGKILL.
const KILL_GRACE: Duration = Duration::from_secs(5);

/// A process id with its start time, which tells it from a later process with the same id.
type Identity = (i32, u64);

struct Entry {
    identity: Identity,
    parent: i32,
    group: i32,
}

#[derive(Clone)]
pub struct Tree {
    group: Option<i32>,
    /// `NAME=value`, which a daemon still has in its environment after it leaves the group and its parent.
    marker: String,
    known: HashSet<Identity>,
}

impl Tree {
    pub fn spawn(command: &mut Command, marker: String) -> io::Result<(Child, Self)> {
        let child = command.process_group(0).spawn()?;
        let group = child.id().expect("nobody has waited for it yet") as i32;
        Ok((child, Self::new(Some(group), marker)))
    }

    pub async fn end(&self) -> io::Result<()> {
        end_tree(self.clone()).await
    }

    /// Nothing holds on to what a command leaves in the background.
    pub fn release(self) {}

    fn new(group: Option<i32>, marker: String) -> Self {
        Self { group, marker, known: HashSet::new() }
    }

    /// Sends the signal, if any, to each living member. Returns whether there was one.
    fn signal(&mut self, signal: Option<Signal>) -> bool {
        let members = self.members();
        // The group goes first and as one, or a shell would see its child die and run its next line.
        let _ = self.group.map(|group| kill(Pid::from_raw(-group), signal));
        for member in members.iter().filter(|member| Some(member.group) != self.group) {
            let _ = kill(Pid::from_raw(member.identity.0), signal);
        }
        !members.is_empty()
    }

    fn members(&mut self) -> Vec<Entry> {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let living = processes.filter_map(|entry| read_entry(entry.file_name().to_str()?.parse().ok()?));
        let (mut members, mut others): (Vec<Entry>, Vec<Entry>) = living.partition(|entry| {
            Some(entry.group) == self.group
                || self.known.contains(&entry.identity)
                || self.is_marked(entry.identity.0)
        });
        let mut visited = 0;
        while let Some(parent) = members.get(visited).map(|member| member.identity.0) {
            members.extend(others.extract_if(.., |entry| entry.parent == parent));
            visited += 1;
        }
        self.known.extend(members.iter().map(|member| member.identity));
        members
    }

    fn is_marked(&self, pid: i32) -> bool {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|variable| variable == self.marker.as_bytes())
    }
}

/// Reads /proc/PID/stat, in which the name may hold any bytes. `None` for a process that has ended.
fn read_entry(pid: i32) -> Option<Entry> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let fields: Vec<&str> = after_name.split_whitespace().collect();
    let identity = (pid, fields.get(19)?.parse().ok()?);
    (fields[0] != "Z").then_some(Entry {
        identity,
        parent: fields[1].parse().ok()?,
        group: fields[2].parse().ok()?,
    })
}

/// Returns once no process has this variable. After `timeout`, or when `cancel` ends, it ends those that do.
pub async fn outlast(marker: String, timeout: Duration, cancel: impl Future) {
    let watching = async {
        let mut tree = Tree::new(None, marker.clone());
        while let Ok((true, same)) = spawn_blocking(move || (tree.signal(None), tree)).await {
            tree = same;
            sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        () = watching => return,
        _ = cancel => {}
        () = sleep(timeout) => {}
    }
    let _ = Tree::new(None, marker).end().await;
}

async fn end_tree(mut tree: Tree) -> io::Result<()> {
    let started = Instant::now();
    let mut signal = Some(Signal::SIGTERM);
    let mut pause = Duration::from_millis(5);
    loop {
        let is_alive;
        (is_alive, tree) = spawn_blocking(move || (tree.signal(signal), tree)).await?;
        // A process stuck in the kernel outlives SIGKILL, and must not hold up the result for ever.
        if !is_alive || started.elapsed() > 2 * KILL_GRACE {
            return Ok(());
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
        signal = (started.elapsed() >= KILL_GRACE).then_some(Signal::SIGKILL);
    }
}
