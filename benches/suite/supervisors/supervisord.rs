//! supervisord. Following its log is sooner than an event listener, which is served at the main loop's
//! next turn, up to a second later.

use std::fs::{self, File};
use std::io::Read;

use anyhow::Result;
use inotify::{Inotify, WatchMask};

use super::{Status, Supervisor, bare};
use crate::common::{self, Process};
use crate::rig::{self, Feed, Site};

struct Supervisord {
    server: u32,
    log: File,
    changes: Inotify,
}

fn config(slots: usize) -> String {
    format!(
        "[supervisord]\nnodaemon=true\nsilent=true\nchildlogdir=%(here)s\n\
         [unix_http_server]\nfile=%(here)s/socket\n\
         [supervisorctl]\nserverurl=unix://%(here)s/socket\n\
         [rpcinterface:supervisor]\nsupervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n\
         [program:job]\ncommand='%(here)s/job' %(process_num)d\nprocess_name=%(process_num)d\nnumprocs={slots}\n\
         autostart=false\nautorestart=false\nstartsecs=0\n"
    )
}

fn control(site: &Site, arguments: impl IntoIterator<Item = String>) -> Result<String> {
    rig::output(site.command("supervisorctl").args(["-c", "supervisord.conf"]).args(arguments))
}

pub fn boot(site: &Site, slots: usize) -> Result<Box<dyn Supervisor>> {
    fs::write(site.dir.join("supervisord.conf"), config(slots))?;
    let server = site.serve(site.confined("supervisord").args(["-c", "supervisord.conf"]))?.pid;
    common::until("supervisord", || control(site, ["pid".into()]).is_ok());
    let (log, changes) = (site.dir.join("supervisord.log"), Inotify::init()?);
    changes.watches().add(&log, WatchMask::MODIFY)?;
    Ok(Box::new(Supervisord { server, log: File::open(log)?, changes }))
}

impl Supervisor for Supervisord {
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        control(site, ["start".into()].into_iter().chain(slots.iter().map(|slot| format!("job:{slot}")))).map(drop)
    }

    fn listen(&mut self, _: usize) -> Result<()> {
        bare::drain(&mut self.changes);
        Ok(self.log.read_to_end(&mut Vec::new()).map(drop)?)
    }

    fn told(&mut self, slot: usize, _: &Process) -> Result<()> {
        let (wanted, mut news) = (format!(" exited: {slot} ("), String::new());
        while !news.contains(&wanted) {
            Feed::wait_for(&self.changes)?;
            bare::drain(&mut self.changes);
            self.log.read_to_string(&mut news)?;
        }
        Ok(())
    }

    /// `supervisorctl` does not show an exit code, so this asks the XML-RPC interface behind it.
    fn status(&mut self, site: &Site, slot: usize) -> Result<Status> {
        let call = format!(
            "<methodCall><methodName>supervisor.getProcessInfo</methodName>\
             <params><param><value><string>job:{slot}</string></value></param></params></methodCall>"
        );
        let answer = common::Request::new(site.dir.join("socket"), "POST", "/RPC2").body(call).send().text();
        let code = || answer.split_once("exitstatus")?.1.split_once("<int>")?.1.split_once('<')?.0.parse().ok();
        Ok(match ["RUNNING", "STARTING"].iter().any(|state| answer.contains(state)) {
            true => Status::Live,
            false => Status::NotLive(code().filter(|_| answer.contains("EXITED"))),
        })
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(self.server))
    }
}
