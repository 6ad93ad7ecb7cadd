//! What a client in another language relies on.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use crate::common::*;

fn keyed(vigil: &Vigil, key: &str, body: &Value) -> Response {
    vigil.request("POST", "/v1/runs").header("Idempotency-Key", key).json(body).send()
}

#[test]
fn a_repeated_idempotency_key_returns_the_same_run_also_across_a_restart() {
    let vigil = Vigil::started();
    let body = json!({"command": ["sleep", "3600"], "name": "once"});
    let runs: Vec<_> = race(8, |_| keyed(&vigil, "key", &body)).iter().map(Response::json).collect();
    let same = json!({"id": runs[0].id(), "state": "running"});
    runs.iter().for_each(|run| assert_fields(run, same.clone()));

    vigil.crash_and_recover();
    assert_fields(&keyed(&vigil, "key", &body).json(), same);
    vigil.ok(&["kill", "once"]);
    assert_fields(&keyed(&vigil, "key", &body).json(), json!({"id": runs[0].id(), "state": "stopped"}));
    assert_eq!(vigil.json(&["history", "once"]).list().len(), 1);
    assert_eq!(keyed(&vigil, "another", &body).expect(201)["attempt"], 2);
}

#[test]
fn a_repeated_launch_that_failed_fails_again_with_the_same_run() {
    let vigil = Vigil::started();
    let [first, second] = [(); 2].map(|()| keyed(&vigil, "key", &json!({"command": ["/no/such"]})).expect(422));
    assert_eq!(first, second);
    assert_eq!(first["error"]["code"], "launch_failed");
    assert_eq!(vigil.inspect(first["error"].text("run"))["state"], "error");
}

#[test]
fn a_detached_launch_outlives_a_caller_that_hung_up() {
    let vigil = Vigil::started();
    let body = json!({"command": ["sleep", "3600"], "name": "a"});
    let keeper = vigil.keeper();
    keeper.suspend();
    let connection = vigil.request("POST", "/v1/runs").json(&body).write().unwrap();
    vigil.await_event("run.starting", "a");
    drop(connection);
    keeper.signal(Signal::CONT);
    vigil.await_state("a", "running");
}

