//! What becomes of each of a cron's slots: run, skipped or missed. The scheduler and the agent both ask here.

use std::collections::VecDeque;

use crate::Timestamp;
use crate::crons::Overlap;
use crate::schedule::Schedule;

/// How many slots may wait their turn, and how many missed ones in a row get a record each.
pub const MAX_BACKLOG: usize = 100;

/// A clock that goes back further than this was wrong before, as Vixie cron has it, and a cron follows it back.
pub const CORRECTION_MS: i64 = 3 * 3600 * 1000;

#[derive(Clone, Debug)]
pub struct Timetable {
    pub schedule: Schedule,
    pub overlap: Overlap,
    pub lateness_ms: i64,
    pub catches_up: bool,
    /// How long after its slot a run starts.
    pub delay_ms: i64,
}

/// How far a cron has got. Only a correction of the clock takes it back.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cursor {
    /// Every slot up to here has had its verdict.
    pub handled: Timestamp,
    /// The slots that are due fell behind a run, so they do not count as late.
    pub is_backlogged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Run,
    Skipped,
    Missed,
    /// This slot and all others before the time given.
    MissedUntil(Timestamp),
}

impl Verdict {
    /// Why the slot did not run.
    pub fn note(self) -> Option<String> {
        match self {
            Self::Run => None,
            Self::Skipped => Some("the run before had not ended".into()),
            Self::Missed => Some("it could not start in time".into()),
            Self::MissedUntil(end) => {
                Some(format!("it could not start in time, nor could any other slot before {end}"))
            }
        }
    }
}

/// A delay within the splay that is always the same for one cron on one host. FNV-1a, then mixed.
pub fn splay_delay_ms(splay_s: u32, cron_id: &str, host_id: &str) -> i64 {
    let bytes = cron_id.bytes().chain(host_id.bytes());
    let hash = bytes
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    ((hash ^ hash >> 32) % (u64::from(splay_s) * 1000).max(1)) as i64
}

impl Cursor {
    /// Returns whether the clock has been corrected since it got this far.
    pub fn follow_correction(&mut self, now: Timestamp) -> bool {
        let is_corrected = self.handled.0 > now.0 + CORRECTION_MS;
        self.handled = if is_corrected { now } else { self.handled };
        is_corrected
    }
}

impl Timetable {
    fn horizon(&self, now: Timestamp) -> Timestamp {
        Timestamp(now.0 - self.delay_ms)
    }

    /// When a slot next comes due.
    pub fn next_due(&self, cursor: Cursor, now: Timestamp) -> Option<Timestamp> {
        let from = if cursor.is_backlogged { cursor.handled.max(self.horizon(now)) } else { cursor.handled };
        self.schedule.after(from).map(|slot| Timestamp(slot.0 + self.delay_ms))
    }

    /// The latest slots that are due, and a verdict on any before them. However long the gap, it takes few steps.
    fn due(&self, cursor: Cursor, horizon: Timestamp) -> (Option<(Timestamp, Verdict)>, VecDeque<Timestamp>) {
        let from = |start| self.schedule.firings(start).take_while(move |slot| *slot <= horizon);
        let mut slots: VecDeque<Timestamp> = from(cursor.handled).take(MAX_BACKLOG + 1).collect();
        if slots.len() <= MAX_BACKLOG {
            return (None, slots);
        }
        let (first, mut window_ms) = (slots[0], 1000);
        slots.clear();
        while slots.len() < MAX_BACKLOG {
            window_ms *= 2;
            slots = from(cursor.handled.max(Timestamp(horizon.0 - window_ms))).collect();
        }
        slots.drain(..slots.len() - MAX_BACKLOG);
        (Some((first, Verdict::MissedUntil(slots[0]))), slots)
    }

