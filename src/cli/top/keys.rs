//! The keys of `top`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Up,
    Down,
    PageUp,
    PageDown,
    First,
    Last,
    NextApproval,
    Attach,
    Stop,
    Yes,
    No,
    Quit,
    Other,
}

/// What marks a paste, whose text is no command.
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
                _ => 1,
            };
            let key;
            (key, typed) = typed.split_at(length.min(typed.len()));
            if PASTE.contains(&key) {
                self.pasting = key == PASTE[0];
            } else if !self.pasting {
                keys.push(meaning(key));
            }
        }
        keys
    }
}

fn meaning(key: &[u8]) -> Key {
    match key {
        b"k" | [0x1b, _, b'A'] => Key::Up,
        b"j" | [0x1b, _, b'B'] => Key::Down,
        b"\x1b[5~" => Key::PageUp,
        b"\x1b[6~" => Key::PageDown,
        b"g" | b"\x1b[1~" | [0x1b, _, b'H'] => Key::First,
        b"G" | b"\x1b[4~" | [0x1b, _, b'F'] => Key::Last,
        b"\t" => Key::NextApproval,
        b"a" | b"\r" => Key::Attach,
        b"s" => Key::Stop,
        b"y" => Key::Yes,
        b"n" => Key::No,
        b"q" | b"\x03" => Key::Quit,
        _ => Key::Other,
    }
}
