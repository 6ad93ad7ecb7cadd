//! Output for people.

use crate::common::*;

const HOSTILE: &str = "\x1b]0;owned\x07\x1b[2J\r\u{9b}\u{202e}";

fn row<'a>(table: &'a str, start: &str) -> &'a str {
    table.lines().find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("no row {start:?} in\n{table}"))
}

#[test]
fn ps_draws_subagents_under_their_parent_and_says_how_each_run_ended() {
    let v = Vigil::started();
    let lead = v.sleeper(&["--name", "lead"]);
    v.wait(v.detach(&["--name", "broken"], "exit 3").id());
    for (name, parent) in [("first", "lead"), ("second", "lead"), ("deep", "first")] {
        v.sleeper(&["--name", name, "--parent", parent]);
    }
    let table = v.ok(&["ps"]);
    let names: Vec<_> = table.lines().skip(1).map(|line| line.split(" r_").next().unwrap().trim_end()).collect();
    assert_eq!(names, ["lead", "├─ first", "│  └─ deep", "└─ second", "broken"]);
    assert!(row(&table, "lead").contains(&format!("running  pid {}", lead["pid"])));
    assert!(row(&table, "broken").contains("crashed  code 3") && table.ends_with("sh -c 'exit 3'\n"));
    assert!(!table.contains("HEALTH") && !table.contains("RESTART"));
}

#[test]
fn ps_shows_health_and_the_next_restart_apart_from_state() {
    let v = Vigil::started();
    v.sleeper(&["--name", "beating", "--heartbeat", "1h"]);
    assert_eq!(v.ok(&["heartbeat", "beating"]), "");
    v.wait(v.detach(&["--name", "looping", "--restart", "always", "--backoff", "2h"], "exit 1").id());
    let table = v.ok(&["ps"]);
    assert_eq!(row(&table, "beating").find("healthy"), table.find("HEALTH"));
    assert_eq!(row(&table, "looping").find("in "), table.find("RESTART"));
    assert!(row(&table, "looping").contains("crashed"));
}

#[test]
fn inspect_shows_open_items_processes_and_dropped_output_and_no_variable() {
    let v = Vigil::started();
    let gate = v.gate();
    let script = format!("head -c 4000000 /dev/zero; sleep 3600 & {}; wait", gate.say("$!"));
    v.detach(&["--name", "a", "--log-max", "64K", "--env", "TOKEN=hunter2", "--label", "team=web"], &script);
    let child = gate.hear_process();
    v.ok(&["item", "start", "a", "--kind", "turn", "--title", "Fix the build"]);
    let page = v.ok(&["inspect", "a"]);
    assert!(row(&page, "labels").ends_with("team=web") && row(&page, "usage").contains("cpu "));
    assert!(row(&page, "dropped").contains("MiB of output") && page.contains("Fix the build"));
    assert!(row(&page, &format!("{} ", child.pid)).contains("└─ "));
    assert!(!page.contains("hunter2"));
}

#[test]
fn no_control_character_of_an_agent_reaches_the_terminal() {
    let v = Vigil::started();
    let label = format!("note={HOSTILE}");
    v.detach(&["--name", "a", "--label", &label], &format!("sleep 3600; : '{HOSTILE}'"));
    v.ok(&["approval", "ask", "a", "--title", HOSTILE, "--session", HOSTILE]);
    let assert_harmless = |args: &[&str]| {
        let answer = v.cli(args);
        let shown = answer.out() + &answer.err();
        assert!(shown.contains("owned"), "{args:?}: {shown}");
        assert!(!shown.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{args:?}: {shown:?}");
    };
    for args in
        [&["ps"][..], &["inspect", "a"], &["item", "ls"], &["approval", "ls"], &["events"], &["inspect", HOSTILE]]
    {
        assert_harmless(args);
    }
    assert_harmless(&["stop", "a", "--grace", HOSTILE]);
    v.ok(&["stop", "a", "--reason", HOSTILE]);
    assert_harmless(&["history", "a"]);
}

#[test]
fn a_terminal_gets_colour_and_rows_that_fit_and_a_pipe_gets_everything_plain() {
    let v = Vigil::started();
    let script = format!("sleep 3600; : {} end", "漢字".repeat(60));
    v.detach(&["--name", "a"], &script);
    let shown = |command: &mut std::process::Command| String::from_utf8(Pty::start(command, 24, 80).drain()).unwrap();
    assert!(shown(v.command(&["ps"]).env("TERM", "xterm")).contains("\x1b["));
    let plain = shown(v.command(&["ps"]).env("TERM", "xterm").env("NO_COLOR", "1"));
    assert!(!plain.contains('\x1b') && plain.trim_end().ends_with('…'), "{plain}");
    assert!(plain.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= 80), "{plain}");
    let piped = v.ok(&["ps"]);
    assert!(!piped.contains('\x1b') && piped.contains(&script));
}

#[test]
fn a_command_wider_than_any_terminal_is_still_listed() {
    let v = Vigil::started();
    v.detach(&["--name", "a"], &format!("sleep 3600; : {}", "x".repeat(100_000)));
    assert_eq!(v.ok(&["ps"]).lines().count(), 2);
    assert_eq!(String::from_utf8(v.pty(&["ps"]).drain()).unwrap().lines().count(), 2);
    assert!(v.ok(&["inspect", "a"]).lines().count() < 30);
}
