//! The emulator, its checkpoints and its viewers.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::attach::{Message, Viewer};
use super::modes::Modes;
use super::scan::Scanner;
use super::*;
use crate::logs::Writer;
use crate::protocol::keeper::Streams;

const SMALL: TtySize = TtySize { rows: 5, cols: 12 };
const EDITOR: &str = "$ edit\r\n\x1b[>1u\x1b[?1049h\x1b[>5u\x1b[>4;2m\x1b[?1;1002;1006;2004h\x1b=\x1b[?25l\x1b[5 q\
                      \x1b[H\x1b[1;31mtitle\x1b[m\x1b[2;4r\x1b[3;2Htext";

fn fed(output: &str) -> Emulator {
    let mut emulator = Emulator::new(SMALL);
    emulator.feed(output.as_bytes());
    emulator
}

fn modes_after(output: &str) -> Modes {
    let mut modes = Modes::default();
    Scanner::default().scan(output.as_bytes(), |piece, _| modes.observe(piece));
    modes
}

#[test]
fn a_question_is_answered_and_kept_from_viewers_wherever_it_is_cut() {
    let output = "é\x1b[6nb\x1b]11;?\x1b\\\x1b[>3u\x1b[?u\x1b[?2004$p\x1b[18t\x1b[c".as_bytes();
    let answers = "\x1b[1;2R\x1b]11;rgb:0000/0000/0000\x1b\\\x1b[?3u\x1b[?2004;2$y\x1b[8;5;12t\x1b[?62;22c";
    for cut in 0..output.len() {
        let mut emulator = Emulator::new(SMALL);
        let (first, second) = (emulator.feed(&output[..cut]), emulator.feed(&output[cut..]));
        assert!(str::from_utf8(&first.shown).is_ok());
        assert_eq!([first.shown, second.shown].concat(), "éb\x1b[>3u".as_bytes());
        assert_eq!([first.answers, second.answers].concat(), answers.as_bytes());
    }
}

#[test]
fn a_redraw_brings_back_both_screens_and_every_mode() {
    let redraw = fed(EDITOR).redraw();
    assert_eq!(modes_after(&format!("\x1b[?1049h\x1b[>9u\x1b[?1003h\x1b]0;cut{redraw}")), modes_after(EDITOR));
    let mut copy = fed(&redraw);
    assert_eq!(copy.capture(false), "title\n\n text\n");
    assert!(copy.capture(true).contains("31"));
    copy.feed(b"\n\n!");
    assert_eq!(copy.capture(false), "title\n text\n\n     !\n", "only the region scrolls");
    copy.feed(b"\x1b[?1049l$");
    assert_eq!(copy.capture(false), "$ edit\n$\n");
}

#[test]
fn a_reset_undoes_every_mode() {
    let mut restorer = Restorer::default();
    restorer.observe(EDITOR.as_bytes());
    assert_eq!(modes_after(&format!("{EDITOR}{}", restorer.reset())), Modes::default());
    assert!(!Restorer::default().reset().contains("1049"), "leaving a screen that was never entered moves the cursor");
}

#[test]
fn sequences_that_vt100_lacks_are_drawn() {
    assert_eq!(fed("\x1b(0lqk\x1b(Bq\x1bEab\x1b[s\x1bDc\x1b[ud\t\x1b[ZE").capture(false), "┌─┐q\nEbd\n  c\n");
}

#[test]
fn a_string_that_never_ends_takes_bounded_memory() {
    let mut emulator = fed("\x1b]52;c;");
    assert_eq!(emulator.feed(&vec![b'A'; 2 << 20]), Fed::default());
    assert!(emulator.held() < (1 << 20) + 8);
    assert_eq!(emulator.feed(b"\x07after").shown, b"after");
}

#[test]
fn a_paste_is_bracketed_on_request_and_cannot_end_itself() {
    let dir = TempDir::new().unwrap();
    let mut screen = Screen::open(dir.path().into(), SMALL);
    assert_eq!(screen.paste(b"a\nb\r\nc"), b"a\rb\rc");
    screen.feed(b"\x1b[?2004h");
    assert_eq!(screen.paste(b"a\n\x1b[201~b"), b"\x1b[200~a\r[201~b\x1b[201~");
    assert_eq!(screen.paste(b"y"), b"y");
}

