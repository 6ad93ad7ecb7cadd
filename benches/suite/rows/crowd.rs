//! Whether an exit or a launch costs more when thousands of runs are live.

use anyhow::Result;

use super::launch;
use crate::report::count;
use crate::results::Results;
use crate::rig::{self, Pool, Rig, Samples};
use crate::supervisors::vigil::Vigil;
use crate::supervisors::{POWER, PROCESS};

/// Two vigils take turns: one with a crowd of runs, and one with few.
pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let live = [rig.sizes.crowd, rig.sizes.few()];
    let mut pools = [Pool::new(rig, &PROCESS, live[0])?, Pool::new(rig, &PROCESS, live[1])?];
    for kind in [&PROCESS, &POWER] {
        for pool in &mut pools {
            // The runs outlive the daemon, so the crowd is launched only once.
            if pool.kind.name != kind.name {
                pool.supervisor.server()?.kill();
                pool.reboot(kind)?;
            }
            pool.fill()?;
        }
        let launches = launches(rig, &pools)?;
        let exits = rig::race(&mut pools.each_mut(), rig.sizes.samples)?;
        for (work, times) in [("launch", launches), ("exit", exits)] {
            for (live, times) in live.into_iter().zip(times) {
                results.time(key(work, kind.name, live), times);
            }
        }
    }
    Ok(())
}

/// Where the results have the time of `work`, which is `exit` or `launch`.
pub fn key(work: &str, vigil: &str, live: usize) -> String {
    format!("{work} in a crowd/{vigil}, {} live", count(live))
}

fn launches(rig: &Rig, pools: &[Pool]) -> Result<Vec<Samples>> {
    let ways = pools.iter().map(|pool| launch::through_vigil(&Vigil::at(&pool.site)));
    launch::in_turns(rig, ways.collect::<Result<_>>()?)
}
