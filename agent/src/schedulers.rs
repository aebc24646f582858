//! Which scheduler to dial. Each host ranks them by a hash of its own, so a fleet spreads evenly, and the
//! loss of one moves only the hosts that were on it.

use ring::digest::{SHA256, digest};

pub struct Choice {
    host_name: String,
    /// Those that have accepted a connection and then failed this host, the latest last.
    suspects: Vec<String>,
}

impl Choice {
    pub fn new(host_name: &str) -> Self {
        Self { host_name: host_name.into(), suspects: Vec::new() }
    }

    pub fn suspect(&mut self, address: &str) {
        self.suspects.retain(|known| known != address);
        self.suspects.push(address.into());
    }

    pub fn forgive_all(&mut self) {
        self.suspects.clear();
    }

    fn rank(&self, address: &str) -> Vec<u8> {
        digest(&SHA256, format!("{} {address}", self.host_name).as_bytes()).as_ref().into()
    }

    pub fn favourite<'a>(&self, addresses: &'a [String]) -> Option<&'a String> {
        addresses.iter().min_by_key(|address| self.rank(address))
    }

    /// Every address once: those of an earlier list first, and the suspects last of all.
    pub fn order(&self, lists: &[&[String]]) -> Vec<String> {
        let mut order: Vec<String> = Vec::new();
        for list in lists {
            let start = order.len();
            for address in *list {
                if !order.contains(address) {
                    order.push(address.clone());
                }
            }
            order[start..].sort_by_cached_key(|address| self.rank(address));
        }
        order.sort_by_key(|address| self.suspects.iter().position(|suspect| suspect == address));
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_spread_evenly_and_only_those_of_a_lost_scheduler_move() {
        let all = ["a:1", "b:1", "c:1"].map(String::from);
        let choices: Vec<Choice> = (0..3000).map(|number| Choice::new(&format!("web-{number}"))).collect();
        for address in &all {
            let share = choices.iter().filter(|choice| choice.favourite(&all) == Some(address)).count();
            assert!((900..1100).contains(&share), "{share}");
        }
        let stays =
            |choice: &Choice| [Some(&all[2]), choice.favourite(&all[..2])].contains(&choice.favourite(&all));
        assert!(choices.iter().all(stays));
    }

    #[test]
    fn a_suspect_is_tried_last_and_nothing_twice() {
        let mut choice = Choice::new("web-1");
        let (known, joined) = (["a:1", "b:1"].map(String::from), ["b:1", "z:1"].map(String::from));
        let order = choice.order(&[&known, &joined]);
        assert_eq!((order.len(), Some(&order[0]), &*order[2]), (3, choice.favourite(&known), "z:1"));
        choice.suspect(&order[0]);
        assert_eq!(choice.order(&[&known, &joined]), [&*order[1], "z:1", &order[0]]);
        choice.suspect(&order[1]);
        assert_eq!(choice.order(&[&known, &joined]), ["z:1", &order[0], &order[1]]);
    }
}
