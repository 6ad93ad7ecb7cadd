//! The cells of a terminal's two screens, which `alacritty_terminal` keeps.
//!
//! Most sequences go straight to it. This file takes those that move rows into the [`History`], those whose state
//! a redraw needs and alacritty keeps private, and those that it lacks or draws unlike xterm and tmux.

mod sweep;

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use alacritty_terminal::event::VoidListener;
use alacritty_terminal::grid::{Cursor, Dimensions, Grid};
use alacritty_terminal::index::{Column, Line, Point};
use alacritty_terminal::term::cell::{Cell, Flags, Hyperlink};
use alacritty_terminal::term::{Config, Term, TermMode};
use alacritty_terminal::vte::ansi::{Attr, CharsetIndex, Handler, LineClearMode, Processor, Timeout};
use unicode_width::UnicodeWidthChar;

use self::sweep::{Kind, Sweep};
use super::history::History;
use super::paint::{BLINK, Row};
use super::scan::{Csi, Piece};
use crate::api::TtySize;

/// The most combining characters on one cell.
const COMBINING_MAX: usize = 10;
/// The longest link, and the bytes of links that both screens may hold.
const LINK_MAX: usize = 4 << 10;
const LINKS_MAX: usize = 1 << 20;
pub const TAB_WIDTH: usize = 8;

thread_local! {
    /// It is only given whole sequences, so all terminals can share it. Each would reserve 2 MiB for its own.
    static PARSER: RefCell<Processor<Unbuffered>> = RefCell::default();
}

/// Keeps the parser from holding output back during a synchronized update.
#[derive(Default)]
struct Unbuffered;

impl Timeout for Unbuffered {
    fn set_timeout(&mut self, _: Duration) {}
    fn clear_timeout(&mut self) {}
    fn pending_timeout(&self) -> bool {
        false
    }
}

/// Adds the styles that alacritty leaves out.
struct Styling<'a>(&'a mut Term<VoidListener>);

impl Handler for Styling<'_> {
    fn terminal_attribute(&mut self, attr: Attr) {
        let flags = &mut self.0.grid_mut().cursor.template.flags;
        match attr {
            Attr::BlinkSlow | Attr::BlinkFast => flags.insert(BLINK),
            Attr::CancelBlink => *flags = Flags::from_bits_retain(flags.bits() & !BLINK.bits()),
            // This is what its parser calls 21.
            Attr::CancelBold => self.0.terminal_attribute(Attr::DoubleUnderline),
            attr => self.0.terminal_attribute(attr),
        }
    }
}

pub struct Cells {
    term: Term<VoidListener>,
    /// The screen that is not shown, once there has been an alternate one.
    pub hidden: Option<Grid<Cell>>,
    pub alternate: bool,
    pub history: History,
    /// The rows that scroll.
    pub region: Range<usize>,
    pub tabs: Vec<bool>,
    /// Whether the second character set is in use.
    pub shifted: bool,
    /// Whether origin mode was on when the cursor was saved.
    pub saved_origin: bool,
    /// What a repeat prints.
    last: Option<char>,
    /// No row from this one on has any text, which spares a clear the search for it.
    extent: usize,
    /// The bytes of the links that were opened since they were last counted.
    link_bytes: usize,
    sweep: Option<Sweep>,
}

fn default_tabs(columns: usize) -> Vec<bool> {
    (0..columns).map(|column| column % TAB_WIDTH == 0).collect()
}

impl Cells {
    pub fn new(size: TtySize, history: History) -> Self {
        let (rows, columns) = (size.rows.into(), size.cols.into());
        // alacritty's own second screen is never used, so it is made as small as it can be.
        let mut term = Term::new(Config::default(), &Grid::<Cell>::new(rows, 1, 0), VoidListener);
        *term.grid_mut() = Grid::new(rows, columns, 0);
        Self {
            term,
            hidden: None,
            alternate: false,
            history,
            region: 0..rows,
            tabs: default_tabs(columns),
            shifted: false,
            saved_origin: false,
            last: None,
            extent: 0,
            link_bytes: 0,
            sweep: None,
        }
    }

    pub fn grid(&self) -> &Grid<Cell> {
        self.term.grid()
    }

    /// The caller may put text anywhere.
    pub fn grid_mut(&mut self) -> &mut Grid<Cell> {
        self.extent = self.rows();
        self.term.grid_mut()
    }

