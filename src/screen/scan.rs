//! Cutting a terminal's output into text and whole escape sequences, wherever the reads fell.
//!
//! alacritty's parser does not say which bytes made up a sequence, and buffers a string without bound. vigil needs the
//! bytes to pass some on and keep others back, and to put a checkpoint between two sequences.

const ESC: u8 = 0x1b;
const BEL: u8 = 0x07;
/// CAN and SUB abandon a sequence.
const CANCEL: [u8; 2] = [0x18, 0x1a];
/// A sequence that is longer, which only an image or a clipboard can be, is left out.
const SEQUENCE_MAX: usize = 1 << 20;
/// The same for one that is no string.
const SHORT_MAX: usize = 256;

/// A whole part of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// Characters and single control codes.
    Text(&'a [u8]),
    /// What stands between ESC and the end of a short sequence, such as `(0`.
    Escape(&'a [u8]),
    Csi(Csi<'a>),
    /// A control string. `kind` is the byte after ESC, and `end` is BEL or ST.
    String {
        kind: u8,
        body: &'a [u8],
        end: &'a [u8],
    },
}

/// A control sequence, such as `ESC [ ? 25 $ p`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Csi<'a> {
    /// The `?`.
    pub private: Option<u8>,
    /// The `25`.
    pub parameters: &'a [u8],
    /// The `$p`.
    pub action: &'a [u8],
}

impl<'a> Csi<'a> {
    fn parse(body: &'a [u8]) -> Self {
        let private = body.first().copied().filter(|first| (b'<'..=b'?').contains(first));
        let rest = &body[usize::from(private.is_some())..];
        let (parameters, action) = rest.split_at(rest.iter().take_while(|byte| (b'0'..=b'?').contains(byte)).count());
        Self { private, parameters, action }
    }

    /// The parameters. One that is left out is 0.
    pub fn numbers(&self) -> impl Iterator<Item = u16> + 'a {
        self.parameters.split(|&byte| byte == b';').map(|field| {
            let digits = field.iter().take_while(|byte| byte.is_ascii_digit());
            digits.fold(0u16, |number, digit| number.saturating_mul(10).saturating_add(u16::from(digit - b'0')))
        })
    }

    pub fn number(&self, place: usize) -> u16 {
        self.numbers().nth(place).unwrap_or(0)
    }

    /// The first parameter as a count, which is at least 1.
    pub fn count(&self) -> usize {
        self.number(0).max(1).into()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Text,
    Escape,
    Csi,
    String,
    /// After an ESC in a string: the string ends, or is abandoned for a new sequence.
    StringEscape,
}

/// Holds back the unfinished character or sequence at the end of what it was given.
#[derive(Debug, Default)]
pub struct Scanner {
    state: State,
    held: Vec<u8>,
}

impl Scanner {
    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// Calls `visit` with each piece that `bytes` completes, and with that piece's own bytes.
    pub fn scan(&mut self, mut bytes: &[u8], mut visit: impl FnMut(Piece<'_>, &[u8])) {
        while !bytes.is_empty() {
            bytes = &bytes[self.scan_one(bytes, &mut visit)..];
        }
    }

    /// The same, up to the end of the first text or sequence. It says how many bytes that took.
    pub fn scan_one(&mut self, bytes: &[u8], mut visit: impl FnMut(Piece<'_>, &[u8])) -> usize {
        let mut taken = 0;
        if self.state == State::Text {
            taken = bytes.iter().position(|&byte| byte == ESC).unwrap_or(bytes.len());
            self.held.extend_from_slice(&bytes[..taken]);
            let whole = self.held.len() - if taken == bytes.len() { unfinished_character(&self.held) } else { 0 };
            if whole > 0 {
                visit(Piece::Text(&self.held[..whole]), &self.held[..whole]);
                self.held.drain(..whole);
            }
            if taken == 0 && !bytes.is_empty() {
                self.begin();
                taken = 1;
            }
        }
        while self.state != State::Text && taken < bytes.len() {
            self.step(bytes[taken], &mut visit);
            taken += 1;
        }
        self.held.shrink_to(self.held.len().max(SHORT_MAX) * 2);
        taken
    }

    fn begin(&mut self) {
        self.held.clear();
        self.held.push(ESC);
        self.state = State::Escape;
    }

    fn leave(&mut self) {
        self.held.clear();
        self.state = State::Text;
    }

    fn step(&mut self, byte: u8, visit: &mut impl FnMut(Piece<'_>, &[u8])) {
        if CANCEL.contains(&byte) {
            return self.leave();
        }
        match (self.state, byte) {
            (State::String, ESC) => self.hold(byte, State::StringEscape),
            (State::String, BEL) if self.held[1] == b']' => self.finish(byte, visit),
            (State::String, _) => self.hold(byte, State::String),
            (State::StringEscape, b'\\') => self.finish(byte, visit),
            (State::StringEscape, _) => {
                self.begin();
                self.step(byte, visit);
            }
            (_, ESC) => self.begin(),
            // A terminal carries out a control code even in the middle of a sequence.
            (_, ..0x20) => visit(Piece::Text(&[byte]), &[byte]),
            (_, 0x7f..) => {}
            (State::Escape, b'[') if self.held.len() == 1 => self.hold(byte, State::Csi),
            (State::Escape, b']' | b'P' | b'X' | b'^' | b'_') if self.held.len() == 1 => self.hold(byte, State::String),
            (State::Escape, 0x30..) | (State::Csi, 0x40..) => self.finish(byte, visit),
            (state, _) => self.hold(byte, state),
        }
    }

    fn hold(&mut self, byte: u8, next: State) {
        if self.held.len() <= SEQUENCE_MAX {
            self.held.push(byte);
        }
        self.state = next;
    }

    fn finish(&mut self, last: u8, visit: &mut impl FnMut(Piece<'_>, &[u8])) {
        self.held.push(last);
        let raw = self.held.as_slice();
        let piece = match self.state {
            State::Csi => Piece::Csi(Csi::parse(&raw[2..])),
            State::String | State::StringEscape => {
                let (body, end) = raw[2..].split_at(raw.len() - if last == BEL { 3 } else { 4 });
                Piece::String { kind: raw[1], body, end }
            }
            State::Escape | State::Text => Piece::Escape(&raw[1..]),
        };
        if raw.len() <= if matches!(piece, Piece::String { .. }) { SEQUENCE_MAX } else { SHORT_MAX } {
            visit(piece, raw);
        }
        self.leave();
    }
}

/// How many bytes at the end are the beginning of a UTF-8 character.
fn unfinished_character(text: &[u8]) -> usize {
    let tail = &text[text.len().saturating_sub(3)..];
    let unfinished = |from: &usize| {
        str::from_utf8(&tail[*from..]).is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (0..tail.len()).find(unfinished).map_or(0, |from| tail.len() - from)
}
