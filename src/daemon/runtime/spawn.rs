//! Carrying out a recorded launch, and finding out what became of one that was interrupted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use super::Runtime;
use crate::api::{Code, Descriptor, LaunchFailure, Leftovers, ProcessReport, Result};
use crate::crash::crash_point;
use crate::daemon::auth::Caller;
use crate::daemon::cgroups::{self, Evidence, launch_failure};
use crate::daemon::link::Custody;
use crate::daemon::{refusal, stdio};
use crate::lifecycle::{Identity, Observation, RunId};
use crate::linux::cgroup::group::{Events, Group};
use crate::linux::pidfd::Pidfd;
use crate::linux::{clock, process};
use crate::protocol::keeper::{Descriptors, Program, Request, WITH_ATTRIBUTES};
use crate::rules::owners::Role;
use crate::rules::{Declared, Origin, environment};

const UMASK: u32 = 0o022;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a launch's `env` is laid over.
static BASE_ENV: LazyLock<BTreeMap<OsString, OsString>> = LazyLock::new(|| {
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten();
    let path = std::env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or(PATH.into());
    let home = std::env::home_dir().map(OsString::from);
    let known = [("PATH", Some(path)), ("HOME", home), ("USER", user.map(|user| user.name.into()))];
    known.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
});

/// The pid of the process whose pidfd came with a report. It must be a child of `client`.
fn child_of(client: Identity, fd: Option<OwnedFd>) -> Result<(u32, Pidfd)> {
    let invalid = || Code::Invalid.error("this report needs the pidfd of a child of the caller, sent with the request");
    let unreadable = |error: io::Error| match error.raw_os_error() {
        Some(_) => Code::AtCapacity.error(format!("cannot read the reported process: {error}")),
        None => invalid(),
    };
    let pidfd = Pidfd::from(fd.ok_or_else(invalid)?);
    let pid = pidfd.pid().map_err(unreadable)?.ok_or_else(invalid)?;
    let stat = process::stat_of(&pidfd, pid).map_err(unreadable)?;
    stat.filter(|stat| stat.ppid as u32 == client.pid).map(|_| (pid, pidfd)).ok_or_else(invalid)
}

impl Runtime {
    /// Makes the run's cgroup and streams, and has the keeper start it. `given` is a foreground client's descriptors.
    pub(super) fn spawn(&mut self, id: RunId, declared: &Declared, given: Descriptors) {
        let spawned = self.make_cgroup(id).and_then(|group| {
            crash_point!("daemon.launch.cgroup-made");
            if declared.launch.in_place { Ok(()) } else { self.send_launch(id, declared, &group, given) }
        });
        if let Err(failure) = spawned {
            self.observe(id, Observation::LaunchFailed(failure));
        }
    }

    fn make_cgroup(&mut self, id: RunId) -> Result<Group, LaunchFailure> {
        let Some((record, group)) = self.runs.tree.get(id).zip(self.runs.group(id)) else {
            return Err(interrupted("its cgroup is gone"));
        };
        self.cgroups.make(&group, record)?;
        self.watch_cgroup(id, &group)
            .map_err(launch_failure("cgroup", "watch it (is fs.inotify.max_user_watches reached?)".into()))?;
        Ok(group)
    }

    /// The last daemon may have died before the cgroup that `vigil exec` waits for was whole.
    pub(super) fn finish_cgroup(&mut self, id: RunId) {
        let events = self.runs.group(id).map(|group| Events::read(group.dir())).transpose();
        let Some(events) = self.or_retry(id, "read its cgroup", events) else {
            return;
        };
        self.link.holdings.forget(id);
        if self.watch.pidfd(id, Role::Client).is_some()
            && events.is_some_and(|events| !events.populated)
            && let Err(failure) = self.make_cgroup(id)
        {
            self.observe(id, Observation::LaunchFailed(failure));
        }
    }

    fn send_launch(
        &mut self,
        id: RunId,
        Declared { launch, attributes, .. }: &Declared,
        group: &Group,
        given: Descriptors,
    ) -> Result<(), LaunchFailure> {
        let Some(record) = self.runs.tree.get(id) else {
            return Ok(());
        };
        let spare_readers = (record.origin, record.streams.terminal) == (Origin::Detached, None)
            && self.link.welcome().is_none_or(|keeper| keeper.protocol >= WITH_ATTRIBUTES);
        let all = match (record.origin, record.streams.terminal) {
            (_, Some(size)) => stdio::terminal(size),
            (Origin::Foreground, None) => Ok(given),
            (_, None) => stdio::pipes(&self.home, id, launch.interactive, spare_readers),
        };
        let all = all.map_err(launch_failure("stdio", "make its streams".into()))?;
        let program = Box::new(Program {
            command: record.command.clone(),
            env: environment::of(launch, &BASE_ENV),
            cwd: record.cwd.clone().unwrap_or_default(),
            umask: launch.umask.unwrap_or(UMASK),
            open_files: launch.open_files,
            isolate_signals: record.isolated,
            ignore_hangup: launch.leftovers == Leftovers::Keep && all.contains_key(&Descriptor::Controlling),
            spare_readers,
            attributes: attributes.clone(),
            cgroup: group.main().into(),
        });
        let (descriptors, fds) = self.link.holdings.share(id, all).into_iter().unzip();
        self.link.holdings.set(id, Custody::Watching);
        let request = Request::Launch { run: id, program, streams: record.streams.clone(), descriptors };
        self.link.send(request, Vec::new(), fds);
        self.link.flush(&mut self.watch);
        crash_point!("daemon.launch.sent");
        Ok(())
    }

