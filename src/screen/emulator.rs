//! A terminal in memory: vt100 keeps the cells, and this file adds what that crate lacks.

use std::num::NonZeroU16;

use super::modes::Modes;
use super::query;
use super::scan::{Csi, Piece, Scanner};
use crate::api::TtySize;

/// What DEC's line-drawing set shows for `_` to `~`.
const LINE_DRAWING: &str = " ◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·";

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
    cells: vt100::Parser,
    modes: Modes,
}

/// A wide character needs two columns, and vt100 needs two rows to wrap in.
fn dimensions(size: TtySize) -> (NonZeroU16, NonZeroU16) {
    let within = |given: u16| NonZeroU16::new(given.clamp(2, TtySize::MAX)).unwrap_or(NonZeroU16::MIN);
    (within(size.rows), within(size.cols))
}

impl Emulator {
    pub fn new(size: TtySize) -> Self {
        let (rows, cols) = dimensions(size);
        Self { scanner: Scanner::default(), cells: vt100::Parser::new(rows, cols, 0), modes: Modes::default() }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Fed {
        let mut fed = Fed::default();
        self.scanner.scan(bytes, |piece, raw| match query::answer(piece, self.cells.screen(), &self.modes) {
            Some(answer) => fed.answers.extend(answer.into_bytes()),
            None => {
                self.modes.observe(piece);
                draw(&mut self.cells, &self.modes, piece, raw);
                fed.shown.extend_from_slice(raw);
            }
        });
        fed
    }

    /// The bytes at the end of the output that have had no effect yet.
    pub fn held(&self) -> usize {
        self.scanner.held()
    }

    pub fn size(&self) -> TtySize {
        let (rows, cols) = self.cells.screen().size();
        TtySize { rows: rows.get(), cols: cols.get() }
    }

    /// Says whether the size changed.
    pub fn resize(&mut self, size: TtySize) -> bool {
        let (rows, cols) = dimensions(size);
        if (rows, cols) == self.cells.screen().size() {
            return false;
        }
        if self.modes.end_region() {
            let cursor = self.cells.screen().cursor_position();
            self.cells.process(format!("\x1b[r{}", go_to(cursor)).as_bytes());
        }
        self.cells.set_size(rows, cols);
        true
    }

    pub fn screen(&self) -> &vt100::Screen {
        self.cells.screen()
    }

    pub fn bracketed_paste(&self) -> bool {
        self.modes.bracketed_paste()
    }

    /// What makes a terminal of this size, in any state, the same as this one.
    pub fn redraw(&self) -> String {
        let screen = self.cells.screen();
        let mut out = Modes::everything().reset() + &self.modes.restore_keyboard(false);
        if screen.alternate_screen() {
            // The main screen is drawn beneath, for when the program leaves the alternate one.
            out += &self.after(b"\x1b[?1049l").screen().contents_formatted();
            out += &format!("\x1b[?1049h\x1b[?25h{}", self.modes.restore_keyboard(true));
        } else {
            out += &format!("{}\x1b7", go_to(self.after(b"\x1b8").screen().cursor_position()));
        }
        out += &screen.contents_formatted();
        out += &self.modes.restore();
        match (self.modes.origin(), screen.cursor_position()) {
            (0, _) => out += &format!("\x1b[m{}", screen.cursor_state_formatted()),
            (origin, (row, col)) => out += &go_to((row.saturating_sub(origin), col)),
        }
        out + &screen.attributes_formatted()
    }

    /// A copy of the cells that has gone on by `sequence`, which shows state that vt100 keeps to itself.
    fn after(&self, sequence: &[u8]) -> vt100::Parser {
        let mut copy = vt100::Parser::new(NonZeroU16::MIN, NonZeroU16::MIN, 0);
        *copy.screen_mut() = self.cells.screen().clone();
        copy.process(sequence);
        copy
    }

    /// The screen's rows, without the blank ones at its end. `formatted` keeps colours and styles.
    pub fn capture(&self, formatted: bool) -> String {
        let screen = self.cells.screen();
        let mut out = String::new();
        if formatted {
            out = screen.contents_formatted_basic();
        } else {
            out.extend(screen.rows(0, self.size().cols).map(|row| format!("{}\n", row.trim_end())));
        }
        out.truncate(out.trim_end().len());
        match (out.is_empty(), formatted) {
            (true, _) => out,
            (false, true) => out + "\x1b[m\n",
            (false, false) => out + "\n",
        }
    }
}

fn go_to((row, col): (u16, u16)) -> String {
    format!("\x1b[{};{}H", row + 1, col + 1)
}

/// Gives vt100 a piece, or the equal of it among the sequences that it knows.
fn draw(cells: &mut vt100::Parser, modes: &Modes, piece: Piece<'_>, raw: &[u8]) {
    match piece {
        Piece::Text(text) if modes.line_drawing() => {
            let drawn = |plain| LINE_DRAWING.chars().nth((plain as usize).wrapping_sub('_' as usize)).unwrap_or(plain);
            cells.process(String::from_utf8_lossy(text).chars().map(drawn).collect::<String>().as_bytes());
        }
        Piece::Escape(b"D") => cells.process(b"\n"),
        Piece::Escape(b"E") => cells.process(b"\r\n"),
        Piece::Csi(csi) => draw_csi(cells, csi, raw),
        Piece::String { .. } => {}
        Piece::Text(_) | Piece::Escape(_) => cells.process(raw),
    }
}

fn draw_csi(cells: &mut vt100::Parser, csi: Csi<'_>, raw: &[u8]) {
    match (csi.private, csi.action) {
        (None, b"s") => cells.process(b"\x1b7"),
        (None, b"u") => cells.process(b"\x1b8"),
        (None, b"!p") => cells.process(b"\x1b7\x1b[r\x1b8\x1b[?25h\x1b[m"),
        (None, b"Z") => {
            let stop = cells.screen().cursor_position().1.div_ceil(8).saturating_sub(csi.number(0).max(1));
            cells.process(format!("\x1b[{}G", stop * 8 + 1).as_bytes());
        }
        // vt100 loops over these counts, so a few bytes could otherwise take up the keeper for long.
        (None, [action @ (b'@' | b'b' | b'L' | b'M' | b'S' | b'T')]) => {
            let (rows, cols) = cells.screen().size();
            let most = if b"@b".contains(action) { cols } else { rows };
            cells.process(format!("\x1b[{}{}", csi.number(0).min(most.get()), char::from(*action)).as_bytes());
        }
        (Some(b'?'), [action @ (b'h' | b'l')]) => {
            for mode in csi.numbers() {
                let known = match (mode, action) {
                    (1047, _) => format!("\x1b[?1049{}", char::from(*action)),
                    (1048, b'h') => "\x1b7".into(),
                    (1048, _) => "\x1b8".into(),
                    _ => format!("\x1b[?{mode}{}", char::from(*action)),
                };
                cells.process(known.as_bytes());
            }
        }
        _ => cells.process(raw),
    }
}
