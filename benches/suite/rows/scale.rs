//! What changes as live runs and history grow.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::common::json;
use crate::results::Results;
use crate::rig::{self, Pool, Rig, Samples};
use crate::supervisors::vigil::Vigil;
use crate::supervisors::{POWER, PROCESS, Status};

/// The clients that launch the history.
const CLIENTS: usize = 4;
/// How often memory is read while they do.
const STEPS: usize = 10;

pub fn fresh(rig: &Rig, results: &mut Results) -> Result<()> {
    // Memory comes first, because a daemon that has been restarted has forgotten its launches.
    let mut pool = Pool::new(rig, &POWER, 0)?;
    for live in rig.sizes.live {
        pool.slots = live;
        pool.fill()?;
        results.figure(format!("memory by live runs/{live}"), pool.site.memory()?);
    }
    drop(pool);

    let mut pool = Pool::new(rig, &POWER, 0)?;
    for live in rig.sizes.live {
        pool.slots = live;
        results.time(format!("restart/{live}"), restarts(rig, &mut pool)?);
    }
    Ok(())
}

pub fn with_history(rig: &Rig, results: &mut Results) -> Result<()> {
    let site = rig.site("history")?;
    std::fs::create_dir(site.dir.join("home"))?;
    let keep = rig.sizes.history * 10;
    let retention = format!("[retention]\nmax_runs = {keep}\nmax_events = {}\n", keep * 10);
    std::fs::write(site.dir.join("home/config.toml"), retention)?;
    let mut pool = Pool::at(site, &PROCESS, 0)?;
    for step in 1..=STEPS {
        launch_many(&Vigil::at(&pool.site), rig.sizes.history / STEPS)?;
        results.figure(format!("memory by launches/{}", rig.sizes.history / STEPS * step), pool.site.memory()?);
    }
    for live in rig.sizes.live {
        pool.slots = live;
        results.time(format!("restart with history/{live}"), restarts(rig, &mut pool)?);
        exits(rig, &mut pool, results)?;
    }
    Ok(())
}

/// Runs `true` to its end `count` times.
fn launch_many(vigil: &Vigil, count: usize) -> Result<()> {
    let launch = json!({"command": [rig::program("true")?]});
    let client = || {
        let mut connection = vigil.connect()?;
        (0..count / CLIENTS).try_for_each(|_| {
            let run = connection.launch(&launch)?;
            connection.wait(&run).map(drop)
        })
    };
    let clients = thread::scope(|scope| [(); CLIENTS].map(|()| scope.spawn(client)).map(|client| client.join()));
    clients.into_iter().try_for_each(|result| result.ok().context("a client panicked")?)
}

/// Races the pool against a new vigil with few runs and no history.
fn exits(rig: &Rig, pool: &mut Pool, results: &mut Results) -> Result<()> {
    pool.supervisor.server()?.kill();
    pool.reboot(&PROCESS)?;
    let mut small = Pool::new(rig, &PROCESS, rig.sizes.few())?;
    let (live, times) = (pool.slots, rig::race(&mut [pool, &mut small], rig.sizes.samples)?);
    for (which, times) in ["with history", "beside it"].into_iter().zip(times) {
        results.time(format!("{} {which}/{live}", PROCESS.name), times);
    }
    Ok(())
}

/// From `vigil daemon start` until a client hears the truth about a job that died while no daemon ran.
fn restarts(rig: &Rig, pool: &mut Pool) -> Result<Samples> {
    let mut times = rig::interleave(&mut [pool], rig.sizes.restarts, |pool| {
        pool.fill()?;
        pool.supervisor.server()?.kill();
        let (slot, job) = pool.jobs.pop_front().context("the pool is empty")?;
        job.kill();
        rig::settle();
        let start = Instant::now();
        pool.reboot(&POWER)?;
        let (status, time) = (pool.supervisor.status(&pool.site, slot)?, start.elapsed());
        ensure!(status != Status::Live, "the first answer called a dead run live");
        Ok(time)
    })?;
    Ok(times.remove(0))
}
