//! How fast a queue works off trivial tasks, and whether a long one makes anything else cost more.

use std::fs::{self, File};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::common::{Value, json};
use crate::report::count;
use crate::results::Results;
use crate::rig::{self, Pool, Rig, Site};
use crate::supervisors::vigil::Vigil;
use crate::supervisors::{PROCESS, pueue};

pub const SLOTS: usize = 4;

/// Where the results have the time of `work`, which is `add` or `exit`.
pub fn key(work: &str, queued: usize) -> String {
    format!("{work} beside a queue/vigil process, {} queued", count(queued))
}

pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    work_off(rig, results)?;
    beside_a_long_one(rig, results)
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    rig::settle();
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn fill(vigil: &Vigil, queue: &str, tasks: usize) -> Result<Value> {
    vigil
        .request("POST", &format!("/v1/queues/{queue}"))
        .json(&json!({"parallel": SLOTS, "paused": true}))
        .send()
        .expect(200);
    let (mut connection, task) = (vigil.connect()?, json!({"queue": queue, "command": [rig::program("true")?]}));
    (0..tasks).try_for_each(|_| connection.enqueue(&task)).map(|()| task)
}

/// The tasks are added off the clock, which runs from the order to begin until a client knows that all have ended.
fn work_off(rig: &Rig, results: &mut Results) -> Result<()> {
    type Way = fn(&Site, usize) -> Result<Duration>;
    let mut ways: Vec<(&str, Way)> = vec![
        ("xargs", through_xargs),
        ("vigil process", |site, tasks| through_vigil(site, "process", tasks)),
        ("vigil power", |site, tasks| through_vigil(site, "power", tasks)),
    ];
    let samples = rig::interleave(&mut ways, rig.sizes.rounds, |(name, way)| way(&rig.site(name)?, rig.sizes.tasks))?;
    ways.iter().zip(samples).for_each(|((name, _), times)| results.time(format!("queue/{name}"), times));
    // It starts tasks on a beat of 300 ms, so one sample takes minutes and tells all.
    if rig.peers.iter().any(|peer| peer.name == "pueue") {
        results.time("queue/pueue", vec![through_pueue(&rig.site("pueue")?, rig.sizes.tasks)?]);
    }
    Ok(())
}

fn through_xargs(site: &Site, tasks: usize) -> Result<Duration> {
    let (list, mut xargs) = (site.dir.join("list"), site.command("xargs"));
    fs::write(&list, "task\n".repeat(tasks))?;
    xargs.args(["-n1", &format!("-P{SLOTS}")]).arg(rig::program("true")?).stdin(File::open(list)?);
    timed(|| {
        ensure!(xargs.status()?.success(), "xargs failed");
        Ok(())
    })
}

fn through_vigil(site: &Site, durability: &str, tasks: usize) -> Result<Duration> {
    let vigil = Vigil::start(site, durability)?;
    fill(&vigil, "night", tasks)?;
    timed(|| {
        vigil.request("POST", "/v1/queues/night").json(&json!({"paused": false})).send().expect(200);
        let queue = vigil.get("/v1/queues/night/wait");
        ensure!(queue["exited"] == tasks, "not every task exited: {queue}");
        Ok(())
    })
}

fn through_pueue(site: &Site, tasks: usize) -> Result<Duration> {
    pueue::serve(site, None, SLOTS)?;
    let (ask, task) = (|args: &[&str]| rig::output(pueue::pueue(site).args(args)), rig::program("true")?);
    ask(&["pause"])?;
    (0..tasks).try_for_each(|_| ask(&["add", &task.to_string_lossy()]).map(drop))?;
    let time = timed(|| ask(&["start"]).and_then(|_| ask(&["wait", "--quiet"])).map(drop))?;
    ensure!(ask(&["status", "--json"])?.matches("\"Success\"").count() == tasks, "not every task succeeded");
    Ok(time)
}

/// Two vigils take turns: one with a long queue whose slots are taken, and one with none.
fn beside_a_long_one(rig: &Rig, results: &mut Results) -> Result<()> {
    let queued = [rig.sizes.queued, 0];
    let mut pools = [Pool::new(rig, &PROCESS, rig.sizes.few())?, Pool::new(rig, &PROCESS, rig.sizes.few())?];
    let mut adders = Vec::new();
    for (pool, tasks) in pools.iter_mut().zip(queued) {
        pool.fill()?;
        let vigil = Vigil::at(&pool.site);
        let holder = json!({"queue": "long", "priority": 1, "command": [rig::program("sleep")?, "1000000"]});
        let (task, mut connection) = (fill(&vigil, "long", tasks)?, vigil.connect()?);
        (0..SLOTS).try_for_each(|_| connection.enqueue(&holder))?;
        vigil.request("POST", "/v1/queues/long").json(&json!({"paused": false})).send().expect(200);
        adders.push((connection, task));
    }
    let idle = Duration::from_secs(rig.sizes.idle_seconds);
    sleep(idle);
    let before = pools[0].site.switches();
    sleep(idle);
    results.figure("wake-ups beside a queue/vigil", pools[0].site.switches().saturating_sub(before) as f64);
    results.figure("memory beside a queue/vigil", pools[0].site.memory()?);

    let exits = rig::race(&mut pools.each_mut(), rig.sizes.samples)?;
    let adds =
        rig::interleave(&mut adders, rig.sizes.samples, |(connection, task)| timed(|| connection.enqueue(task)))?;
    for (work, times) in [("exit", exits), ("add", adds)] {
        queued.into_iter().zip(times).for_each(|(queued, times)| results.time(key(work, queued), times));
    }
    Ok(())
}
