//! What it costs to start something.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::common::json;
use crate::results::Results;
use crate::rig::{self, Rig, Samples, Site};
use crate::supervisors::vigil::{self, Vigil};

/// Launches `sleep`, and returns the time until its `exec` is known to have succeeded. It is ended off the clock.
pub type Way = Box<dyn FnMut() -> Result<Duration>>;

pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let (spawn, process, power) = (rig.site("spawn")?, rig.site("process")?, rig.site("power")?);
    let ways = vec![
        ("plain spawn", plainly(&spawn)?),
        ("vigil process", through_vigil(&Vigil::start(&process, "process")?)?),
        ("vigil power", through_vigil(&Vigil::start(&power, "power")?)?),
    ];
    let (names, ways): (Vec<_>, _) = ways.into_iter().unzip();
    names.iter().zip(in_turns(rig, ways)?).for_each(|(name, times)| results.time(format!("launch/{name}"), times));
    Ok(())
}

pub fn in_turns(rig: &Rig, mut ways: Vec<Way>) -> Result<Vec<Samples>> {
    rig::interleave(&mut ways, rig.sizes.samples, |way| {
        rig::settle();
        way()
    })
}

fn plainly(site: &Site) -> Result<Way> {
    let mut sleep = site.command(rig::program("sleep")?);
    sleep.arg("1000000");
    Ok(Box::new(move || {
        let start = Instant::now();
        let (mut child, time) = (sleep.spawn()?, start.elapsed());
        child.kill()?;
        child.wait()?;
        Ok(time)
    }))
}

pub fn through_vigil(vigil: &Vigil) -> Result<Way> {
    let (mut connection, launch) = (vigil.connect()?, json!({"command": [rig::program("sleep")?, "1000000"]}));
    Ok(Box::new(move || {
        let start = Instant::now();
        let (run, time) = (connection.launch(&launch)?, start.elapsed());
        vigil::process_in(&run, "pid")?.kill();
        connection.wait(&run)?;
        Ok(time)
    }))
}
