//! What a program has switched on in its terminal, so that it can be switched on in another, and off again.
//!
//! An attached client follows these too, with no screen. What only bears on drawing is in [`super::cells`].

use super::cells::TAB_WIDTH;
use super::redraw::{PLAIN, tab_stops};
use super::scan::{Csi, Piece, Scanner};
use crate::api::TtySize;

const ORIGIN: u16 = 6;
const BRACKETED_PASTE: u16 = 2004;
/// The DEC private modes that are followed: cursor keys, reverse video, origin, wrapping, the cursor and its blinking,
/// mouse and focus reports, alternate scrolling, bracketed paste, and reports of theme and size.
const PRIVATE: [u16; 19] =
    [1, 5, ORIGIN, 7, 9, 12, 25, 1000, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016, BRACKETED_PASTE, 2031, 2048];
const ON_AT_FIRST: [u16; 2] = [7, 25];
const KEYBOARD_STACK_MAX: usize = 16;
const TITLE_MAX: usize = 1024;

/// A terminal's state, apart from its contents.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Modes {
    /// The private modes that are not as at first, in the order set: of several mouse modes, the last one counts.
    changed: Vec<u16>,
    alternate: bool,
    keypad: bool,
    cursor_style: u16,
    /// xterm's `modifyOtherKeys`.
    other_keys: u16,
    /// The flags of kitty's keyboard protocol: one stack for the main screen, one for the alternate.
    keyboard: [Vec<u16>; 2],
    title: Option<String>,
    /// Whether any tab stop, or any colour of the theme, was changed.
    tabs: bool,
    colours: bool,
}

impl Modes {
    pub(super) fn observe(&mut self, piece: Piece<'_>) {
        match piece {
            Piece::Escape(b"c") => *self = Self { colours: self.colours, ..Self::default() },
            Piece::Escape(b"=") => self.keypad = true,
            Piece::Escape(b">") => self.keypad = false,
            Piece::Escape(b"H") => self.tabs = true,
            Piece::String { kind: b']', body: [b'4', b';', ..] | [b'1', b'0'..=b'2', b';', ..], .. } => {
                self.colours = true;
            }
            Piece::Csi(csi) => self.observe_csi(csi),
            Piece::String { kind: b']', body: [b'0' | b'2', b';', title @ ..], .. } => {
                let title = String::from_utf8_lossy(title);
                self.title = Some(title.chars().filter(|it| !it.is_control()).take(TITLE_MAX).collect());
            }
            Piece::Text(_) | Piece::Escape(_) | Piece::String { .. } => {}
        }
    }

    fn observe_csi(&mut self, csi: Csi<'_>) {
        let (first, second) = (csi.number(0), csi.number(1));
        let stack = &mut self.keyboard[usize::from(self.alternate)];
        match (csi.private, csi.action) {
            (Some(b'?'), b"h" | b"l") => csi.numbers().for_each(|mode| self.set(mode, csi.action == b"h")),
            (None, b" q") => self.cursor_style = first,
            (None, b"g") => self.tabs = true,
            (None, b"!p") => {
                self.changed.retain(|mode| ![1, ORIGIN, 7, 25].contains(mode));
                self.keypad = false;
            }
            (Some(b'>'), b"m" | b"n") if first == 4 || csi.parameters.is_empty() => self.other_keys = second,
            (Some(b'>'), b"u") => {
                stack.push(first);
                stack.drain(..stack.len().saturating_sub(KEYBOARD_STACK_MAX));
            }
            (Some(b'<'), b"u") => stack.truncate(stack.len().saturating_sub(first.max(1).into())),
            (Some(b'='), b"u") => {
                let flags = stack.pop().unwrap_or(0);
                stack.push(match second {
                    2 => flags | first,
                    3 => flags & !first,
                    _ => first,
                });
            }
            _ => {}
        }
    }

    fn set(&mut self, mode: u16, on: bool) {
        if matches!(mode, 47 | 1047 | 1049) {
            self.alternate = on;
        } else if PRIVATE.contains(&mode) {
            self.changed.retain(|&changed| changed != mode);
            self.changed.extend((on != ON_AT_FIRST.contains(&mode)).then_some(mode));
        }
    }

