//! The crons that this host fires by itself. The set is kept in a file, and how far each has got in the journal.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use drover_model::Timestamp;
use drover_model::schedule::Schedule;
use drover_model::timetable::{Cursor, Timetable, Verdict};
use drover_schema::{
    Assignment, Attachment, CronSet, Ending, Instruct, KeptCrons, Slot, Wire, decode, encode,
};
use drover_startup::{files, wall_ms};

use super::execution::not_run;
use super::journal::Journal;

const FILE: &str = "crons";

/// For a host that the scheduler has turned away for good.
pub fn forget() {
    let _ = std::fs::remove_file(FILE);
}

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
    /// The earliest that any is due.
    pub due_at: Option<Timestamp>,
}

impl Crons {
    /// Also returns how the agent last attached, since the scheduler may be out of reach.
    pub fn load(journal: &mut Journal, place: String, boot_id: String) -> (Self, Attachment) {
        let mut crons = Self { held: BTreeMap::new(), place, boot_id, due_at: Some(Timestamp(0)) };
        let attachment = crons.restore(journal).unwrap_or_else(|error| {
            tracing::warn!("this host fires no crons until the scheduler sends them again: {error:#}");
            crons.held.clear();
            Attachment::default()
        });
        (crons, attachment)
    }

    fn restore(&mut self, journal: &mut Journal) -> anyhow::Result<Attachment> {
        let Some(bytes) = files::read_if_present(Path::new(FILE))? else { return Ok(Attachment::default()) };
        let (crc, body) = bytes.split_first_chunk().unwrap_or((&[1; 4], &[]));
        anyhow::ensure!(*crc == crc32fast::hash(body).to_be_bytes(), "their file is damaged");
        let kept = decode(body, KeptCrons::read)?;
        anyhow::ensure!(kept.place == self.place, "this data folder is a copy");
        for assignment in kept.crons {
            // A journal that has lost its place must not lead to a second run.
            let slots = journal.handled(&assignment.cron_id).unwrap_or(wall_ms() + 1..=wall_ms());
            journal.set_handled(&assignment.cron_id, slots.clone())?;
            let mut held =
                Held::new(assignment, Cursor { handled: Timestamp(*slots.end()), ..Cursor::default() })?;
            held.owes_boot_run = held.timetable.schedule.is_at_boot() && kept.boot_id != self.boot_id;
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
        let mut body = Vec::new();
        encode(&mut body, |output| kept.write(output));
        files::write_private(Path::new(FILE), &[&crc32fast::hash(&body).to_be_bytes()[..], &body].concat())
    }

    /// Takes up a new set. A cron that stays goes on from the slot that it had reached.
    pub fn assign(&mut self, set: CronSet, attachment: &Attachment, journal: &mut Journal) -> io::Result<()> {
        if self.held.is_empty() && set.crons.is_empty() {
            return Ok(());
        }
        let (now, mut fresh, mut closed) = (Timestamp(wall_ms()), BTreeMap::new(), Vec::new());
        let leaving = self.held.values().filter_map(|old| {
            Some(Assignment {
                until_ms: Some(*set.handed_over.get(&old.assignment.cron_id)?),
                ..old.assignment.clone()
            })
        });
        for assignment in leaving.chain(set.crons) {
            let (id, old) = (assignment.cron_id.clone(), self.held.get(&assignment.cron_id));
            let mut cursor = old.map(|old| old.cursor).unwrap_or_default();
            let timing = |of: &Assignment| (of.rule.clone(), of.zone.clone());
            if let Some(old) = old.filter(|old| timing(&old.assignment) != timing(&assignment)) {
                closed.push((id.clone(), old.timetable.close(&mut cursor, old.capped(now))));
            }
            let handled_before = journal.handled(&id).map_or(0, |slots| *slots.end());
            cursor.handled = cursor
                .handled
                .max(Timestamp(assignment.after_ms.max(assignment.reported_ms).max(handled_before)));
            let owes_boot_run = old.is_some_and(|old| old.owes_boot_run);
            fresh.insert(id, Held { owes_boot_run, ..Held::new(assignment, cursor)? });
        }
        for (id, verdicts) in closed {
            self.held[&id].enact(verdicts, journal);
        }
        for (id, held) in &fresh {
            journal.set_handled(id, held.assignment.after_ms + 1..=held.cursor.handled.0)?;
        }
        journal.sync().and_then(|()| self.save(&fresh, attachment))?;
        (self.held, self.due_at) = (fresh, Some(now));
        Ok(())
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
        if self.due_at.is_none_or(|at| at > now) {
            return runs;
        }
        for (id, held) in self.held.iter_mut().filter(|(_, held)| held.due_at.is_some_and(|at| at <= now)) {
            if runs.len() == room {
                break;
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
