//! When `send` pastes, and when it presses Enter. `tests/agents/run interfaces` tries the real agents.

use crate::common::{Fields, Value, Vigil};
use crate::terminal::captured;

/// As agents' interfaces do, it drops what is typed before it is drawn, and takes an Enter that is there before it has
/// dealt with a paste for a newline. It is slow at both, as on a loaded machine.
const INTERFACE: &str = r#"
import os, select, time, tty
def work():
    end = time.monotonic() + 0.7
    while time.monotonic() < end: pass
work()
tty.setcbreak(0)
os.write(1, b'\x1b[?2004h> ')
while paste := os.read(0, 99):
    os.write(1, b'pasted')
    work()
    early = not paste.endswith(b'~') or select.select([0], [], [], 0)[0]
    os.write(1, b' newline\n' if early else b' submitted ' + paste[6:-6] + os.read(0, 99).replace(b'\r', b'\n'))
"#;

fn launch(vigil: &Vigil, script: &str) -> Value {
    vigil.json(&["run", "-d", "-t", "--", "bash", "-c", script])
}

#[test]
fn text_that_is_sent_at_once_is_submitted_once_to_a_slow_interface() {
    let vigil = Vigil::started();
    let run = vigil.json(&["run", "-d", "-t", "--", "python3", "-c", INTERFACE]);
    vigil.ok(&["send", run.id(), "first"]);
    vigil.ok(&["send", run.id(), "second"]);
    assert_eq!(captured(&vigil, run.id(), "second"), "> pasted submitted first\npasted submitted second\n");
}

#[test]
fn waiting_for_a_program_that_takes_no_input_writes_nothing() {
    let vigil = Vigil::started();
    let gate = vigil.gate();
    let run = launch(&vigil, &format!("{}; read -r line; echo got $line", gate.hold()));
    vigil.refused(&["send", run.id(), "early", "--wait-ready", "200ms"], "not_ready");
    vigil.refused(&["send", run.id(), "--raw", "early", "--wait-ready", "0s"], "not_ready");
    let sender = vigil.spawn(&["send", run.id(), "late", "--wait-ready", "10m"]);
    gate.open();
    sender.finish().ok();
    assert_eq!(captured(&vigil, run.id(), "got"), "late\ngot late\n");
}

#[test]
fn a_program_that_waits_for_lines_in_an_event_loop_is_ready() {
    let vigil = Vigil::started();
    let script = "import select; e = select.epoll(); e.register(0, select.EPOLLIN); e.poll(); print('got', input())";
    let run = vigil.json(&["run", "-d", "-t", "--", "python3", "-c", script]);
    vigil.ok(&["send", run.id(), "it", "--wait-ready", "50s"]);
    captured(&vigil, run.id(), "got it");
}

#[test]
fn a_wait_ends_with_the_run_and_a_pipe_is_always_ready() {
    let vigil = Vigil::started();
    let run = launch(&vigil, "sleep 0.3");
    vigil.refused(&["send", run.id(), "text", "--wait-ready", "10m"], "not_running");
    vigil.ok(&["send", vigil.sleeper(&["-i"]).id(), "text", "--wait-ready", "0s"]);
}
