//! The daemon's death costs an agent nothing: no byte, no status and no deadline.

use std::time::Duration;

use jiff::Timestamp;

use crate::common::*;

/// Paseo showed such an agent as running, could not find it to stop it, and refused to archive it.
#[test]
fn an_agent_that_died_while_the_daemon_was_dead_can_be_stopped_and_archived() {
    let vigil = Vigil::without_revival();
    let main = vigil.sleeper(&["--name", "a"]).process();
    vigil.kill_daemon();
    main.kill();
    vigil.start();
    assert_fields(&vigil.inspect("a"), json!({"state": "crashed", "cause": "signal", "signal": "SIGKILL"}));
    vigil.ok(&["stop", "a"]);
    vigil.crash_and_recover();
    vigil.ok(&["archive", "a"]);
    assert_eq!(vigil.json(&["ps"]), json!([]));
}

#[test]
fn output_status_and_true_end_time_survive_the_daemon() {
    let vigil = Vigil::without_revival();
    let (half, go) = (vigil.gate(), vigil.gate());
    let run = vigil.detach(&[], &format!("seq 50000; {}; {}; seq 50001 100000; exit 7", half.say("half"), go.hold()));
    let main = run.process();
    half.hear();
    vigil.kill_daemon();
    let released = Timestamp::now();
    go.open();
    main.wait();
    // The keeper notes the time when it next runs, and it has run once it sleeps again.
    let keeper = Process::open(cgroup::pids(vigil.root.join("keeper"))[0]);
    until("the keeper to go back to sleep", || keeper.status("State").unwrap().starts_with('S'));
    vigil.start();

    let ended = vigil.inspect(run.id());
    assert_fields(&ended, json!({"state": "crashed", "exit_code": 7}));
    assert!((released..vigil.status().time("started_at")).contains(&ended.time("ended_at")), "{ended}");
    assert!(vigil.logs(run.id()).lines().eq((1..=100_000).map(|number| number.to_string())));
    until("the zombie to be reaped", || main.is_reaped());
    vigil.await_no_run_cgroups();
}

#[test]
fn live_runs_are_adopted_in_the_state_that_they_had() {
    let vigil = Vigil::without_revival();
    let (running, paused) = (vigil.sleeper(&[]), vigil.sleeper(&[]));
    vigil.ok(&["pause", paused.id()]);
    let lingering = vigil.detach(&["--leftovers", "keep"], "sleep 3600 & exit 3");
    vigil.await_state(lingering.id(), "lingering");
    vigil.crash_and_recover();
    assert_eq!(vigil.json(&["ps"]).each("state"), ["running", "paused", "lingering"]);
    assert!(cgroup::frozen(paused.cgroup()));
    assert_eq!(vigil.run_events(running.id()), ["run.starting", "run.running", "run.adopted"]);

    cgroup::pids(vigil.root.join("agents")).into_iter().for_each(|pid| Process::open(pid).kill());
    for run in [&running, &paused] {
        assert_eq!(vigil.await_event("run.crashed", run.id())["run"]["signal"], "SIGKILL");
    }
    assert_eq!(vigil.await_event("run.crashed", lingering.id())["run"]["exit_code"], 3);
    assert_gapless(&vigil.events());
}

#[test]
fn leftovers_of_a_run_that_ended_while_the_daemon_was_dead_are_ended() {
    let vigil = Vigil::without_revival();
    let (child, go) = (vigil.gate(), vigil.gate());
    let run = vigil.detach(&[], &format!("sleep 3600 & {}; {}", child.say("$!"), go.hold()));
    let (main, leftover) = (run.process(), child.hear_process());
    vigil.kill_daemon();
    go.open();
    main.wait();
    vigil.start();
    vigil.await_event("run.exited", run.id());
    assert!(!leftover.is_alive());
}

#[test]
fn a_stop_in_its_grace_finishes_after_a_restart() {
    let vigil = Vigil::started();
    let run = vigil.stubborn(&[]);
    let stop = vigil.spawn(&["stop", "--grace", "1s", "--reason", "enough", run.id()]);
    vigil.await_event("run.stopping", run.id());
    vigil.kill_daemon();
    let wanted = json!({"cause": "requested", "stop_reason": "enough", "signal": "SIGKILL"});
    assert_fields(&vigil.await_event("run.stopped", run.id())["run"], wanted);
    stop.finish().ok();
}

