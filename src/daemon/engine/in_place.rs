//! What `vigil exec` reports about the command that it forked itself.

use std::os::fd::OwnedFd;

use super::Engine;
use super::entry::Role;
use crate::api::{Code, ProcessReport, Result};
use crate::daemon::caller::Caller;
use crate::lifecycle::{Observation, RunId};
use crate::linux::cgroup::{group, mount};
use crate::linux::pidfd::Pidfd;
use crate::linux::{clock, process};
use crate::store::Origin;

/// The pidfd that came with a report, and its process's pid. It must be a child of the caller.
fn child_of(caller: Caller, fd: Option<OwnedFd>) -> Result<(u32, Pidfd)> {
    let invalid = || Code::Invalid.error("this report needs the pidfd of a child of the caller, sent with the request");
    let pidfd = Pidfd::from(fd.ok_or_else(invalid)?);
    let pid = pidfd.pid().ok().flatten().ok_or_else(invalid)?;
    let stat = process::stat_of(&pidfd, pid).ok().flatten();
    stat.filter(|stat| stat.ppid as u32 == caller.pid).map(|_| (pid, pidfd)).ok_or_else(invalid)
}

impl Engine {
    /// A report that is repeated, as after a broken connection, changes nothing.
    pub fn report_process(
        &mut self,
        id: RunId,
        caller: Caller,
        report: ProcessReport,
        fd: Option<OwnedFd>,
    ) -> Result<()> {
        let record = self.record(id)?;
        if record.origin != Origin::InPlace || record.client.is_some_and(|client| client.pid != caller.pid) {
            return Err(
                Code::Forbidden.error(format!("only the `vigil exec` that started {} can report on it", record.name))
            );
        }
        let unborn = record.life.is_unborn();
        match report {
            ProcessReport::Forked => self.move_in(id, child_of(caller, fd)?.0)?,
            ProcessReport::Executed if unborn => {
                let (pid, pidfd) = child_of(caller, fd)?;
                self.watch_process(id, Role::Main, pidfd);
                self.executed(id, pid, None);
                self.hand_over(id);
                self.check_main(id);
            }
            ProcessReport::Executed => {}
            ProcessReport::Failed { failure } => self.observe(id, Observation::LaunchFailed(failure)),
            ProcessReport::Exited { exit } => {
                let main = self.entry(id).and_then(|entry| entry.pidfd(Role::Main));
                if main.is_some_and(|main| !main.has_ended().unwrap_or(true)) {
                    return Err(Code::Invalid.error("the process that is reported as exited is alive"));
                }
                self.main_ended(id, Some(exit), clock::now());
            }
        }
        self.settle()
    }

    fn move_in(&mut self, id: RunId, pid: u32) -> Result<()> {
        let waiting =
            self.entry(id).filter(|entry| entry.record.life.is_unborn() && entry.record.life.kill_at().is_none());
        let group = waiting
            .and_then(|entry| entry.group())
            .ok_or_else(|| Code::NotRunning.error(format!("run {id} no longer waits for its process")))?;
        if mount::membership(pid).is_ok_and(|path| group::runs_in(&path).next() == Some(id)) {
            return Ok(());
        }
        group.admit(pid).map_err(|error| {
            Code::LaunchFailed.error(format!("cannot move process {pid} into {}: {error}", group.dir().display()))
        })
    }
}
