//! What each supervisor costs while nothing happens.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::results::Results;
use crate::rig::{Pool, Rig};
use crate::supervisors::POWER;

/// Only one vigil runs, since a second would take half of the binary's pages off the first one's PSS.
pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let mut sites = Vec::new();
    for kind in [&POWER].into_iter().chain(rig.peers.iter().copied()) {
        let mut pool = Pool::new(rig, kind, rig.sizes.usual())?;
        pool.fill()?;
        // The client goes, for the same reason.
        sites.push((kind.name.trim_end_matches(" power"), pool.site));
    }
    let idle = Duration::from_secs(rig.sizes.idle_seconds);
    sleep(idle / 2);
    let before: Vec<_> = sites.iter().map(|(_, site)| site.switches()).collect();
    sleep(idle);
    for ((name, site), before) in sites.iter().zip(before) {
        results.figure(format!("wake-ups/{name}"), site.switches().saturating_sub(before) as f64);
    }
    for (name, site) in &sites {
        results.figure(format!("memory/{name}"), site.memory()?);
    }
    Ok(())
}
