//! The bytes of a keyboard, as keys.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Up,
    Down,
    PageUp,
    PageDown,
    Home,
    End,
    Tab,
    Enter,
    Escape,
    Backspace,
    Interrupt,
    Typed(char),
    /// It can be searched for, and is never a command.
    Pasted(char),
    Other,
}

/// What marks a paste.
const PASTE: [&[u8]; 2] = [b"\x1b[200~", b"\x1b[201~"];

#[derive(Debug, Default)]
pub struct Decoder {
    pasting: bool,
}

impl Decoder {
    pub fn keys(&mut self, mut typed: &[u8]) -> Vec<Key> {
        let mut keys = Vec::new();
        while !typed.is_empty() {
            let length = match typed {
                [0x1b, b'[' | b'O', rest @ ..] => 3 + rest.iter().take_while(|&&byte| byte < 0x40).count(),
                [lead @ 0xc0..=0xff, ..] => lead.leading_ones() as usize,
                _ => 1,
            };
            let key;
            (key, typed) = typed.split_at(length.min(typed.len()));
            match meaning(key) {
                _ if PASTE.contains(&key) => self.pasting = key == PASTE[0],
                Key::Typed(character) if self.pasting => keys.push(Key::Pasted(character)),
                _ if self.pasting => {}
                key => keys.push(key),
            }
        }
        keys
    }
}

fn meaning(key: &[u8]) -> Key {
    match key {
        [0x1b, _, b'A'] => Key::Up,
        [0x1b, _, b'B'] => Key::Down,
        b"\x1b[5~" => Key::PageUp,
        b"\x1b[6~" => Key::PageDown,
        b"\x1b[1~" | [0x1b, _, b'H'] => Key::Home,
        b"\x1b[4~" | [0x1b, _, b'F'] => Key::End,
        b"\t" => Key::Tab,
        b"\r" => Key::Enter,
        b"\x1b" => Key::Escape,
        b"\x7f" | b"\x08" => Key::Backspace,
        b"\x03" => Key::Interrupt,
        _ => {
            let character = str::from_utf8(key).ok().and_then(|text| text.chars().next());
            character.filter(|character| !character.is_control()).map_or(Key::Other, Key::Typed)
        }
    }
}
