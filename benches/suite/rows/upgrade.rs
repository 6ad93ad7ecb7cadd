//! The longest pauses that an upgrade causes.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::common::{self, json};
use crate::results::Results;
use crate::rig::{self, Feed, Pool, Rig, Samples};
use crate::supervisors::POWER;
use crate::supervisors::vigil::Vigil;

const TICK: Duration = Duration::from_millis(1);

/// One client follows an agent's ticks with `vigil logs -f`, and another asks for the status every tick.
pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let mut pool = Pool::new(rig, &POWER, rig.sizes.many())?;
    pool.fill()?;
    let site = &pool.site;
    let vigil = Vigil::at(site);
    vigil.connect()?.launch(&json!({"name": "ticker", "command": [env::current_exe()?, "--inside", "ticker"]}))?;
    let (mut output, mut api) = (Samples::new(), Samples::new());
    for round in 0..rig.sizes.rounds {
        let next = site.dir.join(format!("vigil-{round}"));
        fs::copy(common::binary(), &next)?;
        fs::File::open(&next)?.sync_all()?;
        let mut logs =
            Vigil::command(site).args(["logs", "-f", "--tail", "1", "ticker"]).stdout(Stdio::piped()).spawn()?;
        let mut ticks = Feed::new(logs.stdout.take().context("no pipe")?);
        ticks.line()?;
        let over = AtomicBool::new(false);
        let (upgraded, pauses) = thread::scope(|scope| {
            let output = scope.spawn(|| longest_pause(&over, || ticks.line().map(drop)));
            let api = scope.spawn(|| longest_pause(&over, || ask(&vigil)));
            let upgraded = rig::output(Vigil::command_of(&next, site).args(["daemon", "upgrade"]));
            over.store(true, Ordering::Relaxed);
            (upgraded, [output, api].map(|watcher| watcher.join().expect("a watcher")))
        });
        logs.kill()?;
        logs.wait()?;
        upgraded?;
        let status = vigil.get("/v1/daemon");
        for role in ["daemon_pid", "keeper_pid"] {
            ensure!(fs::read_link(format!("/proc/{}/exe", status[role]))? == next, "{role} runs the old binary");
        }
        let [in_output, in_api] = pauses;
        output.push(in_output?);
        api.push(in_api?);
    }
    results.time("upgrade/output", output);
    results.time("upgrade/api", api);
    Ok(())
}

fn ask(vigil: &Vigil) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < common::patience() {
        thread::sleep(TICK);
        if vigil.request("GET", "/v1/daemon").try_send().is_ok_and(|answer| answer.status == 200) {
            return Ok(());
        }
    }
    anyhow::bail!("no daemon answered after the upgrade")
}

/// The longest time that `next` took, up to a call that began after the upgrade was over.
fn longest_pause(over: &AtomicBool, mut next: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    loop {
        let (last, start) = (over.load(Ordering::Relaxed), Instant::now());
        next()?;
        longest = longest.max(start.elapsed());
        if last {
            return Ok(longest);
        }
    }
}
