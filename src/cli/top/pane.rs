//! A run's output as styled lines. It passes through an emulator, so none of its escape sequences reaches the user's terminal.

use ratatui::style::{Color, Modifier, Style, Stylize};
use ratatui::text::{Line, Span};

use crate::api::TtySize;
use crate::cli::text;
use crate::screen::Emulator;

/// It has a row to spare, for the cursor below the last line.
pub fn screen(size: TtySize) -> Emulator {
    Emulator::new(TtySize { rows: size.rows + 1, ..size })
}

/// Output that went to no terminal has no carriage returns.
pub fn print(screen: &mut Emulator, bytes: &[u8]) {
    screen.feed(&bytes.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]));
}

/// The last rows that hold anything, cut to `size`.
pub fn lines(screen: &Emulator, size: TtySize) -> Vec<Line<'static>> {
    let used = screen.capture(false).lines().count() as u16;
    let line = |row| {
        let cells = (0..size.cols).filter_map(|col| screen.screen().cell(row, col));
        cells.filter(|cell| !cell.is_wide_continuation()).map(span).collect()
    };
    (used.saturating_sub(size.rows)..used).map(line).collect()
}

/// Words of vigil's own, in place of output.
pub fn remark(words: &str) -> Vec<Line<'static>> {
    vec![text::escape(words).dim().into()]
}

fn span(cell: &vt100::Cell) -> Span<'static> {
    let colour = |colour| match colour {
        vt100::Color::Default => Color::Reset,
        vt100::Color::Idx(index) => Color::Indexed(index),
        vt100::Color::Rgb(red, green, blue) => Color::Rgb(red, green, blue),
    };
    let styles = [
        (cell.bold(), Modifier::BOLD),
        (cell.dim(), Modifier::DIM),
        (cell.italic(), Modifier::ITALIC),
        (cell.underline(), Modifier::UNDERLINED),
        (cell.inverse(), Modifier::REVERSED),
    ];
    let modifiers = styles.into_iter().filter_map(|(on, modifier)| on.then_some(modifier)).collect();
    let style = Style::new().fg(colour(cell.fgcolor())).bg(colour(cell.bgcolor())).add_modifier(modifiers);
    Span::styled(if cell.has_contents() { cell.contents().to_owned() } else { " ".to_owned() }, style)
}