    /// Decides a launch on which nobody is left to report, or whose keeper is hung.
    pub(super) fn settle_launch(&mut self, id: RunId) {
        let Some((origin, group)) = self.runs.tree.get(id).map(|record| record.origin).zip(self.runs.group(id)) else {
            return;
        };
        let settled = cgroups::settle_launch(&group, origin).and_then(|evidence| match evidence {
            Evidence::Executed(main) => {
                self.runs.tree.edit(id, |record| record.main = main);
                self.born_elsewhere(id);
                Ok(())
            }
            Evidence::Failed(errno) => {
                let failure = launch_failure("exec", "execute the command".into())(io::Error::from_raw_os_error(errno));
                self.fail_launch(id, failure);
                Ok(())
            }
            Evidence::NeverExecuted => self.launch_again(id),
        });
        self.or_retry(id, "find out whether it was launched", settled);
    }

    /// The run has a main process that the keeper did not report.
    fn born_elsewhere(&mut self, id: RunId) {
        if self.link.holdings.custody(id).is_none() {
            self.link.holdings.set(id, Custody::Unsettled);
        }
        self.observe(id, Observation::Executed);
        self.find_main(id);
        self.settle_custody(id);
        self.check_main(id);
    }

    /// Nothing was executed, so doing it now makes no duplicate. A foreground client's descriptors cannot be had again.
    fn launch_again(&mut self, id: RunId) -> io::Result<()> {
        if let Err(trouble) = self.link.check() {
            self.fail_launch(id, interrupted(&trouble.message));
            return Ok(());
        }
        let wanted =
            self.runs.tree.get(id).filter(|run| run.origin == Origin::Detached && run.life.kill_at().is_none());
        let declared = wanted.map(|record| self.commits.store.declared(&record.name)).transpose();
        let Some(declared) = declared.map_err(io::Error::other)?.flatten() else {
            self.fail_launch(id, interrupted("the launch was cut short before the command was executed"));
            return Ok(());
        };
        stdio::remove_fifos(&self.home, id)?;
        self.link.holdings.forget(id);
        self.spawn(id, &declared, Descriptors::new());
        Ok(())
    }

    fn fail_launch(&mut self, id: RunId, failure: LaunchFailure) {
        if self.link.holdings.custody(id) == Some(Custody::Unsettled) {
            self.link.holdings.forget(id);
        }
        self.observe(id, Observation::LaunchFailed(failure));
    }

    /// Takes what `vigil exec` says of the command that it forked. A report that is repeated changes nothing.
    pub fn report_process(
        &mut self,
        id: RunId,
        caller: &Caller,
        report: ProcessReport,
        fd: Option<OwnedFd>,
    ) -> Result<()> {
        let record = self.record(id)?;
        let client = caller.check_client_of(&record)?;
        let (unborn, wanted) = (record.life.is_unborn(), record.life.kill_at().is_none());
        match report {
            ProcessReport::Forked => {
                let (pid, _pinned) = child_of(client, fd)?;
                let gone = || Code::NotRunning.error(format!("run {id} no longer waits for its process"));
                let group = self.runs.group(id).filter(|_| unborn && wanted).ok_or_else(gone)?;
                group.holds(pid).and_then(|inside| if inside { Ok(()) } else { group.admit(pid) }).map_err(
                    |error| {
                        Code::LaunchFailed
                            .error(format!("cannot move process {pid} into {}: {error}", group.dir().display()))
                    },
                )?;
            }
            ProcessReport::Executed if unborn => {
                let (pid, pidfd) = child_of(client, fd)?;
                let watched = self.watch.process(id, Role::Main, pidfd);
                self.or_retry(id, "watch its process", watched);
                self.executed(id, pid, None);
                self.born_elsewhere(id);
            }
            ProcessReport::Executed => {}
            ProcessReport::Failed { failure } => self.fail_launch(id, failure),
            ProcessReport::Exited { exit } => {
                let ended = self.watch.pidfd(id, Role::Main).map_or(Ok(true), |main| main.has_ended());
                if !ended.map_err(|error| refusal("look at the reported process", &error))? {
                    return Err(Code::Invalid.error("the process that is reported as exited is alive"));
                }
                self.main_ended(id, Some(exit), clock::now());
            }
        }
        self.commit_soonest()
    }
}

fn interrupted(why: &str) -> LaunchFailure {
    LaunchFailure { step: "interrupted".into(), errno: None, message: format!("interrupted: {why}") }
}
