//! pm2. The harness reads its event bus directly, so no Node.js client adds to the time.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Status, Supervisor};
use crate::common::{Process, Value, json};
use crate::rig::{self, Feed, Site};

struct Pm2 {
    home: PathBuf,
    /// Dropped before launches, so that their events never stand in front of an exit's.
    bus: Option<Feed>,
}

pub fn boot(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    let home = site.dir.join(".pm2");
    fs::create_dir_all(&home)?;
    // Without this file, pm2 takes the start for its first ever and asks its maker for the newest version.
    fs::write(home.join("touch"), "")?;
    rig::output(site.confined("pm2").arg("ping").env("PM2_DISABLE_VERSION_CHECK", "true"))?;
    Ok(Box::new(Pm2 { home, bus: None }))
}

/// The last argument of the next message. A message is a byte that counts its arguments, then each with its length.
fn message(bus: &mut Feed) -> Result<Vec<u8>> {
    let mut argument = Vec::new();
    for _ in 0..bus.bytes(1)?[0] & 0xf {
        let length = u32::from_be_bytes(bus.bytes(4)?[..].try_into()?);
        argument = bus.bytes(length as usize)?;
    }
    Ok(argument)
}

impl Supervisor for Pm2 {
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        self.bus = None;
        let app = |slot: &usize| {
            let (name, args) = (format!("job-{slot}"), [slot.to_string()]);
            json!({"name": name, "script": site.job(), "args": args, "interpreter": "none", "autorestart": false})
        };
        fs::write(site.dir.join("apps.json"), json!({"apps": Vec::from_iter(slots.iter().map(app))}).to_string())?;
        rig::output(site.command("pm2").args(["start", "--silent", "apps.json"])).map(drop)
    }

    fn listen(&mut self, _: usize) -> Result<()> {
        if self.bus.is_none() {
            self.bus = Some(Feed::new(UnixStream::connect(self.home.join("pub.sock"))?));
            // The bus does not say when it has accepted a subscriber, and replays nothing.
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        Ok(())
    }

    fn told(&mut self, slot: usize, _: &Process) -> Result<()> {
        loop {
            let argument = message(self.bus.as_mut().context("not subscribed")?)?;
            let event: Value = serde_json::from_slice(argument.strip_prefix(b"j:").unwrap_or(b"null"))?;
            if event["event"] == "exit" && event["process"]["name"] == format!("job-{slot}") {
                return Ok(());
            }
        }
    }

    fn status(&mut self, site: &Site, slot: usize) -> Result<Status> {
        let apps: Vec<Value> = serde_json::from_str(&rig::output(site.command("pm2").args(["jlist", "--silent"]))?)?;
        Ok(match apps.iter().find(|app| app["name"] == format!("job-{slot}")).map(|app| &app["pm2_env"]) {
            Some(app) if app["status"] == "online" => Status::Live,
            app => Status::NotLive(app.and_then(|app| app["exit_code"].as_i64())),
        })
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(fs::read_to_string(self.home.join("pm2.pid"))?.trim().parse()?))
    }
}
