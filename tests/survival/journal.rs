//! Ends that clients have heard of, and that only the journal has. A lock on the database keeps them there.

use std::fs;

use rusqlite::Connection;

use crate::common::*;

fn database(vigil: &Vigil) -> Connection {
    Connection::open(vigil.home.join("vigil.db")).unwrap()
}

fn lock_database(vigil: &Vigil) -> Connection {
    let other = database(vigil);
    other.busy_timeout(patience()).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    other
}

fn stored_events(vigil: &Vigil) -> Vec<Value> {
    let database = database(vigil);
    let mut rows = database.prepare("SELECT event FROM events ORDER BY seq").unwrap();
    let texts = rows.query_map([], |row| row.get::<_, String>(0)).unwrap();
    texts.map(|text| serde_json::from_str(&text.unwrap()).unwrap()).collect()
}

/// Kills an agent in mid-turn while the database is locked. Gives the lock, and the events that a follower heard.
fn end_unstored(vigil: &Vigil) -> (Connection, Vec<Value>) {
    let main = vigil.sleeper(&["--name", "a"]).process();
    let turn = vigil.open_item("a", json!({"kind": "turn", "data": {"prompt": "é".repeat(2000)}}));
    vigil.open_item("a", json!({"kind": "command", "parent": turn["id"]}));
    let follower = vigil.follow(vigil.status()["seq"].as_u64().unwrap());
    let lock = lock_database(vigil);
    main.kill();
    let heard: Vec<_> = follower.take(3).collect();
    assert_eq!(json!(heard).each("kind"), ["item.interrupted", "item.interrupted", "run.crashed"]);
    assert!(!stored_events(vigil).contains(&heard[2]));
    (lock, heard)
}

#[track_caller]
fn assert_ended_as_heard(vigil: &Vigil, heard: &[Value]) {
    let (events, end) = (vigil.events(), &heard[2]["run"]);
    assert_gapless(&events);
    assert_eq!(&events[heard[0]["seq"].as_u64().unwrap() as usize - 1..][..3], heard);
    assert_eq!(events.iter().filter(|event| event["kind"] == "run.crashed").count(), 1);
    let wanted = json!({"state": "crashed", "signal": "SIGKILL", "ended_at": end["ended_at"], "usage": end["usage"]});
    assert_fields(&vigil.inspect("a"), wanted);
    assert_eq!(vigil.json(&["ps"]).each("state"), ["crashed"]);
    assert_eq!(vigil.json(&["history", "a"]).each("state"), ["crashed"]);
    assert_eq!(vigil.json(&["item", "ls", "a"]).each("state"), ["interrupted"; 2]);
    assert_eq!(vigil.get("/v1/items?open=true").expect(200), json!([]));
}

#[test]
fn an_end_that_was_heard_never_changes_whatever_happens_before_the_database_has_it() {
    for durability in ["power", "process"] {
        let vigil = Vigil::without_revival().with_env("VIGIL_DURABILITY", durability);
        vigil.ok(&["daemon", "upgrade"]);
        let (lock, heard) = end_unstored(&vigil);
        assert_ended_as_heard(&vigil, &heard);

        vigil.kill_both();
        vigil.start();
        assert_ended_as_heard(&vigil, &heard);
        let cursor =
            format!("/v1/events?follow=false&since={}:{}", heard[2]["epoch"].as_str().unwrap(), heard[2]["seq"]);
        assert_eq!(vigil.get(&cursor).status, 200);

        vigil.kill_daemon();
        drop(lock);
        vigil.start();
        assert_ended_as_heard(&vigil, &heard);
        assert_eq!(stored_events(&vigil), vigil.events());
        vigil.ok(&["start", "a"]);
    }
}

#[test]
fn the_database_has_an_end_before_the_next_request_is_answered() {
    let vigil = Vigil::started();
    for _ in 0..20 {
        let main = vigil.sleeper(&[]).process();
        let mut follower = vigil.follow(vigil.status()["seq"].as_u64().unwrap());
        main.kill();
        let end = follower.next();
        vigil.get("/v1/daemon").expect(200);
        assert_eq!(stored_events(&vigil).pop(), end);
    }
}

#[test]
fn a_torn_entry_is_not_applied() {
    let vigil = Vigil::without_revival();
    let (lock, heard) = end_unstored(&vigil);
    vigil.kill_daemon();
    drop(lock);
    let path = vigil.home.join("vigil.journal");
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(7).position(|text| text == b"SIGKILL").unwrap();
    bytes[at..][..7].copy_from_slice(b"SIGTERM");
    fs::write(&path, bytes).unwrap();

    vigil.start();
    let events = vigil.events();
    assert_gapless(&events);
    assert_eq!(events[heard[0]["seq"].as_u64().unwrap() as usize - 1]["kind"], "daemon.started");
    assert!(vigil.inspect("a")["ended_at"].is_string() && !json!(events).to_string().contains("SIGTERM"));
}

#[test]
fn the_journal_of_another_history_is_not_applied() {
    let (vigil, other) = (Vigil::without_revival(), Vigil::without_revival());
    let (_lock, heard) = end_unstored(&other);
    // As many events, so that the foreign entry has the very next number.
    let main = vigil.sleeper(&["--name", "a"]).process();
    let items = [(); 3].map(|()| vigil.open_item("a", json!({"kind": "command"})));
    assert_eq!(vigil.status()["seq"].as_u64().map(|seq| seq + 1), heard[0]["seq"].as_u64());
    vigil.kill_daemon();
    fs::copy(other.home.join("vigil.journal"), vigil.home.join("vigil.journal")).unwrap();

    vigil.start();
    assert_fields(&vigil.inspect("a"), json!({"state": "running", "pid": main.pid}));
    assert_eq!(vigil.item_states(&items.each_ref()), ["running"; 3]);
    assert!(!vigil.events().contains(&heard[2]));
}

#[test]
fn the_journal_keeps_nothing_that_the_database_has() {
    let vigil = Vigil::started();
    vigil.ok(&["run", "--", "true", "a secret"]);
    until("an empty journal", || fs::read(vigil.home.join("vigil.journal")).unwrap().iter().all(|byte| *byte == 0));
}
