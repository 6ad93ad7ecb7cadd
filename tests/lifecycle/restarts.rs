//! Restart policies, and `restart`.

use std::time::Duration;

use crate::common::*;

fn await_attempt(vigil: &Vigil, kind: &str, attempt: u64) -> Value {
    let wanted =
        |event: &Value| event["kind"] == kind && event["run"]["name"] == "a" && event["run"]["attempt"] == attempt;
    vigil.await_event_where(&format!("{kind} of attempt {attempt}"), wanted)["run"].clone()
}

/// The delay that was announced with the end of a run.
fn delay(run: &Value) -> Duration {
    between((run, "ended_at"), (run, "next_restart_at"))
}

/// Jitter adds up to a quarter.
#[track_caller]
fn assert_delay(run: &Value, millis: u64) {
    let base = Duration::from_millis(millis);
    assert!((base..=base * 5 / 4).contains(&delay(run)), "{:?} is not {base:?} plus jitter", delay(run));
}

fn attempts(vigil: &Vigil) -> usize {
    vigil.json(&["history", "a"]).list().len()
}

#[test]
fn a_crash_stays_visible_for_the_whole_backoff_and_stop_cancels_the_restart() {
    let vigil = Vigil::new();
    vigil.detach(&["--name", "a", "--restart", "on-failure", "--backoff", "1h"], "exit 1");
    let crashed = vigil.wait("a");
    assert_delay(&crashed, 3_600_000);
    let waiting = json!({"state": "crashed", "exit_code": 1, "next_restart_at": crashed["next_restart_at"]});
    assert_fields(&vigil.json(&["ps"])[0], waiting.clone());
    vigil.crash_and_recover();
    assert_fields(&vigil.json(&["ps"])[0], waiting);

    vigil.ok(&["stop", "a"]);
    vigil.crash_and_recover();
    assert_fields(&vigil.inspect("a"), json!({"state": "crashed", "attempt": 1, "next_restart_at": null}));
}

#[test]
fn fifty_quick_restarts_are_each_recorded_and_leave_nothing() {
    let vigil = Vigil::started();
    let policy = json!({
        "command": ["sh", "-c", "exit 1"], "name": "a",
        "restart": "on-failure", "backoff": "1ms", "max_backoff": "2ms", "max_restarts": 50,
    });
    vigil.launch(policy);
    assert_eq!(await_attempt(&vigil, "run.crashed", 51)["next_restart_at"], Value::Null);
    assert_eq!(vigil.json(&["history", "a"]).each("state"), ["crashed"; 51]);
    assert_eq!(vigil.events().iter().filter(|event| event["kind"] == "run.crashed").count(), 51);
    vigil.await_no_run_cgroups();
}

#[test]
fn the_backoff_doubles_up_to_its_cap_even_when_each_run_lasts_longer_than_it() {
    let vigil = Vigil::started();
    let policy = json!({
        "command": ["sh", "-c", "sleep 0.15; exit 1"], "name": "a",
        "restart": "on-failure", "backoff": "20ms", "max_backoff": "80ms",
    });
    vigil.launch(policy);
    for (attempt, millis) in (1..).zip([20, 40, 80, 80]) {
        let crashed = await_attempt(&vigil, "run.crashed", attempt);
        assert_delay(&crashed, millis);
        assert!(
            await_attempt(&vigil, "run.starting", attempt + 1).time("started_at") >= crashed.time("next_restart_at")
        );
    }
}

#[test]
fn a_healthy_stretch_resets_the_backoff_and_the_count() {
    let vigil = Vigil::started();
    let policy = json!({
        "command": ["sh", "-c", "sleep 0.1; exit 1"], "name": "a",
        "restart": "on-failure", "backoff": "20ms", "max_restarts": 1, "healthy_after": "50ms",
    });
    vigil.launch(policy);
    (1..=4).for_each(|attempt| assert_delay(&await_attempt(&vigil, "run.crashed", attempt), 20));
}

#[test]
fn each_policy_restarts_only_the_ends_that_it_names() {
    let vigil = Vigil::started();
    let cases = [
        ("never", "exit 1", false),
        ("on-failure", "exit 0", false),
        ("on-failure", "kill -9 $$", true),
        ("always", "exit 0", true),
    ];
    for (policy, script, restarts) in cases {
        let run = vigil.detach(&["--restart", policy, "--backoff", "1h"], script);
        assert_eq!(vigil.wait(run.id())["next_restart_at"].is_string(), restarts, "{policy}: {script}");
    }
    for verb in ["stop", "kill"] {
        let run = vigil.sleeper(&["--restart", "always", "--backoff", "1h"]);
        vigil.ok(&[verb, run.id()]);
        assert_eq!(vigil.inspect(run.id())["next_restart_at"], Value::Null, "{verb}");
    }
    let stuck = vigil.sleeper(&["--restart", "on-failure", "--backoff", "1h", "--timeout", "10ms"]);
    assert!(vigil.wait(stuck.id())["next_restart_at"].is_string());
}

