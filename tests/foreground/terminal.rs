//! A foreground run on a terminal, most often under an interactive bash.

use rustix::termios::LocalModes;

use super::{common::*, script};

/// An interactive bash. A test waits for `done:STATUS` and the like, which its typed lines never contain.
fn shell(v: &Vigil) -> Pty {
    let pty =
        Pty::start(v.program("bash").args(["--norc", "--noprofile", "--noediting"]).env("PS1", "ready> "), 24, 80);
    pty.expect("ready> ");
    pty
}

fn is_cooked(pty: &Pty) -> bool {
    pty.modes().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG)
}

/// Everything that `script` writes to a terminal.
fn shown(v: &Vigil, script: &str) -> String {
    String::from_utf8(Pty::start(&v.shell(script), 31, 97).drain()).unwrap()
}

#[test]
fn every_mix_of_terminals_and_pipes_shows_the_same_bytes_as_without_vigil() {
    let v = Vigil::started();
    let report = "for n in 0 1 2; do [ -t $n ] && s=$s$n; done; seq 3000 >&2; printf 'a\\r\\n' >&2; echo terminals $s";
    script(&v, "report", report);
    for streams in ["", "< /dev/null", "| cat", "2> /dev/null", "2>&1 | cat", "> out; cat out", "> out 2>&1; cat out"] {
        // Only a file or a pipe keeps the order of the two streams the same on every run.
        let lines = |prefix: &str| {
            let text = shown(&v, &format!("{prefix} sh report {streams}"));
            let line = text.find("terminals").map(|at| &text[at..=at + text[at..].find('\n').unwrap()]).unwrap();
            (line.to_owned(), text.replace(line, ""))
        };
        assert_eq!(lines("vigil run --"), lines(""), "{streams}");
    }
}

#[test]
fn the_commands_terminal_is_a_new_one_with_the_callers_modes_and_size() {
    let v = Vigil::started();
    let text = shown(&v, "stty erase ^X -ixon; stty -g; vigil run -- sh -c 'stty -g; stty size; tty'; tty; stty -g");
    let [before, inside, size, inner, outer, after] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
    assert_eq!((inside, after, size), (before, before, "31 97"));
    assert_ne!(inner, outer);
}

#[test]
fn lines_and_an_end_of_input_that_were_typed_ahead_arrive_once() {
    let v = Vigil::started();
    let gate = v.gate();
    let pty = Pty::start(&v.shell(&format!("{}; vigil run -- tr a-z A-Z", gate.hold())), 24, 80);
    pty.send("one\n\x04");
    pty.expect("one");
    gate.open();
    assert_eq!(pty.drain(), b"one\r\nONE\r\n");
}

#[test]
fn a_resize_reaches_the_command() {
    let v = Vigil::started();
    let pty = v.pty(&["run", "--", "sh", "-c", "trap 'stty size' WINCH; echo up; sleep 3600 & wait; wait"]);
    pty.expect("up");
    pty.resize(40, 120);
    pty.expect("40 120");
}

#[test]
fn ctrl_c_reaches_the_whole_command_and_ends_the_shells_loop() {
    let v = Vigil::started();
    script(&v, "nap", "sh -c 'echo up $$; exec sleep 3600'; echo survived");
    for streams in ["", "< /dev/null", "2>&1 | cat"] {
        let pty = shell(&v);
        pty.send(format!("bash -c 'for n in 1 2; do vigil run --name a -- bash nap {streams}; done'\n"));
        pty.expect("up ");
        pty.send("\x03");
        assert_fields(&v.wait("a"), json!({"state": "crashed", "signal": "SIGINT"}));
        until("the prompt", || pty.output().ends_with(b"ready> "));
        pty.send("echo done:$?\n");
        assert!(!pty.expect("done:130").contains("survived"));
        assert!(is_cooked(&pty));
    }
}

