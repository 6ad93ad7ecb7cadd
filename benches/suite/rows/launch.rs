//! What it costs to start something.

use std::env;
use std::time::Instant;

use anyhow::Result;

use crate::common::json;
use crate::inside;
use crate::results::Results;
use crate::rig::{self, Rig, Samples};
use crate::supervisors::vigil::{self, Vigil};

/// Both clocks stop once `exec` has succeeded. The process is ended after that, off the clock.
pub fn over_http(rig: &Rig, results: &mut Results) -> Result<()> {
    let (sleep, site) = (rig::program("sleep")?, rig.site("spawn")?);
    let (process, power) = (rig.site("process")?, rig.site("power")?);
    let mut ways = [
        ("plain spawn", None),
        ("vigil process", Some(Vigil::start(&process, "process")?.connect()?)),
        ("vigil power", Some(Vigil::start(&power, "power")?.connect()?)),
    ];
    let launch = json!({"command": [sleep, "1000000"]});
    let mut plain = site.command(&sleep);
    plain.arg("1000000");
    let times = rig::interleave(&mut ways, rig.sizes.samples, |(_, connection)| {
        rig::settle();
        let start = Instant::now();
        let Some(connection) = connection else {
            let (mut child, time) = (plain.spawn()?, start.elapsed());
            child.kill()?;
            child.wait()?;
            return Ok(time);
        };
        let (run, time) = (connection.launch(&launch)?, start.elapsed());
        vigil::process_in(&run, "pid")?.kill();
        connection.wait(&run)?;
        Ok(time)
    })?;
    ways.iter().zip(times).for_each(|((name, _), times)| results.time(format!("launch/{name}"), times));
    Ok(())
}

/// `vigil exec` works only inside a run, so the timing is done there.
pub fn commands(rig: &Rig, results: &mut Results) -> Result<()> {
    let site = rig.site("commands")?;
    Vigil::start(&site, "power")?;
    let mut run = Vigil::command(&site);
    run.args(["run", "--"]).arg(env::current_exe()?).args(["--inside", "commands"]);
    run.env(inside::ROUNDS, rig.sizes.samples.to_string()).env("VIGIL_TEST_BINARY", crate::common::binary());
    for (name, times) in serde_json::from_str::<Vec<(String, Samples)>>(&rig::output(&mut run)?)? {
        results.time(format!("commands/{name}"), times);
    }
    Ok(())
}
