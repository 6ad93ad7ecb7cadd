//! Runs that have a terminal, with real ones attached.

use std::io::{Read, Write};

use rustix::termios::LocalModes;

use crate::UPHEAVALS;
use crate::common::{Fields, Pty, Run, Signal, Value, Vigil, eventually};

pub const DETACH: &str = "\x1d";

/// A detached run of an interactive bash, at its first prompt.
pub fn bash(vigil: &Vigil, name: &str) -> Value {
    let run = vigil.detach(&["-t", "--name", name], "PS1='ready> ' exec bash --norc");
    captured(vigil, name, "ready>");
    run
}

/// A detached run of a bash script that reads its terminal raw.
fn program(vigil: &Vigil, script: &str) -> Value {
    vigil.json(&["run", "-d", "-t", "--", "bash", "-c", &format!("stty -icanon -echo -icrnl; {script}")])
}

#[track_caller]
pub fn captured(vigil: &Vigil, run: &str, text: &str) -> String {
    eventually(text, || Some(vigil.ok(&["capture", run])).filter(|screen| screen.contains(text)))
}

fn attach(vigil: &Vigil, args: &[&str], rows: u16, cols: u16) -> Pty {
    Pty::start(&vigil.command(&[&["attach"], args].concat()), rows, cols)
}

/// Detaches, and returns what the user's terminal is left as.
#[track_caller]
fn detach(mut client: Pty, key: &str) -> vt100::Screen {
    client.send(key);
    assert!(client.status().success());
    client.drain();
    assert!(client.modes().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO));
    client.screen()
}

#[test]
fn a_shell_is_driven_by_send_and_read_by_capture() {
    let vigil = Vigil::started();
    bash(&vigil, "shell");
    vigil.ok(&["send", "shell", r"printf '\e[31m%s\e[m\n' $((6 * 7)) $TERM"]);
    captured(&vigil, "shell", "\n42\nxterm-256color\nready>\n");
    assert!(vigil.ok(&["capture", "-e", "shell"]).contains("\x1b[31m42"));
    vigil.ok(&["send", "shell", "--close"]);
    assert_eq!(vigil.wait("shell")["state"], "exited");
    assert!(vigil.json(&["capture", "shell"]).text("text").contains("\n42\n"), "the last screen stays");
    vigil.refused(&["attach", "shell"], "not_running");
}

#[test]
fn what_needs_a_terminal_is_refused_without_one() {
    let vigil = Vigil::started();
    let (plain, shell) = (vigil.sleeper(&["-i"]), vigil.sleeper(&["-t"]));
    for verb in ["attach", "capture"] {
        assert!(vigil.refused(&[verb, plain.id()], "unsupported").contains("-t"));
    }
    let upgrade = |query: &str| {
        let request = vigil.request("POST", &format!("/v1/runs/{}/attach?{query}", shell.id()));
        request.header("Upgrade", "vigil-terminal").send()
    };
    upgrade("rows=9999&cols=80").refused("too_large");
    upgrade("rows=24").refused("invalid");
    vigil.request("POST", &format!("/v1/runs/{}/attach", shell.id())).send().refused("invalid");
    vigil.cli(&["attach", shell.id(), "--detach-key", "q"]).exits(2);
}

#[test]
fn the_size_follows_the_client_that_attaches_resizes_or_types() {
    let vigil = Vigil::started();
    bash(&vigil, "shell");
    let first = attach(&vigil, &["shell"], 30, 100);
    first.expect_screen("ready>");
    first.send("stty size\r");
    first.expect_screen("30 100");

    let second = attach(&vigil, &["shell", "--detach-key", "ctrl-a"], 20, 60);
    second.expect_screen("30 100");
    vigil.ok(&["send", "shell", "stty size"]);
    first.expect_screen("20 60");
    first.send("echo again $(stty size)\r");
    second.expect_screen("again 30 100");
    detach(second, "\x01");

    first.send("trap 'stty size' WINCH; echo armed$?; while :; do read -t 0.1; done\r");
    first.expect_screen("armed0");
    first.resize(31, 90);
    first.expect_screen("31 90");
    detach(first, DETACH);
    assert_eq!(vigil.inspect("shell")["state"], "running");
}

#[test]
fn a_read_only_client_changes_nothing() {
    let vigil = Vigil::started();
    bash(&vigil, "shell");
    let watcher = attach(&vigil, &["shell", "--read-only"], 40, 120);
    watcher.expect_screen("ready>");
    watcher.send("exit\r");
    vigil.ok(&["send", "shell", "stty size"]);
    watcher.expect_screen("24 80");
    detach(watcher, "\x03");
    assert!(!captured(&vigil, "shell", "24 80").contains("exit"));
}

#[test]
fn a_full_screen_program_is_redrawn_at_any_size_and_its_modes_end_with_the_client() {
    let vigil = Vigil::started();
    std::fs::write(vigil.path("text"), (1..=99).map(|number| format!("line {number}.\n")).collect::<String>()).unwrap();
    let run = vigil.detach(&["-t"], "echo beneath; less text; echo after; exec sleep 3600");
    captured(&vigil, run.id(), "line 23.");
    for (rows, last_line) in [(24, "line 23."), (24, "line 23."), (40, "line 39.")] {
        let client = attach(&vigil, &[run.id()], rows, 80);
        client.expect_screen(last_line);
        assert!(client.screen().alternate_screen() && client.screen().application_cursor());
        let left = detach(client, DETACH);
        assert!(!left.alternate_screen() && !left.application_cursor() && !left.application_keypad());
        assert!(left.contents().contains("detached from"), "{}", left.contents());
    }
    let client = attach(&vigil, &[run.id()], 40, 80);
    client.expect_screen("line 39.");
    client.send("q");
    client.expect_screen("beneath\nafter");
}

