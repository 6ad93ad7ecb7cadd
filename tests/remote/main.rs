//! `--host`, against a real sshd. Plain `cargo test` leaves these out; run `cargo test --test remote`.

#[path = "../common/mod.rs"]
pub mod common;
mod sshd;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use common::*;
use sshd::Machines;

const AWKWARD: [&str; 12] =
    ["", "a b", "'", "\"", "$(touch pwned)", "`touch pwned`", "; touch pwned", "*", "~", "\\", "two\nlines", "--host"];

#[test]
fn an_agent_is_launched_watched_and_stopped_on_the_other_machine() {
    let m = Machines::new();
    let run = m.near.detach(&["--name", "echo", "-i"], "read line; echo got $line; exec sleep 3600");
    assert_eq!(m.far.inspect("echo")["id"], run["id"]);
    let follower = m.near.spawn(&["logs", "-f", "echo"]);
    m.near.ok(&["send", "echo", "ping"]);
    follower.expect("got ping");
    assert!(m.near.ok(&["ps"]).contains(run.id()));
    m.near.ok(&["stop", "echo", "--reason", "$(x); 'y'"]);
    follower.finish().ok();
    assert_eq!(m.far.inspect("echo")["stop_reason"], "$(x); 'y'");
    m.near.refused(&["inspect", "nobody"], "not_found");
    m.near.refused(&["run", "-d", "--", "/no/such/program"], "launch_failed");
    assert_eq!(m.near.json(&["daemon", "status"])["home"], json!(m.far.home));
    m.near.ok(&["daemon", "stop", "--all"]);
    assert!(!m.far.root.exists() && !m.near.home.exists());
}

#[test]
fn arguments_arrive_unchanged_whatever_a_shell_would_make_of_them() {
    let m = Machines::new();
    let mut command = m.near.command(&["--host", &m.url, "run", "--", "printf", "%s\\0"]);
    command.env_remove("VIGIL_HOST").args(AWKWARD).arg(OsStr::from_bytes(b"\xff\xfe"));
    let printed = command.finish().ok();
    assert_eq!(printed.stdout, [AWKWARD.join("\0").as_bytes(), b"\0\xff\xfe\0"].concat());
    assert_eq!(printed.err(), "");
}

#[test]
fn the_local_environment_is_not_sent() {
    let m = Machines::new();
    let run = |args: &[&str]| m.near.command(args).env("SECRET", "hunter2").finish().ok().out();
    let foreground = run(&["run", "--env", "GIVEN=yes", "--", "env"]);
    let id = run(&["run", "-d", "--env", "GIVEN=yes", "--", "env"]);
    m.far.wait(id.trim());
    for seen in [foreground, m.far.logs(id.trim())] {
        assert!(seen.contains("SIDE=far\n") && seen.contains("GIVEN=yes\n"), "{seen}");
        assert!(!seen.contains("hunter2") && !seen.contains("VIGIL_HOST"), "{seen}");
    }
}

#[test]
fn a_foreground_run_keeps_its_bytes_its_streams_and_even_the_status_255() {
    let m = Machines::new();
    let bytes: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let mut job = m.near.spawn(&["run", "--", "sh", "-c", "cd; tee copy; cat copy >&2; exit 255"]);
    job.write(&bytes);
    let ended = job.finish().exits(255);
    assert!(ended.stdout == bytes && ended.stderr == bytes);
    m.near.cli(&["run", "--", "/no/such/program"]).exits(127);
}

#[test]
fn a_foreground_run_on_a_terminal_gets_one_there() {
    let m = Machines::new();
    let mut terminal = m.near.pty(&["run", "--", "sh", "-c", "stty size; read line; exit $line"]);
    terminal.expect("24 80");
    terminal.send("255\r");
    assert_eq!(terminal.status().code(), Some(255));

    let mut terminal = m.near.pty(&["run", "--", "sh", "-c", "echo ready; exec sleep 3600"]);
    terminal.expect("ready");
    m.cut();
    assert_eq!(terminal.status().code(), Some(125));
}

#[test]
fn a_terminal_of_the_other_machine_is_attached_to_and_captured() {
    let m = Machines::new();
    m.near.detach(&["--name", "term", "-t"], "echo ready; read line; echo got $line; exec sleep 3600");
    let terminal = m.near.pty(&["attach", "term"]);
    terminal.expect_screen("ready");
    terminal.send("ping\r");
    terminal.expect_screen("got ping");
    assert!(m.near.ok(&["capture", "term"]).contains("got ping"));
}

