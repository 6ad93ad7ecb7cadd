//! The keeper's death, alone and with the daemon's.

use crate::common::*;

/// Without its parent, a status is known only where the kernel still gives it.
#[track_caller]
fn assert_true_or_lost(run: &Value, code: u8) {
    match run.text("state") {
        "lost" => assert_fields(run, json!({"cause": "status_unavailable", "exit_code": null, "signal": null})),
        _ => assert_fields(run, json!({"state": "crashed", "exit_code": code, "signal": null})),
    }
}

/// For an agent that ended while vigil had its pidfd.
#[track_caller]
fn assert_watched_exit(run: &Value, code: u8) {
    assert!(run["state"] != "lost" || !kernel_keeps_statuses(), "the kernel had the status: {run}");
    assert_true_or_lost(run, code);
}

#[test]
fn agents_outlive_the_keeper_and_the_daemon_brings_up_another() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let talker = vigil.detach(&[], &format!("echo before; {}; seq 100000; exit 7", go.hold()));
    let (sleeper, daemon, keeper) = (vigil.sleeper(&[]), vigil.daemon(), vigil.keeper());
    let main = sleeper.process();
    until("the first line", || vigil.logs(talker.id()) == "before\n");
    keeper.kill();
    until("a new keeper", || cgroup::pids(vigil.root.join("keeper")).iter().any(|pid| *pid != keeper.pid));

    go.open();
    assert_watched_exit(&vigil.wait(talker.id()), 7);
    assert!(vigil.logs(talker.id()).lines().skip(1).eq((1..=100_000).map(|number| number.to_string())));
    assert_fields(&vigil.inspect(sleeper.id()), json!({"state": "running", "pid": main.pid}));
    vigil.ok(&["stop", sleeper.id()]);
    assert!(!main.is_alive());
    assert_fields(&vigil.inspect(sleeper.id()), json!({"state": "stopped", "cause": "requested", "exit_code": null}));
    vigil.cli(&["run", "--", "sh", "-c", "exit 3"]).exits(3);
    assert_eq!(vigil.daemon().pid, daemon.pid);
    vigil.await_no_run_cgroups();
}

#[test]
fn an_open_stdin_and_a_terminal_outlive_each_process_in_turn() {
    let vigil = Vigil::started();
    let names = ["-i", "-t"].map(|option| vigil.detach(&[option], "while read line; do echo got $line; done"));
    for (round, kill) in [Vigil::kill_keeper, Vigil::kill_daemon, Vigil::kill_keeper].into_iter().enumerate() {
        kill(&vigil);
        vigil.status();
        for run in &names {
            vigil.ok(&["send", run.id(), &round.to_string()]);
            until("the answer", || vigil.logs(run.id()).contains(&format!("got {round}")));
        }
    }
    assert_eq!(vigil.logs(names[0].id()), "got 0\ngot 1\ngot 2\n");
    assert_eq!(vigil.json(&["ps"]).each("state"), ["running"; 2]);
}

#[test]
fn a_launch_in_flight_when_the_keeper_dies_is_carried_out_once() {
    let vigil = Vigil::started();
    let keeper = vigil.keeper();
    keeper.suspend();
    let caller = vigil.spawn(&["run", "-d", "--name", "a", "--", "sleep", "3600"]);
    vigil.await_event("run.starting", "a");
    keeper.kill();
    caller.finish().ok();
    assert_eq!(cgroup::pids(vigil.root.join("agents")), [vigil.inspect("a").process().pid]);
}

#[test]
fn a_stuck_keeper_delays_no_list_exit_or_stop() {
    let vigil = Vigil::started();
    let (dying, stopped) = (vigil.sleeper(&[]), vigil.sleeper(&[]));
    vigil.keeper().suspend();
    dying.process().kill();
    vigil.post(&format!("/v1/runs/{}/stop", stopped.id()), json!({})).expect(200);
    let listed = vigil.json(&["ps"]);
    assert_eq!(listed.each("state"), ["crashed", "stopped"]);
    assert_eq!(listed.each("signal"), ["SIGKILL", "SIGTERM"]);
}

#[test]
fn a_detached_agent_outlives_both_and_its_output_is_picked_up_again() {
    let vigil = Vigil::started();
    let (go, wrote, last) = (vigil.gate(), vigil.gate(), vigil.gate());
    let script = format!("{}; echo alone; {}; seq 100000; {}; exit 7", go.hold(), wrote.say("wrote"), last.hold());
    let run = vigil.detach(&[], &script);
    vigil.kill_both();
    go.open();
    wrote.hear();

    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "pid": run["pid"]}));
    last.open();
    assert_watched_exit(&vigil.wait(run.id()), 7);
    let logs = vigil.logs(run.id());
    assert!(logs.lines().eq(["alone".to_owned()].into_iter().chain((1..=100_000).map(|number| number.to_string()))));
}

#[test]
fn a_status_that_nobody_holds_any_more_is_lost_and_not_invented() {
    // The namespace's first process reaps at once, which the host's may not.
    in_pid_namespace(|| {
        let vigil = Vigil::started();
        let go = vigil.gate();
        let run = vigil.detach(&["--name", "a"], &format!("{}; exit 7", go.hold()));
        let (main, turn) = (run.process(), vigil.open_item("a", json!({"kind": "turn"})));
        vigil.kill_both();
        go.open();
        until("the agent to be reaped", || main.is_reaped());

        let wanted = json!({"state": "lost", "cause": "status_unavailable", "exit_code": null, "signal": null});
        assert_fields(&vigil.inspect("a"), wanted);
        assert_eq!(vigil.item_states(&[&turn]), ["interrupted"]);
        vigil.cli(&["wait", "a"]).exits(125);
        vigil.ok(&["stop", "a"]);
        vigil.ok(&["archive", "a"]);
        vigil.await_no_run_cgroups();
    });
}

#[test]
fn an_agent_that_reads_input_sees_it_end_when_both_die_and_its_record_follows() {
    let vigil = Vigil::started();
    let runs = ["-i", "-t"].map(|option| vigil.detach(&[option], "trap '' HUP; cat; exit 7"));
    let mains = runs.each_ref().map(Fields::process);
    until("both to be reading", || runs.iter().all(|run| cgroup::pids(run.cgroup()).len() == 2));
    vigil.kill_both();
    mains.iter().for_each(Process::wait);
    runs.iter().for_each(|run| assert_true_or_lost(&vigil.inspect(run.id()), 7));
}

#[test]
fn input_for_an_agent_whose_stdin_was_lost_is_refused() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&["-i"]);
    vigil.kill_both();
    assert_eq!(vigil.inspect(run.id())["state"], "running");
    vigil.cli(&["send", run.id(), "hello"]).exits(1);
}

#[test]
fn a_waiter_brings_vigil_back_when_both_die() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&[], &format!("echo on; {}; echo off", go.hold()));
    let logs = vigil.spawn(&["logs", "-f", run.id()]);
    logs.expect("on\n");
    vigil.kill_both();
    vigil.status();
    go.open();
    assert_eq!(logs.finish().ok().out(), "on\noff\n");
}
