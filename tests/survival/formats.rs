//! Homes that earlier versions stored. `make-fixture` adds one, and none is ever changed.

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::*;

fn files_in(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let files: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    files
}

fn for_each_fixture(check: impl Fn(&Vigil, &Path)) {
    for fixture in files_in(source("tests/survival/fixtures")) {
        let vigil = Vigil::new();
        vigil.shell(&format!("cp -r {} home && chmod -R u+w,go= home", quoted(&fixture))).finish().ok();
        check(&vigil, &fixture);
    }
}

/// A later version may add fields, and nothing else.
fn says_all_of(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| says_all_of(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| says_all_of(now, then))
        }
        _ => now == then,
    }
}

fn documents(text: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(text).into_iter().map(Result::unwrap).collect()
}

#[test]
fn a_stored_home_gives_the_answers_that_it_gave_when_it_was_made() {
    for_each_fixture(|vigil, fixture| {
        for answer in files_in(fixture.join("answers")) {
            let question: Vec<_> = answer.file_stem().unwrap().to_str().unwrap().split('_').collect();
            let then = fs::read(&answer).unwrap();
            if answer.extension().unwrap() == "out" {
                assert!(vigil.cli(&question).ok().stdout == then, "{answer:?}");
                continue;
            }
            let (now, then) = (documents(vigil.ok(&[&["--json"], &*question].concat()).as_bytes()), documents(&then));
            assert!(now.len() >= then.len(), "{answer:?}");
            for (now, then) in now.iter().zip(&then) {
                assert!(says_all_of(now, then), "{answer:?}\nnow:  {now}\nthen: {then}");
            }
        }
    });
}

#[test]
fn a_stored_home_carries_on_where_it_stopped() {
    for_each_fixture(|vigil, _| {
        assert_eq!(vigil.inspect("survivor")["state"], "lost");
        assert_eq!(vigil.json(&["item", "ls", "survivor"]).each("state"), ["interrupted"]);
        assert!(!vigil.json(&["ps"]).each("name").contains(&"hidden"));

        vigil.ok(&["start", "greeter"]);
        assert_fields(&vigil.wait("greeter"), json!({"attempt": 3, "exit_code": 3, "labels": {"team": "blue"}}));
        assert_eq!(vigil.logs("greeter"), "hello\n");
        assert_gapless(&vigil.events());
    });
}

#[test]
fn stored_tasks_carry_on_and_a_home_from_before_queues_takes_some() {
    for_each_fixture(|vigil, fixture| {
        vigil.ok(&["run", "-d", "--queue", "new", "--", "true"]);
        vigil.ok(&["queue", "wait", "new"]);
        if fixture.join("answers/queue_ls_night.json").exists() {
            vigil.cli(&["queue", "wait", "day"]).exits(1);
            assert_eq!(vigil.json(&["queue", "ls", "day"]).each("state"), ["started", "cancelled", "started"]);
            assert_eq!(vigil.json(&["queue", "retry", "night"])["tasks"], 2);
            vigil.ok(&["queue", "resume", "night"]);
            assert!(vigil.cli(&["queue", "wait", "night"]).out().starts_with("night: 3 exited, 1 failed, 1 cancelled"));
            assert_eq!((vigil.logs("follower"), vigil.logs("next")), ("kept\n".into(), "kept\n".into()));
            assert_eq!(vigil.inspect("broken")["attempt"], 2);
        }
    });
}
