//! A fleet with several schedulers. They are numbered from 0, which is the one that `api` talks to.

use serde_json::Value;

use crate::{Api, Fleet, Scheduler, Setup, ZooKeeper, eventually};

impl Fleet {
    /// Three schedulers, of which 1 leads at first, and one ZooKeeper node.
    pub fn cluster(hosts: usize) -> Self {
        Self::start(Setup { hosts, peers: 2, ..Setup::default() })
    }

    pub fn members(&self) -> std::ops::RangeInclusive<usize> {
        0..=self.peers.len()
    }

    pub fn member(&mut self, number: usize) -> &mut Scheduler {
        if number == 0 { &mut self.scheduler } else { &mut self.peers[number - 1] }
    }

    fn all_schedulers(&self) -> impl Iterator<Item = &Scheduler> {
        std::iter::once(&self.scheduler).chain(&self.peers)
    }

    /// As the admin.
    pub fn api_of(&self, number: usize) -> Api {
        Api::new(&self.all_schedulers().nth(number).expect("a member").url).with_token(&self.token)
    }

    pub fn zookeeper(&mut self) -> &mut ZooKeeper {
        self.zookeeper.as_mut().expect("it is a cluster")
    }

    /// The number of the scheduler that an item of `/schedulers` is about.
    pub fn number_of(&self, listed: &Value) -> usize {
        self.all_schedulers().position(|scheduler| listed["url"] == scheduler.url).expect("it is one of ours")
    }

    /// Waits until these are all the schedulers, each is ready and they agree on one leader. Returns its number.
    #[track_caller]
    pub fn await_leader(&self, members: &[usize]) -> usize {
        let mut leaders = Vec::new();
        let leader_of = |number: &usize| {
            let listed = self
                .api_of(*number)
                .try_send("GET", "/schedulers", "")
                .ok()
                .filter(|reply| reply.status == 200)?
                .json();
            let listed = listed["items"].as_array()?;
            let is_whole = listed.len() == members.len() && listed.iter().all(|one| one["ready"] == true);
            match listed.iter().filter(|one| one["leader"] == true).collect::<Vec<_>>()[..] {
                [leader] if is_whole => Some(self.number_of(leader)),
                _ => None,
            }
        };
        eventually(&format!("the schedulers {members:?} have one leader"), || {
            leaders = members.iter().map(leader_of).collect();
            leaders
                .iter()
                .all(|leader| leader.is_some_and(|number| members.contains(&number)) && *leader == leaders[0])
        });
        leaders[0].expect("just found")
    }

    /// Waits until every host is online and registered in ZooKeeper.
    #[track_caller]
    pub fn await_registered(&self) {
        eventually("every host is online and registered", || {
            let hosts = self.api.get("/hosts?limit=1000").json();
            hosts["items"].as_array().is_some_and(|hosts| {
                hosts.iter().all(|host| host["online"] == true && host["registered"] == true)
            })
        });
    }
}