    /// The main screen, whether or not it is shown.
    pub fn main(&self) -> &Grid<Cell> {
        self.hidden.as_ref().filter(|_| self.alternate).unwrap_or(self.grid())
    }

    pub fn has(&self, mode: TermMode) -> bool {
        self.term.mode().contains(mode)
    }

    pub fn rows(&self) -> usize {
        self.term.screen_lines()
    }

    pub fn columns(&self) -> usize {
        self.term.columns()
    }

    /// The cursor's row and column.
    pub fn position(&self) -> (usize, usize) {
        let Point { line, column } = self.grid().cursor.point;
        (line.0 as usize, column.0)
    }

    /// How many rows lie above the one that a program's positions count from.
    pub fn origin(&self) -> usize {
        if self.has(TermMode::ORIGIN) { self.region.start } else { 0 }
    }

    fn cursor(&mut self) -> &mut Cursor<Cell> {
        &mut self.term.grid_mut().cursor
    }

    fn move_to(&mut self, row: usize, column: usize) {
        let point = Point::new(Line::from(row), Column(column.min(self.columns() - 1)));
        (self.cursor().point, self.cursor().input_needs_wrap) = (point, false);
    }

    /// Gives alacritty a whole sequence.
    pub fn pass(&mut self, sequence: impl AsRef<[u8]>) {
        PARSER.with_borrow_mut(|parser| parser.advance(&mut self.term, sequence.as_ref()));
    }

    pub fn draw(&mut self, piece: Piece<'_>, raw: &[u8]) {
        match piece {
            Piece::Text(text) => String::from_utf8_lossy(text).chars().for_each(|character| self.put(character)),
            Piece::Escape(escape) => self.escape(escape),
            Piece::Csi(csi) if (csi.private, csi.action) == (None, b"b") => {
                let last = self.last;
                let room = if self.cursor().input_needs_wrap { 0 } else { self.columns() - self.position().1 };
                (0..room.min(csi.count())).filter_map(|_| last).for_each(|character| self.print(character));
            }
            Piece::Csi(csi) => self.control(csi, raw),
            Piece::String { kind: b']', body: [b'8', b';', link @ ..], .. } => self.link(link),
            Piece::String { .. } => {}
        }
    }

    fn put(&mut self, character: char) {
        match character {
            '\x08' => self.term.backspace(),
            '\t' => self.tab(),
            '\n' | '\x0b' | '\x0c' => self.line_feed(),
            '\r' => self.term.carriage_return(),
            '\x0e' | '\x0f' => self.shift(character == '\x0e'),
            _ => self.print(character),
        }
    }

    pub fn shift(&mut self, out: bool) {
        self.shifted = out;
        self.term.set_active_charset(if out { CharsetIndex::G1 } else { CharsetIndex::G0 });
    }

    fn print(&mut self, character: char) {
        // alacritty gives two cells to the one character that claims three.
        let Some(width) = character.width().map(|width| width.min(2)) else { return };
        if width == 0 {
            return self.combine(character);
        }
        let wraps = self.has(TermMode::LINE_WRAP);
        let fits = self.position().1 + width <= self.columns();
        match (wraps, fits, self.cursor().input_needs_wrap) {
            (true, _, true) => self.wrap(Flags::WRAPLINE),
            (true, false, _) => {
                self.erase(self.columns() - 1..self.columns());
                self.wrap(Flags::WRAPLINE | Flags::LEADING_WIDE_CHAR_SPACER);
            }
            (false, false, _) => return,
            (_, true, _) => {}
        }
        let (row, column) = self.position();
        if self.has(TermMode::INSERT) {
            self.split(column);
            self.split(self.columns() - width);
        }
        // Writing over a row's last cell does not part it from the next.
        let joined = column + width == self.columns() && self.last_cell(row).flags.contains(Flags::WRAPLINE);
        self.term.input(character);
        if joined {
            self.last_cell(row).flags.insert(Flags::WRAPLINE);
        }
        self.cursor().input_needs_wrap &= wraps;
        (self.last, self.extent) = (Some(character), self.extent.max(row + 1));
    }