    /// Whether a private mode is on; none for one that is not followed.
    pub(super) fn get(&self, mode: u16) -> Option<bool> {
        match mode {
            47 | 1047 | 1049 => Some(self.alternate),
            _ => PRIVATE.contains(&mode).then(|| self.changed.contains(&mode) != ON_AT_FIRST.contains(&mode)),
        }
    }

    pub(super) fn bracketed_paste(&self) -> bool {
        self.changed.contains(&BRACKETED_PASTE)
    }

    pub(super) fn other_keys(&self) -> u16 {
        self.other_keys
    }

    pub(super) fn keyboard_flags(&self) -> u16 {
        self.keyboard[usize::from(self.alternate)].last().copied().unwrap_or(0)
    }

    /// Sets the keyboard flags of the screen that is current.
    pub(super) fn restore_keyboard(&self, alternate: bool) -> String {
        self.keyboard[usize::from(alternate)].iter().map(|flags| format!("\x1b[>{flags}u")).collect()
    }

    /// Sets all the rest on a terminal that is as at first, but for origin mode, which would move the cursor.
    pub(super) fn restore(&self) -> String {
        let switched = self.changed.iter().filter(|mode| **mode != ORIGIN);
        let others = [
            self.keypad.then(|| "\x1b=".into()),
            (self.cursor_style != 0).then(|| format!("\x1b[{} q", self.cursor_style)),
            (self.other_keys != 0).then(|| format!("\x1b[>4;{}m", self.other_keys)),
            self.title.as_ref().map(|title| format!("\x1b]2;{title}\x07")),
        ];
        switched.map(|&mode| switch(mode, !ON_AT_FIRST.contains(&mode))).chain(others.into_iter().flatten()).collect()
    }

    /// Modes whose [`Self::reset`] undoes whatever is followed here, for a terminal in an unknown state.
    pub(super) fn everything() -> Self {
        Self {
            changed: PRIVATE.into(),
            alternate: true,
            other_keys: 1,
            keyboard: [vec![0; KEYBOARD_STACK_MAX], vec![0; KEYBOARD_STACK_MAX]],
            ..Self::default()
        }
    }

    /// Takes a terminal from these modes back to those that a shell expects.
    pub(super) fn reset(&self) -> String {
        let pop = |stack: &[u16]| if stack.is_empty() { String::new() } else { format!("\x1b[<{}u", stack.len()) };
        // CAN ends a sequence that was cut off; mode 2026 would hold back all drawing.
        let mut out = String::from("\x18\x1b[?2026l");
        if self.alternate {
            out += &(pop(&self.keyboard[1]) + "\x1b[?1049l");
        }
        out += &pop(&self.keyboard[0]);
        // Ending a scrolling region moves the cursor, and so does setting tab stops.
        let tabs = self.tabs.then(|| tab_stops((TAB_WIDTH..TtySize::MAX.into()).step_by(TAB_WIDTH)));
        out += &format!("\x1b7\x1b[r{}\x1b8", tabs.unwrap_or_default());
        if self.colours {
            out += "\x1b]104\x07\x1b]110\x07\x1b]111\x07\x1b]112\x07";
        }
        out.extend(self.changed.iter().map(|&mode| switch(mode, ON_AT_FIRST.contains(&mode))));
        if self.other_keys != 0 {
            out += "\x1b[>4m";
        }
        out + "\x1b>\x1b[4l\x1b[0 q" + PLAIN
    }
}

/// Whether a reset leaves no trace of this private mode. 1048 only saves the cursor, and 2026 holds drawing back.
pub(super) fn is_undone(mode: u16) -> bool {
    PRIVATE.contains(&mode) || matches!(mode, 47 | 1047 | 1048 | 1049 | 2026)
}

pub(super) fn switch(mode: u16, on: bool) -> String {
    format!("\x1b[?{mode}{}", if on { 'h' } else { 'l' })
}

/// Follows what is written to a user's terminal, to put it back in order afterwards.
#[derive(Debug, Default)]
pub struct Restorer {
    scanner: Scanner,
    modes: Modes,
}

impl Restorer {
    pub fn observe(&mut self, bytes: &[u8]) {
        self.scanner.scan(bytes, |piece, _| self.modes.observe(piece));
    }

    /// What undoes every mode that is still on.
    pub fn reset(&self) -> String {
        self.modes.reset()
    }
}
