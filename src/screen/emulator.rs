//! A terminal in memory: what it draws, what it answers, and what it passes on to viewers.

use alacritty_terminal::grid::Grid;
use alacritty_terminal::term::cell::Cell;

use super::cells::Cells;
use super::history::History;
use super::modes::Modes;
use super::paint::{self, Form, Row};
use super::scan::Scanner;
use super::steps::pause;
use super::{forward, query, redraw, reflow};
use crate::api::TtySize;

/// The most bytes in a step. Each can scroll a whole screen.
const STEP_BYTES: usize = 64;

/// What comes of some output.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Fed {
    /// For viewers: whole characters and sequences, without the questions.
    pub shown: Vec<u8>,
    /// For the program: the answers.
    pub answers: Vec<u8>,
}

pub struct Emulator {
    scanner: Scanner,
    pub(super) cells: Cells,
    modes: Modes,
}

/// The size that is emulated for one that is asked for. A wide character needs two columns, and a wrap two rows.
pub fn emulated(size: TtySize) -> TtySize {
    TtySize { rows: size.rows.clamp(2, TtySize::MAX), cols: size.cols.clamp(2, TtySize::MAX) }
}

impl Emulator {
    /// `scrollback` is in lines.
    pub fn new(size: TtySize, scrollback: u32) -> Self {
        Self::with(size, History::new(scrollback))
    }

    pub(super) fn with(size: TtySize, history: History) -> Self {
        Self { scanner: Scanner::default(), cells: Cells::new(emulated(size), history), modes: Modes::default() }
    }

    /// Takes a little text or one sequence from the beginning of `bytes`, and says how many bytes that was.
    /// A sequence that needs more steps keeps its last byte untaken until they are done.
    pub fn step(&mut self, bytes: &[u8], fed: &mut Fed) -> usize {
        if self.is_mid_sequence() {
            self.cells.sweep();
            return usize::from(!self.is_mid_sequence());
        }
        let most = &bytes[..bytes.len().min(STEP_BYTES)];
        let length = self.scanner.scan_one(most, |piece, raw| match query::answer(piece, &self.cells, &self.modes) {
            Some(answer) => fed.answers.extend(answer.into_bytes()),
            None => {
                #[cfg(test)]
                assert_ne!(raw, super::tests::POISON);
                self.modes.observe(piece);
                self.cells.draw(piece, raw);
                forward::to_viewers(piece, raw, &mut fed.shown);
            }
        });
        length - usize::from(self.is_mid_sequence())
    }

    /// Whether a sequence is half drawn, so that only [`Self::step`] may be called.
    pub fn is_mid_sequence(&self) -> bool {
        self.cells.is_sweeping()
    }

    pub fn feed(&mut self, mut bytes: &[u8]) -> Fed {
        let mut fed = Fed::default();
        while !bytes.is_empty() {
            bytes = &bytes[self.step(bytes, &mut fed)..];
        }
        fed
    }

    /// Takes output again. Its answers are discarded, since the program got them when it asked.
    pub async fn replay(&mut self, mut bytes: &[u8]) {
        let mut fed = Fed::default();
        while !bytes.is_empty() {
            bytes = &bytes[self.step(bytes, &mut fed)..];
            fed.shown.clear();
            fed.answers.clear();
            pause().await;
        }
    }

    /// The bytes at the end of the output that have had no effect yet.
    pub fn held(&self) -> usize {
        self.scanner.held()
    }

    /// Forgets those bytes, because what follows them is missing.
    pub fn skip(&mut self) {
        self.scanner = Scanner::default();
    }

    pub fn size(&self) -> TtySize {
        TtySize { rows: self.cells.rows() as u16, cols: self.cells.columns() as u16 }
    }

    pub async fn resize(&mut self, size: TtySize) {
        if emulated(size) != self.size() {
            self.cells = reflow::resized(&self.cells, emulated(size)).await;
        }
    }

    /// The screen that is shown.
    pub fn grid(&self) -> &Grid<Cell> {
        self.cells.grid()
    }

    pub fn bracketed_paste(&self) -> bool {
        self.modes.bracketed_paste()
    }

    /// What makes a terminal of this size, in any state, the same as this one. It first scrolls up to `history` rows
    /// into that terminal's scrollback.
    pub async fn redraw(&self, history: usize) -> String {
        redraw::redraw(&self.cells, &self.modes, history).await
    }

    /// Up to `history` rows of scrollback and then the screen's, without the blank ones at the end.
    /// `formatted` keeps colours, styles and links.
    pub async fn capture(&self, formatted: bool, history: usize) -> String {
        let (form, mut out) = (if formatted { Form::Styled } else { Form::Plain }, String::new());
        let end_row = |out: &mut String| {
            out.truncate(out.trim_end_matches(' ').len());
            out.push('\n');
        };
        for row in self.cells.history.last(history) {
            paint::convert(&mut out, row.drawn, form);
            end_row(&mut out);
            pause().await;
        }
        for row in 0..self.cells.rows() {
            Row::of(self.grid(), row).paint(&mut out, form);
            end_row(&mut out);
            pause().await;
        }
        out.truncate(out.trim_end_matches('\n').len());
        if out.is_empty() { out } else { out + "\n" }
    }
}
