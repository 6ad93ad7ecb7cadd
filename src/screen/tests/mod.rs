//! The emulator, its checkpoints, its viewers and its transcripts. `tests/tmux/` compares it with tmux.

mod drawing;
mod fuzz;
mod live;
mod plain;

use super::modes::Modes;
use super::scan::Scanner;
use super::{Emulator, steps};
use crate::api::TtySize;

/// In tests, the emulator panics on this.
pub const POISON: &[u8] = b"\x1b[666~";

const SMALL: TtySize = TtySize { rows: 5, cols: 12 };
const EDITOR: &str = "$ edit\r\n\x1b[>1u\x1b[?1049h\x1b[>5u\x1b[>4;2m\x1b[?1;1002;1006;2004h\x1b=\x1b[?25l\x1b[5 q\
                      \x1b[H\x1b[1;31mtitle\x1b[m\x1b[2;4r\x1b[3;2Htext";

fn fed(output: &str) -> Emulator {
    let mut emulator = Emulator::new(SMALL, 100);
    emulator.feed(output.as_bytes());
    emulator
}

fn screen(emulator: &Emulator) -> String {
    steps::finish(emulator.capture(false, 0))
}

/// The history and the screen.
fn all(emulator: &Emulator, formatted: bool) -> String {
    steps::finish(emulator.capture(formatted, usize::MAX))
}

fn redraw(emulator: &Emulator) -> String {
    steps::finish(emulator.redraw(usize::MAX))
}

fn modes_after(output: impl AsRef<[u8]>) -> Modes {
    let mut modes = Modes::default();
    Scanner::default().scan(output.as_ref(), |piece, _| modes.observe(piece));
    modes
}

fn numbers(range: std::ops::RangeInclusive<u32>, end: &str) -> String {
    range.map(|number| format!("{number}{end}")).collect()
}
