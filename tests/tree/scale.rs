//! Trees as large as users bring.

use std::time::Duration;

use vigil::api::limits;

use crate::common::*;

/// Syncing each of many thousand commits would only time the disk.
fn unsynced() -> Vigil {
    Vigil::new().with_env("VIGIL_DURABILITY", "process")
}

#[test]
fn a_tree_of_a_thousand_subagents_stops_completely() {
    let vigil = unsynced();
    let top = vigil.sleeper(&[]);
    let below = |parent: &Value| vigil.launch(json!({"command": ["sleep", "3600"], "parent": parent.id()}));
    race(10, |_| {
        let branch = below(&top);
        (0..99).for_each(|_| drop(below(&branch)));
    });
    assert_eq!(cgroup::pids(top.cgroup()).len(), 1001);
    vigil.crash_and_recover();

    vigil.ok(&["stop", top.id()]);
    assert!(!cgroup::populated(top.cgroup()));
    assert!(vigil.json(&["ps", "--all"]).each("state") == ["stopped"; 1001]);
    vigil.await_no_run_cgroups();
}

/// The CPU time that a process has used. Unlike the time that passed, it does not depend on the machine's load.
fn cpu_time(process: &Process) -> Duration {
    let threads = procfs::process::Process::new(process.pid as i32).unwrap().tasks().unwrap();
    threads.filter_map(|thread| Some(Duration::from_nanos(thread.ok()?.schedstat().ok()?.sum_exec_runtime))).sum()
}

fn turn_with(vigil: &Vigil, session: &str, items: usize) -> Value {
    let turn = vigil.open_item("a", json!({"kind": "turn", "session": session}));
    let open = || drop(vigil.open_item("a", json!({"kind": "tool", "parent": turn.id()})));
    race(8, |racer| (racer..items).step_by(8).for_each(|_| open()));
    turn
}

#[test]
fn a_turn_with_ten_thousand_items_closes_in_one_transaction_of_linear_cost() {
    let vigil = unsynced();
    vigil.sleeper(&["--name", "a"]);
    let [small, large] =
        [("small", 1_000), ("large", 10_000)].map(|(session, items)| turn_with(&vigil, session, items));
    turn_with(&vigil, "rest", limits::OPEN_ITEMS - 11_003);
    vigil.post("/v1/runs/a/items", json!({"kind": "tool"})).refused("too_large");

    let daemon = vigil.daemon();
    let cost = |turn: &Value, items: u64| {
        let (seq, before) = (vigil.status().number("seq"), cpu_time(&daemon));
        let closing = vigil.request("POST", &format!("/v1/items/{}/end", turn.id())).write().unwrap();
        let moved = eventually("the first change", || Some(vigil.get("/v1/daemon").seq()).filter(|now| *now != seq));
        assert_eq!(moved, seq + items + 1, "a reader saw part of the transaction");
        Response::read(closing).unwrap().expect(200);
        cpu_time(&daemon) - before
    };
    let (small, large) = (cost(&small, 1_000), cost(&large, 10_000));
    // Linear growth gives a factor of 10, and quadratic growth 100.
    assert!(large < small * 40, "1,000 items took {small:?} and 10,000 took {large:?}");
}

#[test]
fn a_long_prompt_is_not_stored_again_with_each_item() {
    let vigil = unsynced();
    vigil.detach(&["--name", "a"], &format!("exec sleep 3600 # {}", "a long prompt ".repeat(7000)));
    let before = vigil.status().number("seq");
    vigil.ok(&["item", "end", turn_with(&vigil, "one", 100).id()]);
    let bytes = vigil.get(&format!("/v1/events?follow=false&since={before}")).body.len();
    assert!(bytes < 1 << 20, "the events of 100 items take {bytes} bytes");
}
