//! What is done to the cluster, and undone a few seconds later.

use std::collections::BTreeMap;

use drover_e2e::*;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP, SIGTERM};

use self::Kind::*;
use crate::sleep_s;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    KillLeader,
    FreezeLeader,
    StopLeader,
    KillFollower,
    FreezeFollower,
    CutScheduler,
    CutFromDatabase,
    RestartDatabase,
    KillZooKeeperNode,
    FreezeZooKeeperNode,
    CutZooKeeper,
    KillAgents,
    FreezeAgent,
}

pub const KINDS: [Kind; 13] = [
    KillLeader,
    FreezeLeader,
    StopLeader,
    KillFollower,
    FreezeFollower,
    CutScheduler,
    CutFromDatabase,
    RestartDatabase,
    KillZooKeeperNode,
    FreezeZooKeeperNode,
    CutZooKeeper,
    KillAgents,
    FreezeAgent,
];

pub struct Rig {
    pub fleet: Fleet,
    pub counts: BTreeMap<Kind, usize>,
    to_zookeeper: Vec<Cable>,
    frozen: Vec<u32>,
}

impl Rig {
    pub fn start(hosts: usize) -> Self {
        let mut zookeeper = ZooKeeper::of(3);
        zookeeper.resume();
        let to_zookeeper: Vec<Cable> = zookeeper.nodes.iter().map(|node| Cable::to(&node.address)).collect();
        let flags = vec![format!(
            "--zookeeper={}",
            to_zookeeper.iter().map(|cable| &*cable.address).collect::<Vec<_>>().join(",")
        )];
        let fleet = Fleet::start(Setup {
            hosts,
            peers: 2,
            flags,
            zookeeper: Some(zookeeper),
            has_cables: true,
            ..Setup::default()
        });
        Self { fleet, counts: BTreeMap::new(), to_zookeeper, frozen: Vec::new() }
    }

    pub fn apply(&mut self, kinds: &[Kind], random: &mut fastrand::Rng) {
        let leader = self.leader();
        kinds.iter().for_each(|kind| self.begin(*kind, leader, random));
        // Shorter than the leader's timeout, or longer than it, or longer than a link's.
        let seconds =
            if kinds.contains(&FreezeLeader) { random.u8(5..15) } else { [1, 2, 5, 8][random.usize(..4)] };
        sleep_s(seconds.into());
        self.mend();
        sleep_s(random.f64() * 3.0);
    }

    /// Whichever says that it leads. Whether they agree is for the checker to find out.
    fn leader(&mut self) -> usize {
        let mut leader = None;
        eventually("a scheduler leads", || {
            self.mend();
            let leads = |number: &usize| {
                self.fleet
                    .api_of(*number)
                    .try_send("GET", "//metrics", "")
                    .is_ok_and(|reply| reply.text().contains("drover_leader 1"))
            };
            leader = self.fleet.members().find(leads);
            leader.is_some()
        });
        leader.unwrap()
    }

    fn freeze(&mut self, pid: u32) {
        signal(pid, SIGSTOP);
        self.frozen.push(pid);
    }

    fn begin(&mut self, kind: Kind, leader: usize, random: &mut fastrand::Rng) {
        *self.counts.entry(kind).or_default() += 1;
        let (any, follower, agent) =
            (random.usize(..3), (leader + random.usize(1..3)) % 3, random.usize(..self.fleet.agents.len()));
        let (flow, fleet) = ([Flow::Stalled, Flow::Cut][random.usize(..2)], &mut self.fleet);
        match kind {
            KillLeader | KillFollower => {
                fleet.member(if kind == KillLeader { leader } else { follower }).kill()
            }
            FreezeLeader | FreezeFollower | StopLeader => {
                let scheduler = fleet.member(if kind == FreezeFollower { follower } else { leader });
                match scheduler.status().is_none().then(|| scheduler.pid()) {
                    Some(pid) if kind == StopLeader => signal(pid, SIGTERM),
                    Some(pid) => self.freeze(pid),
                    None => {}
                }
            }
            CutScheduler | CutFromDatabase => {
                fleet.member(if random.bool() { leader } else { follower }).cables
                    [usize::from(kind == CutFromDatabase)]
                .set(flow);
            }
            RestartDatabase => fleet.postgres.as_mut().unwrap().stop(),
            KillZooKeeperNode => fleet.zookeeper().nodes[any].process = None,
            FreezeZooKeeperNode => {
                fleet.zookeeper().nodes[any]
                    .process
                    .as_ref()
                    .map(Process::pid)
                    .into_iter()
                    .for_each(|pid| self.freeze(pid));
            }
            CutZooKeeper => self.to_zookeeper.iter().for_each(|cable| cable.set(flow)),
            KillAgents => {
                fleet.agents.iter_mut().skip(agent % 4).step_by(4).for_each(|agent| agent.process.kill())
            }
            FreezeAgent => {
                let process = &mut fleet.agents[agent].process;
                process
                    .status()
                    .is_none()
                    .then(|| process.pid())
                    .into_iter()
                    .for_each(|pid| self.freeze(pid));
            }
        }
    }

    /// As a service manager would, it also starts a scheduler again that has found no database.
    fn mend(&mut self) {
        let fleet = &mut self.fleet;
        self.frozen.drain(..).for_each(|pid| signal(pid, SIGCONT));
        self.to_zookeeper.iter().for_each(|cable| cable.set(Flow::Open));
        fleet.postgres.as_mut().unwrap().resume();
        fleet.zookeeper().nodes.iter_mut().for_each(|node| node.resume());
        for number in fleet.members() {
            let scheduler = fleet.member(number);
            scheduler.cables.iter().for_each(|cable| cable.set(Flow::Open));
            eventually("the scheduler runs", || {
                scheduler.status().inspect(|_| scheduler.respawn());
                scheduler.answers("healthz")
            });
        }
        for agent in &mut fleet.agents {
            if let Some(status) = agent.process.status() {
                assert_eq!(status.code(), None, "an agent has given up");
                agent.restart();
            }
        }
    }

    /// Until all is well for good. A scheduler that was asked to stop may take a while over it.
    pub fn settle(&mut self) {
        sleep_s(6.0);
        self.mend();
    }
}
