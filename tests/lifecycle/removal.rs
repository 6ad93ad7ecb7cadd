//! `run --rm`.

use std::fs;

use crate::common::*;

const SECRET: &str = "KEY=the-secret-of-a-removed-run";

fn await_removal(vigil: &Vigil, run: &Value) {
    until("the run to be deleted", || vigil.get(&format!("/v1/runs/{}", run.id())).status == 404);
    assert!(!vigil.home.join("logs").join(run.id()).exists());
}

fn await_no_secret(vigil: &Vigil) {
    let value = &SECRET.as_bytes()[4..];
    until("the environment to be erased", || {
        let mut files = fs::read_dir(&vigil.home).unwrap().filter_map(|file| fs::read(file.unwrap().path()).ok());
        !files.any(|bytes| bytes.windows(value.len()).any(|window| window == value))
    });
}

#[test]
fn a_foreground_run_gives_its_status_and_output_and_is_gone_when_it_returns() {
    let vigil = Vigil::started();
    for options in [&[][..], &["-t"]] {
        let args = [&["run", "--rm", "-e", SECRET], options, &["--", "sh", "-c", "echo hi; exit 3"]].concat();
        assert_eq!(vigil.cli(&args).exits(3).out().trim(), "hi");
        assert_eq!(vigil.json(&["ps", "--all"]), json!([]));
    }
    vigil.cli(&["run", "--rm", "--", "no-such-program"]).exits(127);
    vigil.cli(&["run", "--rm", "--timeout", "1ms", "--", "sleep", "3600"]).exits(124);
    until("the failed launch to be deleted too", || vigil.json(&["ps", "--all"]) == json!([]));
    assert_eq!(fs::read_dir(vigil.home.join("logs")).unwrap().count(), 0);
    await_no_secret(&vigil);
}

#[test]
fn a_detached_run_goes_with_its_subagents_once_its_waiters_and_readers_have_all() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&["--rm", "--name", "a"], &format!("echo on; {}; seq 300000; exit 7", go.hold()));
    let child = vigil.sleeper(&["--parent", "a"]);
    let waiter = vigil.request("GET", "/v1/runs/a/wait").write().unwrap();
    // Nothing reads this answer until the run has long ended.
    let (_, mut output) = vigil.request("GET", "/v1/runs/a/output?follow=true").try_stream().unwrap();
    go.open();
    vigil.await_event("run.crashed", "a");
    assert!(std::io::read_to_string(std::io::Read::take(waiter, 12)).unwrap().starts_with("HTTP/1.1 200"));
    vigil.request("DELETE", "/v1/runs/a?only=true").send().expect(409);
    assert!(std::io::read_to_string(&mut output).unwrap().ends_with("\n299999\n300000\n"));
    await_removal(&vigil, &run);
    await_removal(&vigil, &child);
    vigil.await_event("agent.removed", "a");
}

#[test]
fn the_agents_earlier_runs_stay_and_its_stored_environment_does_not() {
    let vigil = Vigil::started();
    vigil.ok(&["run", "--name", "a", "--", "echo", "kept"]);
    await_removal(&vigil, &vigil.detach(&["--rm", "--name", "a", "-e", SECRET], "echo gone"));
    assert_eq!((vigil.json(&["history", "a"]).list().len(), vigil.logs("a").as_str()), (1, "kept\n"));
    await_no_secret(&vigil);
}

#[test]
fn a_run_that_is_replaced_goes_and_the_agent_stays_until_it_is_stopped() {
    let vigil = Vigil::started();
    let script = "test -e once && exec sleep 3600; touch once; exit 1";
    await_removal(&vigil, &vigil.detach(&["--rm", "--name", "a", "--restart", "always", "--backoff", "1ms"], script));
    let second = vigil.await_state("a", "running");
    let third = vigil.json(&["restart", "a"]);
    await_removal(&vigil, &second);
    assert_fields(&vigil.json(&["stop", "a"]), json!({"id": third["id"], "state": "stopped"}));
    await_removal(&vigil, &third);
    vigil.refused(&["start", "a"], "not_found");
}

#[test]
fn a_run_whose_client_was_killed_goes_too() {
    let vigil = Vigil::started();
    let client = vigil.spawn(&["run", "--rm", "--name", "a", "--", "sleep", "3600"]);
    let run = vigil.await_state("a", "running");
    client.process.kill();
    await_removal(&vigil, &run);
}

#[test]
fn a_new_daemon_first_answers_a_repeated_launch_and_then_deletes_what_the_last_left() {
    let vigil = Vigil::without_revival();
    let go = vigil.gate();
    let body = json!({"command": ["sh", "-c", format!("{}; seq 300000", go.hold())], "name": "a", "remove": true});
    let launch = || vigil.request("POST", "/v1/runs").header("Idempotency-Key", "k").json(&body).send().json();
    let run = launch();
    let _reader = vigil.request("GET", "/v1/runs/a/output?follow=true").try_stream().unwrap();
    go.open();
    vigil.await_event("run.exited", "a");
    vigil.crash_and_recover();
    assert_fields(&launch(), json!({"id": run["id"], "state": "exited"}));
    await_removal(&vigil, &run);
}
