//! The sequences that bring another terminal to this one's state. Viewers get them, and checkpoints store them.

use alacritty_terminal::grid::{Cursor, Dimensions, Grid};
use alacritty_terminal::term::TermMode;
use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::vte::ansi::{CharsetIndex, StandardCharset};

use super::cells::{Cells, TAB_WIDTH};
use super::modes::Modes;
use super::paint::{self, Form, Row};
use super::steps::pause;

/// Clears the screen in two parts. Many terminals would add it to their scrollback if it were cleared in one.
const ERASE: &str = "\x1b[2H\x1b[J\x1b[H\x1b[2K";

pub async fn redraw(cells: &Cells, modes: &Modes, history: usize) -> String {
    let mut out = Modes::everything().reset() + &modes.restore_keyboard(false) + ERASE;
    scroll_history(&mut out, cells, history).await;
    // The main screen is drawn beneath the alternate one, for when the program leaves that.
    screen(&mut out, cells.main(), cells.saved_origin).await;
    if cells.alternate {
        out += &format!("{}\x1b[?1049h{PLAIN}{}{ERASE}", cursor(&cells.main().cursor), modes.restore_keyboard(true));
        screen(&mut out, cells.grid(), cells.saved_origin).await;
    }
    if cells.tabs.iter().enumerate().skip(1).any(|(column, stop)| *stop != (column % TAB_WIDTH == 0)) {
        out += &tab_stops((1..cells.columns()).filter(|column| cells.tabs[*column]));
    }
    if cells.region != (0..cells.rows()) {
        out += &format!("\x1b[{};{}r", cells.region.start + 1, cells.region.end);
    }
    if cells.has(TermMode::ORIGIN) {
        out += "\x1b[?6h";
    }
    place_cursor(&mut out, cells);
    out += &modes.restore();
    if cells.has(TermMode::INSERT) {
        out += "\x1b[4h";
    }
    out + &pen(&cells.grid().cursor) + if cells.shifted { "\x0e" } else { "" }
}

/// No style, no link, and ASCII in both character sets.
pub const PLAIN: &str = "\x1b]8;;\x1b\\\x1b(B\x1b)B\x0f\x1b[m";

/// Sets these stops and no others. It moves the cursor.
pub fn tab_stops(columns: impl Iterator<Item = usize>) -> String {
    columns.fold("\x1b[3g".into(), |out, column| out + &format!("\x1b[{}G\x1bH", column + 1))
}

fn go_to(row: usize, column: usize) -> String {
    format!("\x1b[{};{}H", row + 1, column + 1)
}

/// Prints rows of history and scrolls them off, within a region so that it works in a taller window too.
async fn scroll_history(out: &mut String, cells: &Cells, count: usize) {
    if count.min(cells.history.len()) == 0 {
        return;
    }
    *out += &format!("\x1b[1;{}r", cells.rows());
    let mut wraps = false;
    for row in cells.history.last(count) {
        out.extend([row.drawn, if row.wraps { "" } else { "\r\n" }]);
        wraps = row.wraps;
        pause().await;
    }
    if wraps {
        // A wide space wraps even where a wide character left a gap.
        *out += "\u{3000}\r\x1b[2X";
    }
    *out += &("\n".repeat(cells.rows() - 1) + "\x1b[r");
}

/// Draws a screen on a blank one, and saves its saved cursor.
async fn screen(out: &mut String, grid: &Grid<Cell>, saved_origin: bool) {
    let mut after_gap = false;
    for line in 0..grid.screen_lines() {
        let (row, start) = (Row::of(grid, line), out.len());
        if !after_gap {
            *out += &go_to(line, 0);
        }
        let placed = out.len();
        row.paint(out, Form::Drawn);
        if out.len() == placed {
            out.truncate(start);
        }
        // The next row's wide character wraps by itself. Otherwise a space does it, and that row is drawn over it.
        after_gap = row.wraps && row.cells.len() < grid.columns();
        if row.wraps && !after_gap {
            out.push(' ');
        }
        pause().await;
    }
    let (before, after) = if saved_origin { ("\x1b[?6h", "\x1b[?6l") } else { ("", "") };
    *out += &format!("{before}{}\x1b7{after}{PLAIN}", cursor(&grid.saved_cursor));
}

fn cursor(cursor: &Cursor<Cell>) -> String {
    go_to(cursor.point.line.0 as usize, cursor.point.column.0) + &pen(cursor)
}

fn pen(cursor: &Cursor<Cell>) -> String {
    let draws_lines = |set| cursor.charsets[set] == StandardCharset::SpecialCharacterAndLineDrawing;
    let sets = [(CharsetIndex::G0, "\x1b(0"), (CharsetIndex::G1, "\x1b)0")];
    sets.iter().filter(|(set, _)| draws_lines(*set)).map(|(_, choice)| *choice).collect::<String>()
        + &paint::pen(&cursor.template)
}

/// Only printing in the last column leaves a wrap due, so that character is printed again.
fn place_cursor(out: &mut String, cells: &Cells) {
    let ((row, column), grid) = (cells.position(), cells.grid());
    let row = row.saturating_sub(cells.origin());
    if !grid.cursor.input_needs_wrap {
        return *out += &go_to(row, column);
    }
    let all = &grid[grid.cursor.point.line][..];
    let first = column - usize::from(all[column].flags.contains(Flags::WIDE_CHAR_SPACER));
    *out += &go_to(row, first);
    Row::of_cells(&all[first..]).paint(out, Form::Drawn);
}
