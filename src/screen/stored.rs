//! What is kept beside a terminal's log, from which any process can rebuild its screen.
//!
//! Both files are made of a *place*: a `u64` offset in the log and the rows and columns as `u16`s, little-endian.
//!
//! - `screen` is a place, and then the sequences that draw the history and the screen as they were there.
//!   It bounds what a rebuild replays, and outlasts the log's rotation.
//! - `sizes` has a place for the first size and for each resize. A terminal that was never resized has none.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::emulator::Emulator;
use super::steps::{self, pause};
use crate::api::{Stream, TtySize};
use crate::backoff::unless_fault;
use crate::disk::Disk;
use crate::logs::{self, Reader};

const CHECKPOINT: &str = "screen";
const SIZES: &str = "sizes";
const PLACE_BYTES: usize = 12;
/// The most output that a rebuild replays. Checkpoints are closer than this unless the disk refused them.
const REPLAY_MAX: u64 = 8 << 20;
/// How long [`last_screen`] replays before it skips to the log's last bytes, and how many those are.
const REPLAY_TIME: Duration = Duration::from_secs(5);
const LAST_BYTES: u64 = 512;
/// The bytes of a checkpoint that are read or written in one step.
const STEP_BYTES: usize = 64 << 10;

/// A terminal's size from an offset on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub offset: u64,
    pub size: TtySize,
}

impl Place {
    fn encode(self) -> Vec<u8> {
        [&self.offset.to_le_bytes()[..], &self.size.rows.to_le_bytes(), &self.size.cols.to_le_bytes()].concat()
    }

    fn decode(&[ref offset @ .., a, b, c, d]: &[u8; PLACE_BYTES]) -> Self {
        let size = TtySize { rows: u16::from_le_bytes([a, b]), cols: u16::from_le_bytes([c, d]) };
        Self { offset: u64::from_le_bytes(*offset), size }
    }

    fn of_checkpoint(dir: &Path) -> io::Result<(Self, File)> {
        let (mut file, mut bytes) = (File::open(dir.join(CHECKPOINT))?, [0; PLACE_BYTES]);
        file.read_exact(&mut bytes)?;
        Ok((Self::decode(&bytes), file))
    }
}

/// Notes that a terminal had the size `before` up to `place`.
pub fn add_size(dir: &Path, before: TtySize, place: Place) -> io::Result<()> {
    make_room(dir, PLACE_BYTES)?;
    let mut file = File::options().append(true).create(true).open(dir.join(SIZES))?;
    let first = (file.metadata()?.len() == 0).then_some(Place { offset: 0, size: before });
    file.write_all(&first.into_iter().chain([place]).flat_map(Place::encode).collect::<Vec<_>>())
}

/// Each size that a terminal has had, oldest first. `recorded` counts where nothing is stored.
pub fn sizes(dir: &Path, recorded: TtySize) -> io::Result<Vec<Place>> {
    let stored = unless_fault(fs::read(dir.join(SIZES)))?.unwrap_or_default();
    if stored.len() >= PLACE_BYTES {
        return Ok(stored.as_chunks().0.iter().map(Place::decode).collect());
    }
    let size = unless_fault(Place::of_checkpoint(dir))?.map_or(recorded, |(place, _)| place.size);
    Ok(vec![Place { offset: 0, size }])
}

/// Like logs, these files leave the last of the disk to records.
fn make_room(dir: &Path, bytes: usize) -> io::Result<()> {
    logs::create_dir(dir)?;
    (Disk::of(dir)?.room_for_logs() >= bytes as u64).then_some(()).ok_or_else(|| io::ErrorKind::StorageFull.into())
}

