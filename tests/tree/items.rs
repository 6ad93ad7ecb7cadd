//! Turns, commands and tool calls.

use vigil::api::limits;

use crate::common::*;

fn with_agent() -> Vigil {
    let vigil = Vigil::started();
    vigil.sleeper(&["--name", "a"]);
    vigil
}

fn end(vigil: &Vigil, item: &Value, body: Value) -> Response {
    vigil.post(&format!("/v1/items/{}/end", item.id()), body)
}

#[test]
fn an_item_goes_from_pending_to_running_to_closed_with_an_event_for_each() {
    let vigil = with_agent();
    let item =
        vigil.json(&["item", "start", "a", "--kind", "command", "--pending", "--title", "ls", "--key", "call_1"]);
    let opened = json!({
        "run": vigil.inspect("a").id(), "parent": null, "key": "call_1", "kind": "command", "title": "ls",
        "state": "pending", "data": null, "result": null, "ended_at": null,
    });
    assert_fields(&item, opened);
    for _ in 0..2 {
        assert_eq!(vigil.post(&format!("/v1/items/{}/begin", item.id()), json!({})).expect(200)["state"], "running");
    }
    let ended = end(&vigil, &item, json!({"result": {"code": 0}})).expect(200);
    assert_fields(&ended, json!({"state": "completed", "result": {"code": 0}}));

    assert_eq!(end(&vigil, &item, json!({"state": "completed", "result": 1})).expect(200), ended);
    end(&vigil, &item, json!({"state": "failed"})).refused("item_closed");
    vigil.post(&format!("/v1/items/{}/begin", item.id()), json!({})).refused("item_closed");
    assert_eq!(vigil.json(&["item", "ls", "a"]), json!([ended]));
    let events: Value = vigil.events().into_iter().filter(|event| event["item"].is_object()).collect();
    assert_eq!(events.each("kind"), ["item.pending", "item.running", "item.completed"]);
}

#[test]
fn data_is_kept_unread() {
    let vigil = with_agent();
    let data = r#"{"z":123456789012345678901234567890.10,"a":"\u0000\ud83d'; --"}"#;
    let body = format!("{{\"kind\": \"tool\", \"data\": {}}}", data.replace(",\"a", ",\r\n\"a"));
    assert_eq!(vigil.request("POST", "/v1/runs/a/items").body(body).send().status, 201);
    vigil.crash_and_recover();
    for path in ["/v1/items?run=a", "/v1/events?follow=false"] {
        assert!(vigil.get(path).text().contains(data), "{path}");
    }
}

#[test]
fn a_repeated_key_returns_the_first_item_even_after_it_closed() {
    let vigil = with_agent();
    let report = || vigil.post("/v1/runs/a/items", json!({"kind": "turn", "key": "t1"}));
    let answers = race(8, |_| report());
    assert_eq!(answers.iter().filter(|answer| answer.status == 201).count(), 1);
    let turn = answers[0].json();
    assert!(answers.iter().all(|answer| answer.json() == turn));

    end(&vigil, &turn, json!({})).expect(200);
    vigil.crash_and_recover();
    assert_fields(&report().expect(200), json!({"id": turn.id(), "state": "completed"}));
    vigil.ok(&["restart", "a"]);
    assert_ne!(report().expect(201)["id"], turn["id"]);
}

#[test]
fn each_session_has_one_open_turn_however_many_race_for_it() {
    let vigil = with_agent();
    let sessions = [json!(null), json!("one"), json!("two")];
    let answers =
        race(18, |index| vigil.post("/v1/runs/a/items", json!({"kind": "turn", "session": sessions[index % 3]})));
    answers.iter().filter(|answer| answer.status != 201).for_each(|answer| drop(answer.refused("agent_busy")));
    assert_eq!(vigil.get("/v1/items?run=a").json().list().len(), 3);

    vigil.open_item("a", json!({"kind": "turn", "session": "one", "supersede": true}));
    assert_eq!(vigil.get("/v1/items?run=a&session=one").json().each("state"), ["interrupted", "running"]);
}

#[test]
fn stop_if_idle_and_a_new_turn_never_both_win() {
    let vigil = Vigil::started();
    for _ in 0..30 {
        let run = vigil.launch(json!({"command": ["sleep", "3600"]}));
        let requests = [("stop", json!({"if_idle": true})), ("items", json!({"kind": "turn"}))];
        let answers = race(2, |index| {
            let (route, body) = requests[index].clone();
            vigil.post(&format!("/v1/runs/{}/{route}", run.id()), body)
        });
        match answers[0].status {
            200 => answers[1].refused("not_running"),
            _ => (answers[1].expect(201), answers[0].refused("agent_busy")).1,
        };
    }
}

