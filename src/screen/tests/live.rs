//! A live screen's steps, its checkpoints and its viewers.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use tempfile::TempDir;

use super::*;
use crate::api::Stream;
use crate::lifecycle::Mono;
use crate::logs::Writer;
use crate::protocol::keeper::Streams;
use crate::screen::attach::{Message, Viewer};
use crate::screen::{Done, Place, Screen, View, last_screen, sizes};

/// A screen and its log.
struct Held {
    dir: TempDir,
    log: Writer,
    log_max: u64,
    screen: Screen<()>,
}

impl Held {
    fn new(log_max: u64) -> Self {
        let dir = TempDir::new().unwrap();
        let log = Writer::open(dir.path().into(), &Streams { log_max, ..Streams::default() }, &Default::default());
        Self { screen: Screen::open(dir.path(), SMALL, 100, log_max), dir, log, log_max }
    }

    fn print(&mut self, bytes: impl AsRef<[u8]>) {
        self.log.append(Stream::Stdout, bytes.as_ref());
        self.screen.push(bytes.as_ref(), self.log.len(Stream::Stdout));
    }

    /// Does all the work a step at a time, and gives what came of it.
    fn work(&mut self) -> Vec<Done<()>> {
        std::iter::from_fn(|| self.screen.due().map(|_| self.screen.work(Mono(0)))).flatten().collect()
    }

    fn view(&mut self, view: View) -> String {
        self.screen.ask(view, ());
        let text = |done| if let Done::Viewed((), text) = done { text.ok() } else { None };
        self.work().into_iter().find_map(text).unwrap()
    }

    fn text(&mut self) -> String {
        self.view(View::Capture { formatted: false, history: usize::MAX })
    }

    /// As a new keeper does.
    fn reopen(&mut self) {
        self.screen = Screen::open(self.dir.path(), self.screen.size(), 100, self.log_max);
    }
}

#[test]
fn a_turn_that_is_over_draws_one_sequence_and_no_more() {
    let mut held = Held::new(1 << 20);
    held.work();
    held.print("\x1b#8".repeat(50));
    held.screen.work(Mono(0));
    assert_eq!(held.screen.backlog().len(), 49 * 3);
}

#[test]
fn a_sequence_that_covers_a_large_screen_takes_many_turns_and_is_whole_after_an_upgrade_between_them() {
    let mut held = Held::new(1 << 20);
    held.screen.resize(TtySize { rows: 100, cols: 1000 });
    held.work();
    for sequence in ["\x1b#8", "\x1b[41m\x1b[99S", "\x1b[42m\x1b[99L", "\x1b[?1049h", "\x1b#8", "\x1bc"] {
        held.print(sequence);
        assert!(held.work().len() > 10, "{sequence:?}");
    }
    held.print("\x1b#8");
    held.screen.work(Mono(0));
    held.reopen();
    assert_eq!(held.view(View::Capture { formatted: false, history: 0 }), ("E".repeat(1000) + "\n").repeat(100));
}

#[test]
fn a_screen_and_its_history_are_rebuilt_after_the_log_has_dropped_their_beginning() {
    let mut held = Held::new(64);
    for output in [&numbers(1..=30, "\r\n"), EDITOR, " more\x1b[3"] {
        held.print(output);
        held.work();
    }
    let before = held.view(View::Redraw { history: usize::MAX });
    held.reopen();
    assert_eq!(held.view(View::Redraw { history: usize::MAX }), before);
    held.print("1m");
    assert!(matches!(&held.work()[..], [Done::Drew(fed)] if fed.shown == b"\x1b[31m"));
    let last = last_screen(held.dir.path(), TtySize::default(), 100).unwrap();
    assert_eq!(all(&last, false), numbers(1..=27, "\n") + "title\n\n text more\n");
}