    fn combine(&mut self, mark: char) {
        let (row, column) = self.position();
        let Some(column) = (column + usize::from(self.cursor().input_needs_wrap)).checked_sub(1) else { return };
        let cells = &self.grid()[Line::from(row)][..];
        let base = &cells[column.saturating_sub(cells[column].flags.contains(Flags::WIDE_CHAR_SPACER).into())];
        if base.zerowidth().is_none_or(|marks| marks.len() < COMBINING_MAX) {
            self.term.input(mark);
            self.extent = self.extent.max(row + 1);
        }
    }

    fn last_cell(&mut self, row: usize) -> &mut Cell {
        let last = self.term.last_column();
        &mut self.term.grid_mut()[Line::from(row)][last]
    }

    fn wrap(&mut self, flags: Flags) {
        self.last_cell(self.position().0).flags.insert(flags);
        self.line_feed();
        self.term.carriage_return();
    }

    fn tab(&mut self) {
        let (row, column) = self.position();
        if column + 1 < self.columns() {
            self.move_to(row, (column + 1..self.columns()).find(|stop| self.tabs[*stop]).unwrap_or(usize::MAX));
        }
    }

    fn line_feed(&mut self) {
        if self.position().0 + 1 == self.region.end {
            self.retire(self.region.start);
        }
        self.term.linefeed();
    }

    /// The alternate screen has a history only for a transcript.
    fn has_history(&self) -> bool {
        !self.alternate || self.history.is_unbounded()
    }

    /// Copies a row that is about to go into the history.
    fn retire(&mut self, row: usize) {
        if self.has_history() {
            self.history.push(&Row::of(self.term.grid(), row));
        }
    }

    /// Moves the rows of the region, from the cursor's on for `L` and `M`.
    fn shift_rows(&mut self, action: u8, count: usize) {
        let (first, end) =
            (if b"LM".contains(&action) { self.position().0 } else { self.region.start }, self.region.end);
        if self.region.contains(&first) {
            let count = count.min(end - first);
            match action {
                b'S' => self.begin_sweep(Kind::ScrollUp(count), first..first + count),
                b'M' => self.begin_sweep(Kind::DeleteLines(count), first..first + count),
                b'T' => self.begin_sweep(Kind::ScrollDown(count), end - count..end),
                _ => self.begin_sweep(Kind::InsertLines(count), end - count..end),
            }
        }
    }

    fn clear(&mut self) {
        self.begin_sweep(Kind::Clear, 0..self.rows());
    }

    /// Blanks a wide character that lies across the left edge of `column`, in the cursor's row.
    fn split(&mut self, column: usize) {
        let (row, columns) = (Line::from(self.position().0), self.columns());
        if (1..columns).contains(&column) && self.grid()[row][Column(column)].flags.contains(Flags::WIDE_CHAR_SPACER) {
            let halves = &mut self.term.grid_mut()[row][Column(column - 1)..Column(column + 1)];
            halves.iter_mut().for_each(|cell| *cell = cell.bg.into());
        }
    }

    /// Blanks columns of the cursor's row.
    fn erase(&mut self, columns: Range<usize>) {
        self.split(columns.start);
        self.split(columns.end);
        let (row, blank) = (self.position().0, Cell::from(self.cursor().template.bg));
        if columns.len() == self.columns() {
            self.part_above(row);
            return self.term.clear_line(LineClearMode::All);
        }
        self.term.grid_mut()[Line::from(row)][Column(columns.start)..Column(columns.end)].fill(blank);
    }

    /// Ends the line above `row`, which no longer goes on there.
    fn part_above(&mut self, row: usize) {
        match row.checked_sub(1) {
            Some(above) => self.last_cell(above).flags.remove(Flags::WRAPLINE),
            None if !self.alternate => self.history.end_line(),
            None => {}
        }
    }

    fn erase_in_line(&mut self, part: u16) {
        let (column, columns) = (self.position().1, self.columns());
        match part {
            0 if !self.cursor().input_needs_wrap => self.erase(column..columns),
            1 => self.erase(0..column + 1),
            2 => self.erase(0..columns),
            _ => {}
        }
    }

    fn erase_in_display(&mut self, part: u16) {
        let (row, column) = self.position();
        let rows = match part {
            0 if (row, column) == (0, 0) => return self.clear(),
            0 => row + 1..self.rows(),
            1 => 0..row,
            2 => return self.clear(),
            3 => return self.history.clear(),
            _ => return,
        };
        self.erase_in_line(part);
        if !rows.is_empty() {
            self.part_above(rows.start);
            self.begin_sweep(Kind::Erase, rows);
        }
    }