#[test]
fn a_runs_end_closes_everything_open_in_it() {
    let vigil = with_agent();
    let turn = vigil.open_item("a", json!({"kind": "turn"}));
    let inside = |mut body: Value| {
        body["parent"] = turn["id"].clone();
        vigil.open_item("a", body)
    };
    let items = [
        inside(json!({"kind": "subagent"})),
        inside(json!({"kind": "command", "pending": true})),
        inside(json!({"kind": "approval"})),
        inside(json!({"kind": "command", "background": true})),
    ];
    let mut events = vigil.follow(vigil.status().number("seq"));
    vigil.inspect("a").process().kill();
    events.next().unwrap();
    // The first event is told only after the commit that holds them all, so not even a crash parts them.
    vigil.crash_and_recover();
    assert_eq!(vigil.item_states(&items.each_ref()), ["interrupted", "cancelled", "expired", "interrupted"]);
    let all = vigil.events();
    assert_eq!(all.iter().rposition(|event| event["kind"] == "daemon.started"), Some(all.len() - 1));
    vigil.refused(&["item", "start", "a", "--kind", "turn"], "not_running");
}

#[test]
fn a_background_item_and_what_it_holds_outlive_their_turn() {
    let vigil = with_agent();
    let turn = vigil.open_item("a", json!({"kind": "turn"}));
    let task = vigil.open_item("a", json!({"kind": "subagent", "parent": turn.id(), "background": true}));
    let tool = vigil.open_item("a", json!({"kind": "tool", "parent": task.id()}));
    end(&vigil, &turn, json!({})).expect(200);
    vigil.crash_and_recover();
    assert_eq!(vigil.item_states(&[&task, &tool]), ["running", "running"]);
    vigil.refused(&["stop", "--if-idle", "a"], "agent_busy");
    vigil.open_item("a", json!({"kind": "tool", "parent": task.id()}));

    end(&vigil, &task, json!({})).expect(200);
    assert_eq!(vigil.item_states(&[&tool]), ["interrupted"]);
    vigil.ok(&["stop", "--if-idle", "a"]);
}

#[test]
fn an_item_bound_to_a_subagent_closes_with_its_result() {
    let vigil = with_agent();
    for (script, state) in [("exit 0", "completed"), ("exit 1", "failed"), ("vigil kill @self", "interrupted")] {
        let go = vigil.gate();
        let child = vigil.detach(&["--parent", "a"], &format!("{}; {script}", go.hold()));
        let bind = || vigil.open_item("a", json!({"kind": "command", "child": child.id()}));
        let early = bind();
        go.open();
        vigil.wait(child.id());
        assert_eq!(vigil.item_states(&[&early, &bind()]), [state; 2], "{script}");
    }
}

#[test]
fn a_bad_item_is_refused_and_writes_nothing() {
    let vigil = with_agent();
    let other = vigil.sleeper(&[]);
    let foreign = vigil.open_item(other.id(), json!({"kind": "turn"}));
    let closed = end(&vigil, &vigil.open_item("a", json!({"kind": "turn"})), json!({})).expect(200);
    let open = vigil.open_item("a", json!({"kind": "turn"}));
    let nest = |parent: Value, _| vigil.open_item("a", json!({"kind": "tool", "parent": parent.id()}));
    let deepest = (0..limits::DEPTH).fold(open.clone(), nest);
    let (long_key, long_title) = ("k".repeat(limits::KEY_BYTES + 1), "t".repeat(limits::TITLE_BYTES + 1));
    let before = vigil.status().number("seq");

    let cases = [
        (json!({"kind": "nap"}), "invalid"),
        (json!({"kind": "tool", "colour": "red"}), "invalid"),
        (json!({"kind": "tool", "parent": closed.id()}), "item_closed"),
        (json!({"kind": "tool", "parent": foreign.id()}), "invalid"),
        (json!({"kind": "tool", "parent": "nothing"}), "not_found"),
        (json!({"kind": "tool", "parent": deepest.id()}), "too_large"),
        (json!({"kind": "tool", "child": other.id()}), "invalid"),
        (json!({"kind": "tool", "key": long_key}), "too_large"),
        (json!({"kind": "tool", "session": long_key}), "too_large"),
        (json!({"kind": "tool", "data": "d".repeat(limits::DATA_BYTES)}), "too_large"),
        (json!({"kind": "turn", "supersede": true, "title": long_title}), "too_large"),
        (json!({"kind": "turn", "supersede": true, "parent": closed.id()}), "item_closed"),
    ];
    for (body, code) in cases {
        vigil.post("/v1/runs/a/items", body).refused(code);
    }
    for state in ["running", "allowed", "done"] {
        end(&vigil, &open, json!({"state": state})).refused("invalid");
    }
    end(&vigil, &open, json!({"result": "r".repeat(limits::DATA_BYTES)})).refused("too_large");
    vigil.refused(&["approval", "allow", open.id()], "invalid");
    assert_eq!(vigil.status().number("seq"), before);
    assert_eq!(vigil.item_states(&[&open]), ["running"]);
}
