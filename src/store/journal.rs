//! The journal: changes of runs that are committed, and that the database does not have yet.
//!
//! One small write to blocks that exist already is much faster than a transaction, so an end goes here first. The next
//! transaction takes in all entries, and the file is then used from its start again.
//!
//! An entry begins at a multiple of [`BLOCK`], so that writing one cannot tear another:
//!
//! | Bytes | Hold |
//! |---|---|
//! | 8 | [`MAGIC`], which ends in the format's version |
//! | 4 | the length of the text, little-endian |
//! | 4 | the CRC-32 of the text, little-endian |
//! | the rest | the text: `{"records":[…],"events":[…]}`, each as the database stores it |

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Store, StoredEvent};
use crate::api::{Code, Event, Item, Result};
use crate::config::Durability;
use crate::crash::crash_point;
use crate::lifecycle::RunId;
use crate::rules::Record;

const MAGIC: &[u8; 8] = b"vigil-j1";
const HEADER: usize = 16;
const BLOCK: usize = 4096;
const FILE_BYTES: usize = 32 * BLOCK;

/// One commit. Its events are consecutive, and there is at least one.
#[derive(Debug, Default)]
pub struct Entry {
    pub records: Vec<Arc<Record>>,
    pub events: Vec<StoredEvent>,
    /// The items that its events close.
    pub items: Vec<Item>,
    /// The runs that it ends.
    ended: Vec<RunId>,
}

impl Entry {
    pub fn new(records: Vec<Arc<Record>>) -> Self {
        Self { records, ..Self::default() }
    }

    pub fn add(&mut self, event: Event) -> Result<()> {
        self.push(StoredEvent::of(&event)?, event);
        Ok(())
    }

    fn push(&mut self, stored: StoredEvent, Event { run, item, .. }: Event) {
        self.events.push(stored);
        self.ended.extend(run.filter(|run| item.is_none() && !run.state.is_live()).map(|run| run.id));
        self.items.extend(item);
    }

    fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(BLOCK);
        bytes.resize(HEADER, 0);
        bytes.extend(br#"{"records":"#);
        serde_json::to_writer(&mut bytes, &self.records.iter().map(|record| &**record).collect::<Vec<_>>())?;
        bytes.extend(br#","events":"#);
        for (index, event) in self.events.iter().enumerate() {
            bytes.push(if index == 0 { b'[' } else { b',' });
            bytes.extend(event.json.as_bytes());
        }
        bytes.extend(b"]}");
        let (header, text) = bytes.split_at_mut(HEADER);
        header[..8].copy_from_slice(MAGIC);
        header[8..12].copy_from_slice(&(text.len() as u32).to_le_bytes());
        header[12..].copy_from_slice(&crc32fast::hash(text).to_le_bytes());
        Ok(bytes)
    }

    /// The entry at the start of `bytes` and its length, if it is whole.
    fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        #[derive(Deserialize)]
        struct Text {
            records: Vec<Record>,
            events: Vec<Box<RawValue>>,
        }
        let (length, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (sum, rest) = rest.split_first_chunk()?;
        let text = rest.get(..u32::from_le_bytes(*length) as usize)?;
        (crc32fast::hash(text) == u32::from_le_bytes(*sum)).then_some(())?;
        let Text { records, events } = serde_json::from_slice(text).ok()?;
        let mut entry = Self::new(records.into_iter().map(Arc::new).collect());
        for json in events {
            let (event, json): (Event, _) = (serde_json::from_str(json.get()).ok()?, json.get().to_owned());
            entry.push(StoredEvent { seq: event.seq, epoch: event.epoch.clone(), time: event.time, json }, event);
        }
        Some((entry, HEADER + text.len()))
    }
}

/// The entries of a file that continue a history whose last event is `head`, of `epoch`, and where they end.
/// Any other entry is torn, or is in the database already, or belongs to another history, as after a restore.
fn continuation(file: &[u8], epoch: &str, mut head: u64) -> (Vec<Entry>, usize) {
    let (mut entries, mut end) = (Vec::new(), 0);
    while let Some((entry, length)) = file.get(end..).and_then(Entry::decode)
        && entry.events.first().is_some_and(|first| first.epoch == epoch && first.seq == head + 1)
    {
        (head, end) = (head + entry.events.len() as u64, end + length.next_multiple_of(BLOCK));
        entries.push(entry);
    }
    (entries, end)
}

#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    /// Open once the file has its full size.
    file: Option<File>,
    durability: Durability,
    entries: Vec<Entry>,
    /// Where the next entry goes, and how far the file may hold anything but zeros.
    end: usize,
    used: usize,
}

impl Journal {
    pub fn beside(database: &Path) -> PathBuf {
        database.with_extension("journal")
    }