#[test]
fn a_missing_binary_is_an_error_at_every_attempt() {
    let vigil = Vigil::new();
    let policy = ["--name", "a", "--restart", "always", "--backoff", "1ms", "--max-restarts", "2"];
    vigil.refused(&[&["run", "-d"], &policy[..], &["--", "/no/such"]].concat(), "launch_failed");
    await_attempt(&vigil, "run.error", 3);
    assert_eq!(vigil.json(&["history", "a"]).each("state"), ["error"; 3]);
    assert!(!vigil.events().iter().any(|event| event["kind"] == "run.running"));
}

#[test]
fn a_replacement_starts_only_when_its_predecessors_cgroup_is_empty() {
    let vigil = Vigil::new();
    let child = vigil.gate();
    let script = format!("trap '' TERM; sleep 3600 & {}; exit 1", child.say("$!"));
    vigil.detach(&["--name", "a", "--restart", "always", "--backoff", "1ms", "--grace", "1h"], &script);
    let leftover = child.hear_process();
    vigil.await_state("a", "stopping");
    vigil.let_pass("50ms");
    assert_eq!(attempts(&vigil), 1);

    leftover.kill();
    await_attempt(&vigil, "run.running", 2);
}

#[test]
fn a_stop_during_the_end_of_a_crashed_run_cancels_its_restart() {
    let vigil = Vigil::new();
    let policy = ["--name", "a", "--restart", "always", "--backoff", "1ms", "--grace", "1h"];
    vigil.detach(&policy, "trap '' TERM; sleep 3600 & exit 1");
    vigil.await_state("a", "stopping");
    vigil.ok(&["kill", "a"]);
    assert_fields(&vigil.inspect("a"), json!({"attempt": 1, "state": "crashed", "next_restart_at": null}));
}

#[test]
fn a_pending_restart_is_replaced_by_a_start_and_cancelled_by_archive_or_rm() {
    for verb in ["start", "archive", "rm"] {
        let vigil = Vigil::new();
        let run = vigil.sleeper(&["--name", "a", "--restart", "always", "--backoff", "1h"]);
        run.process().kill();
        vigil.ok(&[verb, "a"]);
        vigil.crash_and_recover();
        let history = vigil.get("/v1/runs/a/history").json();
        match verb {
            "rm" => assert_eq!(history["error"]["code"], "not_found"),
            _ => assert!(history.list().iter().all(|run| run["next_restart_at"].is_null()), "{verb}: {history}"),
        }
    }
}

#[test]
fn a_restart_that_fell_due_while_the_daemon_was_dead_happens_once() {
    let vigil = Vigil::without_revival();
    let run = vigil.sleeper(&["--name", "a", "--restart", "always", "--backoff", "300ms"]);
    run.process().kill();
    let due = await_attempt(&vigil, "run.crashed", 1).time("next_restart_at");
    vigil.kill_daemon();
    until("the restart to be due", || jiff::Timestamp::now() > due);
    vigil.start();
    await_attempt(&vigil, "run.running", 2);
    vigil.let_pass("400ms");
    assert_eq!(attempts(&vigil), 2);
}

#[test]
fn restart_is_one_intent_that_outlives_its_caller_and_the_daemon() {
    let vigil = Vigil::without_revival();
    let first = vigil.stubborn(&["--name", "a", "--grace", "1h"]);
    let caller = vigil.spawn(&["restart", "a"]);
    vigil.await_event("run.stopping", first.id());
    drop(caller);
    vigil.kill_daemon();
    first.process().kill();
    vigil.start();
    await_attempt(&vigil, "run.running", 2);
    assert_eq!(vigil.json(&["history", "a"]).each("state"), ["stopped", "running"]);
}

#[test]
fn restart_answers_with_the_new_run_whether_the_old_one_was_live_or_not() {
    let vigil = Vigil::new();
    let old = vigil.sleeper(&["--name", "a"]).process();
    assert_fields(&vigil.json(&["restart", "a"]), json!({"attempt": 2, "state": "running"}));
    assert!(!old.is_alive());
    vigil.ok(&["stop", "a"]);
    assert_fields(&vigil.json(&["restart", "a"]), json!({"attempt": 3, "state": "running"}));
}

#[test]
fn an_agent_can_restart_itself() {
    let vigil = Vigil::new();
    vigil.detach(&["--name", "a"], "mkdir once && vigil restart a; exec sleep 3600");
    assert_eq!(await_attempt(&vigil, "run.running", 2)["parent"], Value::Null);
}

#[test]
fn a_restart_that_finds_no_room_waits_for_it() {
    let vigil = Vigil::new().with_config("[capacity]\nruns = 1\n");
    let first = vigil.sleeper(&["--name", "a", "--restart", "always", "--backoff", "1s"]);
    first.process().kill();
    let usurper = vigil.launch(json!({"command": ["sleep", "3600"]}));
    let due = vigil.inspect("a").time("next_restart_at");
    until("the restart to be due", || jiff::Timestamp::now() > due);
    vigil.crash_and_recover();
    assert_eq!(attempts(&vigil), 1);
    usurper.process().kill();
    await_attempt(&vigil, "run.running", 2);
}

#[test]
fn a_crashed_subagent_stays_in_ps_for_its_backoff_too() {
    let vigil = Vigil::new();
    let parent = vigil.sleeper(&[]);
    vigil.sleeper(&["--parent", parent.id(), "--restart", "always", "--backoff", "1h"]).process().kill();
    assert_eq!(vigil.json(&["ps"]).each("state"), ["running", "crashed"]);
}