    /// Inserts or deletes cells at the cursor. The mark of a wrapped row stays in the last column.
    fn shift_cells(&mut self, count: usize, insert: bool) {
        let ((row, column), columns) = (self.position(), self.columns());
        let count = count.min(columns - column);
        let wrapped = self.last_cell(row).flags & Flags::WRAPLINE;
        self.last_cell(row).flags.remove(Flags::WRAPLINE | Flags::LEADING_WIDE_CHAR_SPACER);
        self.split(column);
        self.split(if insert { columns - count } else { column + count });
        if insert {
            self.term.insert_blank(count)
        } else {
            self.term.delete_chars(count)
        }
        self.last_cell(row).flags.insert(wrapped);
    }

    fn escape(&mut self, escape: &[u8]) {
        match escape {
            b"D" => self.line_feed(),
            b"E" => "\r\n".chars().for_each(|character| self.put(character)),
            b"H" => self.set_tab(true),
            b"7" => self.save_cursor(),
            b"8" => self.restore_cursor(),
            b"c" => self.reset(),
            b"M" => {
                self.extent = self.rows();
                self.term.reverse_index();
            }
            b"#8" => {
                self.set_region(0..self.rows());
                self.begin_sweep(Kind::Fill, 0..self.rows());
            }
            // Any set but the one for line drawing is read as ASCII.
            &[slot @ (b'(' | b')'), set] => self.pass([0x1b, slot, if set == b'0' { set } else { b'B' }]),
            _ => {}
        }
    }

    fn set_tab(&mut self, on: bool) {
        let column = self.position().1;
        self.tabs[column] = on;
    }

    fn save_cursor(&mut self) {
        self.saved_origin = self.has(TermMode::ORIGIN);
        self.term.save_cursor_position();
    }

    fn restore_cursor(&mut self) {
        self.pass(if self.saved_origin { "\x1b[?6h" } else { "\x1b[?6l" });
        self.term.restore_cursor_position();
        self.cursor().input_needs_wrap = false;
    }

    fn set_region(&mut self, rows: Range<usize>) {
        self.term.set_scrolling_region(rows.start + 1, Some(rows.end));
        self.region = rows;
    }

    fn reset(&mut self) {
        self.switch_screen(false);
        self.cursor().template = Cell::default();
        (self.region, self.shifted, self.saved_origin) = (0..self.rows(), false, false);
        self.tabs = default_tabs(self.columns());
        self.begin_sweep(Kind::Reset, 0..self.rows());
    }

    fn soft_reset(&mut self) {
        let point = self.cursor().point;
        self.pass("\x1b[?6l\x1b[?7h\x1b[4l");
        self.set_region(0..self.rows());
        self.shift(false);
        *self.cursor() = Cursor { point, ..Cursor::default() };
        (self.term.grid_mut().saved_cursor, self.saved_origin) = Default::default();
    }

