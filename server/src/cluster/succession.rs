//! Who leads next. ZooKeeper gives the order; the database shows whether the leader is alive.

use drover_store::cluster::{Member, Roll};

pub struct View<'a> {
    pub own_id: &'a str,
    pub roll: &'a Roll,
    /// The candidates in ZooKeeper, from the first. Empty while it is down.
    pub line: &'a [String],
    pub timeout_ms: u64,
    /// Whether the database has answered for a whole timeout. If not, silence may be its fault.
    pub has_watched: bool,
    /// Whether this scheduler has had no link to the leader for a whole timeout.
    pub is_cut_off: bool,
}

impl View<'_> {
    fn alive(&self) -> impl Iterator<Item = &Member> {
        self.roll.members.iter().filter(|member| member.silent_ms < self.timeout_ms)
    }

    fn place_in_line(&self, id: &str) -> Option<usize> {
        self.line.iter().position(|candidate| candidate == id)
    }

    fn is_vacant(&self) -> bool {
        let holder = self.roll.members.iter().find(|member| Some(&member.id) == self.roll.holder.as_ref());
        holder.is_none_or(|holder| {
            let is_dropped =
                self.place_in_line(&holder.id).is_none() && self.place_in_line(self.own_id).is_some();
            self.has_watched && (holder.silent_ms >= self.timeout_ms || is_dropped && self.is_cut_off)
        })
    }

    /// For one that does not lead: how many others get a turn before it. `None` while there is a leader.
    pub fn turns_to_wait(&self) -> Option<usize> {
        if self.roll.holder.as_deref() == Some(self.own_id) {
            return Some(0);
        }
        let mut heirs: Vec<&Member> =
            self.alive().filter(|member| Some(&member.id) != self.roll.holder.as_ref()).collect();
        heirs.sort_by_key(|heir| {
            (
                heir.is_draining,
                heir.status.is_unfit,
                self.place_in_line(&heir.id).unwrap_or(usize::MAX),
                &heir.id,
            )
        });
        heirs.iter().position(|heir| heir.id == self.own_id).filter(|_| self.is_vacant())
    }

    /// For the leader: whether most schedulers cannot reach it, and so neither can their agents.
    pub fn is_isolated(&self) -> bool {
        2 * self.alive().filter(|member| member.status.is_cut_off).count() > self.alive().count()
    }

    /// The last in use stays in use, whatever it was told.
    pub fn is_draining(&self) -> bool {
        self.alive().any(|member| member.id == self.own_id && member.is_draining)
            && self.alive().any(|member| !member.is_draining)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a`, `b` and `c` are members; those in `silent` have not been heard from, and those in `draining` drain.
    fn turns(
        holder: &str,
        line: &str,
        silent: &str,
        draining: &str,
        has_watched: bool,
        is_cut_off: bool,
    ) -> String {
        let member = |id: &str| Member {
            id: id.into(),
            is_draining: draining.contains(id),
            silent_ms: if silent.contains(id) { 3000 } else { 10 },
            ..Member::default()
        };
        let roll = Roll {
            holder: (!holder.is_empty()).then(|| holder.into()),
            members: ["a", "b", "c"].map(member).into(),
            ..Roll::default()
        };
        let line: Vec<String> = line.chars().map(Into::into).collect();
        let of = |own_id| {
            View { own_id, roll: &roll, line: &line, timeout_ms: 3000, has_watched, is_cut_off }
                .turns_to_wait()
        };
        ["b", "c"].map(|id| of(id).map_or("-".into(), |turns| turns.to_string())).concat()
    }

    #[test]
    fn the_next_in_line_follows_a_leader_that_is_gone_and_no_other() {
        assert_eq!(turns("a", "acb", "", "", true, true), "--", "it is alive and registered");
        assert_eq!(turns("a", "acb", "a", "", true, false), "10", "it is silent");
        assert_eq!(turns("a", "acb", "a", "", false, true), "--", "the database has just come back");
        assert_eq!(turns("a", "cb", "", "", true, false), "--", "it has lost only ZooKeeper");
        assert_eq!(turns("a", "cb", "", "", true, true), "10", "it has lost ZooKeeper and its peers");
        assert_eq!(turns("a", "", "", "", true, true), "--", "ZooKeeper is down");
        assert_eq!(turns("a", "", "a", "", true, true), "01", "ZooKeeper is down and it is silent");
        assert_eq!(turns("a", "acb", "ac", "", true, true), "0-", "the next is silent too");
        assert_eq!(turns("", "acb", "", "ac", false, false), "02", "it has resigned, and two drain");
    }
}
