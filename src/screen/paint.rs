//! Turning a row of cells back into text and the sequences that style it.

use std::fmt::Write as _;

use alacritty_terminal::grid::{Dimensions, Grid};
use alacritty_terminal::index::Line;
use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::vte::ansi::{Color, NamedColor};

/// alacritty does not blink, and leaves this bit free.
pub const BLINK: Flags = Flags::from_bits_retain(1 << 15);
const STYLES: [(Flags, &str); 12] = [
    (Flags::BOLD, "1"),
    (Flags::DIM, "2"),
    (Flags::ITALIC, "3"),
    (Flags::UNDERLINE, "4"),
    (Flags::DOUBLE_UNDERLINE, "4:2"),
    (Flags::UNDERCURL, "4:3"),
    (Flags::DOTTED_UNDERLINE, "4:4"),
    (Flags::DASHED_UNDERLINE, "4:5"),
    (BLINK, "5"),
    (Flags::INVERSE, "7"),
    (Flags::HIDDEN, "8"),
    (Flags::STRIKEOUT, "9"),
];
/// The flags that are no style.
const LAYOUT: Flags =
    Flags::WRAPLINE.union(Flags::WIDE_CHAR).union(Flags::WIDE_CHAR_SPACER).union(Flags::LEADING_WIDE_CHAR_SPACER);
/// The flags with which a space is more than its background.
const MARKS: Flags = Flags::INVERSE.union(Flags::ALL_UNDERLINES).union(Flags::STRIKEOUT).union(Flags::WIDE_CHAR_SPACER);
const NO_BACKGROUND: Color = Color::Named(NamedColor::Background);
/// The bytes of links that one row may take. A long link on every other cell could otherwise take a gigabyte.
const ROW_LINKS_MAX: usize = 16 << 10;
const ERASE_REST: &str = "\x1b[K";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    /// With colours, styles and links, for a reader.
    Styled,
    /// The same for a terminal, which is told to fill the row's coloured end itself.
    Drawn,
}

/// The part of a screen's row that shows something.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub cells: &'a [Cell],
    /// The blank cells after those.
    pub rest: &'a [Cell],
    /// Its line goes on in the next row.
    pub wraps: bool,
}

fn is_blank(cell: &Cell) -> bool {
    cell.c == ' ' && !cell.flags.intersects(MARKS) && cell.zerowidth().is_none_or(<[char]>::is_empty)
}

impl<'a> Row<'a> {
    pub fn of(grid: &'a Grid<Cell>, line: usize) -> Self {
        let all = &grid[Line::from(line)][..];
        let last = &all[all.len() - 1];
        let wraps = last.flags.contains(Flags::WRAPLINE) && line + 1 < grid.screen_lines();
        if wraps {
            // A wide character that did not fit left a gap, which is no part of the line.
            let gap = last.flags.contains(Flags::LEADING_WIDE_CHAR_SPACER)
                && grid[Line::from(line + 1)][..][0].flags.contains(Flags::WIDE_CHAR);
            return Self { cells: &all[..all.len() - usize::from(gap)], rest: &[], wraps };
        }
        let used = all.iter().rposition(|cell| cell.bg != last.bg || !is_blank(cell)).map_or(0, |last| last + 1);
        let (cells, rest) = all.split_at(used);
        Self { cells, rest, wraps }
    }

    pub fn of_cells(cells: &'a [Cell]) -> Self {
        Self { cells, rest: &[], wraps: false }
    }