#[test]
fn a_key_whose_signal_the_caller_ignores_leaves_the_command_alone() {
    let v = Vigil::started();
    script(&v, "ask", "echo up; read x; echo got:$x; exit 6");
    for (ignored, key, other_key, status) in [("INT", "\x03", "\x1c", 131), ("QUIT", "\x1c", "\x03", 130)] {
        let start = || {
            let pty = Pty::start(&v.shell(&format!("trap '' {ignored}; exec vigil run -- sh ask")), 24, 80);
            pty.expect("up");
            until("the keyboard to be the command's", || !is_cooked(&pty));
            pty
        };
        let mut pty = start();
        pty.send(format!("{key}word\n"));
        pty.expect("got:word");
        assert_eq!(pty.status().code(), Some(6));

        let mut pty = start();
        pty.send(other_key);
        assert_eq!(pty.status().code(), Some(status));
    }
}

#[test]
fn ctrl_z_suspends_the_run_until_fg() {
    let v = Vigil::started();
    script(&v, "ask", "echo up; read x; echo got:$x; exit 6");
    for line in [
        "vigil run --name a -- sh ask",
        "sh -c 'vigil run --name a -- sh ask; exit $?'",
        "vigil run --name a -- sh ask | cat",
    ] {
        let pty = shell(&v);
        pty.send(format!("set -o pipefail; {line}\n"));
        pty.expect("up\r");
        pty.send("\x1a");
        pty.expect("Stopped");
        let run = v.await_state("a", "paused");
        until("the freeze", || cgroup::frozen(run.cgroup()));
        pty.send("echo shell:$((1 + 1)); fg; echo done:$?\n");
        pty.expect("shell:2");
        v.await_state("a", "running");
        pty.send("word\n");
        assert!(pty.expect("done:6").contains("got:word"));
    }
}

/// Runs a program that takes Ctrl-Z as a key and answers with `on_key`, until the run is suspended.
fn suspended_editor(v: &Vigil, on_key: &str) -> Pty {
    let program = format!(
        "trap 'echo continued; exit' CONT; modes=$(stty -g); stty raw -echo; printf '\\033[?1049hup'
         while head -c 1 > /dev/null; do {on_key}; done"
    );
    script(v, "editor", &program);
    let pty = shell(v);
    pty.send("vigil run --name a -- sh editor\n");
    pty.expect("up");
    until("the run to be suspended", || {
        // On a busy machine the program can be too slow, and a person would press the key again.
        if !is_cooked(&pty) {
            pty.send("\x1a");
        }
        v.inspect("a")["state"] == "paused"
    });
    pty.expect("Stopped");
    // A key that came too late for the program has gone to the shell.
    pty.send("\n");
    pty
}

#[test]
fn a_full_screen_program_that_waits_to_be_continued_suspends_the_run() {
    let v = Vigil::started();
    let pty = suspended_editor(&v, "stty $modes; kill -TSTP 0; sleep 3600 & wait");
    pty.send("fg\n");
    pty.expect("continued");
}

#[test]
fn a_full_screen_program_that_comes_straight_back_is_off_the_screen_until_fg() {
    let v = Vigil::started();
    let pty = suspended_editor(&v, "printf '\\033[?1049l\\033[?1049hagain'");
    assert!(!pty.screen().alternate_screen());
    pty.send("fg\n");
    until("its screen", || pty.screen().alternate_screen());
    pty.expect_screen("again");
}

#[test]
fn a_shell_inside_keeps_its_own_job_control() {
    let v = Vigil::started();
    let pty = shell(&v);
    pty.send("PS1=inner'>' vigil run --name a -- bash --norc --noprofile\n");
    pty.expect("inner>");
    pty.send("\x1ash -c 'echo up:$((1 + 1)); exec sleep 3600'\n");
    pty.expect("up:2");
    pty.send("\x1a");
    pty.expect("Stopped");
    pty.send("echo at:$PS1\n");
    pty.expect("at:inner>");
    assert!(!v.run_events(v.inspect("a").id()).iter().any(|kind| kind.contains("paused")));
}

#[test]
fn a_background_job_leaves_the_keyboard_alone_until_fg() {
    let v = Vigil::started();
    script(&v, "ask", "echo up; read x; echo got:$x");
    for streams in ["", "| cat"] {
        let pty = shell(&v);
        pty.send(format!("vigil run -- sh ask {streams} &\n"));
        assert!(!pty.expect("up\r").contains("\r\r"));
        assert!(is_cooked(&pty));
        pty.send("echo shell:$((1 + 1))\n");
        pty.expect("shell:2");
        pty.send("fg; echo done:$?\n");
        // The shell names the job before it hands the terminal over.
        until("the job to have the terminal", || in_foreground(&pty) != pty.process().pid);
        pty.send("word\n");
        assert!(pty.expect("done:0").contains("got:word"));
    }
}

