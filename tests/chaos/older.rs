//! This build beside an older one. `tests/chaos/upgrade-from-older` builds that, and names it in
//! `VIGIL_TEST_OLDER`. Otherwise a copy of this build plays its part.

use std::env;
use std::path::PathBuf;

use crate::common::*;
use crate::upgrade::{install, runs};

/// A vigil that the older build started, with a history and with agents in mid-conversation.
struct Host {
    older: PathBuf,
    talker: Value,
    follower: Job,
    foreground: Job,
    terminal: Value,
    turn: Value,
    vigil: Vigil,
}

impl Host {
    fn new() -> Self {
        let vigil = Vigil::new();
        let older = env::var_os("VIGIL_TEST_OLDER").map_or_else(|| install(&vigil, "older"), PathBuf::from);
        let spawn = |args: &[&str]| vigil.program(&older).args(args).job();
        let json = |args: &[&str]| spawn(&[&["--json"], args].concat()).finish().ok().json();
        spawn(&["run", "--name", "past", "--", "sh", "-c", "echo history; exit 4"]).finish().exits(4);
        let script = "while read -r line && [ \"$line\" != bye ]; do echo \"heard $line\"; done; exit 7";
        let [talker, terminal] = ["-i", "-t"].map(|input| json(&["run", "-d", input, "--", "sh", "-c", script]));
        let turn = json(&["item", "start", talker.id(), "--kind", "turn"]);
        let follower = spawn(&["logs", "-f", talker.id()]);
        let mut foreground = spawn(&["run", "--", "sh", "-c", "cat; exit 3"]);
        for run in [&talker, &terminal] {
            spawn(&["send", run.id(), "one"]).finish().ok();
        }
        follower.expect("heard one\n");
        foreground.write("before\n");
        foreground.expect("before\n");
        assert!(runs(&vigil.daemon(), &older) && runs(&vigil.keeper(), &older));
        Self { older, talker, follower, foreground, terminal, turn, vigil }
    }

    /// The follower and the foreground client are still the older build's.
    fn check_nothing_was_lost(self) {
        let Self { vigil, mut foreground, .. } = self;
        assert_fields(&vigil.inspect("past"), json!({"state": "crashed", "exit_code": 4}));
        assert_eq!(vigil.logs("past"), "history\n");
        assert_eq!(vigil.json(&["item", "ls", self.talker.id()]), json!([self.turn]));
        for run in [&self.talker, &self.terminal] {
            vigil.ok(&["send", run.id(), "two"]);
        }
        until("the whole screen", || {
            let screen = vigil.ok(&["capture", self.terminal.id()]);
            screen.contains("heard one") && screen.contains("heard two")
        });
        for run in [&self.talker, &self.terminal] {
            vigil.ok(&["send", run.id(), "bye"]);
            assert_fields(&vigil.wait(run.id()), json!({"exit_code": 7, "pid": run["pid"]}));
        }
        assert_eq!(self.follower.finish().ok().out(), "heard one\nheard two\n");
        foreground.write("after\n");
        assert_eq!(foreground.finish().exits(3).out(), "before\nafter\n");
        for client in [binary(), self.older] {
            let output = vigil.program(client).args(["run", "--", "sh", "-c", "echo hi; exit 5"]).finish();
            assert_eq!(output.exits(5).out(), "hi\n");
        }
    }
}

#[test]
fn both_processes_move_to_the_calling_binary_and_agents_notice_nothing() {
    let host = Host::new();
    let (daemon, keeper) = (host.vigil.daemon(), host.vigil.keeper());
    host.vigil.ok(&["daemon", "upgrade"]);
    assert!(runs(&daemon, &binary()) && runs(&keeper, &binary()));
    assert_fields(&host.vigil.status(), json!({"daemon_pid": daemon.pid, "keeper_pid": keeper.pid}));
    assert_eq!([daemon.status("Name").unwrap(), keeper.status("Name").unwrap()], ["vigil", "vigil"]);
    host.check_nothing_was_lost();
}

#[test]
fn a_new_daemon_works_with_an_older_keeper() {
    let host = Host::new();
    // Stopped, the older clients cannot start a daemon of their own build first.
    let clients = [&host.follower.process, &host.foreground.process];
    clients.iter().for_each(|client| client.suspend());
    host.vigil.ok(&["daemon", "stop"]);
    host.vigil.start();
    clients.iter().for_each(|client| client.signal(Signal::CONT));
    assert!(runs(&host.vigil.daemon(), &binary()) && runs(&host.vigil.keeper(), &host.older));
    host.check_nothing_was_lost();
}

#[test]
fn a_new_client_works_with_an_older_daemon() {
    Host::new().check_nothing_was_lost();
}
