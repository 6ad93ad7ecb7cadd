//! runit and s6. Both keep one process for each service, which replaces files in `supervise/` at every change.
//!
//! Watching those files is sooner than runit's `finish` script, and than s6's event FIFOs, which are written next.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Result;
use inotify::{Inotify, WatchDescriptor, WatchMask};

use super::{Status, Supervisor, bare};
use crate::common::{self, Process, quoted};
use crate::rig::{self, Feed, Site};

#[derive(Clone, Copy, PartialEq)]
enum Flavour {
    Runit,
    S6,
}

struct Scanner {
    flavour: Flavour,
    services: PathBuf,
    server: u32,
    inotify: Inotify,
    watch: Option<WatchDescriptor>,
}

pub fn runit(site: &Site, slots: usize) -> Result<Box<dyn Supervisor>> {
    boot(site, slots, Flavour::Runit)
}

pub fn s6(site: &Site, slots: usize) -> Result<Box<dyn Supervisor>> {
    boot(site, slots, Flavour::S6)
}

fn boot(site: &Site, slots: usize, flavour: Flavour) -> Result<Box<dyn Supervisor>> {
    let services = site.dir.join("services");
    for slot in 0..slots {
        let dir = services.join(slot.to_string());
        fs::create_dir_all(&dir)?;
        fs::write(dir.join("down"), "")?;
        site.script(&dir.join("run"), &format!("exec {} {slot}", quoted(site.job())))?;
        if site.keep_codes && flavour == Flavour::Runit {
            site.script(&dir.join("finish"), r#"echo "$1" >code"#)?;
        }
    }
    let program = if flavour == Flavour::Runit { "runsvdir" } else { "s6-svscan" };
    let server = site.serve(site.confined(program).arg(&services))?.pid;
    let scanner = Scanner { flavour, services, server, inotify: Inotify::init()?, watch: None };
    (0..slots).for_each(|slot| drop(scanner.control(slot)));
    Ok(Box::new(scanner))
}

impl Scanner {
    fn dir(&self, slot: usize) -> PathBuf {
        self.services.join(slot.to_string())
    }

    /// Opens a service's control FIFO, once its supervisor reads it.
    fn control(&self, slot: usize) -> File {
        let path = self.dir(slot).join("supervise/control");
        common::eventually("a service's supervisor", || {
            File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&path).ok()
        })
    }
}

impl Supervisor for Scanner {
    fn start(&mut self, _: &Site, slots: &[usize]) -> Result<()> {
        // To both, `o` means to run the service once.
        slots.iter().try_for_each(|slot| Ok(self.control(*slot).write_all(b"o")?))
    }

    fn listen(&mut self, slot: usize) -> Result<()> {
        if let Some(watch) = self.watch.take() {
            self.inotify.watches().remove(watch)?;
        }
        bare::drain(&mut self.inotify);
        self.watch = Some(self.inotify.watches().add(self.dir(slot).join("supervise"), WatchMask::MOVED_TO)?);
        Ok(())
    }

    fn told(&mut self, _: usize, job: &Process) -> Result<()> {
        Feed::wait_for(&self.inotify)?;
        anyhow::ensure!(!job.is_alive(), "the status changed before the job ended");
        Ok(())
    }

    fn status(&mut self, site: &Site, slot: usize) -> Result<Status> {
        let dir = self.dir(slot);
        let (live, code) = match self.flavour {
            Flavour::Runit => {
                let state = rig::output(site.command("sv").arg("status").arg(&dir))?;
                (!state.starts_with("down"), fs::read_to_string(dir.join("code")).unwrap_or_default())
            }
            Flavour::S6 => {
                let state = rig::output(site.command("s6-svstat").args(["-o", "up,exitcode"]).arg(&dir))?;
                (state.starts_with("true"), state.trim_start_matches("false").to_owned())
            }
        };
        Ok(if live { Status::Live } else { Status::NotLive(code.trim().parse().ok()) })
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(self.server))
    }
}