    fn control(&mut self, csi: Csi<'_>, raw: &[u8]) {
        let ((row, column), count, region) = (self.position(), csi.count(), self.region.clone());
        let up = row.saturating_sub(count).max(if row < region.start { 0 } else { region.start });
        let down = (row + count).min(if row < region.end { region.end } else { self.rows() } - 1);
        match (csi.private, csi.action) {
            (None, b"m") => PARSER.with_borrow_mut(|parser| parser.advance(&mut Styling(&mut self.term), raw)),
            (None, b"C" | b"D" | b"H" | b"a" | b"d" | b"f") => self.pass(raw),
            (None, b"h" | b"l") if csi.numbers().any(|mode| mode == 4) => self.pass(raw),
            (None, b"A") => self.move_to(up, column),
            (None, b"B" | b"e") => self.move_to(down, column),
            (None, b"E") => self.move_to(down, 0),
            (None, b"F") => self.move_to(up, 0),
            (None, b"G" | b"`") => self.move_to(row, count - 1),
            (None, b"I") => (0..count.min(self.columns())).for_each(|_| self.tab()),
            (None, b"Z") => {
                self.move_to(row, (0..column).rev().filter(|stop| self.tabs[*stop]).nth(count - 1).unwrap_or(0))
            }
            (None, b"g") if csi.number(0) == 0 => self.set_tab(false),
            (None, b"g") if csi.number(0) == 3 => self.tabs.fill(false),
            (None | Some(b'?'), b"J") => self.erase_in_display(csi.number(0)),
            (None | Some(b'?'), b"K") => self.erase_in_line(csi.number(0)),
            (None, b"X") => self.erase(column..self.columns().min(column + count)),
            (None, b"@" | b"P") => self.shift_cells(count, csi.action == b"@"),
            (None, &[action @ (b'L' | b'M' | b'S' | b'T')]) => self.shift_rows(action, count),
            (None, b"r") => {
                let end = usize::from(csi.number(1).wrapping_sub(1)).min(self.rows() - 1) + 1;
                if count < end {
                    self.set_region(count - 1..end);
                }
            }
            (None, b"s") => self.save_cursor(),
            (None, b"u") => self.restore_cursor(),
            (None, b"!p") => self.soft_reset(),
            (Some(b'?'), b"h" | b"l") => {
                let was_alternate = self.alternate;
                csi.numbers().for_each(|mode| self.set_mode(mode, csi.action == b"h"));
                if self.alternate && !was_alternate {
                    self.begin_sweep(Kind::Enter, 0..self.rows());
                }
            }
            _ => {}
        }
    }

    fn set_mode(&mut self, mode: u16, on: bool) {
        match (mode, on) {
            (6, true) => self.pass("\x1b[?6h"),
            (6, false) => self.pass("\x1b[?6l\x1b[H"),
            (7, true) => self.pass("\x1b[?7h"),
            (7, false) => self.pass("\x1b[?7l"),
            (1048, true) => self.save_cursor(),
            (1048, false) => self.restore_cursor(),
            (47 | 1047, _) => {
                let cursor = self.cursor().clone();
                self.switch_screen(on);
                *self.cursor() = cursor;
            }
            (1049, _) => self.switch_screen(on),
            _ => {}
        }
    }

    /// The main screen gets its cursor back. The alternate one keeps its old cells for the caller to clear.
    pub fn switch_screen(&mut self, alternate: bool) {
        if std::mem::replace(&mut self.alternate, alternate) == alternate {
            return;
        }
        let mut next = self.hidden.take().unwrap_or_else(|| Grid::new(self.rows(), self.columns(), 0));
        if alternate {
            (next.cursor, next.saved_cursor) = (self.cursor().clone(), Cursor::default());
        }
        self.hidden = Some(std::mem::replace(self.term.grid_mut(), next));
        self.extent = self.rows();
    }

    /// Opens or closes a link, from the `PARAMETERS;URI` of OSC 8.
    fn link(&mut self, given: &[u8]) {
        let given = str::from_utf8(given).ok().filter(|it| it.len() <= LINK_MAX && !it.contains(char::is_control));
        let link = given.and_then(|given| given.split_once(';')).filter(|(_, uri)| !uri.is_empty());
        let link = link.map(|(parameters, uri)| {
            let id = parameters.split(':').find_map(|parameter| parameter.strip_prefix("id="));
            Hyperlink::new(Some(id.unwrap_or_default()), uri.to_owned())
        });
        self.link_bytes += link.as_ref().map_or(0, |link| link.id().len() + link.uri().len());
        self.cursor().template.set_hyperlink(link);
        if self.link_bytes > LINKS_MAX {
            self.link_bytes = 0;
            self.hidden.iter_mut().chain([self.term.grid_mut()]).for_each(bound_links);
        }
    }
}

/// Keeps the links of a screen's last rows, up to half of [`LINKS_MAX`].
fn bound_links(grid: &mut Grid<Cell>) {
    let (mut kept, mut previous) = (0, None);
    for row in (0..grid.screen_lines()).rev() {
        for cell in grid[Line::from(row)][..].iter_mut().filter(|cell| cell.extra.is_some()) {
            let link = cell.hyperlink();
            if kept <= LINKS_MAX / 2 && link != previous {
                kept += link.as_ref().map_or(0, |link| link.id().len() + link.uri().len());
                previous = link;
            }
            if kept > LINKS_MAX / 2 {
                cell.set_hyperlink(None);
            }
        }
    }
}
