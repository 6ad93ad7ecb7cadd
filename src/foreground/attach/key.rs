//! The key that detaches, in each of the forms that a terminal may give it.

use std::fmt;
use std::str::FromStr;

/// Ctrl and this character, which is in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DetachKey(u8);

const CTRL: u32 = 4;
/// Caps Lock and Num Lock, which kitty's protocol reports among the modifiers.
const LOCKS: u32 = 64 | 128;

impl Default for DetachKey {
    fn default() -> Self {
        Self(b']')
    }
}

impl DetachKey {
    pub const INTERRUPT: Self = Self(b'c');

    /// Where it is first pressed in `typed`.
    pub fn find(self, typed: &[u8]) -> Option<usize> {
        (0..typed.len()).find(|&at| typed[at] == self.0 & 0x1f || self.is_reported(&typed[at..]).unwrap_or(false))
    }

    /// A program can have keys reported as `CSI code ; modifiers u` (kitty) or `CSI 27 ; modifiers ; code ~` (xterm).
    fn is_reported(self, typed: &[u8]) -> Option<bool> {
        let body = typed.strip_prefix(b"\x1b[")?;
        let end = body.iter().position(|byte| !matches!(byte, b'0'..=b';'))?;
        let fields = str::from_utf8(&body[..end]).ok()?.split(';').map(|field| field.split(':').next()?.parse().ok());
        let (code, modifiers): (u32, u32) = match (body[end], &fields.collect::<Option<Vec<_>>>()?[..]) {
            (b'u', &[code, modifiers, ..]) | (b'~', &[27, modifiers, code]) => (code, modifiers),
            _ => return None,
        };
        Some(code == u32::from(self.0) && modifiers.checked_sub(1)? & !LOCKS == CTRL)
    }
}

impl FromStr for DetachKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        match ["ctrl-", "ctrl+", "c-", "^"].iter().find_map(|prefix| lower.strip_prefix(prefix)).map(str::as_bytes) {
            Some(&[key @ (b'a'..=b'z' | b'\\' | b']' | b'^' | b'_' | b'@')]) => Ok(Self(key)),
            _ => Err(format!("{text:?} is not a detach key; write ctrl- and a letter or one of \\ ] ^ _ @")),
        }
    }
}

impl fmt::Display for DetachKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ctrl-{}", char::from(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_is_found_in_every_keyboard_mode() {
        let find = |typed: &str| "Ctrl-]".parse::<DetachKey>().unwrap().find(typed.as_bytes());
        for typed in ["ab\x1d", "ab\x1b[93;5u", "ab\x1b[93:125;133:1u", "ab\x1b[27;5;93~"] {
            assert_eq!(find(typed), Some(2), "{typed:?}");
        }
        for typed in ["]", "\x1b[93u", "\x1b[93;7u", "\x1b[94;5u", "\x1b[93;5"] {
            assert_eq!(find(typed), None, "{typed:?}");
        }
    }
}