#[test]
fn output_is_drawn_at_the_size_that_it_was_written_for() {
    let (mut held, wide) = (Held::new(1 << 20), TtySize { rows: 5, cols: 20 });
    held.print("\x1b[99Ga\r\n");
    held.screen.resize(wide);
    held.print("\x1b[99Gb");
    let drawn = format!("{:>12}\n{:>20}\n", "a", "b");
    assert_eq!(held.text(), drawn);
    held.reopen();
    assert_eq!(held.text(), drawn);
    let places = [Place { offset: 0, size: SMALL }, Place { offset: 8, size: wide }];
    assert_eq!(sizes(held.dir.path(), TtySize::default()).unwrap(), places);
}

#[test]
fn a_panic_costs_the_sequence_that_caused_it_and_the_screen_is_rebuilt_from_the_log() {
    let mut held = Held::new(1 << 20);
    held.print([b"before\r\n", POISON, b"\x1b[mafter"].concat());
    assert_eq!(held.text(), "before\nafter\n");
    held.reopen();
    assert_eq!(held.text(), "before\nafter\n", "the next keeper does not meet it");

    held.log.append(Stream::Stdout, POISON);
    held.reopen();
    assert_eq!(held.text(), "", "a log that cannot be replayed costs the screen");
    held.print("still alive");
    assert_eq!(held.text(), "still alive\n");
}

fn viewer(read_only: bool) -> (Viewer, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (Viewer::new(ours.into(), read_only, 50).unwrap(), theirs)
}

#[test]
fn a_viewer_that_falls_behind_is_skipped_and_then_redrawn_without_the_history() {
    let (mut viewer, mut client) = viewer(false);
    assert_eq!(viewer.wants_redraw(), Some(50));
    viewer.offer_redraw(50, "first");
    for _ in 0..256 {
        viewer.show(&[b'x'; 64 << 10]);
        viewer.flush(SMALL).unwrap();
    }
    client.set_nonblocking(true).unwrap();
    let mut seen = Vec::new();
    while !viewer.is_current() {
        viewer.offer_redraw(0, "again");
        viewer.flush(SMALL).unwrap();
        client.read_to_end(&mut seen).unwrap_err();
    }
    assert!(seen.len() < 8 << 20 && seen.starts_with(b"firstx") && seen.ends_with(b"xagain"));
}

#[test]
fn the_size_follows_whoever_types_unless_they_only_watch() {
    let (mut viewer_one, mut client) = viewer(false);
    let (resize, input) = (Message::Resize(SMALL).encode(), Message::Input(b"ls".into()).encode());
    client.write_all(&[&resize, &input[..4]].concat()).unwrap();
    assert_eq!([(); 2].map(|()| viewer_one.receive().unwrap()), [Some(Message::Resize(SMALL)), None]);
    viewer_one.flush(TtySize::default()).unwrap();
    client.write_all(&input[4..]).unwrap();
    let typed = [Some(Message::Resize(SMALL)), Some(Message::Input(b"ls".into())), None];
    assert_eq!([(); 3].map(|()| viewer_one.receive().unwrap()), typed);

    let (mut watcher, mut client) = viewer(true);
    client.write_all(&[resize, input].concat()).unwrap();
    assert_eq!(watcher.receive().unwrap(), None);
}

#[test]
fn a_checkpoint_that_vt100_drew_opens_whole() {
    let mut held = Held::new(1 << 20);
    std::fs::write(held.dir.path().join("screen"), include_bytes!("vt100.screen")).unwrap();
    held.screen = Screen::open(held.dir.path(), TtySize::default(), 100, 1 << 20);
    let styled = held.view(View::Capture { formatted: true, history: 100 });
    assert_eq!(styled, "\x1b[1;31mtitle\x1b[m\n\n \x1b[44mtext\x1b[m é\n");
    assert!(held.screen.bracketed_paste());
    let mut last = last_screen(held.dir.path(), SMALL, 100).unwrap();
    last.feed(b"\x1b[?1049l$");
    assert_eq!(all(&last, false), "$ edit 世界\n$\n");
}
