//! The host's record of what it has started, and of results that the scheduler has yet to commit.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use drover_schema::{Ending, Instruct, Reinstruct};
use drover_startup::{Reserve, files, wall_ms};
use file_id::{FileId, get_file_id};

use super::records::Record;

/// The file grows by written zeros, so that most syncs have no metadata to flush.
const GROWTH_BYTES: u64 = 64 << 10;
/// So that a host with a full disk can still run the command that clears it.
const RESERVE_BYTES: u64 = 8 << 20;
const COMPACT_AT_BYTES: u64 = 1 << 20;
/// Compacting passes all that is held through memory.
const MAX_COMPACTED_BYTES: u64 = 32 << 20;
/// The scheduler never resends what it has committed; remembering some ids is a second guard.
const REMEMBERED_IDS: usize = 1024;
/// The ids of all that is held travel in one message.
const MAX_HELD: usize = 50_000;
const MAX_HELD_BYTES: u64 = 1 << 30;
/// About the least that an entry takes.
const ENTRY_BYTES: u64 = 128;

enum Entry {
    Admitted(Box<Instruct>),
    Finished {
        offset: u64,
        length: u64,
    },
    /// The disk had no room for it.
    Unsaved(Box<Record>),
}

impl Entry {
    fn bytes(&self) -> u64 {
        if let Self::Finished { length, .. } = self { *length } else { ENTRY_BYTES }
    }
}

pub struct Journal {
    path: PathBuf,
    /// `None` only while it is being replaced, which Windows refuses of an open file.
    file: Option<File>,
    reserve: Reserve,
    id: String,
    end: u64,
    capacity: u64,
    admitted: i64,
    is_synced: bool,
    held: HashMap<String, Entry>,
    /// What `held` takes in the file.
    held_bytes: u64,
    released: VecDeque<String>,
    /// Ids of the results that have come since `take_finished`.
    finished: Vec<String>,
    /// By cron: the times whose slots this host has dealt with by itself.
    handled: HashMap<String, RangeInclusive<i64>>,
}