/// The process group that has the terminal.
fn in_foreground(pty: &Pty) -> u32 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pty.process().pid)).unwrap();
    stat.rsplit_once(')').unwrap().1.split_whitespace().nth(5).unwrap().parse().unwrap()
}

#[test]
fn a_pager_in_the_pipeline_keeps_the_keyboard() {
    let v = Vigil::started();
    let gate = v.gate();
    script(
        &v,
        "pager",
        &format!("read line; echo page:$line; read key < /dev/tty; echo key:$key; echo > {}", quoted(gate.path())),
    );
    let pty = shell(&v);
    pty.send(format!("vigil run -- sh -c \"echo one; {}\" | sh pager; echo done:$?\n", gate.hold()));
    pty.expect("page:one");
    assert!(is_cooked(&pty));
    pty.send("q\n");
    assert!(pty.expect("done:0").contains("key:q"));
}

#[test]
fn a_password_prompt_gets_the_keyboard_even_when_stdin_is_a_pipe() {
    let v = Vigil::started();
    script(&v, "login", "exec < /dev/tty; stty -echo; echo Password:; read secret; stty echo; echo length:${#secret}");
    let pty = shell(&v);
    pty.send("true | vigil run -- sh login; echo done:$?\n");
    pty.expect("Password:");
    pty.send("hunter2\n");
    let text = pty.expect("done:0");
    assert!(text.contains("length:7") && !text.contains("hunter2") && is_cooked(&pty), "{text}");
}

#[test]
fn a_kept_leftover_is_not_hung_up_on() {
    let v = Vigil::started();
    let gate = v.gate();
    script(&v, "serve", &format!("({}; echo alive) &", gate.hold()));
    shown(&v, "vigil run --name a --leftovers keep -- bash serve");
    v.await_state("a", "lingering");
    gate.open();
    v.wait("a");
    assert_eq!(v.logs("a"), "alive\r\n");
}

#[test]
fn killing_the_caller_on_a_terminal_is_the_owners_death_and_no_hang_up() {
    let v = Vigil::started();
    let up = v.gate();
    script(&v, "nap", &format!("{}; exec sleep 3600", up.say("up")));
    for streams in ["", "> out 2> err"] {
        let pty = Pty::start(&v.shell(&format!("exec vigil run --name a -- sh nap {streams}")), 24, 80);
        up.hear();
        pty.process().kill();
        assert_fields(&v.wait("a"), json!({"state": "stopped", "cause": "owner_died", "signal": "SIGTERM"}));
    }
}

#[test]
fn with_t_the_terminal_is_vigils_and_others_can_write_to_it() {
    let v = Vigil::started();
    let mut pty =
        v.pty(&["run", "-t", "--name", "a", "--", "sh", "-c", "stty size; read a; read b; echo $a+$b; exit 3"]);
    pty.expect_screen("24 80");
    pty.send("one\r");
    pty.expect_screen("one");
    v.ok(&["send", "a", "two"]);
    pty.expect("one+two");
    assert_eq!(pty.status().code(), Some(3));
    let piped = v.cli(&["run", "-t", "--", "sh", "-c", "test -t 1 && seq 100"]).ok().out();
    assert_eq!(piped, (1..=100).map(|n| format!("{n}\r\n")).collect::<String>());
}

#[test]
fn a_session_whose_leader_is_outside_the_pid_namespace_is_no_obstacle() {
    let v = Vigil::new();
    script(&v, "boxed", "vigil run -- vigil exec -- sh -c 'read x; echo got:$x; exit 3'; echo status:$?");
    let user = if rustix::process::geteuid().is_root() { "" } else { "--map-root-user" };
    let pty = Pty::start(&v.shell(&format!("unshare {user} --pid --fork --kill-child --mount-proc sh boxed")), 24, 80);
    pty.send("word\n");
    assert!(pty.expect("status:3").contains("got:word"));
}