#[test]
fn a_client_that_is_told_to_end_resets_its_terminal() {
    let vigil = Vigil::started();
    let run = program(&vigil, r"printf '\e[?1049h\e[?25l\e[?1002;2004h\e[>1udrawn'; exec sleep 3600");
    let client = attach(&vigil, &[run.id()], 24, 80);
    client.expect_screen("drawn");
    client.process().signal(Signal::TERM);
    client.expect("\x1b[<1u");
    let left = detach(client, "");
    assert!(!left.alternate_screen() && !left.hide_cursor() && !left.bracketed_paste());
    assert_eq!(left.mouse_protocol_mode(), vt100::MouseProtocolMode::None);
}

#[test]
fn the_cursor_position_is_answered_once_with_nobody_attached_or_several() {
    let vigil = Vigil::started();
    let ask = r#"printf '\e[%s;5H\e[6n' $row; IFS= read -rd R first; printf asked$row
                 IFS= read -rd . rest; echo " ${first#?} and '$rest'""#;
    let run = program(&vigil, &format!("for row in 2 7; do read -rd '!'; {ask}; done"));
    let ask_and_expect = |row: u8| {
        vigil.ok(&["send", run.id(), "--raw", "!"]);
        captured(&vigil, run.id(), &format!("asked{row}"));
        vigil.ok(&["send", run.id(), "--raw", "."]);
        captured(&vigil, run.id(), &format!("[{row};5 and ''"));
    };
    ask_and_expect(2);
    let clients = [(); 2].map(|()| attach(&vigil, &[run.id()], 24, 80));
    clients.iter().for_each(|client| drop(client.expect_screen("asked2")));
    ask_and_expect(7);
    for mut client in clients {
        assert!(!client.expect("has ended").contains("[6n"), "a real terminal would answer again");
        assert!(client.status().success());
    }
}

#[test]
fn several_lines_are_one_paste_and_then_enter() {
    let vigil = Vigil::started();
    let run = program(&vigil, r"printf '\e[?2004hwaiting'; head -c 20 > received");
    captured(&vigil, run.id(), "waiting");
    vigil.ok(&["send", run.id(), "one\ntwo"]);
    vigil.wait(run.id());
    assert_eq!(std::fs::read_to_string(vigil.path("received")).unwrap(), "\x1b[200~one\rtwo\x1b[201~\r");
}

#[test]
fn an_attached_session_outlives_the_daemon_the_keeper_and_an_upgrade() {
    let vigil = Vigil::started();
    let run = bash(&vigil, "shell");
    let client = attach(&vigil, &["shell"], 30, 100);
    client.expect_screen("ready>");
    client.send("printf '\\e[?1049h'; echo kept$?\r");
    client.expect_screen("kept0");
    for (round, upheaval) in UPHEAVALS.into_iter().enumerate() {
        upheaval(&vigil);
        // Keys that were on their way to a killed keeper are gone, so the client is first seen to be back.
        vigil.ok(&["send", "shell", &format!("echo sent$(({round}))")]);
        client.expect_screen(&format!("sent{round}"));
        client.send(format!("echo typed$(({round})) $$ $(stty size)\r"));
        let screen = client.expect_screen(&format!("typed{round} {} 30 100", run["pid"]));
        assert!(screen.contains("kept0") && client.screen().alternate_screen(), "{screen}");
        assert!(vigil.ok(&["capture", "shell"]).contains("kept0"));
    }
    detach(client, DETACH);
}

#[test]
fn an_attached_client_needs_no_daemon() {
    let vigil = Vigil::without_revival();
    bash(&vigil, "shell");
    let client = attach(&vigil, &["shell"], 24, 80);
    client.expect_screen("ready>");
    vigil.kill_daemon();
    client.send("echo alone$?\r");
    client.expect_screen("alone0");
    detach(client, DETACH);
}

#[test]
fn a_client_that_stops_reading_holds_up_neither_the_run_nor_other_clients() {
    let vigil = Vigil::started();
    let run = program(&vigil, r"echo waiting; read -rd '!'; yes $'\e[Hbusy' | head -c 1500000; echo done; read");
    let stalled = attach(&vigil, &[run.id()], 24, 80);
    stalled.expect_screen("waiting");
    stalled.process().suspend();
    let mut other = vigil.command(&["attach", run.id()]).job();
    other.write("!");
    captured(&vigil, run.id(), "done");
    other.expect("done");
    stalled.process().signal(Signal::CONT);
    stalled.expect("done");
}

#[test]
fn any_http_client_can_attach() {
    let vigil = Vigil::started();
    bash(&vigil, "shell");
    let request = vigil.request("POST", "/v1/runs/shell/attach?rows=10&cols=50").header("Upgrade", "vigil-terminal");
    let mut connection = request.write().unwrap();
    let mut shown = std::io::read_to_string((&connection).take(12)).unwrap();
    connection.write_all(b"\0\0\x0fstty size;exit\r").unwrap();
    connection.read_to_string(&mut shown).unwrap();
    assert!(shown.starts_with("HTTP/1.1 101") && shown.contains("10 50"), "{shown:?}");
}