    pub fn paint(&self, out: &mut String, form: Form) {
        let (blank, mut links_left) = (Cell::default(), ROW_LINKS_MAX);
        let (mut pen, mut linked) = (&blank, &blank);
        for (column, cell) in self.cells.iter().enumerate() {
            let has = |column: usize, flag| self.cells.get(column).is_some_and(|cell| cell.flags.contains(flag));
            if cell.flags.contains(Flags::WIDE_CHAR_SPACER) && has(column.wrapping_sub(1), Flags::WIDE_CHAR) {
                continue;
            }
            if form != Form::Plain {
                change_style(out, pen, cell);
                pen = cell;
                let (before, wanted) = (out.len(), if links_left > 0 { cell } else { &blank });
                change_link(out, linked, wanted);
                (linked, links_left) = (wanted, links_left.saturating_sub(out.len() - before));
            }
            if cell.flags.contains(Flags::WIDE_CHAR) && !has(column + 1, Flags::WIDE_CHAR_SPACER) {
                out.push(' ');
            } else {
                out.push(cell.c);
                out.extend(cell.zerowidth().unwrap_or_default());
            }
        }
        change_link(out, linked, &blank);
        let fill = Cell::from(self.rest.first().map_or(NO_BACKGROUND, |cell| cell.bg));
        if form != Form::Plain && fill.bg != NO_BACKGROUND {
            change_style(out, pen, &fill);
            pen = &fill;
            match form {
                Form::Drawn => out.push_str(ERASE_REST),
                _ => out.extend(self.rest.iter().map(|_| ' ')),
            }
        }
        change_style(out, pen, &blank);
    }
}

/// Adds a row that was painted as [`Form::Drawn`], in another form.
pub fn convert(out: &mut String, drawn: &str, form: Form) {
    if form != Form::Plain {
        return out.extend(drawn.split(ERASE_REST));
    }
    let mut parts = drawn.split('\x1b');
    out.extend(parts.next());
    out.extend(parts.filter_map(|part| match part.split_at_checked(1)? {
        ("[", sequence) => Some(sequence.split_once(['m', 'K'])?.1),
        ("\\", text) => Some(text),
        _ => None,
    }));
}

/// What gives a terminal this cell's style and link.
pub fn pen(cell: &Cell) -> String {
    let mut out = String::from("\x1b[m");
    change_style(&mut out, &Cell::default(), cell);
    change_link(&mut out, &Cell::default(), cell);
    out
}

fn style(cell: &Cell) -> (Color, Color, Flags, Option<Color>) {
    (cell.fg, cell.bg, Flags::from_bits_retain(cell.flags.bits() & !LAYOUT.bits()), cell.underline_color())
}

fn change_style(out: &mut String, from: &Cell, to: &Cell) {
    if style(from) == style(to) {
        return;
    }
    let plain = style(&Cell::default());
    if style(to) == plain {
        return out.push_str("\x1b[m");
    }
    out.push_str(if style(from) == plain { "\x1b[" } else { "\x1b[0;" });
    for (_, code) in STYLES.iter().filter(|(flag, _)| to.flags.contains(*flag)) {
        out.extend([code, ";"]);
    }
    for (colour, base) in [(to.fg, 30), (to.bg, 40)] {
        let _ = match colour {
            Color::Named(name) => match name as usize {
                index @ ..8 => write!(out, "{};", base + index),
                index @ 8..16 => write!(out, "{};", base + 52 + index),
                _ => Ok(()),
            },
            Color::Indexed(index) => write!(out, "{};5;{index};", base + 8),
            Color::Spec(rgb) => write!(out, "{};2;{};{};{};", base + 8, rgb.r, rgb.g, rgb.b),
        };
    }
    // With semicolons, a terminal that lacks coloured underlines would take the numbers for styles.
    let _ = match to.underline_color() {
        Some(Color::Indexed(index)) => write!(out, "58:5:{index};"),
        Some(Color::Spec(rgb)) => write!(out, "58:2::{}:{}:{};", rgb.r, rgb.g, rgb.b),
        Some(Color::Named(_)) | None => Ok(()),
    };
    out.truncate(out.trim_end_matches(';').len());
    out.push('m');
}

fn change_link(out: &mut String, from: &Cell, to: &Cell) {
    if from.extra.is_none() && to.extra.is_none() || from.hyperlink() == to.hyperlink() {
        return;
    }
    let _ = match to.hyperlink() {
        Some(link) if link.id().is_empty() => write!(out, "\x1b]8;;{}\x1b\\", link.uri()),
        Some(link) => write!(out, "\x1b]8;id={};{}\x1b\\", link.id(), link.uri()),
        None => write!(out, "\x1b]8;;\x1b\\"),
    };
}
