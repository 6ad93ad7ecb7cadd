//! A run's output as styled lines. It passes through an emulator, so none of its escape sequences reaches the user's terminal.

use alacritty_terminal::index::Line as Row;
use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::vte::ansi;
use ratatui::style::{Color, Modifier, Style, Stylize};
use ratatui::text::{Line, Span};

use crate::api::TtySize;
use crate::cli::text;
use crate::screen::{Emulator, steps};

/// It has a row to spare, for the cursor below the last line.
pub fn screen(size: TtySize) -> Emulator {
    Emulator::new(TtySize { rows: size.rows + 1, ..size }, 0)
}

/// Output that went to no terminal has no carriage returns.
pub fn print(screen: &mut Emulator, bytes: &[u8]) {
    screen.feed(&bytes.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]));
}

/// The last rows that hold anything, cut to `size`.
pub fn lines(screen: &Emulator, size: TtySize) -> Vec<Line<'static>> {
    let used = steps::finish(screen.capture(false, 0)).lines().count();
    let line = |row| {
        let cells = screen.grid()[Row::from(row)][..].iter().take(size.cols.into());
        cells.filter(|cell| !cell.flags.contains(Flags::WIDE_CHAR_SPACER)).map(span).collect()
    };
    (used.saturating_sub(size.rows.into())..used).map(line).collect()
}

/// Words of vigil's own, in place of output.
pub fn remark(words: &str) -> Vec<Line<'static>> {
    vec![text::escape(words).dim().into()]
}

fn span(cell: &Cell) -> Span<'static> {
    let colour = |colour| match colour {
        ansi::Color::Named(name) if (name as usize) < 16 => Color::Indexed(name as u8),
        ansi::Color::Named(_) => Color::Reset,
        ansi::Color::Indexed(index) => Color::Indexed(index),
        ansi::Color::Spec(rgb) => Color::Rgb(rgb.r, rgb.g, rgb.b),
    };
    let styles = [
        (Flags::BOLD, Modifier::BOLD),
        (Flags::DIM, Modifier::DIM),
        (Flags::ITALIC, Modifier::ITALIC),
        (Flags::ALL_UNDERLINES, Modifier::UNDERLINED),
        (Flags::INVERSE, Modifier::REVERSED),
        (Flags::HIDDEN, Modifier::HIDDEN),
        (Flags::STRIKEOUT, Modifier::CROSSED_OUT),
    ];
    let modifiers = styles.into_iter().filter_map(|(flags, it)| cell.flags.intersects(flags).then_some(it)).collect();
    let style = Style::new().fg(colour(cell.fg)).bg(colour(cell.bg)).add_modifier(modifiers);
    Span::styled([cell.c].iter().chain(cell.zerowidth().unwrap_or_default()).collect::<String>(), style)
}
