//! Seeded random trees of runs and items, checked after every step.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::common::*;

type ById = BTreeMap<String, Value>;

fn by_id(list: &Value) -> ById {
    list.list().iter().map(|element| (element.id().to_owned(), element.clone())).collect()
}

fn is_open(record: &Value) -> bool {
    record["ended_at"].is_null()
}

/// Every run and item at one moment.
struct Snapshot {
    seq: u64,
    runs: ById,
    items: ById,
}

impl Snapshot {
    fn take(vigil: &Vigil) -> Self {
        eventually("two lists of the same moment", || {
            let (runs, items) = (vigil.get("/v1/runs?all=true"), vigil.get("/v1/items"));
            (runs.seq() == items.seq()).then(|| Self {
                seq: runs.seq(),
                runs: by_id(&runs.json()),
                items: by_id(&items.json()),
            })
        })
    }

    fn assert_nothing_is_open_below_something_closed(&self) {
        for run in self.runs.values().filter(|run| is_open(run) && run["background"] == false) {
            assert!(run["parent"].as_str().is_none_or(|parent| is_open(&self.runs[parent])), "{run}");
        }
        for item in self.items.values().filter(|item| is_open(item)) {
            assert!(is_open(&self.runs[item.text("run")]), "{item}");
            let held = item["parent"].as_str().is_none_or(|parent| is_open(&self.items[parent]));
            assert!(held || item["background"] == true, "{item}");
            assert!(item["child"].as_str().is_none_or(|child| is_open(&self.runs[child])), "{item}");
        }
    }

    fn assert_ended_runs_have_no_process(&self) {
        for run in self.runs.values().filter(|run| !is_open(run)) {
            assert!(!cgroup::populated(run.cgroup().join("main")), "{run}");
        }
    }

    fn assert_events_replay_to_it(&self, events: &[Value]) {
        let (mut runs, mut items) = (ById::new(), ById::new());
        for event in events.iter().filter(|event| event.number("seq") <= self.seq) {
            let (table, record) = match (&event["item"], &event["run"]) {
                (Value::Null, Value::Null) => continue,
                (Value::Null, run) => (&mut runs, run),
                (item, _) => (&mut items, item),
            };
            if let Some(closed) = table.insert(record.id().to_owned(), record.clone()).filter(|last| !is_open(last)) {
                assert_eq!(closed["state"], record["state"], "{closed} changed after it closed");
            }
        }
        assert_eq!(items, self.items);
        let outline = |runs: &ById| -> Vec<_> {
            let fields = ["id", "parent", "state", "cause", "exit_code", "signal", "pid", "ended_at"];
            runs.values().map(|run| fields.map(|field| run[field].clone())).collect()
        };
        assert_eq!(outline(&runs), outline(&self.runs));
    }
}

/// Mostly something open, and sometimes something closed, so that refusals are part of the mix.
fn pick<'a>(rng: &mut Rng, records: impl Iterator<Item = &'a Value>) -> Option<&'a Value> {
    let any = rng.u8(..8) == 0;
    let mut eligible: Vec<_> = records.filter(|record| any || is_open(record)).collect();
    eligible.sort_by_key(|record| record["started_at"].as_str());
    rng.choice(eligible)
}

fn step(vigil: &Vigil, rng: &mut Rng, now: &Snapshot) {
    let sleep = json!(["sleep", "3600"]);
    let Some(run) = pick(rng, now.runs.values()).filter(|_| rng.u8(..20) > 0) else {
        return drop(vigil.launch(json!({"command": sleep})));
    };
    let item = pick(rng, now.items.values().filter(|item| item["run"] == run["id"])).map(Value::id);
    let on_run = |verb: &str| format!("runs/{}/{verb}", run.id());
    let (path, body) = match (rng.u8(..40), item) {
        (0..9, _) => ("runs".into(), json!({"command": sleep, "parent": run.id(), "background": rng.u8(..3) == 0})),
        (9..11, _) => (on_run("kill"), json!({"signal": "SIGKILL"})),
        (11, _) => (on_run("stop"), json!({"grace": "20ms", "if_idle": rng.bool()})),
        (12, _) => (on_run("pause"), json!({})),
        (13..16, _) => (on_run("resume"), json!({})),
        (16, _) if rng.bool() => return vigil.crash_and_recover(),
        (17..24, Some(item)) => {
            (format!("items/{item}/{}", rng.choice(["begin", "end", "end", "allow", "deny"]).unwrap()), json!({}))
        }
        _ => {
            let kind = rng.choice(["turn", "command", "tool", "subagent", "approval"]).unwrap();
            let child = pick(rng, now.runs.values().filter(|child| child["parent"] == run["id"]));
            let child = child.filter(|_| kind == "subagent").map(Value::id);
            let flags = (rng.bool(), rng.u8(..5) == 0);
            (
                on_run("items"),
                json!({"kind": kind, "parent": item, "child": child, "pending": flags.0, "background": flags.1}),
            )
        }
    };
    let answer = vigil.post(&format!("/v1/{path}"), body);
    assert!(answer.status < 500, "{path}: {}", answer.text());
}

#[test]
fn nothing_stays_open_below_something_closed_and_events_replay_to_the_stored_state() {
    for seed in 1..=4 {
        println!("seed {seed}");
        let (vigil, mut rng) = (Vigil::without_revival(), Rng::with_seed(seed));
        let mut moments = vec![Snapshot::take(&vigil)];
        for _ in 0..120 {
            step(&vigil, &mut rng, moments.last().unwrap());
            let now = Snapshot::take(&vigil);
            now.assert_nothing_is_open_below_something_closed();
            now.assert_ended_runs_have_no_process();
            moments.push(now);
        }
        vigil.ok(&["daemon", "stop", "--all"]);
        vigil.start();
        let last = Snapshot::take(&vigil);
        assert!(last.runs.len() > 10 && last.items.len() > 20);
        assert!(!last.runs.values().chain(last.items.values()).any(is_open));

        let events = vigil.events();
        assert_gapless(&events);
        moments.iter().step_by(10).chain([&last]).for_each(|moment| moment.assert_events_replay_to_it(&events));
    }
}
