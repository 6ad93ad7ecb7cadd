//! Which of a program's output an attached client's terminal gets.
//!
//! Only what is known to be harmless passes: nothing that the terminal would answer, and no setting that detaching
//! does not undo.

use super::modes;
use super::scan::{Csi, Piece};

/// The operating system commands that pass: titles, the palette and colours, the directory, links, notifications,
/// the clipboard, and a shell's marks.
const COMMANDS: [&[u8]; 18] = [
    b"0", b"1", b"2", b"4", b"7", b"8", b"9", b"10", b"11", b"12", b"52", b"99", b"104", b"110", b"111", b"112",
    b"133", b"777",
];

/// Adds what a viewer is to get for `piece`, which is no question.
pub fn to_viewers(piece: Piece<'_>, raw: &[u8], out: &mut Vec<u8>) {
    let passes = match piece {
        Piece::Text(text) if text.iter().all(|byte| matches!(byte, 0x07..=0x0f | b' '..=b'~')) => true,
        // A terminal answers ENQ, and takes U+0080 to U+009F for the beginnings of sequences.
        Piece::Text(text) => {
            let mut text = String::from_utf8_lossy(text).into_owned();
            text.retain(|character| !character.is_control() || matches!(character, '\x07'..='\x0f'));
            return out.extend(text.into_bytes());
        }
        Piece::Escape(escape) => {
            matches!(escape, [b'7' | b'8' | b'=' | b'>' | b'D' | b'E' | b'H' | b'M' | b'c'] | [b'(' | b')', _] | b"#8")
        }
        Piece::Csi(csi @ Csi { action: b"h" | b"l", .. }) => return switches(csi, out),
        Piece::Csi(csi) => passes(csi),
        Piece::String { kind, body, .. } => {
            str::from_utf8(body).is_ok_and(|body| !body.contains(|it| matches!(it, '\u{80}'..='\u{9f}')))
                && passes_string(kind, body)
        }
    };
    if passes {
        out.extend_from_slice(raw);
    }
}

fn switches(csi: Csi<'_>, out: &mut Vec<u8>) {
    for mode in csi.numbers() {
        match csi.private {
            None if mode == 4 => out.extend([b"\x1b[4", csi.action].concat()),
            Some(b'?') if modes::is_undone(mode) => out.extend(modes::switch(mode, csi.action == b"h").into_bytes()),
            _ => {}
        }
    }
}

fn passes(csi: Csi<'_>) -> bool {
    match (csi.private, csi.action) {
        (None, [action]) => b"@ABCDEFGHIJKLMPSTXZ`abdefgmrsu".contains(action),
        (None, b" q" | b"!p") | (Some(b'?'), b"J" | b"K") | (Some(b'<' | b'=' | b'>'), b"u") => true,
        (Some(b'>'), b"m" | b"n") => csi.number(0) == 4 || csi.parameters.is_empty(),
        _ => false,
    }
}

/// Images pass too: sixels, kitty's and iTerm's.
fn passes_string(kind: u8, body: &[u8]) -> bool {
    let mut fields = body.split(|&byte| byte == b';');
    match kind {
        b']' if body.starts_with(b"1337;File=") => true,
        b']' => fields.next().is_some_and(|command| COMMANDS.contains(&command)) && !fields.any(is_question),
        b'P' => body.iter().find(|byte| !matches!(byte, b'0'..=b'9' | b';')) == Some(&b'q'),
        b'_' => body.starts_with(b"G"),
        _ => false,
    }
}

fn is_question(field: &[u8]) -> bool {
    field == b"?" || field.split(|&byte| byte == b':').any(|key| key == b"p=?")
}