#[test]
fn the_keeper_revives_the_daemon_so_that_a_deadline_waits_for_no_command() {
    let vigil = Vigil::started();
    let (main, keeper) = (vigil.sleeper(&["--timeout", "1500ms"]).process(), vigil.keeper());
    for _ in 0..3 {
        vigil.kill_daemon();
    }
    main.wait();
    assert_eq!(vigil.keeper().pid, keeper.pid);
    assert_eq!(cgroup::pids(vigil.root.join("daemon")), [vigil.daemon().pid]);
}

#[test]
fn a_launch_that_the_keeper_had_not_answered_happens_exactly_once() {
    let vigil = Vigil::started();
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    keeper.suspend();
    let caller = vigil.spawn(&["run", "-d", "--name", "a", "--", "sh", "-c", "echo ran >> journal; exec sleep 3600"]);
    vigil.await_event("run.starting", "a");
    daemon.kill();
    keeper.signal(Signal::CONT);

    let id = caller.finish().ok().out();
    assert_fields(&vigil.inspect("a"), json!({"id": id.trim(), "attempt": 1, "state": "running"}));
    until("the journal", || std::fs::read(vigil.path("journal")).is_ok_and(|journal| journal == b"ran\n"));
    assert_eq!(cgroup::pids(vigil.root.join("agents")), [vigil.inspect("a").process().pid]);
}

#[test]
fn waiters_and_followers_carry_on_with_no_gap_or_repeat() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let script = format!("for n in 1 2 3; do echo $n; {}; done; exit 7", go.hold());
    let foreground = vigil.spawn(&["run", "--name", "a", "--", "sh", "-c", &script]);
    foreground.expect("1\n");
    let (wait, logs) = (vigil.spawn(&["wait", "a"]), vigil.spawn(&["logs", "-f", "a"]));
    let events = vigil.spawn(&["--json", "events", "-f"]);
    for line in ["1\n", "2\n", "3\n"] {
        logs.expect(line);
        vigil.kill_daemon();
        go.open();
    }
    assert_eq!(foreground.finish().exits(7).out(), "1\n2\n3\n");
    assert_eq!(logs.finish().ok().out(), "1\n2\n3\n");
    wait.finish().exits(7);

    let seen = events.expect("\"run.crashed\"");
    let whole = seen.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let seen: Vec<Value> = whole.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(seen, vigil.events()[..seen.len()]);
}

#[test]
fn a_foreground_run_whose_caller_died_with_the_daemon_is_stopped() {
    let vigil = Vigil::without_revival();
    let caller = vigil.spawn(&["run", "--name", "a", "--", "sleep", "3600"]);
    vigil.await_state("a", "running");
    vigil.kill_daemon();
    drop(caller);
    vigil.start();
    assert_fields(&vigil.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

/// The daemon learns of all these at once, and must not take credit for an end that it did not cause.
#[test]
fn a_run_that_ended_by_itself_unseen_keeps_its_result_whatever_was_due_to_stop_it() {
    for suspended in [false, true] {
        let (vigil, overdue) = (Vigil::without_revival(), Timestamp::now() + Duration::from_secs(3));
        let owner = vigil.bystander();
        let parent = vigil.launch(json!({"command": ["sleep", "3600"]}));
        let threats = [
            ("parent", json!(parent.id())),
            ("owner", json!(owner.process.pid)),
            ("timeout", json!("2s")),
            ("heartbeat", json!("2s")),
        ];
        let runs = threats.map(|(field, value)| vigil.launch(json!({"command": ["sleep", "3600"], field: value})));
        let daemon = vigil.daemon();
        if suspended {
            daemon.suspend()
        } else {
            daemon.kill()
        }
        runs.iter().chain([&parent]).for_each(|run| run.process().kill());
        owner.process.kill();
        until("the deadlines to pass", || Timestamp::now() > overdue);
        daemon.signal(Signal::CONT);
        vigil.start();
        assert_eq!(vigil.json(&["ps", "--all"]).each("state"), ["crashed"; 5], "suspended: {suspended}");
    }
}
