//! The life of a queue. Its tasks write one journal between them, and that alone says what ran, and when.

use std::collections::{HashMap, HashSet};
use std::fs;

use fastrand::Rng;

use crate::common::*;
use crate::world::{Fate, World};

struct Planned {
    name: String,
    after: Vec<String>,
    code: u8,
}

/// The first task fails and the second comes after it, so that every life has a cancellation. The rest is random.
pub fn works_off_a_queue(world: &World, rng: &mut Rng) {
    let (mark, slots, mut plan) = (world.keeper_mark(), rng.usize(1..=2), Vec::<Planned>::new());
    for index in 0..5 {
        let earlier = plan.iter().enumerate().filter(|(at, _)| if index == 1 { true } else { *at > 1 && rng.bool() });
        let after = earlier.map(|(_, task)| task.name.clone()).collect();
        plan.push(Planned { name: world.new_name(), after, code: u8::from(index == 0 || rng.u8(..8) == 0) });
    }
    let queue = format!("q{}", plan[0].name);
    let (path, journal) = (format!("/v1/queues/{queue}"), world.vigil.path(&queue));
    world.post(&path, json!({"parallel": slots, "paused": rng.bool()})).expect(200);
    for Planned { name, after, code } in &plan {
        let nap = ["true", "sleep 0.01"][rng.usize(..2)];
        let script = format!("echo begin {name} >> $0; {nap}; echo end {name} >> $0; exit {code}");
        let launch = json!({"name": name, "queue": queue, "after": after, "command": ["sh", "-c", script, journal]});
        world.call(&world.vigil.request("POST", "/v1/tasks").header("Idempotency-Key", name).json(&launch)).expect(201);
    }
    world.post(&path, json!({"paused": false})).expect(200);
    assert_fields(&world.get(&format!("{path}/wait")), json!({"queued": 0, "running": 0, "busy": 0}));

    let ran = check_journal(&fs::read_to_string(journal).unwrap_or_default(), &plan, slots);
    let tasks = world.get(&format!("/v1/tasks?queue={queue}"));
    assert!(tasks.each("name").iter().eq(plan.iter().map(|task| &task.name)), "a task is lost or doubled: {tasks}");
    let results: HashMap<_, _> = tasks.list().iter().map(|task| (task.text("name"), task["result"].as_str())).collect();
    for (Planned { name, after, code }, task) in plan.iter().zip(tasks.list()) {
        let was_due = after.iter().all(|name| results[&**name] == Some("exited"));
        assert_eq!(task["state"], if was_due { "started" } else { "cancelled" }, "{tasks}");
        let may_be_hit = world.keeper_died_since(mark) || world.is_pressed();
        match results[&**name] {
            None => drop(world.fates.lock().unwrap().insert(name.clone(), Fate::Removed)),
            Some("error" | "lost") => assert!(may_be_hit, "{task}"),
            Some(result) => assert_eq!(result, if *code == 0 { "exited" } else { "crashed" }, "{task}"),
        }
        if task["result"] != "lost" {
            let should_have = was_due && task["result"] != "error";
            assert_eq!(ran.contains(name), should_have, "the journal disagrees with {task}");
        }
    }
}

/// Gives the tasks that ran.
fn check_journal(journal: &str, plan: &[Planned], slots: usize) -> HashSet<String> {
    let (mut begun, mut ended) = (HashSet::new(), HashSet::new());
    for (word, name) in journal.lines().map(|line| line.split_once(' ').unwrap()) {
        if word == "end" {
            ended.insert(name);
            continue;
        }
        assert!(begun.insert(name.to_owned()), "{name} was executed twice:\n{journal}");
        assert!(begun.len() - ended.len() <= slots, "more than {slots} ran at once:\n{journal}");
        let find = |name: &str| plan.iter().find(|task| task.name == name).unwrap();
        let has_exited = |other: &String| ended.contains(&**other) && find(other).code == 0;
        assert!(find(name).after.iter().all(has_exited), "{name} started before its dependencies:\n{journal}");
    }
    begun
}

#[test]
fn the_oracle_of_queues_catches_planted_faults() {
    let task = |name: &str, after: &[&str]| Planned {
        name: name.into(),
        after: after.iter().map(ToString::to_string).collect(),
        code: 0,
    };
    let plan = [task("a", &[]), task("b", &["a"]), task("c", &[])];
    assert_eq!(check_journal("begin a\nend a\nbegin b\nend b\n", &plan, 1).len(), 2);
    for (fault, journal) in
        [("twice", "begin a\nend a\nbegin a\n"), ("at once", "begin a\nbegin c\n"), ("before its dep", "begin b\n")]
    {
        crate::chaos::assert_caught(fault, || drop(check_journal(journal, &plan, 1)));
    }
}