/// Writes the checkpoint of an emulator that has been given the output before `offset`.
pub async fn save(dir: &Path, emulator: &Emulator, offset: u64) -> io::Result<()> {
    let place = Place { offset: offset.saturating_sub(emulator.held() as u64), size: emulator.size() };
    let drawing = emulator.redraw(usize::MAX).await;
    make_room(dir, drawing.len())?;
    let (path, draft) = (dir.join(CHECKPOINT), dir.join(CHECKPOINT).with_extension("new"));
    fs::write(&draft, place.encode())?;
    for part in drawing.as_bytes().chunks(STEP_BYTES) {
        // No descriptor is held between steps, since the keeper keeps few for all runs' files.
        File::options().append(true).open(&draft)?.write_all(part)?;
        pause().await;
    }
    // ext4 flushes a file that is renamed over another, which would delay the daemon's commits.
    match renameat_with(CWD, &draft, CWD, &path, RenameFlags::EXCHANGE) {
        Ok(()) => fs::remove_file(draft),
        Err(_) => fs::rename(draft, path),
    }
}

/// The checkpoint's screen and its offset, or a blank one of `size`. An error is a fault that may pass.
async fn load(dir: &Path, size: TtySize, scrollback: u32) -> io::Result<(Emulator, u64)> {
    let Some((place, mut file)) = unless_fault(Place::of_checkpoint(dir))? else {
        return Ok((Emulator::new(size, scrollback), 0));
    };
    let mut drawing = Vec::new();
    unless_fault(file.read_to_end(&mut drawing))?;
    drop(file);
    let mut emulator = Emulator::new(place.size, scrollback);
    emulator.replay(&drawing).await;
    Ok((emulator, place.offset))
}

/// The output from `from` on, as far as it is kept in one piece and comes before `until`, and the offset after it.
fn read(dir: &Path, emulator: &mut Emulator, from: u64, until: u64) -> io::Result<Option<(Vec<u8>, u64)>> {
    let chunk = (from < until).then(|| unless_fault(Reader::new(dir.into(), Stream::Stdout).read(from)));
    let Some(mut chunk) = chunk.transpose()?.flatten().flatten().filter(|chunk| chunk.offset < until) else {
        return Ok(None);
    };
    if chunk.offset > from {
        emulator.skip();
    }
    chunk.bytes.truncate(chunk.bytes.len().min((until - chunk.offset) as usize));
    let end = chunk.offset + chunk.bytes.len() as u64;
    Ok(Some((chunk.bytes, end)))
}

/// The offset after the log's last byte.
pub fn log_end(dir: &Path) -> io::Result<u64> {
    Ok(unless_fault(Reader::new(dir.into(), Stream::Stdout).end())?.unwrap_or(0))
}

/// The screen as the output before `until` leaves it, and the offset of the checkpoint that it began with.
pub async fn rebuild(dir: &Path, size: TtySize, scrollback: u32, until: u64) -> io::Result<(Emulator, u64)> {
    let (mut emulator, saved) = load(dir, size, scrollback).await?;
    let mut offset = saved.max(until.saturating_sub(REPLAY_MAX));
    while let Some((bytes, end)) = read(dir, &mut emulator, offset, until)? {
        emulator.replay(&bytes).await;
        offset = end;
    }
    Ok((emulator, saved))
}

/// The last screen of a run that no keeper holds. Nothing is written.
pub fn last_screen(dir: &Path, size: TtySize, scrollback: u32) -> io::Result<Emulator> {
    let (began, end) = (Instant::now(), log_end(dir)?);
    let mut whole = std::pin::pin!(rebuild(dir, size, scrollback, end));
    while began.elapsed() < REPLAY_TIME {
        if let Some(rebuilt) = steps::step(whole.as_mut()) {
            return rebuilt.map(|(emulator, _)| emulator);
        }
    }
    let (mut emulator, saved) = steps::finish(load(dir, size, scrollback))?;
    if let Some((bytes, _)) = read(dir, &mut emulator, saved.max(end.saturating_sub(LAST_BYTES)), end)? {
        emulator.feed(&bytes);
    }
    Ok(emulator)
}