impl Journal {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = files::private().read(true).write(true).create(true).truncate(false).open(path)?;
        let (capacity, held, released) = (file.metadata()?.len(), HashMap::new(), VecDeque::new());
        let mut journal = Self {
            path: path.into(),
            file: Some(file),
            reserve: Reserve::open(files::folder_of(path), RESERVE_BYTES)?,
            id: String::new(),
            end: 0,
            capacity,
            admitted: 0,
            is_synced: true,
            held,
            held_bytes: 0,
            released,
            finished: Vec::new(),
            handled: HashMap::new(),
        };
        let is_whole = journal.replay()?;
        if !is_whole {
            // They may have got further than it now says.
            journal.handled.clear();
            tracing::warn!(
                "the journal is damaged; commands that it no longer knows will be reported lost, not run again"
            );
        }
        if !is_whole || journal.id.is_empty() {
            journal.id = uuid::Uuid::new_v4().simple().to_string();
            journal.rewrite()?;
        }
        Ok(journal)
    }

    /// Right after opening: what had started and not ended when the keeper that watched it went.
    pub fn orphans(&self) -> Vec<Instruct> {
        let admitted = self
            .held
            .values()
            .filter_map(|entry| if let Entry::Admitted(instruct) = entry { Some(instruct) } else { None });
        admitted.map(|instruct| (**instruct).clone()).collect()
    }

    fn file(&self) -> &File {
        self.file.as_ref().expect("it is open")
    }

    fn at(&self, offset: u64) -> io::Result<&File> {
        self.file().seek(SeekFrom::Start(offset)).map(|_| self.file())
    }

    /// Returns whether nothing but zeros follows the last good record.
    fn replay(&mut self) -> io::Result<bool> {
        let mut input = BufReader::new(self.at(0)?.try_clone()?);
        while let Some((record, length)) = Record::read(&mut input) {
            self.apply(record, length);
        }
        input.seek(SeekFrom::Start(self.end))?;
        loop {
            let zeros = match input.fill_buf()? {
                [] => return Ok(true),
                bytes if bytes.iter().any(|byte| *byte != 0) => return Ok(false),
                bytes => bytes.len(),
            };
            input.consume(zeros);
        }
    }

    /// Takes account of a record that stands at the end of the file.
    fn apply(&mut self, record: Record, length: u64) {
        match record {
            Record::Header { journal_id, admitted } => (self.id, self.admitted) = (journal_id, admitted),
            Record::Admitted(instruct) => {
                self.admitted += 1;
                self.note_slot(&instruct);
                self.hold(instruct.execution_id().into(), Entry::Admitted(instruct));
            }
            Record::Handled { cron_id, slots } => _ = self.handled.insert(cron_id, slots),
            Record::Finished { result, .. } => {
                result.ins.iter().for_each(|instruct| self.note_slot(instruct));
                self.hold(result.execution_id().into(), Entry::Finished { offset: self.end, length });
            }
            Record::Released(id) => self.forget(id),
        }
        self.end += length;
    }

    fn note_slot(&mut self, instruct: &Instruct) {
        if let Some(slot) = instruct.own_slot()
            && let Some(slots) = self.handled.get_mut(&slot.cron_id)
        {
            *slots = *slots.start()..=slot.scheduled_ms.max(*slots.end());
        }
    }

    pub fn handled(&self, cron_id: &str) -> Option<RangeInclusive<i64>> {
        self.handled.get(cron_id).cloned()
    }

    pub fn set_handled(&mut self, cron_id: &str, slots: RangeInclusive<i64>) -> io::Result<()> {
        if self.handled.get(cron_id) == Some(&slots) {
            return Ok(());
        }
        self.append(Record::Handled { cron_id: cron_id.into(), slots })
    }

    /// Whether so many results await the scheduler that the host should start nothing more by itself.
    pub fn is_full(&self) -> bool {
        self.held.len() >= MAX_HELD || (self.end > MAX_HELD_BYTES && !self.held.is_empty())
    }

    fn hold(&mut self, id: String, entry: Entry) {
        self.held_bytes += entry.bytes();
        self.held_bytes -= self.held.insert(id, entry).as_ref().map_or(0, Entry::bytes);
    }

    fn forget(&mut self, id: String) {
        self.held_bytes -= self.held.remove(&id).as_ref().map_or(0, Entry::bytes);
        self.released.drain(..(self.released.len() + 1).saturating_sub(REMEMBERED_IDS));
        self.released.push_back(id);
    }

    /// Returns the record's size. Room is made first, so a full disk leaves no half record behind.
    fn write(&mut self, record: &Record) -> io::Result<u64> {
        let mut bytes = Vec::new();
        record.append_to(&mut bytes);
        let needed = self.end + bytes.len() as u64;
        if needed > self.capacity {
            let capacity = needed.next_multiple_of(GROWTH_BYTES);
            self.reserve.set_aside_all_but(capacity - self.capacity + GROWTH_BYTES);
            self.at(self.capacity)?.write_all(&vec![0; (capacity - self.capacity) as usize])?;
            self.capacity = capacity;
        }
        self.is_synced = false;
        self.at(self.end)?.write_all(&bytes)?;
        Ok(bytes.len() as u64)
    }

    fn append(&mut self, record: Record) -> io::Result<()> {
        let length = self.write(&record)?;
        self.apply(record, length);
        Ok(())
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if !self.is_synced {
            self.file().sync_data()?;
            self.is_synced = true;
        }
        Ok(())
    }

    /// How many results of this size the disk has room for.
    pub fn room_for(&self, output_bytes: u64) -> usize {
        (self.reserve.room() / (output_bytes + GROWTH_BYTES)).try_into().unwrap_or(usize::MAX)
    }

    /// The command may start once this and `sync` have succeeded. Its parameters are not stored.
    pub fn admit(&mut self, instruct: &Instruct) -> io::Result<()> {
        self.append(Record::Admitted(
            Instruct { timeout_ms: instruct.timeout_ms, ..instruct.without_parameters() }.into(),
        ))
    }

    pub fn finish(&mut self, result: Reinstruct) {
        let id = result.execution_id().to_owned();
        self.finished.push(id.clone());
        let record = Record::Finished { wall_ms: wall_ms(), result: result.into() };
        match self.write(&record) {
            Ok(length) => self.apply(record, length),
            Err(error) => {
                tracing::warn!("cannot write the journal ({error}); holding the result of {id} in memory");
                self.hold(id, Entry::Unsaved(record.into()));
            }
        }
    }

    pub fn take_finished(&mut self) -> Vec<String> {
        std::mem::take(&mut self.finished)
    }

    /// The result of a finished execution, with its age.
    pub fn result(&self, id: &str) -> Option<Reinstruct> {
        let (ended_ms, result) = match self.held.get(id)? {
            Entry::Admitted(_) => return None,
            Entry::Unsaved(record) => record.as_result()?,
            Entry::Finished { offset, length } => {
                let record =
                    self.bytes(*offset, *length).ok().and_then(|bytes| Record::read(&mut &bytes[..]));
                record
                    .and_then(|(record, _)| record.as_result())
                    .unwrap_or_else(|| (wall_ms(), unreadable(id)))
            }
        };
        Some(Reinstruct {
            age_ms: Some((wall_ms() - ended_ms).max(0)),
            journal_seq: Some(self.admitted),
            ..result
        })
    }

    fn bytes(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.at(offset)?.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Needs no sync: if the record is lost, the result is only delivered again.
    pub fn release(&mut self, id: &str) {
        if self.append(Record::Released(id.into())).is_err() {
            self.forget(id.into());
        }
        if self.end > COMPACT_AT_BYTES + self.handled.len() as u64 * ENTRY_BYTES + 4 * self.held_bytes
            && self.held_bytes < MAX_COMPACTED_BYTES
            // Or the attempt would give the reserve away, and fail.
            && self.reserve.room() > 2 * self.held_bytes + GROWTH_BYTES
            && let Err(error) = self.rewrite()
        {
            tracing::warn!("cannot compact the journal: {error}");
        }
    }

    /// Replaces the file with one that has only what still matters.
    fn rewrite(&mut self) -> io::Result<()> {
        let mut bytes = Vec::new();
        let running = self.held.values().filter(|entry| matches!(entry, Entry::Admitted(_))).count();
        Record::Header { journal_id: self.id.clone(), admitted: self.admitted - running as i64 }
            .append_to(&mut bytes);
        self.released.iter().for_each(|id| Record::Released(id.clone()).append_to(&mut bytes));
        for (cron_id, slots) in self.handled.clone() {
            Record::Handled { cron_id, slots }.append_to(&mut bytes);
        }
        for (id, entry) in &self.held {
            match (entry, self.result(id)) {
                (Entry::Admitted(instruct), _) => Record::Admitted(instruct.clone()).append_to(&mut bytes),
                (_, result) => {
                    let result = result.expect("the entry is finished");
                    let wall_ms = wall_ms() - result.age_ms.unwrap_or_default();
                    Record::Finished { wall_ms, result: result.into() }.append_to(&mut bytes);
                }
            }
        }
        self.reserve.set_aside_all_but(bytes.len() as u64 + GROWTH_BYTES);
        let before = get_file_id(&self.path)?;
        self.file = None;
        let written = files::write_private(&self.path, &bytes);
        self.file = Some(
            File::options().read(true).write(true).open(&self.path).expect("the journal can be reopened"),
        );
        // Even a failed write may have swapped the file.
        if written.is_ok() || get_file_id(&self.path).expect("it is open") != before {
            (self.end, self.capacity, self.held_bytes) = (0, bytes.len() as u64, 0);
            self.held.clear();
            self.released.clear();
            self.replay().expect("the journal can be reread");
        }
        written
    }

    /// Changes when the journal is replaced, damaged, or copied to another folder.
    pub fn identity(&self) -> io::Result<String> {
        let (device, number) = match get_file_id(files::folder_of(&self.path))? {
            FileId::Inode { device_id, inode_number } => (device_id, inode_number.into()),
            FileId::LowRes { volume_serial_number, file_index } => {
                (volume_serial_number.into(), file_index.into())
            }
            FileId::HighRes { volume_serial_number, file_id } => (volume_serial_number, file_id),
        };
        Ok(format!("{}/{device}/{number}", self.id))
    }

    pub fn admitted(&self) -> i64 {
        self.admitted
    }

    pub fn held(&self) -> impl ExactSizeIterator<Item = &String> {
        self.held.keys()
    }

    pub fn knows(&self, id: &str) -> bool {
        self.held.contains_key(id) || self.released.iter().any(|released| released == id)
    }

    pub fn has_unsaved(&self) -> bool {
        self.held.values().any(|entry| matches!(entry, Entry::Unsaved(_)))
    }
}

