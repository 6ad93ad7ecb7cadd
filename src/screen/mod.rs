//! The screen of a run that has a terminal.
//!
//! It is a function of the run's log, so any process can rebuild it. The file `screen` beside the
//! log is a short cut, which also outlasts rotation: a little-endian `u64` offset, the rows and
//! columns as `u16`s, and the sequences that draw the screen as it was at that offset.

pub mod attach;
mod emulator;
mod modes;
mod query;
mod scan;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs, io};

pub use emulator::{Emulator, Fed};
pub use modes::Restorer;

use crate::api::{Stream, TtySize};
use crate::backoff::unless_fault;
use crate::lifecycle::Mono;
use crate::linux::clock;
use crate::logs::{self, Chunk, Reader};

const CHECKPOINT: &str = "screen";
/// A checkpoint is written after this much output, which bounds what a rebuild replays.
const UNSAVED_MAX: usize = 1 << 20;
/// It is also written after this much, if the last is [`SAVE_AGE`] old, to stay ahead of a small log cap.
const UNSAVED_MIN: usize = 4 << 10;
const SAVE_AGE: Duration = Duration::from_secs(1);

/// An [`Emulator`] that another process can take up.
pub struct Screen {
    emulator: Emulator,
    dir: PathBuf,
    unsaved: usize,
    saved_at: Option<Mono>,
    /// Whether it shows what was logged before it was opened. Until then it must not replace the checkpoint.
    rebuilt: bool,
}

impl Screen {
    /// The screen as the log in `dir` leaves it. `size` counts only if none is stored there.
    pub fn open(dir: PathBuf, size: TtySize) -> Self {
        let mut screen = Self { emulator: Emulator::new(size), dir, unsaved: 0, saved_at: None, rebuilt: false };
        let _ = screen.rebuild();
        screen
    }

    /// Reads the screen from the log, unless that is done, and says whether it did.
    /// After an error, which is a fault that may pass, it should be called again.
    pub fn rebuild(&mut self) -> io::Result<bool> {
        if self.rebuilt {
            return Ok(false);
        }
        let (emulator, offset) = load(&self.dir)?.unwrap_or_else(|| (Emulator::new(self.size()), 0));
        let later = logged_since(&self.dir, offset)?;
        (self.emulator, self.rebuilt) = (emulator, true);
        if !later.is_empty() {
            // If this output is what ended the last keeper, the next one starts after it.
            self.save();
            replay(&mut self.emulator, &later);
            self.save();
        }
        Ok(true)
    }

    /// Takes output that was just added to the log.
    pub fn feed(&mut self, bytes: &[u8]) -> Fed {
        let fed = self.emulator.feed(bytes);
        self.unsaved += bytes.len();
        let due = |saved_at| self.unsaved >= UNSAVED_MIN && clock::mono().since(saved_at) >= SAVE_AGE;
        if self.unsaved >= UNSAVED_MAX || self.saved_at.is_none_or(due) {
            self.save();
        }
        fed
    }

    pub fn size(&self) -> TtySize {
        self.emulator.size()
    }

    pub fn resize(&mut self, size: TtySize) {
        if self.emulator.resize(size) {
            self.save();
        }
    }

    pub fn redraw(&self) -> Vec<u8> {
        self.emulator.redraw().into_bytes()
    }

    pub fn capture(&self, formatted: bool) -> String {
        self.emulator.capture(formatted)
    }

    /// What a terminal sends when `text` is pasted into it. One character is typed instead, so that it can answer a menu.
    pub fn paste(&self, text: &[u8]) -> Vec<u8> {
        let lines = text.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
        let mut typed = lines.collect::<Vec<_>>().join(&b'\r');
        if typed.len() < 2 || !self.emulator.bracketed_paste() {
            return typed;
        }
        // With an ESC, the text could end the paste and go on as keys.
        typed.retain(|&byte| byte != 0x1b);
        [b"\x1b[200~", typed.as_slice(), b"\x1b[201~"].concat()
    }

    fn log(&self) -> Reader {
        Reader::new(self.dir.clone(), Stream::Stdout)
    }

    fn save(&mut self) {
        (self.unsaved, self.saved_at) = (0, Some(clock::mono()));
        // On a full disk the older checkpoint stays, and a rebuild replays more.
        if self.rebuilt {
            let _ = self.write_checkpoint();
        }
    }

    fn write_checkpoint(&self) -> io::Result<()> {
        let (offset, size) = (self.log().end()?.saturating_sub(self.emulator.held() as u64), self.size());
        let parts = [&offset.to_le_bytes()[..], &size.rows.to_le_bytes(), &size.cols.to_le_bytes(), &self.redraw()];
        let draft = self.dir.join(CHECKPOINT).with_extension("new");
        logs::create_dir(&self.dir)?;
        fs::write(&draft, parts.concat())?;
        fs::rename(draft, self.dir.join(CHECKPOINT))
    }
}

impl fmt::Debug for Screen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Screen").field("dir", &self.dir).field("size", &self.size()).finish_non_exhaustive()
    }
}

/// The last screen of a run that no keeper holds. Nothing is written.
pub fn last_screen(dir: &Path) -> Emulator {
    let (mut emulator, offset) = load(dir).ok().flatten().unwrap_or_else(|| (Emulator::new(TtySize::default()), 0));
    replay(&mut emulator, &logged_since(dir, offset).unwrap_or_default());
    emulator
}

/// The checkpoint's screen, and the offset of the first byte that is not in it.
fn load(dir: &Path) -> io::Result<Option<(Emulator, u64)>> {
    Ok(unless_fault(fs::read(dir.join(CHECKPOINT)))?.and_then(|stored| decode(&stored)))
}

fn decode(stored: &[u8]) -> Option<(Emulator, u64)> {
    let (offset, rest) = stored.split_first_chunk()?;
    let (rows, rest) = rest.split_first_chunk()?;
    let (cols, drawing) = rest.split_first_chunk()?;
    let mut emulator = Emulator::new(TtySize { rows: u16::from_le_bytes(*rows), cols: u16::from_le_bytes(*cols) });
    emulator.feed(drawing);
    Some((emulator, u64::from_le_bytes(*offset)))
}

/// The output from the offset `from` on, or the end of it if there is much.
fn logged_since(dir: &Path, from: u64) -> io::Result<Vec<Chunk>> {
    let (mut log, mut chunks) = (Reader::new(dir.into(), Stream::Stdout), Vec::new());
    let mut offset = from.max(unless_fault(log.end())?.unwrap_or(0).saturating_sub(2 * UNSAVED_MAX as u64));
    while let Some(chunk) = unless_fault(log.read(offset))?.flatten() {
        offset = chunk.offset + chunk.bytes.len() as u64;
        chunks.push(chunk);
    }
    Ok(chunks)
}

/// The terminal's answers are discarded, since the program got them when it asked.
fn replay(emulator: &mut Emulator, chunks: &[Chunk]) {
    for chunk in chunks {
        emulator.feed(&chunk.bytes);
    }
}
