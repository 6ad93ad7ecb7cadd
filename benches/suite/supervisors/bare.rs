//! The kernel's floor: the harness is the jobs' parent and its own client.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{self, Child};

use anyhow::{Context, Result};
use inotify::{Inotify, WatchMask};

use super::{Status, Supervisor};
use crate::common::{Process, cgroup};
use crate::rig::{Feed, Site};

const PAGE: [u8; 4096] = [1; 4096];

enum Way {
    Pidfd,
    /// The file's block exists already, so a sync has no metadata to write.
    Synced(File),
    /// Each slot has a cgroup in the directory.
    Inotify(Inotify, PathBuf),
}

struct Bare {
    way: Way,
    children: HashMap<usize, Child>,
}

fn boxed(way: Way) -> Result<Box<dyn Supervisor>> {
    Ok(Box::new(Bare { way, children: HashMap::new() }))
}

pub fn pidfd(_: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    boxed(Way::Pidfd)
}

pub fn synced(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    let file = File::create(site.dir.join("record"))?;
    file.write_all_at(&PAGE, 0)?;
    file.sync_all()?;
    boxed(Way::Synced(file))
}

pub fn inotify(site: &Site, slots: usize) -> Result<Box<dyn Supervisor>> {
    let inotify = Inotify::init()?;
    for slot in 0..slots {
        let dir = site.cgroup.join(slot.to_string());
        fs::create_dir(&dir)?;
        inotify.watches().add(dir.join("cgroup.events"), WatchMask::MODIFY)?;
    }
    boxed(Way::Inotify(inotify, site.cgroup.clone()))
}

/// Throws away the events that wait.
pub(super) fn drain(inotify: &mut Inotify) {
    while inotify.read_events(&mut [0; 4096]).is_ok() {}
}

impl Supervisor for Bare {
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        for slot in slots {
            let mut job = match &self.way {
                Way::Inotify(_, root) => site.confined_to(&root.join(slot.to_string()), site.job()),
                Way::Pidfd | Way::Synced(_) => site.command(site.job()),
            };
            if let Some(mut ended) = self.children.insert(*slot, job.arg(slot.to_string()).spawn()?) {
                ended.wait()?;
            }
        }
        Ok(())
    }

    fn listen(&mut self, _: usize) -> Result<()> {
        if let Way::Inotify(inotify, _) = &mut self.way {
            drain(inotify);
        }
        Ok(())
    }

    fn told(&mut self, slot: usize, job: &Process) -> Result<()> {
        match &mut self.way {
            Way::Pidfd => job.wait(),
            Way::Synced(file) => {
                job.wait();
                file.write_all_at(&PAGE, 0)?;
                file.sync_data()?;
            }
            Way::Inotify(inotify, root) => loop {
                Feed::wait_for(&*inotify)?;
                inotify.read_events(&mut [0; 4096])?;
                if !cgroup::populated(root.join(slot.to_string())) {
                    break;
                }
            },
        }
        Ok(())
    }

    fn status(&mut self, _: &Site, slot: usize) -> Result<Status> {
        let ended = self.children.get_mut(&slot).context("the slot was never used")?.try_wait()?;
        Ok(ended.map_or(Status::Live, |status| Status::NotLive(status.code().map(i64::from))))
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(process::id()))
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        for child in self.children.values_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
