//! The crons that this host fires by itself. The set is kept in a file, and how far each has got in the journal.

use std::collections::BTreeMap;
use std::io;

use drover_model::Timestamp;
use drover_model::schedule::Schedule;
use drover_model::timetable::{CORRECTION_MS, Cursor, Timetable, Verdict};
use drover_schema::{Assignment, Attachment, Blob, CronSet, Ending, Instruct, KeptCrons, Slot};
use drover_startup::wall_ms;

use super::execution::not_run;
use super::journal::Journal;
use super::kept;

const FILE: &str = "crons";

/// For a host that the scheduler has turned away for good.
pub fn forget() {
    let _ = std::fs::remove_file(FILE);
}

#[derive(Clone)]
struct Held {
    assignment: Assignment,
    timetable: Timetable,
    cursor: Cursor,
    due_at: Option<Timestamp>,
    owes_boot_run: bool,
}

impl Held {
    fn new(assignment: Assignment, cursor: Cursor) -> io::Result<Self> {
        let timetable = Timetable {
            schedule: Schedule::new(&assignment.rule, Some(&assignment.zone)).map_err(io::Error::other)?,
            overlap: assignment.overlap.parse().map_err(io::Error::other)?,
            lateness_ms: assignment.lateness_ms,
            catches_up: assignment.catch_up,
            delay_ms: assignment.delay_ms,
        };
        Ok(Self { assignment, timetable, cursor, due_at: Some(Timestamp(0)), owes_boot_run: false })
    }

    /// The time as far as this cron goes: it stops where the scheduler has taken over.
    fn capped(&self, now: Timestamp) -> Timestamp {
        self.assignment
            .until_ms
            .map_or(now, |until_ms| now.min(Timestamp(until_ms + self.timetable.delay_ms)))
    }

    /// The host makes up the job's id, and the scheduler takes it over.
    fn instruct(&self, scheduled_at: Timestamp) -> Instruct {
        let Assignment { cron_id, version, ticket, work, .. } = self.assignment.clone();
        let slot =
            Slot { cron_id, version, scheduled_ms: scheduled_at.0, ticket: Some(ticket), ..Slot::default() };
        let job_id = uuid::Uuid::now_v7().to_string();
        Instruct { id: Some(format!("{job_id}.0")), job_id: Some(job_id), slot: Some(slot), ..work }
    }

    /// Records the slots that do not run, and returns the one that does.
    fn enact(&self, verdicts: Vec<(Timestamp, Verdict)>, journal: &mut Journal) -> Option<Instruct> {
        let mut to_run = None;
        for (slot, verdict) in verdicts {
            let (instruct, ending) = (
                self.instruct(slot),
                if verdict == Verdict::Skipped { Ending::SKIPPED } else { Ending::MISSED },
            );
            match verdict.note() {
                Some(why) => journal.finish(not_run(&instruct, ending, why)),
                None => to_run = Some(instruct),
            }
        }
        to_run
    }
}

pub struct Crons {
    held: BTreeMap<String, Held>,
    place: String,
    boot_id: String,
    /// When they were last looked at.
    wall_clock: Timestamp,
    /// The earliest that any is due.
    pub due_at: Option<Timestamp>,
}

impl Crons {
    /// Also returns how the agent last attached, since the scheduler may be out of reach.
    pub fn load(journal: &mut Journal, place: String, boot_id: String) -> (Self, Attachment) {
        let mut crons = Self {
            held: BTreeMap::new(),
            place,
            boot_id,
            wall_clock: Timestamp(0),
            due_at: Some(Timestamp(0)),
        };
        let attachment = crons.restore(journal).unwrap_or_else(|error| {
            tracing::warn!("this host fires no crons until the scheduler sends them again: {error:#}");
            crons.held.clear();
            Attachment::default()
        });
        (crons, attachment)
    }

    fn restore(&mut self, journal: &mut Journal) -> anyhow::Result<Attachment> {
        let Some(kept) = kept::load::<KeptCrons>(FILE)? else { return Ok(Attachment::default()) };
        anyhow::ensure!(kept.place == self.place, "this data folder is a copy");
        for assignment in kept.crons {
            // A journal that has lost its place must not lead to a second run.
            let slots = journal.handled(&assignment.cron_id).unwrap_or(wall_ms() + 1..=wall_ms());
            journal.set_handled(&assignment.cron_id, slots.clone())?;
            let mut held =
                Held::new(assignment, Cursor { handled: Timestamp(*slots.end()), ..Cursor::default() })?;
            held.owes_boot_run = held.timetable.schedule.is_at_boot()
                && held.assignment.until_ms.is_none()
                && kept.boot_id != self.boot_id;
            self.held.insert(held.assignment.cron_id.clone(), held);
        }
        if kept.boot_id != self.boot_id {
            self.save(&self.held, &kept.attachment)?;
        }
        Ok(kept.attachment)
    }

    fn save(&self, held: &BTreeMap<String, Held>, attachment: &Attachment) -> io::Result<()> {
        let kept = KeptCrons {
            crons: held.values().map(|held| held.assignment.clone()).collect(),
            attachment: attachment.clone(),
            place: self.place.clone(),
            boot_id: self.boot_id.clone(),
        };
        kept::save(FILE, &kept)
    }

