//! Processes that vigil did not launch.

use std::path::Path;

use super::Runtime;
use super::launch::find_living;
use crate::api::{Code, Launch, Process, Result, Track};
use crate::daemon::auth;
use crate::lifecycle::{Observation, RunId};
use crate::linux::cgroup::{group, root};
use crate::linux::{clock, process};
use crate::rules::owners::Role;
use crate::rules::{Origin, Record, admission, validate};

impl Runtime {
    /// Records a process that vigil did not launch. Gives its run, and whether that is new.
    pub fn track(&mut self, track: &Track) -> Result<(RunId, bool)> {
        validate::identity(track.name.as_deref(), &track.labels)?;
        let (main, pidfd) = find_living(track.pid, "the process to track")?;
        self.check_ordinary(main.pid)?;
        let is_same = |record: &&Record| {
            record.origin == Origin::Tracked
                && record.main == Some(main)
                && track.name.as_ref().is_none_or(|name| *name == record.name)
        };
        if let Some(record) = self.runs.tree.live_records().find(is_same) {
            return Ok((record.id, false));
        }
        if let Some(holder) = self.in_the_way(self.holder_of(track.name.as_deref())?)? {
            return Err(Code::AgentBusy
                .error(format!("what is left of run {holder} is being ended; wait for it, then track again")));
        }
        let command = process::describe(main.pid).map(|process| Process::from(process).command).unwrap_or_default();
        let program = command.first().map_or(Path::new(""), AsRef::as_ref);
        let blank = self.blank_record(&Launch { name: track.name.clone(), ..Launch::default() }, program, 0)?;
        let cwd = std::fs::read_link(format!("/proc/{}/cwd", main.pid)).ok().map(Into::into);
        let mut record = Record { command, cwd, labels: track.labels.clone(), main: Some(main), ..blank };
        // It was never `starting`, so its first event says `running`.
        record.life.step(Observation::Executed, clock::now());
        let lease = self.make_room(&record.labels, admission::descriptors(&record, false))?;
        let id = self.insert(record, None, None, lease)?;
        let watched = self.watch.process(id, Role::Main, pidfd);
        self.or_retry(id, "watch its process", watched);
        self.check_main(id);
        self.commit().map(|()| (id, true))
    }

    /// Refuses a process whose end would take the host or vigil with it.
    pub(super) fn check_ordinary(&self, pid: u32) -> Result<()> {
        let unreadable = auth::unreadable("the process");
        let stubs = group::pids_below(&self.cgroups.root.join(root::STUB)).map_err(&unreadable)?;
        if [Some(std::process::id()), self.link.welcome().map(|keeper| keeper.pid)].contains(&Some(pid))
            || stubs.contains(&pid)
        {
            return Err(Code::Invalid.error(format!("process {pid} is vigil's own, and cannot be tracked")));
        }
        if pid == 1 || process::is_kernel_thread(pid).map_err(unreadable)? {
            return Err(Code::Forbidden
                .error(format!("process {pid} is init or the kernel's, which vigil neither tracks nor signals")));
        }
        Ok(())
    }
}
