//! Scrollback. It is kept as styled text, which takes a small part of the memory that cells would.

use super::paint;

/// The lines that are kept when neither the launch nor `config.toml` says.
pub const SCROLLBACK: u32 = 10_000;
/// What each line adds to the bytes that may be kept, and the bounds of those.
const BYTES_PER_LINE: usize = 512;
const BYTES: (usize, usize) = (256 << 10, 8 << 20);

/// Ends a row that goes on in the next. No cell holds this, or a newline.
const WRAPPED: char = '\r';

/// The rows that have left the screen, oldest first.
#[derive(Debug, Default)]
pub struct History {
    /// From `start` on, each row and then a newline or [`WRAPPED`].
    text: String,
    start: usize,
    /// Lines are counted, and not rows, so that a narrow window pushes nothing out.
    lines: usize,
    most_lines: usize,
    most_bytes: usize,
    /// Every row that was ever added, dropped ones included.
    pub added: usize,
    /// How many of the newest may come back when the screen grows. Those that were cleared away may not.
    pub recallable: usize,
    rows: usize,
}

/// One row: text and the sequences that style it, which begin and end in the default style.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub drawn: &'a str,
    pub wraps: bool,
}

impl History {
    pub fn new(lines: u32) -> Self {
        let most_lines = lines as usize;
        Self { most_lines, most_bytes: (most_lines * BYTES_PER_LINE).clamp(BYTES.0, BYTES.1), ..Self::default() }
    }

    /// One for a reader who takes the rows as they come.
    pub fn unbounded() -> Self {
        Self { most_lines: usize::MAX, most_bytes: usize::MAX, ..Self::default() }
    }

    pub fn is_unbounded(&self) -> bool {
        self.most_lines == usize::MAX
    }

    /// An empty one with the same bounds.
    pub fn emptied(&self) -> Self {
        Self { most_lines: self.most_lines, most_bytes: self.most_bytes, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.rows
    }

    pub fn push(&mut self, row: &paint::Row<'_>) {
        // A row wraps only when something is printed after it.
        if row.cells.is_empty() {
            self.end_line();
        }
        row.paint(&mut self.text, paint::Form::Drawn);
        self.text.push(if row.wraps { WRAPPED } else { '\n' });
        self.lines += usize::from(!row.wraps);
        (self.rows, self.added) = (self.rows + 1, self.added + 1);
        while self.lines > self.most_lines || self.text.len() - self.start > self.most_bytes {
            let Some(oldest) = self.rows().next() else { break };
            let (length, wraps) = (oldest.drawn.len() + 1, oldest.wraps);
            (self.start, self.rows, self.lines) =
                (self.start + length, self.rows - 1, self.lines - usize::from(!wraps));
        }
        self.recallable = self.rows.min(self.recallable + 1);
        if self.start > self.text.len() / 4 {
            self.text.drain(..std::mem::take(&mut self.start));
        }
    }

    /// The row that went on from the newest was erased, so that line is over.
    pub fn end_line(&mut self) {
        if self.text[self.start..].ends_with(WRAPPED) {
            self.text.pop();
            self.text.push('\n');
            self.lines += 1;
        }
    }

    pub fn clear(&mut self) {
        *self = Self { added: self.added, ..self.emptied() };
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> {
        split(&self.text[self.start..])
    }

    /// The newest `count` rows, oldest first.
    pub fn last(&self, count: usize) -> impl Iterator<Item = Row<'_>> {
        self.rows().skip(self.rows.saturating_sub(count))
    }
}

fn split(text: &str) -> impl DoubleEndedIterator<Item = Row<'_>> {
    text.split_inclusive(['\n', WRAPPED]).map(|row| Row { drawn: &row[..row.len() - 1], wraps: row.ends_with(WRAPPED) })
}