#[test]
fn a_cut_in_mid_run_is_unreachable_and_never_an_exit() {
    let m = Machines::new();
    let job = m.near.spawn(&["--json", "run", "--name", "a", "--", "sh", "-c", "echo ready; exec sleep 3600"]);
    job.expect("ready");
    m.cut();
    assert!(job.finish().exits(125).err().contains(r#""code":"daemon_unreachable""#));
    assert_fields(&m.far.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

#[test]
fn the_death_of_the_local_command_stops_its_foreground_run() {
    let m = Machines::new();
    let job = m.near.spawn(&["run", "--name", "a", "--", "sh", "-c", "echo ready; exec sleep 3600"]);
    job.expect("ready");
    job.process.kill();
    assert_fields(&m.far.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

#[test]
fn followers_resume_from_their_cursors_after_a_cut() {
    let m = Machines::new();
    let gate = m.far.gate();
    m.far.detach(&["--name", "a"], &format!("echo one; {}; echo two; exit 7", gate.hold()));
    let (logs, events) = (m.near.spawn(&["logs", "-f", "a"]), m.near.spawn(&["events", "-f", "--json"]));
    let asker = m.near.spawn(&["approval", "ask", "a", "--key", "k", "--wait"]);
    logs.expect("one");
    events.expect("item.pending");
    m.cut();
    m.far.ok(&["approval", "allow", m.far.json(&["approval", "ls"])[0].id()]);
    gate.open();
    m.far.wait("a");
    m.mend();
    assert_eq!(logs.finish().ok().out(), "one\ntwo\n");
    assert_eq!(asker.finish().ok().out(), "allowed\n");
    events.expect("run.crashed");
    events.process.signal(Signal::TERM);
    assert_eq!(events.finish().json_lines(), m.far.events());
}

#[test]
fn a_waiter_that_cannot_get_back_says_so_and_leaves_the_run_alone() {
    let m = Machines::new();
    let run = m.far.sleeper(&[]);
    let waiter = m.near.spawn(&["--json", "approval", "ask", run.id(), "--key", "k", "--wait"]);
    m.far.await_event("item.pending", run.id());
    m.cut();
    waiter.finish().refused("daemon_unreachable");
    m.near.cli(&["--json", "wait", run.id()]).exits(125).refused("daemon_unreachable");
    assert_eq!(m.far.inspect(run.id())["state"], "running");
}

#[test]
fn a_probe_is_unknown_while_the_machine_is_out_of_reach() {
    let m = Machines::new();
    let process = m.far.program("sleep").arg("3600").job();
    let token = m.near.ok(&["identify", &process.process.pid.to_string()]);
    let probe = || m.near.cli(&["probe", token.trim()]);
    assert_eq!(probe().ok().out(), "alive\n");
    process.process.kill();
    m.cut();
    assert_eq!(probe().exits(4).out(), "unknown\n");
    m.mend();
    assert_eq!(probe().exits(3).out(), "exited\n");
}

#[test]
fn a_machine_without_vigil_or_without_a_daemon_is_told_apart() {
    let m = Machines::new();
    for args in [&["--json", "ps"][..], &["--json", "run", "--", "true"]] {
        let failed = m.near.command(args).env("VIGIL_REMOTE_BINARY", "/no/such vigil").finish();
        assert!(failed.refused("daemon_unreachable").contains("install vigil there"));
        let failed = m.near.command(args).env("VIGIL_NO_AUTOSTART", "1").finish();
        assert!(failed.refused("daemon_unreachable").contains("vigil daemon start"));
    }
    assert!(!m.far.home.exists());
}

#[test]
fn one_login_serves_all_of_a_commands_requests_whatever_the_login_prints() {
    let m = Machines::new();
    let noisy = m.far.path("noisy");
    m.far
        .shell(r#"printf '#!/bin/sh\nprintf Welcome; echo hello >&2; exec vigil "$@"' > noisy; chmod +x noisy"#)
        .finish()
        .ok();
    for name in ["a", "b", "c"] {
        m.far.sleeper(&["--name", name]);
    }
    let paused = m.near.command(&["pause", "a", "b", "c"]).env("VIGIL_REMOTE_BINARY", noisy).finish().ok();
    assert_eq!((paused.out().as_str(), m.logins()), ("a paused\nb paused\nc paused\n", 1));
}

#[test]
fn settings_for_a_persons_login_do_not_get_in_the_way() {
    let m = Machines::new();
    let config = m.far.path("ssh_config");
    let login = "RemoteCommand tmux attach\nRequestTTY force\nPermitLocalCommand yes\nLocalCommand echo welcome\n";
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap() + login).unwrap();
    assert_eq!(m.near.ok(&["run", "--name", "a", "--", "echo", "hi"]), "hi\n");
    assert_eq!(m.near.logs("a"), "hi\n");
}

#[test]
fn the_home_option_names_a_directory_of_the_other_machine() {
    let m = Machines::new();
    let home = m.far.path("other home");
    m.near.ok(&["--home", home.to_str().unwrap(), "run", "--name", "a", "--", "true"]);
    assert_eq!(m.near.json(&["ps", "--home", home.to_str().unwrap()]).each("name"), ["a"]);
    assert!(m.far.root.exists() && !m.far.home.exists() && !m.near.root.exists());
}
