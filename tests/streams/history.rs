//! What a terminal showed earlier: its scrollback, and its log as text.

use crate::common::{Fields, Pty, Vigil, json, until};
use crate::terminal::{DETACH, captured};
use crate::{UPHEAVALS, numbers};

/// The scrollback and the screen of the terminal that a client ran on.
fn scrolled(client: &Pty) -> String {
    let mut terminal = vt100::Parser::new(24.try_into().unwrap(), 80.try_into().unwrap(), 1000);
    terminal.process(&client.output());
    let mut text = String::new();
    for back in (1..=1000).rev() {
        terminal.screen_mut().set_scrollback(back);
        if terminal.screen().scrollback() == back {
            text += &(terminal.screen().rows(0, 80).next().unwrap() + "\n");
        }
    }
    terminal.screen_mut().set_scrollback(0);
    (text + &terminal.screen().contents()).trim().to_owned() + "\n"
}

#[test]
fn attaching_puts_the_history_into_the_users_scrollback_once() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-t"], "seq 200; exec cat");
    captured(&vigil, run.id(), "200");
    let brief = vigil.pty(&["attach", run.id(), "--history", "7"]);
    brief.expect_screen("200");
    assert_eq!(scrolled(&brief), numbers(171..=200));
    let client = vigil.pty(&["attach", run.id()]);
    client.expect_screen("200");
    vigil.ok(&["daemon", "upgrade"]);
    client.send("201");
    client.expect_screen("201");
    assert_eq!(scrolled(&client), numbers(1..=201));
}

#[test]
fn the_history_outlasts_the_daemon_the_keeper_an_upgrade_the_logs_cap_and_the_run() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-t", "--log-max", "2K"], "seq 3000; read -r _");
    assert_eq!(captured(&vigil, run.id(), "3000"), numbers(2978..=3000));
    assert_eq!(vigil.ok(&["capture", run.id(), "--history", "100"]), numbers(2878..=3000));
    for upheaval in UPHEAVALS {
        upheaval(&vigil);
        assert_eq!(vigil.ok(&["capture", run.id(), "--history", "9999"]), numbers(1..=3000));
    }
    vigil.ok(&["send", run.id(), ""]);
    vigil.wait(run.id());
    assert_eq!(vigil.ok(&["capture", run.id(), "--history", "9999"]), numbers(1..=3000));
}

#[test]
fn the_size_of_the_history_is_set_by_the_launch_or_the_configuration() {
    let vigil = Vigil::new().with_config("[defaults]\nscrollback = 10");
    for (options, first) in [(&["-t"][..], 68), (&["-t", "--scrollback", "0"], 78), (&["-t", "--scrollback", "50"], 28)]
    {
        let run = vigil.detach(options, "seq 100; exec cat");
        captured(&vigil, run.id(), "100");
        assert_eq!(vigil.ok(&["capture", run.id(), "--history", "999"]), numbers(first..=100));
    }
    vigil.refused(&["run", "-d", "-t", "--scrollback", "100001", "--", "true"], "too_large");
}

#[test]
fn a_narrow_window_destroys_no_text_on_the_screen_or_in_the_plain_log() {
    let (vigil, line) = (Vigil::started(), "0123456789".repeat(8)[..74].to_owned());
    let run = vigil.detach(&["-t"], &format!(r"echo {line}; while read -r _; do printf '\033[999G|\n'; done"));
    captured(&vigil, run.id(), &line);
    let mut expected = format!("{line}\n");
    for cols in [40, 80] {
        let mut client = Pty::start(&vigil.command(&["attach", run.id()]), 24, cols);
        client.expect_screen(&line[40..]);
        client.send("\r");
        expected += &format!("\n{:>1$}\n", "|", cols.into());
        until("its mark", || {
            vigil.ok(&["capture", run.id(), "--history", "9"]).replace('\n', "") == expected.replace('\n', "")
        });
        client.send(DETACH);
        client.status();
    }
    assert_eq!(vigil.ok(&["capture", run.id()]), expected);
    assert_eq!(vigil.ok(&["logs", run.id(), "--plain"]), expected);
}

