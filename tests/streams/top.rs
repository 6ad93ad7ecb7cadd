//! `vigil top` on a real terminal.

use rustix::termios::LocalModes;

use crate::common::{Fields, Pty, Vigil, until};
use crate::terminal::{DETACH, bash};

fn await_row(top: &Pty, name: &str, text: &str) {
    until(text, || top.screen().rows(0, 80).any(|row| row.starts_with(name) && row.contains(text)));
}

#[test]
fn it_shows_runs_as_they_change_and_answers_and_stops_them() {
    let vigil = Vigil::started();
    let mut top = vigil.pty(&["top"]);
    top.expect_screen("No agents yet");
    vigil.sleeper(&["--name", "idle"]);
    vigil.detach(&["--name", "worker", "-i"], "echo first words; cat");
    await_row(&top, "worker", "%");

    let approval = vigil.json(&["approval", "ask", "worker", "--title", "push to main"]);
    top.expect_screen("1 approval waiting");
    top.send("\t");
    top.expect_screen("Allow (y/n)? push to main");
    top.expect_screen("first words");
    top.send("n");
    assert_eq!(vigil.get(&format!("/v1/items/{}/wait", approval.id())).expect(200)["state"], "denied");

    vigil.crash_and_recover();
    vigil.ok(&["send", "worker", "after the crash"]);
    top.expect_screen("after the crash");
    top.send("s");
    top.expect_screen("Stop worker");
    top.send("y");
    await_row(&top, "worker", "requested");
    assert_eq!(vigil.json(&["ps"]).each("state"), ["running", "stopped"]);

    top.send("q");
    assert!(top.status().success());
    top.drain();
    assert!(!top.screen().alternate_screen() && !top.screen().hide_cursor());
    assert!(top.modes().local_modes.contains(LocalModes::ICANON));
}

#[test]
fn it_attaches_and_comes_back() {
    let vigil = Vigil::started();
    bash(&vigil, "shell");
    let top = vigil.pty(&["top"]);
    top.expect_screen("\nready>");
    top.send("a");
    until("the shell's own screen", || top.screen().contents().starts_with("ready>"));
    top.send("echo inside$?\r");
    top.expect_screen("inside0");
    top.send(DETACH);
    await_row(&top, "shell", "running");
    top.expect_screen("inside0");
}

#[test]
fn it_is_refused_in_a_pipe() {
    assert!(Vigil::new().cli(&["top"]).exits(1).err().contains("needs a terminal"));
}
