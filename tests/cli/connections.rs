//! Commands whose daemon dies, stops, or is of another version.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use crate::common::*;

/// Starts a command, and returns once the daemon has accepted its connection.
fn connected(v: &Vigil, args: &[&str]) -> Job {
    let daemon = v.daemon();
    let sockets = || daemon.descriptors().into_iter().map(|(_, to)| to).filter(|to| to.starts_with("socket:"));
    let before: Vec<_> = sockets().collect();
    let job = v.spawn(args);
    until("the command's connection", || sockets().any(|socket| !before.contains(&socket)));
    job
}

#[test]
fn followers_carry_on_across_deaths_stops_and_upgrades_with_no_gap_or_repeat() {
    let v = Vigil::without_revival();
    let gate = v.gate();
    let run = v.detach(&["--name", "held"], &format!("{}; exit 7", gate.hold()));
    let (waiter, follower) = (connected(&v, &["wait", run.id()]), v.spawn(&["events", "-f", "--json"]));
    follower.expect("held");
    v.crash_and_recover();
    v.wait(v.detach(&[], "true").id());
    v.ok(&["daemon", "stop"]);
    v.start();
    v.ok(&["daemon", "upgrade"]);
    gate.open();
    waiter.finish().exits(7);
    let all = v.events();
    follower.expect(&format!("{{\"seq\":{},", all.len()));
    follower.process.signal(Signal::TERM);
    assert_eq!(follower.finish().json_lines(), all);
}

#[test]
fn a_waiter_replaces_a_daemon_that_died_with_its_keeper() {
    let v = Vigil::started();
    let run = v.sleeper(&[]);
    let waiter = connected(&v, &["--json", "wait", run.id()]);
    v.kill_both();
    run.process().kill();
    assert_eq!(waiter.finish().json()["id"], run["id"]);
}

#[test]
fn a_follower_does_not_undo_a_stop_of_the_daemon() {
    let v = Vigil::started();
    let follower = v.spawn(&["events", "-f"]);
    follower.expect("daemon.started");
    v.ok(&["daemon", "stop"]);
    let sleeps = || follower.process.status("voluntary_ctxt_switches").unwrap().parse::<u64>().unwrap();
    let before = sleeps();
    until("several more tries to connect", || sleeps() > before + 5);
    v.refused(&["daemon", "status"], "daemon_unreachable");
    v.sleeper(&["--name", "later"]);
    follower.expect("later");
}

#[test]
fn stopping_everything_answers_a_waiter_and_ends_a_follower() {
    let v = Vigil::started();
    let run = v.sleeper(&[]);
    let (waiter, follower) = (connected(&v, &["--json", "wait", run.id()]), v.spawn(&["events", "-f"]));
    follower.expect("run.running");
    v.ok(&["daemon", "stop", "--all"]);
    assert_fields(&waiter.finish().exits(143).json(), json!({"state": "stopped", "cause": "shutdown"}));
    assert!(follower.finish().exits(1).err().contains("shut down"));
    assert!(!v.root.exists());
}

#[test]
fn with_no_daemon_and_no_autostart_a_command_fails_at_once_and_makes_nothing() {
    for (name, value) in [("VIGIL_NO_AUTOSTART", "1"), ("VIGIL_SOCKET", "nothing.sock")] {
        let v = Vigil::new().with_env(name, value);
        v.refused(&["ps"], "daemon_unreachable");
        v.refused(&["events", "-f"], "daemon_unreachable");
        v.cli(&["--json", "wait", "a"]).exits(125).refused("daemon_unreachable");
        assert!(!v.home.exists());
    }
}

/// A socket in front of the daemon's. The daemon carries out the first request, and its answer is lost.
fn losing_the_first_answer(v: &Vigil) -> std::path::PathBuf {
    let (path, socket) = (v.path("lossy.sock"), v.socket());
    std::fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path).unwrap();
    thread::spawn(move || {
        for (number, client) in listener.incoming().flatten().enumerate().take(3) {
            let daemon = UnixStream::connect(&socket).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    std::io::copy(&mut &client, &mut &daemon).ok();
                    daemon.shutdown(Shutdown::Both).ok();
                });
                if number == 0 {
                    (&daemon).read_exact(&mut [0]).unwrap();
                } else {
                    std::io::copy(&mut &daemon, &mut &client).ok();
                }
                client.shutdown(Shutdown::Both).ok();
            });
        }
    });
    path
}

#[test]
fn a_lost_answer_is_asked_for_again_only_where_that_cannot_act_twice() {
    let v = Vigil::started();
    let lossy = |args: &[&str]| v.command(args).env("VIGIL_SOCKET", losing_the_first_answer(&v)).finish();
    let id = lossy(&["run", "-d", "--name", "a", "--", "sleep", "3600"]).ok().out();
    assert_eq!(v.ok(&["ps", "--all", "--quiet"]), id);

    let message = lossy(&["--json", "item", "start", "a", "--kind", "tool"]).refused("daemon_unreachable");
    assert!(message.contains("may have been carried out"));
    assert_eq!(v.json(&["item", "ls", "a"]).as_array().unwrap().len(), 1);

    let approval = v.json(&["approval", "ask", "a"]);
    assert_eq!(lossy(&["approval", "allow", approval.id()]).ok().out(), "allowed\n");

    lossy(&["stop", "a"]).ok();
    lossy(&["start", "a"]).ok();
    assert_eq!(v.inspect("a")["attempt"], 2);
}

#[test]
fn a_daemon_of_another_version_that_cannot_follow_is_named_with_the_remedy() {
    let v = Vigil::new().with_env("VIGIL_SOCKET", "old.sock");
    let listener = UnixListener::bind(v.path("old.sock")).unwrap();
    for (status, body, code, advises) in [
        (404, r#"{"error":{"code":"not_found","message":"no route GET /v1/runs/a"}}"#, "not_found", true),
        (400, r#"{"error":{"code":"invalid","message":"unknown field `x`"}}"#, "invalid", true),
        (200, r#"{"state":"hibernating"}"#, "unsupported", true),
        (404, r#"{"error":{"code":"not_found","message":"no agent a"}}"#, "not_found", false),
    ] {
        let command = v.spawn(&["--json", "inspect", "a"]);
        let (mut client, _) = listener.accept().unwrap();
        BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(client, "HTTP/1.1 {status} X\r\nVigil-Version: 0.0.1\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        let message = command.finish().refused(code);
        assert_eq!(message.contains("0.0.1") && message.contains("vigil daemon upgrade"), advises, "{message}");
    }
}