    pub fn packages(&self) -> Vec<Blob> {
        self.held.values().filter_map(|held| held.assignment.work.module_package.clone()).collect()
    }

    /// Takes up a new set. A cron that stays goes on from the slot that it had reached.
    pub fn assign(&mut self, set: CronSet, attachment: &Attachment, journal: &mut Journal) -> io::Result<()> {
        if self.held.is_empty() && set.crons.is_empty() {
            return Ok(());
        }
        let (now, mut fresh) = (Timestamp(wall_ms()), BTreeMap::new());
        let leaving = self.held.values().filter_map(|old| {
            let until_ms = *set.handed_over.get(&old.assignment.cron_id)?;
            let owes_slots =
                old.timetable.schedule.after(old.cursor.handled).is_some_and(|slot| slot.0 <= until_ms);
            owes_slots.then(|| Assignment { until_ms: Some(until_ms), ..old.assignment.clone() })
        });
        for assignment in leaving.chain(set.crons) {
            // Reading a rule and finding its next slot is most of the work, and most of a set is unchanged.
            let held = match self.held.get(&assignment.cron_id).filter(|old| old.assignment == assignment) {
                Some(same) => same.clone(),
                None => Held::new(assignment, Cursor::default())?,
            };
            fresh.insert(held.assignment.cron_id.clone(), held);
        }
        let timing = |of: &Held| (of.assignment.rule.clone(), of.assignment.zone.clone());
        let mut firsts = BTreeMap::new();
        for (id, mut old) in std::mem::take(&mut self.held) {
            let until_ms = set.handed_over.get(&id).or(old.assignment.until_ms.as_ref()).copied();
            if fresh.get(&id).is_none_or(|new| timing(new) != timing(&old)) {
                let verdicts =
                    old.timetable.close(&mut old.cursor, now.min(Timestamp(until_ms.unwrap_or(i64::MAX))));
                old.enact(verdicts, journal);
            }
            if let Some(new) = fresh.get_mut(&id) {
                (new.cursor, new.owes_boot_run) =
                    (old.cursor, old.owes_boot_run && new.timetable.schedule.is_at_boot());
                // It has gone on firing, even if the scheduler thought otherwise for a while.
                firsts.extend(
                    journal
                        .handled(&id)
                        .filter(|_| old.assignment.until_ms.is_none())
                        .map(|slots| (id, *slots.start())),
                );
            }
        }
        let mut stored = Ok(());
        for (id, Held { assignment, cursor, .. }) in &mut fresh {
            let handled_before = journal.handled(id).map_or(0, |slots| *slots.end());
            cursor.handled = cursor
                .handled
                .max(Timestamp(assignment.after_ms.max(assignment.reported_ms).max(handled_before)));
            let first =
                firsts.get(id).map_or(assignment.after_ms + 1, |first| (assignment.after_ms + 1).min(*first));
            stored = stored.and(journal.set_handled(id, first..=cursor.handled.0));
        }
        (self.held, self.due_at) = (fresh, Some(now));
        // Even on a full disk, what has been withdrawn must not come back.
        stored
            .and_then(|()| journal.sync())
            .and_then(|()| self.save(&self.held, attachment))
            .inspect_err(|_| forget())
    }

    /// A run of this cron has ended, so a slot that waited may go.
    pub fn note_end(&mut self, cron_id: &str) {
        if let Some(held) = self.held.get_mut(cron_id).filter(|held| held.cursor.is_backlogged) {
            (held.due_at, self.due_at) = (Some(Timestamp(0)), Some(Timestamp(0)));
        }
    }

    /// Up to `room` runs that are due. Each must be journalled at once, which is what uses up its slot.
    pub fn fire(
        &mut self,
        room: usize,
        is_busy: impl Fn(&str) -> bool,
        journal: &mut Journal,
    ) -> Vec<Instruct> {
        let (now, mut runs) = (Timestamp(wall_ms()), Vec::new());
        if std::mem::replace(&mut self.wall_clock, now).0 > now.0 + CORRECTION_MS {
            self.held.values_mut().for_each(|held| held.due_at = Some(now));
            self.due_at = Some(now);
        }
        if self.due_at.is_none_or(|at| at > now) {
            return runs;
        }
        for (id, held) in self.held.iter_mut().filter(|(_, held)| held.due_at.is_some_and(|at| at <= now)) {
            if runs.len() == room {
                break;
            }
            if held.cursor.follow_correction(now.max(Timestamp(held.assignment.after_ms))) {
                tracing::warn!("the clock has been put back by hours, and the cron {id} follows it");
                let _ = journal.set_handled(id, held.assignment.after_ms + 1..=held.cursor.handled.0);
            }
            let capped = held.capped(now);
            let verdicts = match std::mem::take(&mut held.owes_boot_run) {
                true => vec![(now, Verdict::Run)],
                false => held.timetable.take(&mut held.cursor, capped, is_busy(id)),
            };
            runs.extend(held.enact(verdicts, journal));
            held.due_at = held.timetable.next_due(held.cursor, capped).filter(|at| held.capped(*at) == *at);
        }
        self.due_at = self.held.values().filter_map(|held| held.due_at).min();
        runs
    }
}
