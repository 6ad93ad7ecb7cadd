//! `--after`, and `queue retry`.

use super::*;

#[test]
fn a_task_waits_for_its_dependencys_restarts_and_so_does_the_slot() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let flaky = format!("test -e once || {{ touch once; exit 1; }}; {}", go.hold());
    let first = add(&vigil, "flaky", &["--restart", "on-failure", "--backoff", "20ms"], &flaky);
    add(&vigil, "next", &[], "");
    let plain = vigil.detach(&["--name", "plain", "--rm"], &go.hold());
    let both = ["--queue", "r", "--after", first.id(), "--after", plain.id(), "--after", "next"];
    assert_eq!(add(&vigil, "review", &both, "")["after"], json!(["flaky", "next", "plain"]));
    vigil.await_event_where("the restart", |event| event["kind"] == "run.running" && event["run"]["attempt"] == 2);
    assert_eq!(task(&vigil, "review")["reason"], "it waits for flaky, next, plain");
    assert_eq!(task(&vigil, "flaky")["run"], vigil.inspect("flaky")["id"]);

    vigil.kill_daemon();
    (0..2).for_each(|_| go.open());
    assert_eq!((finish(&vigil, "r"), finish(&vigil, "q")), (0, 0));
    assert_eq!(ran(&vigil), "flaky flaky next review");
}

#[test]
fn a_failure_cancels_all_that_comes_after_it_and_a_retry_brings_it_all_back() {
    let vigil = Vigil::new().with_config("[retention]\nmax_runs = 0\n");
    vigil.ok(&["queue", "pause", "q"]);
    add(&vigil, "build", &[], "test -e fixed || exit 3");
    add(&vigil, "test", &["--after", "build"], "");
    add(&vigil, "ship", &["--after", "test", "--queue", "r"], "");
    add(&vigil, "unwanted", &[], "");
    vigil.ok(&["queue", "cancel", "unwanted", "--reason", "not now"]);
    vigil.ok(&["queue", "resume", "q"]);
    assert_eq!((finish(&vigil, "q"), finish(&vigil, "r")), (1, 1));
    assert_eq!(task(&vigil, "test")["reason"], "its dependency build crashed (code 3)");
    assert_eq!(task(&vigil, "ship")["reason"], "its dependency test was cancelled, since build crashed (code 3)");
    assert_eq!(add(&vigil, "late", &["--after", "build", "--queue", "r"], "")["state"], "cancelled");
    assert_fields(&vigil.json(&["queue", "retry", "r"]), json!({"tasks": 0, "left": 2}));

    // The failed run is pruned, and the task can be retried all the same.
    until("the retention", || vigil.json(&["ps"]) == json!([]));
    fs::write(vigil.path("fixed"), "").unwrap();
    vigil.crash_and_recover();
    assert_fields(&vigil.json(&["queue", "retry", "q"]), json!({"tasks": 4, "left": 1}));
    assert_eq!(finish(&vigil, "r"), 0);
    assert!(ran(&vigil).contains("late") && ran(&vigil).replace(" late", "") == "build build test ship");
    assert_fields(&task(&vigil, "unwanted"), json!({"state": "cancelled", "reason": "not now"}));
    vigil.ok(&["queue", "retry", "unwanted"]);
    assert_eq!(finish(&vigil, "q"), 0);
}

#[test]
fn a_dependency_that_is_stopped_between_restarts_has_failed_until_it_is_started_again() {
    let vigil = Vigil::started();
    vigil.detach(&["--name", "agent", "--restart", "on-failure", "--backoff", "1h"], "test -e fixed");
    vigil.await_state("agent", "crashed");
    assert_eq!(add(&vigil, "next", &["--after", "agent"], "")["state"], "queued");
    vigil.ok(&["stop", "agent"]);
    assert_eq!((finish(&vigil, "q"), states(&vigil)), (1, "cancelled".into()));
    fs::write(vigil.path("fixed"), "").unwrap();
    vigil.ok(&["start", "agent"]);
    vigil.ok(&["queue", "retry", "q"]);
    assert_eq!((finish(&vigil, "q"), ran(&vigil)), (0, "next".into()));
}

#[test]
fn a_long_chain_is_cancelled_and_brought_back_whole() {
    let vigil = Vigil::new().with_env("VIGIL_DURABILITY", "process");
    vigil.ok(&["queue", "pause", "q"]);
    for link in 0..150_u32 {
        let after = Vec::from_iter(link.checked_sub(1).map(|link| format!("t{link}")));
        let launch = json!({"name": format!("t{link}"), "queue": "q", "after": after, "command": ["true"]});
        vigil.post("/v1/tasks", launch).expect(201);
    }
    vigil.ok(&["queue", "cancel", "t0"]);
    assert_fields(&vigil.get("/v1/queues/q/wait").expect(200), json!({"cancelled": 150}));
    assert_eq!(vigil.json(&["queue", "retry", "q", "--all"])["tasks"], 150);
    vigil.refused(&["queue", "rm", "q"], "agent_live");
    assert_eq!(vigil.json(&["queue", "cancel", "--queue", "q"])["tasks"], 150);
    assert_eq!(vigil.json(&["queue", "rm", "q"])["tasks"], 150);
    assert_eq!(vigil.json(&["queue", "status"]), json!([]));
    assert_gapless(&vigil.events());
}

#[test]
fn a_task_that_is_cancelled_on_request_after_its_dependency_failed_stays_away() {
    let vigil = Vigil::started();
    add(&vigil, "build", &["--label", "batch=1"], "test -e fixed");
    add(&vigil, "ship", &["--after", "build", "--label", "batch=1"], "");
    assert_eq!(finish(&vigil, "q"), 1);
    assert_eq!(vigil.json(&["queue", "ls", "--state", "crashed"]).each("name"), ["build"]);
    vigil.ok(&["queue", "cancel", "ship"]);
    fs::write(vigil.path("fixed"), "").unwrap();
    assert_fields(&vigil.json(&["queue", "retry", "q"]), json!({"tasks": 1, "left": 1}));
    assert_eq!((finish(&vigil, "q"), ran(&vigil)), (1, "build build".into()));
    assert!(vigil.cli(&["wait", "-l", "batch=1"]).exits(125).err().contains("ship was cancelled"));
}

#[test]
fn a_later_run_of_the_same_name_does_not_stand_in_for_a_run() {
    let vigil = Vigil::started();
    let failed = vigil.detach(&["--name", "build"], "exit 1");
    vigil.wait(failed.id());
    vigil.ok(&["run", "--name", "build", "--", "true"]);
    assert!(vigil.refused(&["run", "-d", "--after", failed.id(), "--", "true"], "invalid").contains("a later run"));
}