#[test]
fn a_connection_outlasts_a_request_that_is_refused_before_its_body_has_come() {
    let vigil = Vigil::started();
    let mut connection = UnixStream::connect(vigil.home.join("vigil.sock")).unwrap();
    connection.set_read_timeout(Some(patience())).unwrap();
    connection.write_all(b"POST /v1/runs/nobody/pause HTTP/1.1\r\nContent-Length: 2\r\n\r\n").unwrap();
    // The daemon has one thread, so by this answer it has had its turn at the head.
    vigil.launch(json!({"command": ["true"]}));
    connection.write_all(b"{}GET /v1/daemon HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
    let answers = io::read_to_string(connection).unwrap();
    let statuses: Vec<_> = answers.split("HTTP/1.1 ").skip(1).map(|answer| &answer[..3]).collect();
    assert_eq!(statuses, ["404", "200"]);
}

#[test]
fn the_environment_is_laid_over_path_home_and_user_unless_it_is_cleared() {
    let vigil = Vigil::started();
    let output = |body: Value| {
        let run = vigil.launch(body);
        vigil.wait(run.id());
        vigil.cli(&["logs", run.id()]).stdout
    };
    let laid = String::from_utf8(output(json!({"command": ["env"], "env": {"A": "b", "HOME": "/tmp"}}))).unwrap();
    let mut names: Vec<_> = laid.lines().map(|line| line.split('=').next().unwrap()).collect();
    names.sort();
    assert_eq!(names, ["A", "HOME", "PATH", "USER"]);
    assert!(laid.contains("HOME=/tmp\n"));

    let cleared = json!({"command": ["/usr/bin/env"], "clear_env": true, "env": {"A": {"base64": "//4="}}});
    assert_eq!(output(cleared), b"A=\xff\xfe\n");
    assert_eq!(output(json!({"command": ["sh", "-c", r#"[ . -ef "$HOME" ] && echo home"#]})), b"home\n");
    assert_eq!(output(json!({"command": ["echo", {"base64": "//4="}]})), b"\xff\xfe\n");
}

#[test]
fn a_list_and_the_events_after_its_vigil_seq_miss_and_repeat_nothing() {
    let vigil = Vigil::started();
    let answers = race(3, |index| match index {
        0 => (0..40).map(|_| vigil.get("/v1/runs")).collect(),
        _ => (0..15).map(|_| vigil.post("/v1/runs", json!({"command": ["true"]}))).collect::<Vec<_>>(),
    });
    let events = vigil.events();
    for answer in &answers[0] {
        let reflected = events.iter().filter(|event| event.number("seq") <= answer.seq() && event["run"].is_object());
        let replayed: std::collections::BTreeMap<_, _> =
            reflected.map(|event| (event["run"].id(), event["run"].text("state"))).collect();
        let listed = answer.json();
        assert_eq!(replayed, listed.each("id").into_iter().zip(listed.each("state")).collect());
    }
}

#[test]
fn events_resume_from_last_event_id_across_a_restart() {
    let vigil = Vigil::started();
    let mut before = vigil.follow(0);
    let started = before.next().unwrap();
    assert_fields(&started, json!({"seq": 1, "kind": "daemon.started"}));
    assert_eq!(before.last_id, format!("{}:1", started.text("epoch")));
    vigil.cli(&["run", "--", "true"]).ok();
    vigil.crash_and_recover();

    // A browser repeats the first request's query, so the header has to win over it.
    let resumed = vigil.request("GET", "/v1/events?since=0").header("Last-Event-ID", &before.last_id).events();
    let events: Vec<_> = resumed.take(4).collect();
    assert_eq!(json!(events).each("kind"), ["run.starting", "run.running", "run.exited", "daemon.started"]);
    assert_eq!(events[0]["epoch"], started["epoch"]);
    assert_ne!(events[3]["epoch"], started["epoch"]);
    assert_eq!(vigil.cli(&["--json", "events", "--since", "1"]).ok().json_lines(), events);
}

#[test]
fn a_cursor_that_is_not_in_this_history_has_expired() {
    let vigil = Vigil::started();
    for cursor in ["99", "other:1"] {
        vigil.get(&format!("/v1/events?since={cursor}")).refused("cursor_expired");
        vigil.refused(&["events", "--since", cursor], "cursor_expired");
    }
}

#[test]
fn a_follower_that_stops_reading_holds_up_nobody_and_misses_nothing() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    let (stalled, eager) = (vigil.follow(0), vigil.follow(0));
    // Far more than a socket holds.
    for _ in 0..100 {
        vigil.open_item(run.id(), json!({"kind": "tool", "data": "x".repeat(20_000)}));
    }
    vigil.ok(&["stop", run.id()]);
    let all = vigil.events();
    assert_gapless(&all);
    for follower in [eager, stalled] {
        assert!(follower.take(all.len()).eq(all.iter().cloned()));
    }
}

#[test]
fn clients_that_leave_in_mid_wait_are_forgotten() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&["--name", "a"]);
    let approval = vigil.open_item(run.id(), json!({"kind": "approval"}));
    let daemon = vigil.daemon();
    let before = daemon.steady_descriptors();
    let paths = [
        "/v1/runs/a/wait",
        "/v1/events",
        "/v1/runs/a/output?follow=true",
        &format!("/v1/items/{}/wait", approval.id()),
    ];
    let waiting: Vec<_> = paths.repeat(10).iter().map(|path| vigil.request("GET", path).write().unwrap()).collect();
    vigil.status();
    drop(waiting);
    until("the connections to be closed", || daemon.steady_descriptors() <= before);
}

#[test]
fn every_answer_carries_the_cursor_and_the_version() {
    let vigil = Vigil::started();
    let status = vigil.status();
    for path in ["/v1/runs", "/v1/items", "/v1/runs/nobody", "/v1/nothing", "/metrics"] {
        let answer = vigil.get(path);
        assert_eq!(answer.seq(), status.number("seq"), "{path}");
        assert_eq!(answer.header("vigil-epoch"), status["epoch"].as_str(), "{path}");
        assert_eq!(answer.header("vigil-version"), status["version"].as_str(), "{path}");
    }
}

/// Every `$ref` below `value`.
fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(elements) => elements.iter().flat_map(references).collect(),
        Value::Object(fields) => fields.values().flat_map(references).chain(value["$ref"].as_str()).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn the_served_openapi_is_whole_and_equals_the_one_in_the_docs() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    let served = vigil.get("/v1/openapi.json").expect(200);
    let dangling: Vec<_> = references(&served).into_iter().filter(|to| served.pointer(&to[1..]).is_none()).collect();
    assert_eq!(dangling, [""; 0]);
    for path in ["runs", "runs/{ref}", "runs/{ref}/stop", "runs/{ref}/output", "runs/{ref}/input", "items", "events"] {
        assert!(served["paths"][format!("/v1/{path}")].is_object(), "{path}");
    }
    let described = &served["components"]["schemas"]["Run"]["properties"];
    assert!(vigil.inspect(run.id()).as_object().unwrap().keys().all(|field| described.get(field).is_some()));

    let documented: Value = serde_json::from_slice(&fs::read(source("docs/openapi.json")).unwrap()).unwrap();
    assert!(served == documented, "docs/openapi.json is stale; save the answer to GET /v1/openapi.json there");
}
