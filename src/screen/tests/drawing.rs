//! What the emulator draws, answers and passes on.

use super::*;
use crate::screen::Restorer;
use crate::screen::emulator::Fed;

fn resize(emulator: &mut Emulator, rows: u16, cols: u16) {
    steps::finish(emulator.resize(TtySize { rows, cols }));
}

#[test]
fn a_question_is_answered_and_kept_from_viewers_wherever_it_is_cut() {
    let output = "é\x1b[6nb\x1b]11;?\x1b\\\x1b[>3u\x1b[?u\x1b[?2004$p\x1b[18t\x1b[c".as_bytes();
    let answers = "\x1b[1;2R\x1b]11;rgb:0000/0000/0000\x1b\\\x1b[?3u\x1b[?2004;2$y\x1b[8;5;12t\x1b[?62;22c";
    for cut in 0..output.len() {
        let mut emulator = fed("");
        let (first, second) = (emulator.feed(&output[..cut]), emulator.feed(&output[cut..]));
        assert!(str::from_utf8(&first.shown).is_ok());
        assert_eq!([first.shown, second.shown].concat(), "éb\x1b[>3u".as_bytes());
        assert_eq!([first.answers, second.answers].concat(), answers.as_bytes());
    }
}

#[test]
fn viewers_get_nothing_that_they_would_answer_or_that_a_detach_would_not_undo() {
    for unsafe_output in [
        "\x05",
        "\u{9b}",
        "\x1b[1;1;1;1;1;1*y",
        "\x1b[?69h",
        "\x1b[20h",
        "\x1b[8;9;9t",
        "\x1b[5i",
        "\x1b]4;1;?;2;red\x07",
        "\x1b]50;font\x07",
        "\x1b]2;\u{9c}\u{9b}6n\x07",
        "\x1bP1;1|17/6c73\x1b\\",
        "\x1b%@",
    ] {
        assert_eq!(fed("").feed(unsafe_output.as_bytes()).shown, b"", "{unsafe_output:?}");
    }
    assert_eq!(fed("").feed(b"\x1b[?3;25;69l\x1b]52;c;eA==\x07\x07").shown, b"\x1b[?25l\x1b]52;c;eA==\x07\x07");
}

#[test]
fn a_redraw_brings_back_both_screens_and_every_mode() {
    let redraw = redraw(&fed(EDITOR));
    assert_eq!(modes_after(format!("\x1b[?1049h\x1b[>9u\x1b[?1003h\x1b]0;cut{redraw}")), modes_after(EDITOR));
    let mut copy = fed(&redraw);
    assert_eq!(all(&copy, true), "\x1b[1;31mtitle\x1b[m\n\n text\n");
    copy.feed(b"\n\n!");
    assert_eq!(screen(&copy), "title\n text\n\n     !\n", "only the region scrolls");
    copy.feed(b"\x1b[?1049l$");
    assert_eq!(screen(&copy), "$ edit\n$\n");
}

#[test]
fn a_redraw_puts_the_history_above_the_screen_of_a_taller_terminal_too() {
    let mut taller = Emulator::new(TtySize { rows: 20, cols: 30 }, 100);
    taller.feed(redraw(&fed(&numbers(1..=9, "\r\n"))).as_bytes());
    assert_eq!((screen(&taller), all(&taller, false)), (numbers(6..=9, "\n"), numbers(1..=9, "\n")));
}

#[test]
fn a_reset_undoes_every_mode() {
    let mut restorer = Restorer::default();
    restorer.observe(EDITOR.as_bytes());
    assert_eq!(modes_after(format!("{EDITOR}{}", restorer.reset())), Modes::default());
    assert!(!Restorer::default().reset().contains("1049"), "leaving a screen that was never entered moves the cursor");
}

#[test]
fn styles_and_links_are_kept_on_the_screen_and_in_the_history() {
    let link = "\x1b]8;id=7;https://example.org/a;b\x1b\\link\x1b]8;;\x1b\\";
    let styled = format!("\x1b[9mgone\x1b[0;4:3;5;38;5;200;48;2;1;2;3;58:5:9mx\x1b[m{link}");
    let emulator = fed(&format!("{styled}\r\n\n\n\n\n{styled}"));
    assert_eq!(all(&emulator, true), format!("{styled}\n\n\n\n\n{styled}\n"));
    assert_eq!(all(&emulator, false), "gonexlink\n\n\n\n\ngonexlink\n");
}

#[test]
fn what_tmux_lacks_is_drawn_as_xterm_draws_it() {
    for (output, drawn) in [
        ("\x1b(0lqk\x1b(Bq\x1b)0\x0ex\x0f", "┌─┐q│\n"),
        ("a\x1b[Ib\x1b[2ac\x1b[ed", "a       b  c\n           d\n"),
        ("abcdefghijkl\x08X", "abcdefghijXl\n"),
        ("世界\x1b[2Gx\x1b[4G\x1b[X", " x\n"),
        ("a\x1b[?1048hbc\x1b[?1048lX", "aXc\n"),
    ] {
        assert_eq!(screen(&fed(output)), drawn, "{output:?}");
    }
}

#[test]
fn no_width_destroys_text_or_moves_the_cursor_in_it() {
    let text = format!("{}a long line, 世界 and é\u{301} that wraps\r\n$ ", numbers(1..=90, "\r\n"));
    let mut emulator = fed(&text);
    for (rows, cols) in [(5, 2), (2, 3), (9, 7), (30, 1000), (5, 12)] {
        resize(&mut emulator, rows, cols);
    }
    emulator.feed(b"ls");
    assert_eq!(all(&emulator, false), all(&fed(&(text + "ls")), false));
}

#[test]
fn the_history_keeps_the_last_lines() {
    let emulator = fed(&numbers(1..=1000, "\r\n"));
    assert_eq!(all(&emulator, false), numbers(897..=1000, "\n"));
    assert_eq!(steps::finish(emulator.capture(false, 2)), numbers(995..=1000, "\n"));
    assert_eq!(all(&fed("a\x1b[2Jb\x1bcc"), false), "a\n b\nc\n");
    assert_eq!(all(&fed("a\x1b[2J\x1b[3Jb\x1b[?1049h\n\n\n\n\n\n\x1b[?1049l"), false), " b\n");
}

#[test]
fn nothing_that_a_program_repeats_takes_memory_without_bound() {
    let mut emulator = fed("\x1b]52;c;");
    assert_eq!(emulator.feed(&vec![b'A'; 1100 << 10]), Fed::default());
    assert!(emulator.held() < (1 << 20) + 8);
    assert_eq!(emulator.feed(b"\x07after").shown, b"after");

    for (repeated, times) in [("\u{301}", 9000), ("\x1b[>1u\x1b[22t", 5000), ("\x1b[1mx\x1b[my", 60_000)] {
        assert!(redraw(&fed(&format!("a{}", repeated.repeat(times)))).len() < 300 << 10, "{repeated:?}");
    }

    let mut linked = Emulator::new(TtySize::default(), 0);
    (0..600).for_each(|number| drop(linked.feed(format!("\x1b]8;;{number:04000}\x07x").as_bytes())));
    let kept = linked.grid().display_iter().filter_map(|cell| Some(cell.hyperlink()?.uri().len())).sum::<usize>();
    assert!((1..2 << 20).contains(&kept), "{kept}");
}
