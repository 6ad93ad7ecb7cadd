//! Resizing, with tmux's rules for which rows stay on the screen.
//!
//! The history and the main screen are drawn again at the new size, so that each line wraps anew. alacritty's own
//! reflow cannot see this history, cannot pause, and takes memory by the square of a row's length.

use alacritty_terminal::grid::{Cursor, Dimensions, Grid};
use alacritty_terminal::index::{Column, Line, Point};
use alacritty_terminal::term::TermMode;
use alacritty_terminal::term::cell::{Cell, Flags};

use super::cells::Cells;
use super::emulator::Emulator;
use super::paint::{Form, Row};
use super::steps::pause;
use crate::api::TtySize;

pub async fn resized(old: &Cells, size: TtySize) -> Cells {
    let mut new = main_screen(old, size).await;
    if old.alternate {
        new.switch_screen(true);
        crop(old.grid(), new.grid_mut()).await;
    }
    for (mode, sequence, unless) in [
        (TermMode::ORIGIN, "\x1b[?6h", false),
        (TermMode::INSERT, "\x1b[4h", false),
        (TermMode::LINE_WRAP, "\x1b[?7l", true),
    ] {
        if old.has(mode) != unless {
            let cursor = new.grid().cursor.clone();
            new.pass(sequence);
            new.grid_mut().cursor = cursor;
        }
    }
    new.shift(old.shifted);
    new.saved_origin = old.saved_origin;
    if new.columns() == old.columns() {
        new.tabs.clone_from(&old.tabs);
    }
    new
}

/// How many of a screen's rows are kept. One that shrinks first loses those below the cursor.
fn kept_rows(grid: &Grid<Cell>, rows: usize) -> usize {
    grid.screen_lines().min(rows.max(grid.cursor.point.line.0 as usize + 1))
}

async fn main_screen(old: &Cells, size: TtySize) -> Cells {
    let (grid, rows) = (old.main(), usize::from(size.rows));
    let mut new = Emulator::with(size, old.history.emptied());
    for row in old.history.rows() {
        new.replay(row.drawn.as_bytes()).await;
        new.replay(if row.wraps { b"" } else { b"\r\n" }).await;
    }
    // The cursor's row, counted from the history's first, its column, and whether a wrap is due.
    let mut cursor = (0, 0, false);
    let kept = kept_rows(grid, rows);
    for line in 0..kept {
        let mut row = Row::of(grid, line);
        if Line::from(line) == grid.cursor.point.line {
            let mut column = grid.cursor.point.column.0 + usize::from(grid.cursor.input_needs_wrap);
            column -= usize::from(column > 0 && row.cells.get(column).is_some_and(is_second_half));
            // The space after a prompt belongs to its line.
            let before = &grid[grid.cursor.point.line][..][..column.min(row.cells.len() + usize::from(!row.wraps))];
            let after = row.cells.get(before.len()..).unwrap_or_default();
            draw(&mut new, Row::of_cells(before)).await;
            let ((at_row, at_column), full) = (new.cells.position(), new.grid().cursor.input_needs_wrap);
            let at_row = at_row + new.cells.history.added;
            cursor = match full && (row.wraps || !after.is_empty()) {
                true => (at_row + 1, 0, false),
                false => (at_row, at_column + column - before.len(), full),
            };
            row.cells = after;
        }
        draw(&mut new, row).await;
        new.replay(if row.wraps || line + 1 == kept { b"" } else { b"\r\n" }).await;
    }
    // A screen that grows takes back what had scrolled off it, and blank rows after that.
    let blank = rows.saturating_sub(grid.screen_lines() + old.history.recallable);
    new.replay("\n".repeat(blank).as_bytes()).await;

    let mut new = new.cells;
    new.history.recallable = new.history.len().saturating_sub(old.history.len() - old.history.recallable);
    let place = cursor.0.checked_sub(new.history.added).map_or((0, 0), |row| (row, cursor.1));
    new.grid_mut().cursor = Cursor { input_needs_wrap: cursor.2 && place.1 > 0, ..moved(&grid.cursor, place, size) };
    new.grid_mut().saved_cursor = moved(&grid.saved_cursor, position(&grid.saved_cursor), size);
    new
}

fn is_second_half(cell: &Cell) -> bool {
    cell.flags.contains(Flags::WIDE_CHAR_SPACER)
}

async fn draw(emulator: &mut Emulator, row: Row<'_>) {
    let mut text = String::new();
    row.paint(&mut text, Form::Drawn);
    emulator.replay(text.as_bytes()).await;
}

fn position(cursor: &Cursor<Cell>) -> (usize, usize) {
    (cursor.point.line.0 as usize, cursor.point.column.0)
}

/// The cursor at another place, or at the nearest one on the screen.
fn moved(cursor: &Cursor<Cell>, (row, column): (usize, usize), size: TtySize) -> Cursor<Cell> {
    let (row, column) = (row.min(usize::from(size.rows) - 1), column.min(usize::from(size.cols) - 1));
    Cursor { point: Point::new(Line::from(row), Column(column)), input_needs_wrap: false, ..cursor.clone() }
}

/// The alternate screen is cut to size, since its program draws it again.
async fn crop(old: &Grid<Cell>, new: &mut Grid<Cell>) {
    let size = TtySize { rows: new.screen_lines() as u16, cols: new.columns() as u16 };
    let (kept, width) = (kept_rows(old, new.screen_lines()), Column(old.columns().min(new.columns())));
    let first = kept.saturating_sub(new.screen_lines());
    for line in first..kept {
        let row = &mut new[Line::from(line - first)][..width];
        row.clone_from_slice(&old[Line::from(line)][..width]);
        row[width.0 - 1].flags.remove(Flags::WRAPLINE);
        pause().await;
    }
    let (row, column) = position(&old.cursor);
    new.cursor = moved(&old.cursor, (row - first, column), size);
    new.saved_cursor = moved(&old.saved_cursor, position(&old.saved_cursor), size);
}
