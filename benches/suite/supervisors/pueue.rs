//! pueue. Its daemon runs a callback when a task ends, which is sooner than `pueue wait`, a polling client.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;

use super::{Status, Supervisor};
use crate::common::{self, Process, Value, json, quoted};
use crate::rig::{self, Feed, Site};

/// How often the daemon looks at its tasks.
const PERIOD_MILLIS: u64 = 300;

struct Pueue {
    server: u32,
    ended: Feed,
}

pub fn pueue(site: &Site) -> Command {
    let mut command = site.command("pueue");
    command.args(["--config", "pueue.yml"]);
    command
}

/// Starts its daemon with `slots`, of which 0 is no limit, and gives that daemon's pid.
pub fn serve(site: &Site, callback: Option<String>, slots: usize) -> Result<u32> {
    let dir = &site.dir;
    let shared = json!({"pueue_directory": dir, "runtime_directory": dir});
    let config = json!({"shared": shared, "daemon": {"callback": callback}});
    fs::write(dir.join("pueue.yml"), config.to_string())?;
    let server = site.serve(site.confined("pueued").args(["--config", "pueue.yml"]))?.pid;
    common::until("pueued", || rig::output(pueue(site).args(["parallel", &slots.to_string()])).is_ok());
    Ok(server)
}

pub fn boot(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    let fifo = site.dir.join("ended");
    let ended = Feed::fifo(&fifo)?;
    let server = serve(site, Some(format!("echo >{}", quoted(&fifo))), 0)?;
    Ok(Box::new(Pueue { server, ended }))
}

impl Supervisor for Pueue {
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        for slot in slots {
            let command = format!("exec {} {slot}", quoted(site.job()));
            rig::output(pueue(site).args(["add", "--immediate", "--label", &slot.to_string(), &command]))?;
        }
        Ok(())
    }

    /// The last sample ended on the daemon's beat, so the next kill is moved to a random place in it.
    fn listen(&mut self, _: usize) -> Result<()> {
        thread::sleep(Duration::from_millis(fastrand::u64(..PERIOD_MILLIS)));
        Ok(())
    }

    fn told(&mut self, _: usize, _: &Process) -> Result<()> {
        self.ended.line().map(drop)
    }

    fn status(&mut self, site: &Site, slot: usize) -> Result<Status> {
        let state: Value = serde_json::from_str(&rig::output(pueue(site).args(["status", "--json"]))?)?;
        let label = json!(slot.to_string());
        let tasks = state["tasks"].as_object().into_iter().flat_map(|tasks| tasks.values());
        let latest = tasks.filter(|task| task["label"] == label).max_by_key(|task| task["id"].as_u64());
        Ok(match latest.map(|task| &task["status"]["Done"]) {
            Some(Value::Null) => Status::Live,
            done => Status::NotLive(done.and_then(|done| done["result"]["Failed"].as_i64())),
        })
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(self.server))
    }
}
