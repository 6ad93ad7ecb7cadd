//! Logs as text.

use super::*;
use crate::api::{LogRecord, Stream, Time};
use crate::screen::plain::{Plain, Treatment};

pub fn plain(treatment: Treatment, tail: Option<u64>) -> Plain {
    let mut plain = Plain::new([treatment; 2], tail);
    plain.push(LogRecord::Resized { offset: 0, size: SMALL });
    plain
}

fn push(plain: &mut Plain, micros: i64, bytes: &[u8]) {
    let (time, data) = (Time::from_micros(micros), bytes.to_vec().into());
    plain.push(LogRecord::Output { stream: Stream::Stdout, offset: 0, time, data });
}

fn timed(plain: &mut Plain) -> Vec<(i64, String)> {
    let text = |record| match record {
        LogRecord::Output { time, data, .. } => Some((time.as_micros(), data.0.into_string().unwrap())),
        _ => None,
    };
    plain.filter_map(text).collect()
}

/// What is given out after `bytes`.
pub fn after(plain: &mut Plain, bytes: impl AsRef<[u8]>) -> String {
    push(plain, 0, bytes.as_ref());
    timed(plain).into_iter().map(|(_, text)| text).collect()
}

fn whole(treatment: Treatment, tail: Option<u64>, output: &str) -> String {
    let mut plain = plain(treatment, tail);
    let text = after(&mut plain, output);
    plain.flush(true);
    text + &after(&mut plain, "")
}

#[test]
fn a_terminal_gives_each_line_once_in_its_last_form() {
    let lines = numbers(1..=9, "\r\n");
    let output = format!("{lines}10%\r\x1b[K100%\r\nwait\r\n\x1b[A\x1b[2Kone line that is wider than the screen\r\n$ ");
    let last = "100%\none line that is wider than the screen\n$\n";
    assert_eq!(whole(Treatment::Drawn, None, &output), numbers(1..=9, "\n") + last);
    assert_eq!(whole(Treatment::Drawn, Some(3), &output), last);
    assert_eq!(whole(Treatment::Drawn, Some(0), &output), "");
}

#[test]
fn a_full_screen_program_gives_its_last_screen_between_what_came_before_and_after() {
    let output = format!("{EDITOR}\x1b[?1049l\x1b[r\ndone\r\n{}", numbers(1..=5, "\r\n"));
    assert_eq!(whole(Treatment::Drawn, None, &output), "$ edit\ntitle\n\n text\ndone\n1\n2\n3\n4\n5\n");
    assert_eq!(whole(Treatment::Drawn, None, EDITOR), "$ edit\ntitle\n\n text\n");
}

#[test]
fn a_follower_gets_lines_that_stay_and_gets_none_twice() {
    let mut plain = plain(Treatment::Drawn, None);
    let mut settled = |output: &str| {
        let text = after(&mut plain, output);
        plain.settle();
        text + &after(&mut plain, "")
    };
    assert_eq!(["a\r\na\r\n1%", "\r2%", "\r3%"].map(&mut settled), ["", "a\na\n", ""]);
    assert_eq!(["\rSure? ", "", "y\r\n", ""].map(&mut settled), ["", "Sure?", "", " y\n"]);
    assert_eq!(["a\r\nb\r\nc\r\nd\r\ne\r\n", ""].map(&mut settled), ["a\n", "b\nc\nd\ne\n"]);
}

#[test]
fn a_line_has_the_time_of_its_first_character() {
    let mut plain = plain(Treatment::Drawn, None);
    let mut lines = Vec::new();
    for (time, output) in (1..).zip(["a\r\n", "b", "c\r\n", "d\r\ne\r\nf\r\n", "g"]) {
        push(&mut plain, time, output.as_bytes());
        lines.extend(timed(&mut plain));
    }
    plain.flush(true);
    lines.extend(timed(&mut plain));
    assert_eq!(lines.iter().map(|(time, _)| *time).collect::<Vec<_>>(), [1, 2, 4, 4, 4, 5]);
}

#[test]
fn other_output_loses_its_sequences_or_all_but_its_colours() {
    let output = "\x1b[?1049h\x1b[31mred\x1b[6n\u{9b}c\x05\r\n1%\r2%\x1b[m\tx\x1b]0;never ended\nnext\n";
    assert_eq!(whole(Treatment::Text, None, output), "redc\n1%\n2%\tx\nnext\n");
    assert_eq!(whole(Treatment::Styled, None, output), "\x1b[31mredc\r\n1%\r2%\x1b[m\tx\nnext\n");
    let mut styled = plain(Treatment::Styled, None);
    assert_eq!(["\x1b[8ma", "b"].map(|part| after(&mut styled, part)), ["\x1b[8ma\x1b[m", "\x1b[8mb\x1b[m"]);
}

#[test]
fn text_after_a_gap_begins_at_a_character() {
    for treatment in [Treatment::Styled, Treatment::Text, Treatment::Drawn] {
        let mut plain = plain(treatment, None);
        plain.push(LogRecord::Dropped { stream: Stream::Stdout, offset: 0, bytes: 1 });
        assert_eq!(plain.by_ref().count(), 1);
        let text = after(&mut plain, &"世界\n".as_bytes()[1..]);
        plain.flush(true);
        assert_eq!(text + &after(&mut plain, ""), "界\n");
    }
}
