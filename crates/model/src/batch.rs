//! How a job spreads over its hosts: growing batches and a limit on failures.

use std::str::FromStr;

use crate::jobs::{Counts, ExecutionState};
use crate::names::shorten;
use crate::{Error, Result};

const MAX_SIZES: usize = 100;

/// A number of hosts, or a share of the job's.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Amount {
    Hosts(u32),
    Percent(u32),
}

impl FromStr for Amount {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.trim().strip_suffix('%') {
            Some(percent) => {
                percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Self::Percent).ok_or(())
            }
            None => text.trim().parse().map(Self::Hosts).map_err(drop),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rollout {
    /// Where each batch ends, in the job's order of hosts. The last is the total.
    ends: Vec<u32>,
    max_failures: Option<u32>,
}

/// What a job should do next.
#[derive(Debug, PartialEq)]
pub enum Step {
    Wait,
    /// Give the hosts up to this position their turn.
    Release(u32),
    /// A host is newly lost, and a person must decide whether to go on.
    Pause,
    /// Too many have failed: skip all that has not been sent.
    Stop,
}

impl Rollout {
    pub fn new(batch: Option<&str>, max_failures: Option<&str>, total: u32) -> Result<Self> {
        let bad = |field: &str, text: &str, form: &str| {
            Error::invalid(format!("`{field}` must be {form}, not `{}`", shorten(text, 80)))
        };
        let text = batch.unwrap_or("100%");
        let size = |text: &str| match text.parse() {
            Ok(Amount::Hosts(hosts @ 1..)) => Some(hosts),
            Ok(Amount::Percent(percent @ 1..)) => Some((total * percent).div_ceil(100)),
            _ => None,
        };
        let sizes: Option<Vec<u32>> = text.split(',').map(size).collect();
        let sizes = sizes.filter(|sizes| sizes.len() <= MAX_SIZES);
        let sizes = sizes.ok_or_else(|| bad("batch", text, "sizes above zero, such as 1,10%,50%"))?;
        let (mut ends, mut end) = (Vec::new(), 0u32);
        while end < total {
            end = end.saturating_add(sizes[ends.len().min(sizes.len() - 1)]).min(total);
            ends.push(end);
        }
        let max_failures = match max_failures.map(|text| (text, text.parse())) {
            None => batch.map(|_| 0),
            Some((_, Ok(Amount::Hosts(hosts)))) => Some(hosts),
            Some((_, Ok(Amount::Percent(percent)))) => Some(total * percent / 100),
            Some((text, Err(()))) => {
                return Err(bad("max_failures", text, "a number or a percentage, such as 2 or 10%"));
            }
        };
        Ok(Self { ends, max_failures })
    }

    pub fn sizes(&self) -> Vec<u32> {
        let starts = std::iter::once(&0).chain(&self.ends);
        self.ends.iter().zip(starts).map(|(end, start)| end - start).collect()
    }

    pub fn is_over_limit(&self, counts: &Counts) -> bool {
        self.max_failures.is_some_and(|limit| counts.ended() - counts.of(ExecutionState::Succeeded) > limit)
    }

    /// `released` hosts have had their turn, and a person has resumed the job past `accepted_lost` lost ones.
    pub fn next(&self, counts: &Counts, released: u32, accepted_lost: u32) -> Step {
        let ended = counts.ended();
        let lost = counts.of(ExecutionState::Lost);
        let failed = ended - lost - counts.of(ExecutionState::Succeeded);
        // A lost host counts towards the limit, but it may well have succeeded, so alone it stops nothing.
        if failed > 0 && self.is_over_limit(counts) {
            return Step::Stop;
        }
        match self.ends.get(self.ends.partition_point(|end| *end <= released)) {
            Some(_) if lost > accepted_lost => Step::Pause,
            Some(end) if ended >= released => Step::Release(*end),
            _ => Step::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::ExecutionState::*;

    #[test]
    fn batches_grow_and_the_last_size_repeats() {
        let sizes = |batch, total| Rollout::new(batch, None, total).unwrap().sizes();
        assert_eq!(sizes(Some("1, 10%,50%"), 100), [1, 10, 50, 39]);
        assert_eq!(sizes(Some("1%"), 3), [1, 1, 1]);
        assert_eq!(sizes(Some("1,4294967295"), 3), [1, 2]);
        assert_eq!(sizes(None, 7), [7]);
        for bad in ["", "0", "0%", "1,,2", "101%", "-1", "1.5"] {
            assert!(Rollout::new(Some(bad), None, 5).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_lost_host_pauses_until_a_person_accepts_it() {
        let rollout = Rollout::new(Some("1"), None, 3).unwrap();
        let counts: Counts = [Lost, Pending, Pending].into_iter().collect();
        assert_eq!(
            (rollout.next(&counts, 1, 0), rollout.next(&counts, 1, 1)),
            (Step::Pause, Step::Release(2))
        );
    }

    #[test]
    fn a_batch_starts_only_after_the_one_before_and_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let (total, limit) = (random.u32(1..30), random.usize(..4));
            let batch = format!("{},{}%", random.u32(1..4), random.u32(1..60));
            let rollout = Rollout::new(Some(&batch), Some(&limit.to_string()), total).unwrap();
            let (mut states, mut released) = (vec![Pending; total as usize], 0);
            loop {
                let failures = states.iter().filter(|state| **state == Failed).count();
                let open = states[..released].iter().position(|state| *state == Pending);
                match (rollout.next(&states.iter().copied().collect(), released as u32, 0), open) {
                    (Step::Release(end), None) if failures <= limit && end as usize > released => {
                        released = end as usize
                    }
                    (Step::Wait, Some(open)) => {
                        states[open] = if random.u8(..6) == 0 { Failed } else { Succeeded }
                    }
                    (Step::Wait, None) if released == states.len() => break,
                    (Step::Stop, _) if failures > limit => break,
                    other => panic!("{other:?} for {states:?} under {rollout:?}"),
                }
            }
        }
    }
}
