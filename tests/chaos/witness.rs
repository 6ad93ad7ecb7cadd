//! A follower of the events, which holds each against the kernel as it comes.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::audit::{audit, check_records};
use crate::common::*;
use crate::world::World;

const TERMINAL: [&str; 5] = ["exited", "crashed", "stopped", "error", "lost"];

#[derive(Default)]
struct Witness {
    /// A digest of each event that it was told, in order.
    told: Vec<u64>,
    ended: HashSet<String>,
}

/// Raises a flag when it is dropped, so also when its thread panics.
pub struct Raise<'a>(pub &'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Follows the events while `work` runs, audits the world afterwards, and says how many events there were.
pub fn observe(world: &World, work: impl FnOnce()) -> usize {
    let over = AtomicBool::new(false);
    let mut witness = thread::scope(|scope| {
        let follower = scope.spawn(|| Witness::follow(world, &over));
        let raise = Raise(&over);
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (work(), audit(world))));
        drop(raise);
        // Only the end of its connection wakes the follower.
        while !follower.is_finished() {
            world.kill(&[crate::world::Role::Daemon]);
            (0..20).take_while(|_| !follower.is_finished()).for_each(|_| thread::sleep(Duration::from_millis(1)));
        }
        worked.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        follower.join().unwrap_or_else(|panic| {
            panic!("the follower failed: {}", panic.downcast_ref::<String>().map_or("", String::as_str))
        })
    });
    if world.is_pressed() {
        // A new daemon has read the database by now, and may have found there what the last one refused.
        check_records(world);
    }
    let stored = world.call(&world.vigil.request("GET", "/v1/events?follow=false")).text();
    let stored = stored.lines().filter_map(|line| line.strip_prefix("data:"));
    let stored: Vec<Value> = stored.map(|json| serde_json::from_str(json).unwrap()).collect();
    let told = witness.told.len();
    assert!(
        stored.iter().take(told).map(digest).eq(witness.told.iter().copied()),
        "an event changed after it was told"
    );
    stored[told..].iter().for_each(|event| witness.hear(world, event));
    let unheard = world.processes.lock().unwrap();
    assert!(unheard.is_empty(), "no event tells of the end of {:?}", unheard.keys());
    stored.len()
}

fn digest(event: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    event.hash(&mut hasher);
    hasher.finish()
}

impl Witness {
    fn follow(world: &World, over: &AtomicBool) -> Self {
        let mut witness = Self::default();
        let mut cursor = "0".to_owned();
        while !over.load(SeqCst) {
            let request = world.vigil.request("GET", &format!("/v1/events?since={cursor}"));
            let connect = || request.try_stream().ok().filter(|(response, _)| !world.is_refusal(response));
            let Some((response, body)) =
                eventually("events", || if over.load(SeqCst) { Some(None) } else { connect().map(Some) })
            else {
                break;
            };
            assert_eq!(response.status, 200, "the cursor {cursor} was refused");
            for event in Events::of(body) {
                witness.hear(world, &event);
                cursor = format!("{}:{}", event.text("epoch"), event["seq"]);
            }
        }
        witness
    }

    fn hear(&mut self, world: &World, event: &Value) {
        self.told.push(digest(event));
        assert_eq!(event["seq"], self.told.len(), "gap or repeat in seq: {event}");
        let Some(kind) = event.text("kind").strip_prefix("run.").filter(|kind| *kind != "drained") else {
            return;
        };
        let run = &event["run"];
        assert!(!self.ended.contains(run.id()), "a run changed after its end: {event}");
        if TERMINAL.contains(&kind) {
            self.ended.insert(run.id().into());
            assert!(!cgroup::populated(run.cgroup().join("main")), "false terminal record: {event}");
        }
        if TERMINAL.contains(&kind) && kind != "error" {
            let processes = world.processes.lock().unwrap().remove(run.text("name")).unwrap_or_default();
            // A process leaves its cgroup a moment before its pidfd fires, and only the main one is waited for by pidfd.
            assert!(processes.first().is_none_or(|main| !main.is_alive()), "false terminal record: {event}");
        }
    }
}
