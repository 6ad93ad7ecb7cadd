//! What a run is doing follows from its open turns and approvals.

use crate::common::*;

fn end(vigil: &Vigil, item: &Value) {
    vigil.post(&format!("/v1/items/{}/end", item.id()), json!({})).expect(200);
}

fn announced(vigil: &Vigil) -> Vec<String> {
    let events = vigil.events().into_iter().filter(|event| event["kind"] == "run.activity");
    events.map(|event| event["run"].text("activity").to_owned()).collect()
}

#[test]
fn each_change_of_activity_is_one_event_in_the_transaction_of_its_item() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "a"]);
    vigil.open_item("a", json!({"kind": "command"}));
    assert_fields(&vigil.inspect("a"), json!({"activity": null, "activity_since": null}));

    vigil.open_item("a", json!({"kind": "turn"}));
    let working = vigil.inspect("a");
    let turn = vigil.open_item("a", json!({"kind": "turn", "supersede": true}));
    assert_fields(&vigil.inspect("a"), json!({"activity": "working", "activity_since": working["activity_since"]}));

    let approvals = [0, 1].map(|_| vigil.open_item("a", json!({"kind": "approval", "parent": turn.id()})));
    assert!(vigil.refused(&["approval", "allow", "a"], "invalid").contains("2 open approvals"));
    vigil.ok(&["approval", "allow", approvals[0].id()]);
    assert_eq!(vigil.inspect("a")["activity"], "waiting");
    assert!(vigil.get("/metrics").text().contains("vigil_activity{activity=\"waiting\"} 1\n"));
    end(&vigil, &turn);

    let events = vigil.events();
    let [.., closed, idle] = &events[..] else { panic!("{events:?}") };
    assert_fields(closed, json!({"kind": "item.completed", "time": idle["time"]}));
    assert_eq!(closed["run"]["activity"], "idle");
    assert_fields(&vigil.json(&["stop", "a"]), json!({"activity": null, "activity_since": null}));
    assert_eq!(announced(&vigil), ["working", "waiting", "idle"]);
    assert_gapless(&vigil.events());
}

#[test]
fn a_time_out_or_a_subagents_end_changes_the_activity_and_a_restart_of_the_daemon_does_not() {
    let vigil = Vigil::started();
    vigil.sleeper(&["--name", "a"]);
    vigil.sleeper(&["--name", "helper", "--parent", "a"]);
    vigil.open_item("a", json!({"kind": "turn", "child": "helper"}));
    vigil.open_item("a", json!({"kind": "approval", "timeout": "50ms"}));
    let working = vigil.json(&["wait", "a", "--activity", "working"]);
    vigil.crash_and_recover();
    assert_fields(&vigil.inspect("a"), json!({"activity": "working", "activity_since": working["activity_since"]}));

    vigil.ok(&["kill", "helper"]);
    vigil.crash_and_recover();
    assert_eq!(announced(&vigil), ["working", "waiting", "working", "idle"]);
    assert_gapless(&vigil.events());
}

#[test]
fn a_wait_for_an_activity_succeeds_when_it_comes_and_fails_if_the_run_ends_first() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&["--name", "a"]);
    let turn = vigil.open_item("a", json!({"kind": "turn"}));
    let [done, asked] =
        ["waiting,idle", "waiting"].map(|wanted| vigil.spawn(&["wait", run.id(), "--activity", wanted]));
    end(&vigil, &turn);
    assert_eq!(done.finish().ok().out(), "a is idle\n");
    vigil.ok(&["stop", "a"]);
    asked.finish().exits(1);

    assert!(vigil.cli(&["wait", "a", "--activity", "busy"]).err().contains("write waiting, working or idle"));
    vigil.get("/v1/runs/a/wait?activity=busy").refused("invalid");
}