const INTERFACE: &str = r"printf 'one\n10%%\r\033[Ktwo\n\033[?1049h\033[?1003h\033[5;3Hmenu\033[6n\033[c\033[31m'";

#[test]
fn a_log_is_readable_on_a_terminal_and_does_it_no_harm_but_is_piped_byte_for_byte() {
    let vigil = Vigil::started();
    for (options, readable) in [(&["-t"][..], "one\ntwo\n\n\n\n\n  menu"), (&[], "one\ntwo\nmenu")] {
        let run = vigil.detach(options, &format!("stty -echo 2>/dev/null; {INTERFACE}; {INTERFACE} >/dev/null"));
        vigil.wait(run.id());
        assert!(vigil.logs(run.id()).ends_with("\x1b[?1049h\x1b[?1003h\x1b[5;3Hmenu\x1b[6n\x1b[c\x1b[31m"));
        let reader = vigil.pty(&["logs", run.id()]);
        let (bytes, screen) = (String::from_utf8(reader.drain()).unwrap(), reader.screen());
        assert_eq!(screen.contents(), readable);
        assert!(!["[?", "[6n", "[c"].iter().any(|sequence| bytes.contains(sequence)), "{bytes:?}");
        assert_eq!(screen.fgcolor(), vt100::Color::Default);
        assert!(!vigil.ok(&["logs", run.id(), "--plain"]).contains(['\x1b', '\r']));
        assert!(vigil.pty(&["logs", run.id(), "--raw"]).expect("menu").contains("[?1003h"));
    }
}

#[test]
fn a_tail_counts_lines_as_they_were_drawn_for_the_command_and_over_http() {
    let vigil = Vigil::started();
    let run =
        vigil.detach(&["-t"], r"seq 50; for i in $(seq 99); do printf 'step %s\n\033[A' $i; done; printf '\nend\n'");
    vigil.wait(run.id());
    assert_eq!(vigil.ok(&["logs", run.id(), "--plain", "-n", "3"]), "50\nstep 99\nend\n");
    let answer = vigil.get(&format!("/v1/runs/{}/logs?plain=true&tail=2", run.id())).text();
    let records = json!(answer.lines().map(|line| line.parse().unwrap()).collect::<Vec<serde_json::Value>>());
    assert_eq!(records.each("kind"), ["start", "output", "output", "end"]);
    assert_eq!([&records[1]["data"], &records[2]["data"]], ["step 99\n", "end\n"]);
    vigil.get(&format!("/v1/runs/{}/logs?plain=true&stdout_offset=1", run.id())).refused("invalid");
}

#[test]
fn a_follower_gets_each_drawn_line_once_while_it_is_still_on_the_screen() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-t"], "stty -echo; seq 3; while read -r from to; do seq $from $to; done");
    captured(&vigil, run.id(), "3");
    let follower = vigil.spawn(&["logs", run.id(), "--plain", "-f", "-n", "2"]);
    follower.expect("2\n3\n");
    vigil.ok(&["send", run.id(), "4 5"]);
    follower.expect("5\n");
    vigil.crash_and_recover();
    vigil.ok(&["send", run.id(), "6 99", "--close"]);
    assert_eq!(follower.finish().ok().out(), numbers(2..=99));
}

#[test]
fn text_past_the_cap_is_shown_to_a_person_from_a_whole_character() {
    let vigil = Vigil::started();
    for (options, lead) in
        [(&["--log-max", "1K"][..], ""), (&["--log-max", "1K"], "a"), (&["--log-max", "1K", "-t"], "ab")]
    {
        let run = vigil.detach(options, &format!("printf '{lead}{}'", "世界".repeat(2000)));
        vigil.wait(run.id());
        let shown = String::from_utf8(vigil.pty(&["logs", run.id()]).drain()).unwrap();
        assert!(shown.contains("dropped") && shown.contains("世界") && !shown.contains('\u{fffd}'), "{shown}");
    }
}
