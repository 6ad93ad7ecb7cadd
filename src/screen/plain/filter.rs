//! Taking the control sequences out of output that went to no terminal of vigil's.

use crate::screen::scan::{Csi, Piece, Scanner};

/// The most bytes of style sequences that are carried from one chunk to the next.
const STYLE_MAX: usize = 256;

/// One stream's filter. What it gives is UTF-8.
#[derive(Debug, Default)]
pub struct Filter {
    scanner: Scanner,
    /// Whether colours, carriage returns and backspaces stay. None of those changes a terminal's modes.
    styled: bool,
    /// The style sequences since the last reset.
    style: String,
    /// Whether the line has text, and whether a carriage return has come after that.
    mid_line: bool,
    returned: bool,
    /// The next bytes follow a gap.
    cut: bool,
}

/// The bytes from the first that can begin a character.
pub fn at_character(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take(3).take_while(|byte| matches!(byte, 0x80..0xc0)).count()..]
}

impl Filter {
    pub fn new(styled: bool) -> Self {
        Self { styled, ..Self::default() }
    }

    /// Some bytes are missing before the next.
    pub fn skip(&mut self) {
        (self.scanner, self.cut) = (Scanner::default(), true);
    }

    /// The result ends in the default style, so that a reader may stop anywhere.
    pub fn feed(&mut self, mut bytes: &[u8]) -> String {
        if self.cut {
            bytes = at_character(bytes);
            self.cut = bytes.is_empty();
        }
        let (mut out, mut scanner) = (self.style.clone(), std::mem::take(&mut self.scanner));
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let (line, end) = line.split_at(line.len() - usize::from(line.ends_with(b"\n")));
            scanner.scan(line, |piece, raw| self.take(piece, raw, &mut out));
            // A stray ESC must not swallow the rest of a log, so no sequence goes past its line.
            if !end.is_empty() {
                scanner = Scanner::default();
                self.take(Piece::Text(end), end, &mut out);
            }
        }
        self.scanner = scanner;
        if self.style.is_empty() { out } else { out + "\x1b[m" }
    }

    fn take(&mut self, piece: Piece<'_>, raw: &[u8], out: &mut String) {
        match piece {
            Piece::Text(text) => String::from_utf8_lossy(text).chars().for_each(|character| self.put(character, out)),
            Piece::Csi(Csi { private: None, action: b"m", parameters }) if self.styled => {
                let sequence = String::from_utf8_lossy(raw);
                let resets = parameters.iter().all(|&byte| byte == b'0');
                if resets || self.style.len() > STYLE_MAX {
                    self.style.clear();
                }
                self.style.extend((!resets).then_some(&*sequence));
                out.push_str(&sequence);
            }
            // A progress bar erases the rest of its line.
            Piece::Csi(Csi { private: None, action: b"K", .. }) if self.styled => {
                out.push_str(&String::from_utf8_lossy(raw));
            }
            _ => {}
        }
    }

    /// Where a carriage return is dropped, what is written over a line becomes a line of its own.
    fn put(&mut self, character: char, out: &mut String) {
        match character {
            '\r' | '\x08' if self.styled => out.push(character),
            '\r' => self.returned = self.mid_line,
            '\n' => {
                (self.mid_line, self.returned) = (false, false);
                out.push('\n');
            }
            _ if character.is_control() && character != '\t' => {}
            _ => {
                out.extend(std::mem::take(&mut self.returned).then_some('\n'));
                out.push(character);
                self.mid_line = true;
            }
        }
    }
}
