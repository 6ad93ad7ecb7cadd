//! Long lists, large cascades and large deletions.

use rusqlite::Connection;
use vigil::api::limits::{DATA_BYTES, OPEN_DATA_BYTES};

use crate::common::*;
use crate::{peak_mib, unsynced};

fn large_item() -> Value {
    json!({"kind": "tool", "data": "x".repeat(DATA_BYTES - 2)})
}

fn open_many(vigil: &Vigil, run: &str, count: usize) {
    race(4, |racer| {
        (racer..count).step_by(4).for_each(|n| drop(vigil.open_item(run, json!({"kind": "tool", "data": n}))))
    });
}

fn tables(vigil: &Vigil) -> u32 {
    let database = Connection::open(vigil.home.join("vigil.db")).unwrap();
    database.query_row("SELECT count(*) FROM sqlite_schema WHERE type = 'table'", [], |row| row.get(0)).unwrap()
}

#[test]
fn a_run_with_all_the_open_data_that_it_may_have_ends_in_bounded_memory() {
    let vigil = unsynced();
    let (daemon, main) = (vigil.daemon(), vigil.sleeper(&["--name", "a"]).process());
    let count = OPEN_DATA_BYTES / DATA_BYTES;
    (0..count).for_each(|_| drop(vigil.open_item("a", large_item())));
    assert!(vigil.post("/v1/runs/a/items", large_item()).refused("too_large").contains(&OPEN_DATA_BYTES.to_string()));
    let (seq, before) = (vigil.status().number("seq"), peak_mib(&daemon));

    main.kill();
    assert_eq!(vigil.get("/v1/runs/a/wait").seq(), seq + count as u64 + 1);
    assert_eq!(vigil.get("/v1/items?open=true").expect(200), json!([]));
    for event in vigil.follow(seq).take(count) {
        assert!(event["kind"] == "item.interrupted" && event["item"]["data"] == large_item()["data"]);
    }
    assert_eq!(vigil.get("/v1/items").expect(200).each("state"), vec!["interrupted"; count]);
    assert!(peak_mib(&daemon) < before + 16, "{before} MiB became {}", peak_mib(&daemon));
}

#[test]
fn a_daemon_that_dies_while_it_writes_a_large_cascade_out_loses_none_of_it() {
    let vigil = unsynced();
    let (main, usual) = (vigil.sleeper(&["--name", "a"]).process(), tables(&vigil));
    open_many(&vigil, "a", 3000);
    let daemon = vigil.daemon();
    let waiter = vigil.request("GET", "/v1/runs/a/wait").write().unwrap();
    main.kill();
    let ended = Response::read(waiter).unwrap();
    daemon.kill();

    vigil.start();
    assert_eq!(vigil.get("/v1/items?run=a").expect(200).each("state"), ["interrupted"; 3000]);
    let events = vigil.events();
    assert_gapless(&events);
    let cascade = &events[..ended.seq() as usize][ended.seq() as usize - 3001..];
    assert!(cascade[..3000].iter().all(|event| event["kind"] == "item.interrupted" && event["item"]["data"].is_u64()));
    assert_eq!(cascade[3000]["kind"], "run.crashed");
    assert_eq!(tables(&vigil), usual);
}

/// Every entry of a list, read `limit` at a time.
fn paged(vigil: &Vigil, path: &str, limit: usize) -> Vec<Value> {
    let mut all: Vec<Value> = Vec::new();
    loop {
        let after = all.last().map(|last| format!("&after={}", last.id())).unwrap_or_default();
        let page = vigil.get(&format!("{path}&limit={limit}{after}")).expect(200);
        assert!(page.list().len() <= limit);
        all.extend(page.list().iter().cloned());
        if page.list().len() < limit {
            return all;
        }
    }
}

#[test]
fn pages_add_up_to_the_whole_list() {
    let vigil = unsynced();
    for number in 0..150 {
        let command = if number % 3 == 0 { json!(["sleep", "3600"]) } else { json!(["true"]) };
        let run = vigil.launch(json!({"name": format!("a{}", number % 141), "command": command, "labels": {"odd": (number % 2).to_string()}}));
        if number % 3 != 0 {
            vigil.get(&format!("/v1/runs/{}/wait", run.id())).expect(200);
        } else if number < 9 {
            vigil.ok(&["kill", run.id()]);
        }
    }
    ["a30", "a33"].iter().for_each(|run| open_many(&vigil, run, 100));
    vigil.ok(&["kill", "a33"]);
    for (path, count) in [
        ("/v1/runs?all=true", 141),
        ("/v1/runs?live=true", 46),
        ("/v1/runs?live=true&label=odd=1", 23),
        ("/v1/items?kind=tool", 200),
        ("/v1/items?open=true", 100),
        ("/v1/items?run=a33", 100),
    ] {
        let whole = vigil.get(path).expect(200);
        assert_eq!(whole.list().len(), count, "{path}");
        assert!(whole.each("started_at").is_sorted(), "{path}");
        for limit in [1, 7, 100] {
            assert_eq!(Value::from(paged(&vigil, path, limit)).each("id"), whole.each("id"), "{path} by {limit}");
        }
    }
    for list in ["runs", "items"] {
        assert!(vigil.get(&format!("/v1/{list}?limit=0")).refused("invalid").contains("limit"));
        assert!(vigil.get(&format!("/v1/{list}?after=r_0000000000000000")).refused("cursor_expired").contains("after"));
    }
}

#[test]
fn a_list_that_is_read_slowly_holds_nothing_up_and_shows_the_runs_as_of_its_seq() {
    let vigil = unsynced();
    let labels: Value = (0..8).map(|key| (key.to_string(), "x".repeat(4000))).collect();
    let runs: Vec<_> =
        (0..200).map(|_| vigil.launch(json!({"command": ["sleep", "3600"], "labels": labels}))).collect();
    let (head, body) = vigil.request("GET", "/v1/runs").stream();
    let stopped = vigil.post(&format!("/v1/runs/{}/kill", runs[199].id()), json!({}));
    vigil.launch(json!({"command": ["true"]}));
    assert!(stopped.seq() > head.seq());
    assert_eq!(serde_json::from_reader::<_, Value>(body).unwrap().each("state"), ["running"; 200]);
}

#[test]
fn other_requests_are_answered_in_the_middle_of_a_prune() {
    let vigil = unsynced();
    vigil.sleeper(&["--name", "a"]);
    open_many(&vigil, "a", 3000);
    vigil.ok(&["kill", "a"]);
    let (events, expected) = (vigil.events().len(), vigil.post("/v1/prune", json!({"dry_run": true})).expect(200));
    assert_eq!(expected, json!({"runs": 1, "agents": 1, "events": events - 1}));

    let pruning = vigil.request("POST", "/v1/prune").write().unwrap();
    let expired = |seq| vigil.request("GET", &format!("/v1/events?follow=false&since={seq}")).stream().0.status == 410;
    while !expired(0) {}
    assert!(!expired(events - 2), "the prune was whole before anybody else had a turn");
    assert_eq!(Response::read(pruning).unwrap().expect(200), expected);
}
