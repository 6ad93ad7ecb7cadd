//! tmux, with a window for each job. The server writes notifications straight into a control client's pipe.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use super::{Status, Supervisor};
use crate::common::Process;
use crate::rig::{self, Feed, Site};

struct Tmux {
    server: u32,
    client: Child,
    notifications: Feed,
    windows: HashMap<usize, String>,
}

const OPTIONS: [&str; 4] = ["-S", "socket", "-f", "/dev/null"];

fn tmux(site: &Site) -> Command {
    let mut command = site.command("tmux");
    command.args(OPTIONS);
    command
}

pub fn boot(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    let session = ["new-session", "-dP", "-F", "#{pid}", "sleep", "1000000"];
    let server = rig::output(site.confined("tmux").args(OPTIONS).args(session))?.parse()?;
    if site.keep_codes {
        rig::output(tmux(site).args(["set-option", "-g", "remain-on-exit", "on"]))?;
    }
    let attach = ["-C", "attach-session", "-f", "no-output"];
    let mut client = tmux(site).args(attach).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut notifications = Feed::new(client.stdout.take().context("no pipe")?);
    while !notifications.line()?.starts_with("%session-changed") {}
    Ok(Box::new(Tmux { server, client, notifications, windows: HashMap::new() }))
}

impl Supervisor for Tmux {
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        for slot in slots {
            let mut new = tmux(site);
            new.args(["new-window", "-dP", "-F", "#{window_id}", "-n", &format!("job-{slot}")]);
            let window = rig::output(new.arg(site.job()).arg(slot.to_string()))?;
            while self.notifications.line()? != format!("%window-add {window}") {}
            self.windows.insert(*slot, window);
        }
        Ok(())
    }

    fn told(&mut self, slot: usize, _: &Process) -> Result<()> {
        let closed = format!("window-close {}", self.windows[&slot]);
        while !self.notifications.line()?.ends_with(&closed) {}
        Ok(())
    }

    fn status(&mut self, site: &Site, slot: usize) -> Result<Status> {
        // tmux can miss a pane's SIGCHLD, and then learns its status at the next one.
        rig::output(tmux(site).args(["run-shell", "true"]))?;
        let format = "#{window_name} #{?pane_dead,#{pane_dead_status},live}";
        let windows = rig::output(tmux(site).args(["list-windows", "-F", format]))?;
        Ok(match windows.lines().find_map(|line| line.strip_prefix(&format!("job-{slot} "))) {
            Some("live") => Status::Live,
            code => Status::NotLive(code.and_then(|code| code.parse().ok())),
        })
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(self.server))
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        let _ = self.client.kill().and_then(|()| self.client.wait());
    }
}
