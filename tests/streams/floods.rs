//! A terminal costs only itself. How little the others are slowed is a benchmark's to say.

use crate::common::{Fields, Vigil, binary, json, quoted, until};
use crate::terminal::{bash, captured};

#[test]
fn other_runs_go_on_while_hours_of_drawing_wait_and_its_own_log_is_whole() {
    let vigil = Vigil::started();
    let script = r"yes $(printf '\033#8\033c') | head -c 600000; echo never";
    let size = json!({"rows": 1000, "cols": 1000});
    let flood = vigil.launch(json!({"command": ["sh", "-c", script], "tty": true, "tty_size": size}));
    until("the flood", || vigil.logs(flood.id()).len() > 4000);

    assert_eq!(vigil.ok(&["run", "--", "echo", "launched"]), "launched\n");
    bash(&vigil, "shell");
    vigil.ok(&["send", "shell", "echo drawn$?"]);
    captured(&vigil, "shell", "drawn0");
    vigil.ok(&["daemon", "upgrade"]);
    captured(&vigil, "shell", "drawn0");

    vigil.ok(&["kill", flood.id()]);
    vigil.wait(flood.id());
    let log = vigil.logs(flood.id());
    assert!(log.split_inclusive('\n').rev().skip(1).all(|line| line == "\x1b#8\x1bc\r\n"));
    assert!(!log.contains("never"), "it waited for its own terminal");
}

#[test]
fn the_memory_of_terminals_that_ended_is_given_back() {
    let vigil = Vigil::started();
    let keeper = vigil.keeper();
    let kib = || keeper.status("RssAnon").unwrap().trim_end_matches(" kB").trim().parse::<u64>().unwrap();
    let (before, size) = (kib(), json!({"rows": 200, "cols": 500}));
    let launch = json!({"command": ["sh", "-c", "echo drawn; exec cat"], "tty": true, "tty_size": size});
    let runs = [(); 8].map(|()| vigil.launch(launch.clone()));
    runs.iter().for_each(|run| drop(captured(&vigil, run.id(), "drawn")));
    // This one's memory lies above theirs, so the heap cannot simply shrink.
    bash(&vigil, "last");
    assert!(kib() > before + (16 << 10));
    runs.iter().for_each(|run| drop(vigil.ok(&["kill", run.id()])));
    until("the memory", || kib() < before + (2 << 10));
}

#[test]
fn a_terminal_is_not_shown_on_itself_however_that_comes_about() {
    let (vigil, program) = (Vigil::started(), quoted(binary()));
    for name in ["a", "b"] {
        bash(&vigil, name);
    }
    for (round, command) in ["attach a", "attach -r a", "run -- {} attach a", "logs -f a"].into_iter().enumerate() {
        let command = command.replace("{}", &program);
        vigil.ok(&["send", "a", &format!("clear; {program} {command}; echo round{round} status$?")]);
        let screen = captured(&vigil, "a", &format!("round{round} status1"));
        assert!(screen.replace('\n', "").contains("without end"), "{screen}");
    }
    vigil.ok(&["send", "b", "echo inside$?"]);
    vigil.ok(&["send", "a", &format!("{program} attach b")]);
    captured(&vigil, "a", "inside0");
    vigil.ok(&["send", "b", &format!("{program} attach a; echo status$?")]);
    captured(&vigil, "b", "status1");
}