    /// Gives verdicts, in order, on the slots that are due. At most one is to run. `is_busy`: a run has not ended.
    pub fn take(&self, cursor: &mut Cursor, now: Timestamp, is_busy: bool) -> Vec<(Timestamp, Verdict)> {
        let (overflow, mut slots) = self.due(*cursor, self.horizon(now));
        let mut verdicts = Vec::from_iter(overflow);
        let must_wait = is_busy && self.overlap == Overlap::Queue;
        if must_wait || cursor.is_backlogged || (self.catches_up && slots.len() > 1) {
            let first = if is_busy { None } else { slots.pop_front() };
            verdicts.extend(first.map(|slot| (slot, Verdict::Run)));
        } else if let Some(latest) = slots.pop_back() {
            // Only the latest may run, so that a pause or a step of the clock causes no burst.
            verdicts.extend(slots.drain(..).map(|slot| (slot, Verdict::Missed)));
            let is_late = self.horizon(now).0 - latest.0 > self.lateness_ms && !self.catches_up;
            verdicts.push(match (is_late, is_busy && self.overlap == Overlap::Skip) {
                (true, _) => (latest, Verdict::Missed),
                (_, true) => (latest, Verdict::Skipped),
                _ => (latest, Verdict::Run),
            });
        }
        if let Some((slot, verdict)) = verdicts.last() {
            cursor.handled =
                if let Verdict::MissedUntil(end) = verdict { Timestamp(end.0 - 1) } else { *slot };
        }
        cursor.is_backlogged = !slots.is_empty();
        verdicts
    }

    /// Gives up the slots that still wait, for a run or for their delay, before this timetable is put away.
    pub fn close(&self, cursor: &mut Cursor, now: Timestamp) -> Vec<(Timestamp, Verdict)> {
        let (overflow, slots) = self.due(*cursor, now);
        *cursor = Cursor { handled: cursor.handled.max(now), is_backlogged: false };
        overflow.into_iter().chain(slots.into_iter().map(|slot| (slot, Verdict::Missed))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    fn timetable(rule: &str, overlap: Overlap, catches_up: bool) -> Timetable {
        Timetable {
            schedule: Schedule::new(rule, None).unwrap(),
            overlap,
            lateness_ms: 60_000,
            catches_up,
            delay_ms: 0,
        }
    }

    fn hours(hours: i64) -> Timestamp {
        Timestamp(hours * 3_600_000)
    }

    #[test]
    fn a_late_slot_runs_only_on_request() {
        for (catches_up, verdict) in [(false, Missed), (true, Run)] {
            let mut cursor = Cursor { handled: hours(1), ..Cursor::default() };
            let nightly = timetable("0 2 * * *", Overlap::Skip, catches_up);
            assert_eq!(nightly.take(&mut cursor, hours(9), false), [(hours(2), verdict)]);
            assert_eq!(nightly.next_due(cursor, hours(9)), Some(hours(26)));
        }
    }

    #[test]
    fn a_gap_of_years_is_one_record_and_the_latest_slots() {
        let now = hours(100_000);
        let verdicts =
            timetable("* * * * * *", Overlap::Allow, false).take(&mut Cursor::default(), now, false);
        assert_eq!(verdicts[0], (Timestamp(1000), MissedUntil(now.plus_seconds(-99))));
        assert_eq!((verdicts.len(), verdicts[99].1, verdicts[100]), (101, Missed, (now, Run)));
    }

    #[test]
    fn every_slot_gets_one_verdict_whatever_the_clock_does() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..60 {
            let (overlap, catches_up) = (Overlap::ALL[random.usize(..3)], random.bool());
            let table = Timetable {
                delay_ms: random.i64(0..20_000),
                ..timetable("*/7 * * * * *", overlap, catches_up)
            };
            let (mut cursor, mut now, mut verdicts) = (Cursor::default(), Timestamp(0), Vec::new());
            for _ in 0..40 {
                now.0 += [900, 3000, 7000, 7000, -30_000, 100_000, 900_000][random.usize(..7)];
                let is_busy = random.bool();
                let fresh = table.take(&mut cursor, now, is_busy);
                let runs = fresh.iter().filter(|(_, verdict)| *verdict == Run).count();
                assert!(runs <= usize::from(!is_busy || overlap == Overlap::Allow));
                assert!(fresh.iter().all(|(slot, _)| slot.0 + table.delay_ms <= now.0));
                assert!(table.next_due(cursor, now).unwrap() > now);
                verdicts.extend(fresh);
            }
            verdicts.extend(table.close(&mut cursor, now));
            let mut expected = table.schedule.after(Timestamp(0)).unwrap();
            for (slot, verdict) in verdicts {
                assert_eq!(slot, expected);
                expected =
                    if let MissedUntil(end) = verdict { end } else { table.schedule.after(slot).unwrap() };
            }
            assert!(expected > now);
        }
    }
}
