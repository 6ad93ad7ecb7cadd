//! How long the exit of one run takes while the daemon does long work for somebody else.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use vigil::api::limits::{DATA_BYTES, OPEN_DATA_BYTES};

use crate::common::{Signal, Value, json};
use crate::results::Results;
use crate::rig::{self, Rig, Samples};
use crate::supervisors::vigil::{Vigil, id, process_in};

/// The pause between two kills, so that the victims are not themselves the load.
const PAUSE: Duration = Duration::from_millis(5);

pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let (runs, victims, items) = if rig.brief { (10, 3, 20) } else { (4000, 1000, 19_250) };
    let site = rig.site("neighbours")?;
    let vigil = Vigil::start(&site, "process")?;
    let sleeper = json!({"command": [rig::program("sleep")?, "3600"]});
    let sleepers = |count| -> Result<Vec<Value>> {
        let mut connection = vigil.connect()?;
        (0..count).map(|_| connection.launch(&sleeper)).collect()
    };
    let with_items = |count, data: Value| -> Result<String> {
        let run = sleepers(1)?.remove(0);
        let (mut connection, item) = (vigil.connect()?, json!({"kind": "tool", "data": data}));
        (0..count).try_for_each(|_| connection.open_item(&run, &item))?;
        Ok(format!("/v1/runs/{}/kill", id(&run)?))
    };
    let mut pool = Vec::new();
    let mut during = |name: String, work: &(dyn Fn() + Sync)| -> Result<()> {
        pool.extend(sleepers(victims - pool.len())?);
        results.time(format!("neighbours/{name}"), exits_during(&vigil, &mut pool, work)?);
        Ok(())
    };
    // The answer is read as bytes: parsing it would take a core from the daemon.
    let ask = |method, path: &str| assert_eq!(vigil.request(method, path).send().status, 200, "{path}");
    // A cascade is over when its last event can be read.
    let end = |kill: &str| {
        let seq = vigil.request("POST", kill).send().seq();
        ask("GET", &format!("/v1/events?follow=false&since={}", seq - 1));
    };

    let holders = (0..4).map(|_| with_items(items, json!({"input": "ls"}))).collect::<Result<Vec<_>>>()?;
    during(format!("listing {} items", 4 * items), &|| ask("GET", "/v1/items"))?;
    during(format!("ending runs with {items} open items each"), &|| holders.iter().for_each(|kill| end(kill)))?;
    let large =
        with_items(if rig.brief { 2 } else { OPEN_DATA_BYTES / DATA_BYTES }, "x".repeat(DATA_BYTES - 2).into())?;
    during("ending a run with all the open data that it may have".into(), &|| end(&large))?;
    sleepers(runs)?;
    during(format!("listing {} live runs", runs + victims), &|| (0..5).for_each(|_| ask("GET", "/v1/runs")))?;
    during("pruning all of that".into(), &|| ask("POST", "/v1/prune"))
}

/// Kills one victim after another for as long as `work` lasts, and times each until its waiter is answered.
fn exits_during(vigil: &Vigil, victims: &mut Vec<Value>, work: &(dyn Fn() + Sync)) -> Result<Samples> {
    let mut connection = vigil.connect()?;
    rig::settle();
    thread::scope(|scope| {
        let (working, mut times) = (scope.spawn(work), Samples::new());
        while let Some(victim) = victims.pop() {
            let (process, start) = (process_in(&victim, "pid")?, Instant::now());
            process.signal(Signal::KILL);
            connection.wait(&victim)?;
            times.push(start.elapsed());
            if working.is_finished() {
                break;
            }
            thread::sleep(PAUSE);
        }
        working.join().ok().context("the work failed").map(|()| times)
    })
}
