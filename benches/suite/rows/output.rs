//! How fast an agent's output reaches its log.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::common::json;
use crate::results::Results;
use crate::rig::{self, Rig, Site};
use crate::supervisors::vigil::{self, Vigil};

const LINE: usize = 128;

pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let (site, bytes) = (rig.site("output")?, rig.sizes.output_mib << 20);
    let vigil = Vigil::start(&site, "power")?;
    write_source(&site, bytes)?;
    let mut ways = [("cat", None), ("vigil", Some(vigil))];
    let times = rig::interleave(&mut ways, rig.sizes.rounds * 3, |(_, vigil)| {
        rig::settle();
        vigil.as_ref().map_or_else(|| through_cat(&site), |vigil| through_keeper(vigil, &site, bytes))
    })?;
    ways.iter().zip(times).for_each(|((name, _), times)| results.time(format!("output/{name}"), times));
    Ok(())
}

/// Makes the file that is printed.
pub fn write_source(site: &Site, bytes: usize) -> Result<()> {
    fs::write(site.dir.join("source"), format!("{:x<1$}\n", "", LINE - 1).repeat(bytes / LINE))?;
    // Or its write-back would compete with the first samples.
    fs::File::open(site.dir.join("source"))?.sync_all()?;
    Ok(())
}

fn through_cat(site: &Site) -> Result<Duration> {
    let start = Instant::now();
    rig::output(site.command("sh").args(["-c", "cat source | cat >copy"]))?;
    let time = start.elapsed();
    fs::remove_file(site.dir.join("copy"))?;
    Ok(time)
}

/// From the launch until the last line has been read back. The log's cap is out of reach, so all of it is stored.
pub fn through_keeper(vigil: &Vigil, site: &Site, bytes: usize) -> Result<Duration> {
    let mut connection = vigil.connect()?;
    let start = Instant::now();
    let run = connection.launch(&json!({"command": ["cat", "source"], "cwd": site.dir, "log_max": "4G"}))?;
    connection.wait(&run)?;
    let path = format!("/v1/runs/{}", vigil::id(&run)?);
    let last = vigil.request("GET", &format!("{path}/output?offset={}", bytes - LINE)).send();
    let time = start.elapsed();
    ensure!(last.body.len() == LINE && vigil.get(&path)["dropped_bytes"] == 0, "the log is incomplete");
    vigil.request("DELETE", &path).send().expect(200);
    Ok(time)
}