    /// Reads the entries that `store`, the open `database`, lacks. It writes nothing.
    pub fn read(database: &Path, store: &Store, durability: Durability) -> Result<Self> {
        let path = Self::beside(database);
        let file = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            // Going on without it could take back an end that a client has heard of.
            read => read.map_err(|error| Code::Internal.error(format!("cannot read {}: {error}", path.display())))?,
        };
        let last = || Ok((store.last_epoch()?.unwrap_or_default(), store.event_range()?.1));
        let (epoch, head) = last().map_err(super::in_file(database))?;
        let (entries, end) = continuation(&file, &epoch, head);
        let used = file.iter().rposition(|byte| *byte != 0).map_or(0, |last| FILE_BYTES.min(last + 1));
        Ok(Self { path, file: None, durability, entries, end, used })
    }

    /// The most that the next entry may hold.
    pub fn room(&self) -> usize {
        self.file.as_ref().map_or(0, |_| FILE_BYTES.saturating_sub(self.end))
    }

    /// Commits `entry`. If that fails the file may hold it all the same, until the database has its first event.
    pub fn append(&mut self, entry: Entry) -> io::Result<&Entry> {
        let bytes = entry.encode()?;
        let file = self.file.as_ref().filter(|_| bytes.len() <= self.room()).ok_or(ErrorKind::FileTooLarge)?;
        self.used = self.used.max(self.end + bytes.len());
        crash_point!("daemon.journal.encoded");
        file.write_all_at(&bytes, self.end as u64)?;
        crash_point!("daemon.journal.written");
        if self.durability == Durability::Power {
            file.sync_data()?;
        }
        self.end += bytes.len().next_multiple_of(BLOCK);
        self.entries.push(entry);
        Ok(&self.entries[self.entries.len() - 1])
    }

    /// What the database lacks, oldest first.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn first_seq(&self) -> Option<u64> {
        Some(self.entries.first()?.events.first()?.seq)
    }

    pub fn record(&self, id: RunId) -> Option<&Record> {
        self.entries.iter().rev().flat_map(|entry| &entry.records).find(|record| record.id == id).map(|found| &**found)
    }

    pub fn has_end_of(&self, id: RunId) -> bool {
        self.entries.iter().any(|entry| entry.ended.contains(&id))
    }

    pub fn item(&self, id: &str) -> Option<&Item> {
        self.entries.iter().flat_map(|entry| &entry.items).find(|item| item.id == id)
    }

    /// Adds the entries to a transaction of `store`. Call [`Self::take_stored`] once that is committed.
    pub fn write_to(&self, store: &Store) -> Result<()> {
        self.entries.iter().try_for_each(|Entry { records, events, items, .. }| {
            records.iter().try_for_each(|record| store.update_run(record))?;
            items.iter().try_for_each(|item| store.update_item(item))?;
            events.iter().try_for_each(|event| store.insert_event(event))
        })
    }

    pub fn take_stored(&mut self) -> Vec<Entry> {
        self.end = 0;
        std::mem::take(&mut self.entries)
    }

    /// Whether the file that it writes to has lost its name.
    pub fn was_removed(&self) -> bool {
        self.file.is_some() && matches!(self.path.try_exists(), Ok(false))
    }

    /// Whether [`Self::tidy`] has something to do.
    pub fn is_untidy(&self) -> bool {
        self.file.is_none() || self.used > self.end
    }

    /// Makes the file if need be, and erases.
    pub fn tidy(&mut self) -> io::Result<()> {
        if self.file.is_none() {
            self.file = Some(self.allocate()?);
        }
        self.erase()
    }

    /// Erases the entries that the database has.
    pub fn erase(&mut self) -> io::Result<()> {
        if let Some(file) = &self.file {
            write_zeros(file, self.end..self.used)?;
            self.used = self.end;
        }
        Ok(())
    }

    /// The blocks are written once, so that a later sync has no metadata to wait for and a full disk refuses nothing.
    fn allocate(&self) -> io::Result<File> {
        let file = OpenOptions::new().create(true).truncate(false).write(true).mode(0o600).open(&self.path)?;
        write_zeros(&file, file.metadata()?.len() as usize..FILE_BYTES)?;
        if self.durability == Durability::Power {
            file.sync_data()?;
            self.path.parent().into_iter().try_for_each(|dir| File::open(dir)?.sync_all())?;
        }
        Ok(file)
    }
}

/// One block at a time. The kernel caches a longer write as one piece, all of which each later sync would write.
fn write_zeros(file: &File, range: std::ops::Range<usize>) -> io::Result<()> {
    range.step_by(BLOCK).try_for_each(|at| file.write_all_at(&[0; BLOCK], at as u64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::Time;

    /// A file with an entry for each of `firsts`, each of two events.
    fn file(epoch: &str, firsts: &[u64]) -> Vec<u8> {
        let mut file = Vec::new();
        for first in firsts {
            let mut entry = Entry::default();
            for seq in [*first, first + 1] {
                entry.add(Event::bare(seq, epoch, Time::from_micros(7), "run.exited".to_owned())).unwrap();
            }
            file.extend(entry.encode().unwrap());
            file.resize(file.len().next_multiple_of(BLOCK), 0);
        }
        file
    }

    fn seqs(file: &[u8], epoch: &str, head: u64) -> Vec<u64> {
        continuation(file, epoch, head).0.iter().flat_map(|entry| &entry.events).map(|event| event.seq).collect()
    }

    #[test]
    fn only_entries_that_continue_the_database_count() {
        assert_eq!(seqs(&file("a", &[11, 13]), "a", 10), [11, 12, 13, 14]);
        // The second is left over from before the file was used from its start again.
        assert_eq!(seqs(&file("a", &[11, 5]), "a", 10), [11, 12]);
        assert_eq!(seqs(&file("a", &[11, 14]), "a", 10), [11, 12]);
        for (epoch, head) in [("a", 9), ("a", 11), ("a", 14), ("b", 10)] {
            assert!(seqs(&file("a", &[11, 13]), epoch, head).is_empty(), "{epoch} {head}");
        }
    }

    #[test]
    fn an_entry_that_is_cut_or_has_any_bit_changed_ends_the_journal() {
        let whole = file("a", &[11, 13, 15]);
        for at in BLOCK..BLOCK + Entry::decode(&whole[BLOCK..]).unwrap().1 {
            assert_eq!(seqs(&whole[..at], "a", 10), [11, 12], "cut at {at}");
            for bit in 0..8 {
                let mut changed = whole.clone();
                changed[at] ^= 1 << bit;
                assert_eq!(seqs(&changed, "a", 10), [11, 12], "bit {bit} of byte {at}");
            }
        }
    }
}