impl Record {
    fn as_result(&self) -> Option<(i64, Reinstruct)> {
        if let Self::Finished { wall_ms, result } = self {
            Some((*wall_ms, (**result).clone()))
        } else {
            None
        }
    }
}

fn unreadable(id: &str) -> Reinstruct {
    let lost = Reinstruct::answering(&Instruct { id: Some(id.into()), ..Default::default() }, Ending::LOST);
    Reinstruct { error: Some("the result could not be read back from the host's disk".into()), ..lost }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instruct(id: &str) -> Instruct {
        Instruct { id: Some(id.into()), ..Default::default() }
    }

    fn run(journal: &mut Journal, id: &str, memo_bytes: usize) {
        journal.admit(&instruct(id)).unwrap();
        journal.finish(Reinstruct {
            memo: Some("x".repeat(memo_bytes)),
            ..Reinstruct::answering(&instruct(id), Ending::EXITED)
        });
    }

    #[test]
    fn reopening_keeps_results_and_names_what_was_running() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        let mut journal = Journal::open(&path).unwrap();
        run(&mut journal, "kept", 3);
        journal.admit(&instruct("running")).unwrap();
        for id in 0..40 {
            run(&mut journal, &id.to_string(), 100_000);
            journal.release(&id.to_string());
        }
        assert!(path.metadata().unwrap().len() < 2 * COMPACT_AT_BYTES);

        let reopened = Journal::open(&path).unwrap();
        assert_eq!((reopened.identity().unwrap(), reopened.admitted()), (journal.identity().unwrap(), 42));
        assert_eq!(reopened.result("kept").unwrap().memo.unwrap(), "xxx");
        assert_eq!(reopened.orphans().iter().map(Instruct::execution_id).collect::<Vec<_>>(), ["running"]);
        assert!(reopened.knows("0") && reopened.held().len() == 2);
    }

    #[test]
    fn a_large_result_that_is_held_does_not_stop_compaction() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(&folder.path().join("journal")).unwrap();
        run(&mut journal, "kept", 600_000);
        for id in 0..100 {
            run(&mut journal, &id.to_string(), 100_000);
            journal.release(&id.to_string());
            assert!(journal.end < 4 * COMPACT_AT_BYTES);
        }
        assert_eq!(journal.result("kept").unwrap().memo.unwrap().len(), 600_000);
    }

    #[test]
    fn a_journal_that_forgets_a_command_always_shows_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        let mut journal = Journal::open(&path).unwrap();
        run(&mut journal, "first", 3);
        journal.admit(&instruct("second")).unwrap();
        let (identity, whole) = (journal.identity().unwrap(), journal.bytes(0, journal.end).unwrap());
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x55;
            for damaged in [&flipped[..], &whole[..at]] {
                std::fs::write(&path, damaged).unwrap();
                let reopened = Journal::open(&path).unwrap();
                assert!(reopened.identity().unwrap() != identity || reopened.admitted() < 2, "at byte {at}");
            }
        }
    }

    #[test]
    fn a_spoilt_journal_always_opens_and_takes_more() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(8));
        let path = folder.path().join("journal");
        let mut journal = Journal::open(&path).unwrap();
        ["a", "b", "c"].iter().for_each(|id| run(&mut journal, id, 20));
        journal.release("b");
        journal.set_handled("cron", 1..=2).unwrap();
        let whole = journal.bytes(0, journal.end).unwrap();
        for _ in 0..300 {
            let mut spoilt = whole.clone();
            let [from, to] = [(); 2].map(|()| random.usize(..whole.len()));
            let piece: Vec<u8> = match random.u8(..3) {
                0 => whole[from..].iter().take(random.usize(..200)).copied().collect(),
                1 => vec![0; random.usize(..100)],
                _ => std::iter::repeat_with(|| random.u8(..)).take(20).collect(),
            };
            spoilt.splice(to..(to + random.usize(..100)).min(whole.len()), piece);
            std::fs::write(&path, &spoilt).unwrap();
            let mut opened = Journal::open(&path).unwrap();
            let shows_it = opened.identity().unwrap() != journal.identity().unwrap() || opened.admitted() < 3;
            assert!(
                shows_it || ["a", "b", "c"].iter().all(|id| opened.knows(id)),
                "{}",
                spoilt.escape_ascii()
            );
            run(&mut opened, "next", 3);
            assert_eq!(Journal::open(&path).unwrap().result("next").unwrap().memo.unwrap(), "xxx");
        }
    }
}