#[test]
fn a_screen_is_rebuilt_after_the_log_has_dropped_its_beginning() {
    let dir = TempDir::new().unwrap();
    let mut log = Writer::open(dir.path().into(), &Streams { log_max: 64, ..Streams::default() }, &Default::default());
    let mut screen = Screen::open(dir.path().into(), TtySize::default());
    screen.resize(SMALL);
    for output in [EDITOR, &"\x1b[3;6H".repeat(200_000), " more\x1b[3"] {
        log.append(Stream::Stdout, &output.as_bytes()[output.len().saturating_sub(200)..]);
        screen.feed(output.as_bytes());
    }
    let mut rebuilt = Screen::open(dir.path().into(), TtySize::default());
    assert_eq!((rebuilt.size(), rebuilt.redraw()), (SMALL, screen.redraw()));
    assert_eq!(rebuilt.feed(b"1m").shown, b"\x1b[31m");
    assert_eq!(last_screen(dir.path()).capture(false), "title\n\n text more\n");
}

fn viewer(read_only: bool) -> (Viewer, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (Viewer::new(ours.into(), read_only).unwrap(), theirs)
}

#[test]
fn a_viewer_that_falls_behind_is_skipped_and_then_redrawn() {
    let dir = TempDir::new().unwrap();
    let (mut screen, (mut viewer, mut client)) = (Screen::open(dir.path().into(), SMALL), viewer(false));
    for _ in 0..256 {
        viewer.show(&[b'x'; 64 << 10]);
        viewer.flush(&screen).unwrap();
    }
    viewer.show(&screen.feed(b"latest").shown);
    client.set_nonblocking(true).unwrap();
    let mut seen = Vec::new();
    while viewer.has_unsent() {
        viewer.flush(&screen).unwrap();
        client.read_to_end(&mut seen).unwrap_err();
    }
    assert!(seen.len() < 8 << 20 && seen.ends_with(&screen.redraw()));
}

#[test]
fn the_size_follows_whoever_types_unless_they_only_watch() {
    let dir = TempDir::new().unwrap();
    let other_size = Screen::open(dir.path().into(), TtySize::default());
    let (mut viewer_one, mut client) = viewer(false);
    let (resize, input) = (Message::Resize(SMALL).encode(), Message::Input(b"ls".into()).encode());
    client.write_all(&[&resize, &input[..4]].concat()).unwrap();
    assert_eq!([(); 2].map(|()| viewer_one.receive().unwrap()), [Some(Message::Resize(SMALL)), None]);
    viewer_one.flush(&other_size).unwrap();
    client.write_all(&input[4..]).unwrap();
    let typed = [Some(Message::Resize(SMALL)), Some(Message::Input(b"ls".into())), None];
    assert_eq!([(); 3].map(|()| viewer_one.receive().unwrap()), typed);

    let (mut watcher, mut client) = viewer(true);
    client.write_all(&[resize, input].concat()).unwrap();
    assert_eq!(watcher.receive().unwrap(), None);
}

fn any_output() -> impl Strategy<Value = String> {
    prop_oneof![
        "[a-z \r\n\t\x08]{1,9}",
        "[世é😀❤\u{301}\u{200d}\u{fe0f}]{1,4}",
        "\x1b\\[([0-9]|65535)?(;[0-9])?[@ABCDEFGHJKLMPSTXZ`bdfmrsu]",
        "\x1b\\[\\?(6|7|47|1047|1048|1049)[hl]",
        "\x1b(7|8|M|D|E|c|\\(0|\\(B|\\[!p)",
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// A panic here would end the keeper.
    #[test]
    fn any_output_at_any_size_can_be_drawn_and_redrawn(
        steps in prop::collection::vec((0..7u16, 0..9u16, prop::collection::vec(any_output(), 0..12)), 1..5),
    ) {
        let mut emulator = Emulator::new(SMALL);
        for (rows, cols, output) in steps {
            emulator.resize(TtySize { rows, cols });
            emulator.feed(output.concat().as_bytes());
            let mut copy = Emulator::new(emulator.size());
            copy.feed(emulator.redraw().as_bytes());
            emulator.capture(true);
            prop_assert_eq!(copy.screen().alternate_screen(), emulator.screen().alternate_screen());
        }
    }
}
