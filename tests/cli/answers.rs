//! What the verbs print and return.

use std::process::Stdio;

use crate::common::*;

#[test]
fn wait_returns_the_status_that_a_shell_would() {
    let v = Vigil::started();
    for (options, script, status) in [
        (&[][..], "exit 0", 0),
        (&[], "exit 3", 3),
        (&[], "kill -USR1 $$", 138),
        (&["--timeout", "50ms"], "exec sleep 3600", 124),
    ] {
        v.cli(&["wait", v.detach(options, script).id()]).exits(status);
    }
    for (name, program, status) in [("missing", "/no/such/program", 127), ("directory", "/", 126)] {
        v.cli(&["--json", "run", "-d", "--name", name, "--", program]).exits(1).refused("launch_failed");
        assert!(v.cli(&["wait", name]).exits(status).out().contains(program));
    }
    v.cli(&["--json", "wait", "nobody"]).exits(125).refused("not_found");
}

#[test]
fn several_runs_are_stopped_at_the_same_time() {
    let v = Vigil::started();
    let (ready, termed, never) = (v.gate(), v.gate(), v.gate());
    let script = format!(
        "bye() {{ {}; {}; exit 0; }}; trap bye TERM; {}; sleep 3600 & wait",
        termed.say("term"),
        never.hold(),
        ready.say("ready")
    );
    for name in ["a", "b"] {
        v.detach(&["--name", name], &script);
        ready.hear();
    }
    let stop = v.spawn(&["--json", "stop", "a", "b", "--grace", "1h", "--main-first", "--reason", "done"]);
    assert_eq!([termed.hear(), termed.hear()], ["term", "term"]);
    v.cli(&["kill", "a", "b"]).ok();
    let stopped = stop.finish().ok().json();
    assert_fields(&stopped[0], json!({"name": "a", "state": "stopped", "stop_reason": "done"}));
    assert_fields(&stopped[1], json!({"name": "b", "state": "stopped"}));
}

#[test]
fn one_bad_name_fails_the_command_and_holds_back_no_other() {
    let v = Vigil::started();
    v.sleeper(&["--name", "team/a:1"]);
    let answer = v.cli(&["stop", "nobody", "team/a:1"]).exits(1);
    assert_eq!(answer.out(), "team/a:1 stopped (requested, SIGTERM)\n");
    assert!(answer.err().starts_with("vigil: ") && answer.err().contains("nobody"));
}

#[test]
fn a_reference_stays_one_segment_of_the_route() {
    let v = Vigil::started();
    v.sleeper(&["--name", "a"]);
    for reference in ["a/history", "a?x=1", "a#b", "../daemon", "%61", "a\nb"] {
        let failure = v.cli(&["inspect", reference]).exits(1);
        assert!(failure.stdout.is_empty() && failure.err().lines().count() == 1, "{}", failure.err());
    }
}

#[test]
fn an_agent_goes_through_each_verb_of_its_life() {
    let v = Vigil::started();
    let first = v.sleeper(&["--name", "a"]);
    assert_eq!(v.ok(&["pause", "a"]), "a paused\n");
    assert_eq!(v.ok(&["resume", "a"]), "a running\n");
    v.refused(&["rm", "a"], "agent_live");
    let second = v.ok(&["restart", "a"]);
    assert_eq!(v.ok(&["kill", "a", "--signal", "usr2"]), "sent SIGUSR2 to a\n");
    assert_eq!(v.cli(&["wait", "a"]).exits(140).out(), "a crashed (SIGUSR2)\n");
    let third = v.ok(&["start", "a"]);
    v.ok(&["kill", "a"]);
    let ids: Vec<_> =
        v.ok(&["history", "a"]).lines().skip(1).map(|row| row.split_whitespace().nth(1).unwrap().to_owned()).collect();
    assert_eq!(ids, [first.id(), second.trim(), third.trim()]);
    assert_eq!(v.ok(&["archive", "a"]), "a archived\n");
    assert_eq!(v.ok(&["ps", "--quiet"]), "");
    assert_eq!(v.ok(&["ps", "--quiet", "--all"]), third);
    assert!(v.ok(&["prune", "--dry-run"]).starts_with("would remove 1 agent, 3 runs"));
    assert_eq!(v.ok(&["rm", "a"]), "removed 1 agent, 3 runs\n");
}

#[test]
fn events_can_be_narrowed_to_a_kind_and_an_agent() {
    let v = Vigil::started();
    for name in ["a", "b"] {
        v.wait(v.detach(&["--name", name], "exit 3").id());
    }
    let lines = v.ok(&["events", "--kind", "run.crashed", "--agent", "b"]);
    assert!(lines.lines().count() == 1 && lines.ends_with(" b  code 3\n"), "{lines}");
    let all = v.cli(&["events", "--json"]).ok().json_lines();
    assert_eq!(all, v.events());
    assert_eq!(v.cli(&["events", "--json", "--since", "2"]).ok().json_lines(), all[2..]);
    assert_eq!(v.cli(&["events", "--json", "--kind", "daemon"]).ok().json_lines(), all[..1]);
    v.refused(&["events", "--since", "9999"], "cursor_expired");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_and_changes_no_status() {
    let v = Vigil::started();
    v.wait(v.detach(&["--name", "a"], "exit 3").id());
    for (args, status) in [(&["ps"][..], 0), (&["events", "-f"], 0), (&["completions", "zsh"], 0), (&["wait", "a"], 3)]
    {
        let closed = std::io::pipe().unwrap().1;
        let ended = Job::start(v.command(args).stdout(closed).stderr(Stdio::piped())).finish().exits(status);
        assert_eq!(ended.err(), "");
    }
    // No later event comes to show this follower that its reader has left.
    assert!(v.shell("vigil events -f --kind run.crashed | head -n 1").finish().ok().out().contains("code 3"));
}

#[test]
fn an_answer_that_cannot_be_written_is_a_failure() {
    let v = Vigil::started();
    assert!(v.shell("vigil ps > /dev/full").finish().exits(1).err().contains("No space left"));
}

#[test]
fn status_and_stop_start_no_daemon() {
    let v = Vigil::new();
    assert!(v.refused(&["daemon", "status"], "daemon_unreachable").contains("vigil daemon start"));
    assert_eq!(v.ok(&["daemon", "stop"]), "no daemon is running\n");
    v.ok(&["daemon", "stop", "--all"]);
    assert!(!v.home.exists() && !v.root.exists());
}

#[test]
fn stop_all_ends_agents_whose_daemon_was_stopped_before() {
    let v = Vigil::without_revival();
    let (agent, daemon, keeper) = (v.sleeper(&[]).process(), v.daemon(), v.keeper());
    assert_eq!(v.ok(&["daemon", "stop"]), "stopped the daemon, and left 1 run going\n");
    assert!(!daemon.is_alive() && agent.is_alive());
    v.ok(&["daemon", "stop", "--all"]);
    assert!(!agent.is_alive() && !keeper.is_alive() && !v.root.exists());
}
