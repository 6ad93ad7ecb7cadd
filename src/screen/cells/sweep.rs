//! Sequences that go over many rows, a few rows at a time. Three bytes can rewrite a million cells.

use std::ops::Range;

use alacritty_terminal::index::Line;
use alacritty_terminal::term::cell::Cell;
use alacritty_terminal::vte::ansi::Handler;

use super::Cells;
use crate::screen::paint::Row;

/// The cells that are swept in one step.
const STEP_CELLS: usize = 8 << 10;

/// What a sweep does to each row, and after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Erase,
    /// The alternate screen begins blank, whatever the background is now.
    Enter,
    /// The alignment test, which fills the screen with `E`.
    Fill,
    /// As in tmux, what was on the screen goes into the history.
    Clear,
    Reset,
    /// These blank the rows that are about to be pushed out, which leaves alacritty only rows to swap.
    ScrollUp(usize),
    ScrollDown(usize),
    InsertLines(usize),
    DeleteLines(usize),
}

#[derive(Debug)]
pub struct Sweep {
    kind: Kind,
    rows: Range<usize>,
    /// The blank rows that a clear has passed. They go into the history only if text follows.
    blanks: usize,
}

impl Cells {
    /// Whether a sequence is half done. Nothing but [`Self::sweep`] may be called until it is not.
    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_some()
    }

    pub(super) fn begin_sweep(&mut self, kind: Kind, rows: Range<usize>) {
        self.sweep = Some(Sweep { kind, rows, blanks: 0 });
        self.sweep();
    }

    /// Takes one step.
    pub fn sweep(&mut self) {
        let Some(Sweep { kind, mut rows, mut blanks }) = self.sweep.take() else { return };
        let (mut cells, pen) = (0, if kind == Kind::Enter { Cell::default() } else { self.cursor().template.clone() });
        while cells < STEP_CELLS
            && let Some(row) = rows.next()
        {
            match kind {
                Kind::Clear | Kind::Reset if row < self.extent => blanks = self.keep(row, blanks),
                Kind::ScrollUp(_) => self.retire(row),
                _ => {}
            }
            let line = &mut self.term.grid_mut()[Line::from(row)];
            // A row that is blank already costs next to nothing.
            let is_blank = row >= self.extent
                && !matches!(kind, Kind::Fill | Kind::ScrollUp(_))
                && line.last().is_some_and(|last| last.bg == pen.bg);
            cells += if is_blank { 8 } else { line.len() };
            match kind {
                Kind::Fill => line[..].fill(Cell { c: 'E', ..Cell::default() }),
                _ => line.reset(&pen),
            }
        }
        match rows.is_empty() {
            true => self.end_sweep(kind),
            false => self.sweep = Some(Sweep { kind, rows, blanks }),
        }
    }

    /// Puts a row that has text into the history, after the blank ones above it. Gives the blank ones that are left.
    fn keep(&mut self, row: usize, blanks: usize) -> usize {
        if !self.has_history() || Row::of(self.grid(), row).cells.is_empty() {
            return blanks + 1;
        }
        (0..blanks).for_each(|_| self.history.push(&Row::of_cells(&[])));
        self.retire(row);
        0
    }

    fn end_sweep(&mut self, kind: Kind) {
        match kind {
            Kind::Erase | Kind::Fill => {}
            Kind::Enter | Kind::Clear | Kind::Reset => {
                if !self.alternate {
                    self.history.end_line();
                    self.history.recallable = 0;
                }
                self.extent = 0;
            }
            Kind::ScrollUp(count) => self.term.scroll_up(count),
            Kind::ScrollDown(count) => self.term.scroll_down(count),
            Kind::InsertLines(count) => self.term.insert_blank_lines(count),
            Kind::DeleteLines(count) => self.term.delete_lines(count),
        }
        match kind {
            Kind::Reset => self.term.reset_state(),
            Kind::Fill | Kind::ScrollDown(_) | Kind::InsertLines(_) => self.extent = self.rows(),
            _ => {}
        }
    }
}
