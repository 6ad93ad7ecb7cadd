//! What a host program needs of the API: filtered events, bounded waits, and knowing a replay from a launch.

use serde_json::Value;

use crate::common::*;

#[test]
fn events_are_filtered_by_run_label_and_kind() {
    let vigil = Vigil::started();
    let mut future = vigil.request("GET", "/v1/events?run=c&kind=run.exited").events();
    let launch = |name, labels| {
        let run = vigil.launch(json!({"command": ["true"], "name": name, "labels": labels}));
        vigil.wait(run.id())
    };
    let first = launch("a", json!({"team": "x", "job": "1"}));
    launch("b", json!({"team": "y"}));
    launch("a", json!({"team": "x"}));
    launch("c", json!({}));
    let ends = |filter: &str| {
        let events = vigil.request("GET", &format!("/v1/events?follow=false&kind=run.exited&{filter}")).events();
        events.map(|event| event["run"].text("name").to_owned()).collect::<String>()
    };
    assert_eq!(ends(""), "abac");
    assert_eq!(ends("run=a"), "aa");
    assert_eq!(ends(&format!("run={}&run=c", first.id())), "ac");
    assert_eq!(ends("label=team"), "aba");
    assert_eq!(ends("label=team%3Dx&label=job"), "a");
    assert_eq!(ends("label=team%3Dy&run=a"), "");
    assert_eq!(future.next().unwrap()["run"]["name"], "c");
    let kinds = vigil.request("GET", "/v1/events?follow=false&run=b").events().map(|event| event["kind"].clone());
    assert_eq!(kinds.collect::<Value>(), json!(["run.starting", "run.running", "run.exited"]));
    vigil.get("/v1/events?runs=a").refused("invalid");
    vigil.get("/v1/events?run=@self").refused("not_found");
}

#[test]
fn a_filtered_follower_is_told_its_place_among_events_that_it_does_not_get() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    for _ in 0..500 {
        vigil.post(&format!("/v1/runs/{}/items", run.id()), json!({"kind": "tool"})).expect(201);
    }
    vigil.ok(&["kill", run.id()]);
    let answer = vigil.get("/v1/events?follow=false&run=other");
    assert_eq!(answer.text(), format!("id: {}:1000\n\n", answer.header("vigil-epoch").unwrap()));
}

#[test]
fn a_wait_that_times_out_changes_nothing() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    let item = vigil.post(&format!("/v1/runs/{}/items", run.id()), json!({"kind": "tool"})).expect(201);
    let waits = [format!("/v1/runs/{}/wait?until=main&", run.id()), format!("/v1/items/{}/wait?", item.id())];
    for wait in &waits {
        vigil.get(&format!("{wait}timeout=20ms")).refused("timed_out");
        vigil.get(&format!("{wait}timeout=soon")).refused("invalid");
    }
    assert_eq!(vigil.inspect(run.id())["state"], "running");
    vigil.ok(&["kill", run.id()]);
    waits.iter().for_each(|wait| drop(vigil.get(&format!("{wait}timeout=0")).expect(200)));
}

#[test]
fn a_replay_says_that_it_is_one_and_whether_the_request_differed() {
    let vigil = Vigil::started();
    let ask =
        |path: &str, key: &str, body| vigil.request("POST", path).header("Idempotency-Key", key).json(&body).send();
    let body = json!({"command": ["true"], "name": "a", "env": {"A": "1"}});
    let first = ask("/v1/runs", "k", body.clone());
    assert_eq!(first.header("vigil-replay"), None);
    vigil.wait("a");
    vigil.crash_and_recover();
    let same = ask("/v1/runs", "k", body.clone());
    assert_eq!((same.header("vigil-replay"), &same.json()["warnings"]), (Some("same"), &first.json()["warnings"]));
    for (field, value) in [("command", json!(["false"])), ("env", json!({"A": "2"})), ("timeout", json!("1h"))] {
        let mut other = body.clone();
        other[field] = value;
        let answer = ask("/v1/runs", "k", other);
        assert_eq!((answer.header("vigil-replay"), answer.expect(201).id()), (Some("different"), first.json().id()));
        assert!(answer.json()["warnings"].to_string().contains("Idempotency-Key"));
    }
    let start = |value| ask("/v1/runs/a/start", "s", json!({"env": {"A": value}}));
    let starts = ["2", "2", "3"].map(start);
    assert_eq!(starts.each_ref().map(|answer| answer.header("vigil-replay")), [None, Some("same"), Some("different")]);
    let failed = [(); 2].map(|()| ask("/v1/runs", "f", json!({"command": ["/no/such"]})));
    assert_eq!((failed[1].status, failed[1].header("vigil-replay")), (422, Some("same")));
}
