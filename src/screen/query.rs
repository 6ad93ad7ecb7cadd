//! The questions that a program asks its terminal. They are answered here and kept from viewers,
//! whose terminals would each answer again.

use alacritty_terminal::term::TermMode;

use super::cells::Cells;
use super::modes::Modes;
use super::scan::{Csi, Piece};

/// A VT220 with colour.
const ATTRIBUTES: &str = "\x1b[?62;22c";

/// None if `piece` is no question. The answer is empty where a terminal may stay silent.
pub fn answer(piece: Piece<'_>, cells: &Cells, modes: &Modes) -> Option<String> {
    match piece {
        Piece::Escape(b"Z") => Some(ATTRIBUTES.into()),
        Piece::Csi(csi) => answer_csi(csi, cells, modes),
        Piece::String { kind: b']', body, end } if body.ends_with(b";?") => Some(colours(body, end)),
        // Settings and terminfo capabilities: "not known".
        Piece::String { kind: b'P', body: [kind @ (b'$' | b'+'), b'q', ..], .. } => {
            Some(format!("\x1bP0{}r\x1b\\", char::from(*kind)))
        }
        // Whether kitty's images work, which depends on who attaches later.
        Piece::String { kind: b'_', body: [b'G', keys @ ..], .. } => {
            keys.split(|byte| b",;".contains(byte)).any(|key| key == b"a=q").then(String::new)
        }
        Piece::Text(_) | Piece::Escape(_) | Piece::String { .. } => None,
    }
}

fn answer_csi(csi: Csi<'_>, cells: &Cells, modes: &Modes) -> Option<String> {
    let (rows, cols, (row, col)) = (cells.rows(), cells.columns(), cells.position());
    let (row, col) = (row.saturating_sub(cells.origin()) + 1, col + 1);
    Some(match (csi.private, csi.action, csi.number(0)) {
        (None, b"n", 5) => "\x1b[0n".into(),
        (None, b"n", 6) => format!("\x1b[{row};{col}R"),
        (Some(b'?'), b"n", 6) => format!("\x1b[?{row};{col}R"),
        (None, b"c", 0) => ATTRIBUTES.into(),
        (Some(b'>'), b"c", 0) => "\x1b[>1;10;0c".into(),
        (Some(b'='), b"c", 0) => "\x1bP!|00000000\x1b\\".into(),
        (Some(b'>'), b"q", 0) => format!("\x1bP>|vigil {}\x1b\\", crate::VERSION),
        (Some(b'?'), b"u", _) => format!("\x1b[?{}u", modes.keyboard_flags()),
        (Some(b'?'), b"m", 4) => format!("\x1b[>4;{}m", modes.other_keys()),
        (Some(b'?'), b"$p", mode) => format!("\x1b[?{mode};{}$y", modes.get(mode).map_or(0, |on| 2 - u8::from(on))),
        (None, b"$p", 4) => format!("\x1b[4;{}$y", 2 - u8::from(cells.has(TermMode::INSERT))),
        (None, b"$p", mode) => format!("\x1b[{mode};0$y"),
        (None, b"t", report @ (18 | 19)) => format!("\x1b[{};{rows};{cols}t", report - 10),
        (None, b"t", 11 | 13..=16 | 20 | 21) | (Some(b'?'), b"n" | b"S", _) => String::new(),
        _ => return None,
    })
}

/// Light text on a dark ground. The palette and the clipboard are not given out.
fn colours(body: &[u8], end: &[u8]) -> String {
    let (which, colour) = match body {
        b"10;?" => (10, "ffff/ffff/ffff"),
        b"11;?" => (11, "0000/0000/0000"),
        b"12;?" => (12, "ffff/ffff/ffff"),
        _ => return String::new(),
    };
    format!("\x1b]{which};rgb:{colour}{}", String::from_utf8_lossy(end))
}
