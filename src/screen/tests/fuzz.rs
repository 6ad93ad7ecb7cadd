//! Seeded random output. `PROPTEST_CASES` asks for more of it.

use alacritty_terminal::term::cell::Cell;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::plain::{after, plain};
use super::*;
use crate::screen::emulator::Fed;
use crate::screen::plain::Treatment;
use crate::screen::{Restorer, paint};

fn sequence() -> impl Strategy<Value = String> {
    prop_oneof![
        3 => "[a-z \r\n\t\x08]{1,9}",
        1 => "[世é😀❤\u{301}\u{200d}\u{fe0f}\u{17d8}]{1,4}",
        3 => "\x1b\\[([0-9]|65535)?(;[0-9])?[@ABCDEFGHIJKLMPSTXZ`abdefghlmrsu]",
        1 => "\x1b\\[(4[0-7]|3[0-7]|21|4:3|58:5:1|38;2;1;2;3)m|\x1b\\]8;(id=1)?;[ab]?\x07",
        1 => "\x1b\\[\\?(1|6|7|25|47|1047|1048|1049|2004|2026)[hl]|\x1b\\[[<=>][0-3]u",
        1 => "\x1b(7|8|M|D|E|H|c|#8|[()][0B]|\\[!p)|[\x0e\x0f]",
    ]
}

/// Whole sequences, their pieces, and any bytes at all.
fn anything() -> impl Strategy<Value = Vec<u8>> {
    let part = prop_oneof![
        sequence().prop_map(String::into_bytes),
        "[\x1b\x1b\x07\x18\u{9b}\\[\\]P_^X\\\\?>;:$ 0-9a-z]{1,6}".prop_map(String::into_bytes),
        prop::collection::vec(any::<u8>(), 1..6),
    ];
    prop::collection::vec(part, 0..40).prop_map(|parts| parts.concat())
}

fn size() -> impl Strategy<Value = TtySize> {
    (0..7u16, 0..14u16).prop_map(|(rows, cols)| TtySize { rows, cols })
}

/// How each cell of the screen looks. Of a blank, only the background shows.
fn styles(emulator: &Emulator) -> Vec<String> {
    let look = |cell: &Cell| if cell.c == ' ' { format!("{:?}", cell.bg) } else { paint::pen(cell) };
    emulator.grid().display_iter().map(|cell| look(&cell)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Work is counted in what a step can add, and not in time.
    #[test]
    fn any_bytes_at_any_size_are_drawn_in_bounded_steps(rounds in prop::collection::vec((size(), anything()), 1..5)) {
        let mut emulator = fed("");
        for (size, output) in rounds {
            steps::finish(emulator.resize(size));
            let mut rest = &output[..];
            while !rest.is_empty() {
                let (mut fed, before, held) = (Fed::default(), emulator.cells.history.added, emulator.held());
                let taken = emulator.step(rest, &mut fed);
                prop_assert!(taken > 0 && emulator.cells.history.added - before <= held + taken + emulator.cells.rows());
                prop_assert!(fed.shown.len() <= 8 * (held + taken) && fed.answers.len() <= 64);
                rest = &rest[taken..];
            }
            prop_assert!(!all(&emulator, false).contains(|it: char| it.is_control() && it != '\n'));
            prop_assert_eq!(fed(&redraw(&emulator)).cells.alternate, emulator.cells.alternate);
        }
    }

    #[test]
    fn where_the_reads_fall_changes_nothing(output in anything(), cut in 1..9usize) {
        let (mut whole, mut parts) = (fed(""), fed(""));
        let answers: Vec<_> = output.chunks(cut).flat_map(|part| parts.feed(part).answers).collect();
        prop_assert_eq!(whole.feed(&output).answers, answers);
        prop_assert_eq!(all(&whole, true), all(&parts, true));
    }

    #[test]
    fn a_redrawn_terminal_is_the_same_and_goes_on_the_same(
        before in prop::collection::vec(sequence(), 0..40),
        later in "([a-z\r\n\t]|\x1b\\[[1-9]?[ABH]){0,20}",
    ) {
        let mut emulator = fed(&before.concat());
        let mut copy = fed(&redraw(&emulator));
        prop_assert_eq!(all(&copy, false), all(&emulator, false));
        for terminal in [&mut emulator, &mut copy] {
            terminal.feed(later.as_bytes());
        }
        prop_assert_eq!(all(&copy, false), all(&emulator, false));
        prop_assert_eq!(styles(&copy), styles(&emulator));
    }

    #[test]
    fn a_viewer_shows_the_same_is_asked_nothing_and_is_left_as_it_was_found(output in anything()) {
        let (mut emulator, mut viewer, mut restorer) = (fed(""), fed(""), Restorer::default());
        let shown = emulator.feed(&output).shown;
        prop_assert!(viewer.feed(&shown).answers.is_empty());
        prop_assert_eq!(screen(&viewer), screen(&emulator));
        restorer.observe(&shown);
        let left = modes_after([shown, restorer.reset().into_bytes()].concat());
        prop_assert_eq!(left.restore().split("\x1b]2;").next().map(str::len), Some(0));
    }

    #[test]
    fn plain_text_has_no_control_codes_and_styled_text_asks_and_sets_nothing(parts in prop::collection::vec(anything(), 1..4)) {
        for treatment in [Treatment::Drawn, Treatment::Text, Treatment::Styled] {
            let mut plain = plain(treatment, None);
            let mut text: String = parts.iter().map(|part| (after(&mut plain, part), plain.settle()).0 + &after(&mut plain, "")).collect();
            plain.flush(true);
            text += &after(&mut plain, "");
            let allowed = if treatment == Treatment::Styled { "\n\t\r\x08\x1b" } else { "\n\t" };
            prop_assert!(!text.contains(|it: char| it.is_control() && !allowed.contains(it)), "{text:?}");
            prop_assert!(fed("").feed(text.as_bytes()).answers.is_empty());
            prop_assert_eq!(modes_after(text), Modes::default());
        }
    }
}
