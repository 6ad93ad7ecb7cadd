//! `vigil stop --turn`.

use super::common::*;

/// An agent that runs each line of its input as a command in the background.
fn agent(v: &Vigil) -> impl Fn(&str) -> Process {
    v.detach(&["-i", "--name=a"], "while read -r line; do eval \"$line\" & done");
    let gate = v.gate();
    move |command| {
        std::fs::write(v.path("sleeper"), format!("{}; exec sleep 3600", gate.say("$$"))).unwrap();
        v.ok(&["send", "a", command]);
        gate.hear_process()
    }
}

fn open_turn(v: &Vigil) -> String {
    v.post("/v1/runs/a/items", json!({"kind": "turn"})).expect(201).id().to_owned()
}

#[test]
fn what_the_turn_started_ends_and_the_agent_and_its_older_work_stay() {
    let v = Vigil::started();
    let start = agent(&v);
    let older = [start("sh sleeper"), start("vigil exec -- sh sleeper")];
    let turn = open_turn(&v);
    let background = start("vigil run -d --background -- sh sleeper");
    let commands =
        ["sh sleeper", "(setsid sh sleeper &)", "trap '' TERM; sh sleeper", "vigil exec -- sh sleeper"].map(&start);

    assert_eq!(v.json(&["stop", "--turn", "a", "--grace=200ms", "--reason=cancelled"])["state"], "running");
    assert!(!commands.iter().any(Process::is_alive));
    assert!(older.iter().all(Process::is_alive) && background.is_alive());
    let turn = v.get(&format!("/v1/items/{turn}")).expect(200);
    assert_fields(&turn, json!({"state": "interrupted", "result": {"reason": "cancelled"}}));
    assert!(start("sh sleeper").is_alive());
}

#[test]
fn a_turn_that_was_cancelled_is_cleared_up_also_by_a_new_daemon_and_a_completed_one_is_not() {
    let v = Vigil::started();
    let start = agent(&v);
    assert!(v.refused(&["stop", "--turn", "a"], "not_found").contains("hooks"));
    let (turn, server) = (open_turn(&v), start("sh sleeper"));
    v.post(&format!("/v1/items/{turn}/end"), json!({})).expect(200);
    v.ok(&["stop", "--turn", "a"]);
    assert!(server.is_alive());

    // A new daemon knows a turn's start only to the clock tick, so the command begins a few ticks later.
    let (turn, command) = (open_turn(&v), start("sleep 0.03; sh -c 'sh sleeper; :'"));
    v.post(&format!("/v1/items/{turn}/end"), json!({"state": "interrupted"})).expect(200);
    v.crash_and_recover();
    v.ok(&["stop", "--turn", "a"]);
    assert!(!command.is_alive() && server.is_alive());
    v.post("/v1/runs/a/stop", json!({"turn": true, "if_idle": true})).expect(400);
}
