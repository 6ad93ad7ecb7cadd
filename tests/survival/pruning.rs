//! History is bounded, and nothing live is ever part of what goes.

use std::fs;

use crate::common::*;

fn ended(vigil: &Vigil, body: Value) -> Value {
    let run = vigil.launch(body);
    vigil.get(&format!("/v1/runs/{}/wait", run.id())).expect(200)
}

fn echoes(vigil: &Vigil, count: usize) -> Vec<Value> {
    (0..count).map(|_| ended(vigil, json!({"command": ["echo", "hi"]}))).collect()
}

fn log_folders(vigil: &Vigil) -> usize {
    fs::read_dir(vigil.home.join("logs")).unwrap().count()
}

#[test]
fn prune_deletes_ended_runs_with_their_logs_and_keeps_what_it_is_told_to() {
    let vigil = Vigil::started();
    let (live, runs) = (vigil.sleeper(&[]), echoes(&vigil, 5));
    assert_eq!(vigil.post("/v1/prune", json!({"older_than": "1h"})).expect(200)["runs"], 0);
    assert_eq!(vigil.post("/v1/prune", json!({"keep": 2, "dry_run": true})).expect(200)["runs"], 3);
    assert_eq!(vigil.json(&["ps", "--all"]).list().len(), 6);

    assert_fields(&vigil.post("/v1/prune", json!({"keep": 2})).expect(200), json!({"runs": 3, "agents": 3}));
    assert_eq!(vigil.json(&["ps", "--all"]).each("id"), [live.id(), runs[3].id(), runs[4].id()]);
    assert_eq!(vigil.logs(runs[4].id()), "hi\n");
    until("the logs to be deleted", || log_folders(&vigil) == 2);
}

#[test]
fn a_pruned_cursor_has_expired_and_numbers_are_never_used_again() {
    let vigil = Vigil::started();
    echoes(&vigil, 3);
    let newest = vigil.status().number("seq");
    assert!(vigil.post("/v1/prune", json!({"older_than": "0s"})).expect(200).number("events") > 0);
    vigil.crash_and_recover();
    vigil.refused(&["events", "--since", "1"], "cursor_expired");
    assert_eq!(vigil.follow(newest).next().unwrap()["seq"], newest + 1);
    assert_gapless(&vigil.cli(&["--json", "events"]).ok().json_lines());
}

#[test]
fn prune_spares_a_pending_restart_and_the_parent_of_a_live_background_run() {
    let vigil = Vigil::started();
    ended(&vigil, json!({"command": ["false"], "name": "waiting", "restart": "always", "backoff": "1h"}));
    let parent = vigil.sleeper(&["--name", "parent"]);
    vigil.sleeper(&["--name", "child", "--parent", "parent", "--background"]);
    parent.process().kill();
    assert_eq!(vigil.post("/v1/prune", json!({"older_than": "0s"})).expect(200)["runs"], 0);
    vigil.crash_and_recover();
    assert_eq!(vigil.json(&["ps"]).each("name"), ["waiting", "parent", "child"]);
}

#[test]
fn attempts_keep_counting_after_earlier_ones_are_pruned() {
    let vigil = Vigil::started();
    (0..3).for_each(|_| drop(ended(&vigil, json!({"command": ["true"], "name": "a"}))));
    vigil.post("/v1/prune", json!({"keep": 1})).expect(200);
    assert_eq!(vigil.json(&["start", "a"])["attempt"], 4);
}

#[test]
fn retention_bounds_runs_logs_and_events_without_being_asked() {
    let vigil = Vigil::new().with_config("[retention]\nmax_runs = 10\nmax_events = 50\n");
    let live = vigil.sleeper(&[]);
    let runs = echoes(&vigil, 150);
    until("old runs to go", || vigil.json(&["ps", "--all"]).list().len() <= 21 && log_folders(&vigil) <= 20);
    until("old events to go", || vigil.events().len() <= 100);
    assert_eq!(vigil.inspect(live.id())["state"], "running");
    runs[140..].iter().for_each(|run| assert_eq!(vigil.logs(run.id()), "hi\n"));
}

#[test]
fn retention_by_age_needs_no_further_activity() {
    let vigil = Vigil::new().with_config("[retention]\nmax_age = \"1s\"\n");
    vigil.start();
    let run = &echoes(&vigil, 1)[0];
    until("the run to age out", || vigil.get(&format!("/v1/runs/{}", run.id())).status == 404);
}

#[test]
fn a_follower_that_fell_behind_a_prune_is_told_and_sees_no_gap() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    let follower = vigil.spawn(&["--json", "events", "-f"]);
    follower.expect("run.running");
    follower.process.suspend();
    for _ in 0..1500 {
        vigil.open_item(run.id(), json!({"kind": "tool", "data": "x".repeat(2000)}));
    }
    vigil.ok(&["kill", run.id()]);
    vigil.post("/v1/prune", json!({"older_than": "0s"})).expect(200);
    follower.process.signal(Signal::CONT);

    let output = follower.finish();
    output.refused("cursor_expired");
    assert_gapless(&output.json_lines());
}

#[test]
fn memory_does_not_grow_with_history() {
    let vigil = Vigil::new().with_env("VIGIL_DURABILITY", "process");
    vigil.start();
    let both = [vigil.daemon(), vigil.keeper()];
    let kib = |process: &Process| process.status("RssAnon").unwrap().trim_end_matches(" kB").parse::<u64>().unwrap();
    let history = |runs| (0..runs).for_each(|_| drop(ended(&vigil, json!({"command": ["true", "x".repeat(50_000)]}))));
    history(100);
    let before = both.each_ref().map(kib);
    // Keeping these would take 10 MB.
    history(200);
    for (process, before) in both.iter().zip(before) {
        assert!(kib(process) < before + 4000, "grew from {before} to {} KiB", kib(process));
    }
}
