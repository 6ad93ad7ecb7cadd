//! Questions that wait for an answer.

use crate::common::*;

/// An `approval ask --wait` that has asked, and its approval.
fn asking(vigil: &Vigil, options: &[&str]) -> (Job, Value) {
    let mut events = vigil.follow(vigil.status().number("seq"));
    let asker = vigil.spawn(&[&["--json", "approval", "ask", "a", "--wait"], options].concat());
    (asker, events.find(|event| event["kind"] == "item.pending").unwrap()["item"].clone())
}

#[test]
fn of_racing_answers_exactly_one_wins() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "a"]);
    for _ in 0..10 {
        let approval = vigil.open_item("a", json!({"kind": "approval", "data": {"command": "rm -r build"}}));
        let route = |index: usize| format!("/v1/items/{}/{}", approval.id(), ["allow", "deny"][index % 2]);
        let answers = race(8, |index| vigil.post(&route(index), json!({"result": index})));
        let winners: Vec<_> = (0..8).filter(|index| answers[*index].status == 200).collect();
        let [winner] = winners[..] else { panic!("the winners are {winners:?}") };
        answers.iter().filter(|answer| answer.status != 200).for_each(|answer| drop(answer.refused("item_closed")));
        assert_fields(&vigil.item(&approval), json!({"state": (["allowed", "denied"][winner % 2]), "result": winner}));
    }
}

#[test]
fn a_waiting_asker_outlives_the_daemon_and_gets_the_answer() {
    let vigil = Vigil::started();
    vigil.sleeper(&["--name", "a"]);
    for (verb, state) in [("allow", "allowed"), ("deny", "denied")] {
        let (asker, approval) = asking(&vigil, &[]);
        vigil.crash_and_recover();
        assert_eq!(vigil.json(&["approval", "ls"]).each("id"), [approval.id()]);
        vigil.ok(&["approval", verb, approval.id()]);
        let answer = asker.finish();
        assert_eq!(answer.status.success(), verb == "allow", "{answer:?}");
        assert_fields(&answer.json(), json!({"id": approval.id(), "state": state}));
    }
}

#[test]
fn an_approval_that_timed_out_cannot_be_answered() {
    let vigil = Vigil::without_revival();
    vigil.sleeper(&["--name", "a"]);
    let (asker, approval) = asking(&vigil, &["--timeout", "100ms"]);
    assert!(!asker.finish().status.success());
    vigil.refused(&["approval", "allow", approval.id()], "approval_expired");

    let approval = vigil.open_item("a", json!({"kind": "approval", "timeout": "300ms"}));
    vigil.kill_daemon();
    until("the time-out to pass", || jiff::Timestamp::now() > approval.time("expires_at"));
    vigil.start();
    vigil.refused(&["approval", "allow", approval.id()], "approval_expired");
}

#[test]
fn an_answer_to_an_agent_that_was_seen_dead_is_refused_and_releases_the_asker() {
    let vigil = Vigil::started();
    let main = vigil.sleeper(&["--name", "a"]).process();
    let (asker, approval) = asking(&vigil, &[]);
    main.kill();
    vigil.post(&format!("/v1/items/{}/allow", approval.id()), json!({})).refused("approval_expired");
    assert!(!asker.finish().status.success());
}

#[test]
fn an_approval_dies_with_the_main_process_and_not_only_with_its_leftovers() {
    let vigil = Vigil::started();
    let ready = vigil.gate();
    let script = format!("trap '' TERM; sleep 3600 & {}; wait", ready.say("ready"));
    let main = vigil.detach(&["--name", "a", "--grace", "1h"], &script).process();
    let approval = vigil.open_item("a", json!({"kind": "approval"}));
    ready.hear();
    main.kill();
    vigil.refused(&["approval", "allow", approval.id()], "approval_expired");
}

#[test]
fn a_mirrored_approval_takes_no_answer_here_but_can_be_closed_by_its_reporter() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "a"]);
    let approval = vigil.open_item("a", json!({"kind": "approval", "mirrored": true}));
    vigil.refused(&["approval", "allow", approval.id()], "unsupported");
    assert_eq!(vigil.json(&["item", "end", approval.id(), "--state", "allowed"])["state"], "allowed");
}
