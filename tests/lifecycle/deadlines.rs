//! Agents that are alive but stuck: time-outs, idleness and heartbeats.

use std::time::Duration;

use crate::common::*;

/// Long enough for a test on a busy machine to act before it, and short enough to wait for.
const SPAN: &str = "2s";

#[track_caller]
fn await_stopped(vigil: &Vigil, run: &Value, cause: &str) -> Value {
    let stopped = vigil.await_event("run.stopped", run.id())["run"].clone();
    assert_eq!(stopped["cause"], cause);
    stopped
}

#[test]
fn a_time_out_stops_the_run_with_its_grace_and_wait_returns_124() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&["--timeout", "200ms"]);
    let stopped = await_stopped(&vigil, &run, "timeout");
    assert_eq!(stopped["signal"], "SIGTERM");
    assert!(lasted(&stopped) >= Duration::from_millis(200));
    vigil.cli(&["wait", run.id()]).exits(124);
    vigil.cli(&["run", "--timeout", "10ms", "--", "sleep", "3600"]).exits(124);
}

#[test]
fn a_time_out_also_ends_a_lingering_run() {
    let vigil = Vigil::new();
    let run = vigil.detach(&["--timeout", "500ms", "--leftovers", "keep"], "sleep 3600 &");
    vigil.wait(run.id());
    assert!(!cgroup::populated(run.cgroup()));
}

#[test]
fn a_daemon_restart_resets_no_deadline() {
    let vigil = Vigil::without_revival();
    let kinds = [("timeout", "timeout"), ("idle_timeout", "idle_timeout"), ("heartbeat", "unhealthy")];
    let runs = kinds.map(|(field, cause)| (vigil.launch(json!({"command": ["sleep", "3600"], field: SPAN})), cause));
    let overdue = jiff::Timestamp::now() + Duration::from_millis(2100);
    vigil.kill_daemon();
    until("the deadlines to pass", || jiff::Timestamp::now() > overdue);
    vigil.start();
    // A deadline that began again at the restart would be later than this one.
    vigil.let_pass("1s");
    for (run, cause) in runs {
        assert_ne!(vigil.inspect(run.id())["state"], "running", "{cause}");
        await_stopped(&vigil, &run, cause);
    }
}

#[test]
fn output_on_either_stream_keeps_an_idle_time_out_away() {
    let vigil = Vigil::new();
    let chatter = |to| format!("while [ ! -e hush ]; do echo . >&{to}; sleep 0.1; done; exec sleep 3600");
    let runs = [1, 2].map(|to| vigil.detach(&["--idle-timeout", SPAN], &chatter(to)));
    vigil.let_pass("2500ms");
    runs.iter().for_each(|run| assert_eq!(vigil.inspect(run.id())["state"], "running"));
    std::fs::write(vigil.path("hush"), "").unwrap();
    for run in runs {
        await_stopped(&vigil, &run, "idle_timeout");
        vigil.cli(&["wait", run.id()]).exits(124);
    }
}

#[test]
fn the_idle_clock_halts_for_a_pause_an_approval_and_background_work() {
    let vigil = Vigil::started();
    let idle = || vigil.launch(json!({"command": ["sleep", "3600"], "idle_timeout": SPAN}));
    let paused = idle();
    vigil.post(&format!("/v1/runs/{}/pause", paused.id()), json!({})).expect(200);
    let asking = idle();
    let approval = vigil.open_item(asking.id(), json!({"kind": "approval"}));
    let tasked = idle();
    let task = vigil.open_item(tasked.id(), json!({"kind": "command", "background": true}));
    let parent = idle();
    let child = vigil.launch(json!({"command": ["sleep", "3600"], "parent": parent.id(), "background": true}));
    let runs = [&paused, &asking, &tasked, &parent];

    vigil.crash_and_recover();
    vigil.let_pass(SPAN);
    assert_eq!(runs.map(|run| vigil.inspect(run.id())["state"].clone()), ["paused", "running", "running", "running"]);

    vigil.ok(&["resume", paused.id()]);
    vigil.ok(&["approval", "allow", approval.id()]);
    vigil.ok(&["item", "end", task.id()]);
    child.process().kill();
    runs.iter().for_each(|run| drop(await_stopped(&vigil, run, "idle_timeout")));
}

#[test]
fn a_run_is_healthy_while_it_beats_and_is_stopped_when_it_does_not() {
    let vigil = Vigil::started();
    let beats = format!("while [ ! -e hush ]; do {} heartbeat; sleep 0.2; done; exec sleep 3600", quoted(binary()));
    let run = vigil.launch(json!({"command": ["sh", "-c", beats], "cwd": vigil.dir(), "heartbeat": "3s"}));
    vigil.await_event("run.healthy", run.id());
    vigil.let_pass("3s");
    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "health": "healthy"}));

    std::fs::write(vigil.path("hush"), "").unwrap();
    assert_eq!(await_stopped(&vigil, &run, "unhealthy")["health"], "unhealthy");
    assert_eq!(vigil.run_events(run.id()).iter().filter(|kind| *kind == "run.healthy").count(), 1);
}

#[test]
fn a_paused_run_is_not_blamed_for_missing_heartbeats() {
    let vigil = Vigil::started();
    let run = vigil.launch(json!({"command": ["sleep", "3600"], "heartbeat": SPAN}));
    vigil.post(&format!("/v1/runs/{}/pause", run.id()), json!({})).expect(200);
    vigil.let_pass(SPAN);
    assert_eq!(vigil.post(&format!("/v1/runs/{}/resume", run.id()), json!({})).expect(200)["state"], "running");
    await_stopped(&vigil, &run, "unhealthy");
}

#[test]
fn a_heartbeat_from_outside_any_run_is_refused() {
    let vigil = Vigil::started();
    assert!(vigil.cli(&["heartbeat"]).exits(1).err().contains("run"));
}
