//! Carrying out a recorded launch, and finding out what became of one that was interrupted.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use super::entry::{Custody, Role};
use super::{Engine, adopt, descriptors};
use crate::api::{Descriptor, Launch, LaunchFailure, Leftovers, Text};
use crate::crash::crash_point;
use crate::lifecycle::{Observation, RunId};
use crate::linux::cgroup::group::{Events, Group};
use crate::linux::cgroup::label::{self, Birth};
use crate::linux::process::Identity;
use crate::protocol::keeper::{Descriptors, Program, Request};
use crate::store::Origin;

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

fn environment(launch: &Launch) -> Vec<Text> {
    let mut env: BTreeMap<&OsStr, &OsStr> = BTreeMap::new();
    env.extend(BASE_ENV.iter().filter(|_| !launch.clear_env).map(|(name, value)| (&**name, &**value)));
    env.extend(launch.env_entries.iter().filter_map(|entry| {
        let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        parts.next().zip(parts.next())
    }));
    env.extend(launch.env.iter().map(|(name, value)| (OsStr::new(name), &*value.0)));
    if launch.tty {
        env.entry(OsStr::new("TERM")).or_insert(OsStr::new("xterm-256color"));
    }
    for name in &launch.unset_env {
        env.remove(&*name.0);
    }
    env.into_iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=').into()).collect()
}

fn failure(step: &str, what: String) -> impl FnOnce(io::Error) -> LaunchFailure {
    move |error| LaunchFailure {
        step: step.to_owned(),
        errno: error.raw_os_error(),
        message: format!("{step}: cannot {what}: {error}"),
    }
}

impl Engine {
    /// Makes the run's cgroup and streams, and has the keeper start it. `given` is a foreground client's descriptors.
    pub(super) fn spawn(&mut self, id: RunId, launch: &Launch, given: Descriptors) {
        let spawned = self.make_cgroup(id).and_then(|group| {
            crash_point!("daemon.launch.cgroup-made");
            if launch.in_place { Ok(()) } else { self.send_launch(id, launch, &group, given) }
        });
        if let Err(failure) = spawned {
            self.observe(id, Observation::LaunchFailed(failure));
        }
    }

    /// The last daemon may have died before the cgroup that `vigil exec` waits for was whole.
    pub(super) fn finish_cgroup(&mut self, id: RunId) {
        let unused = |group: Group| Events::read(group.dir()).is_ok_and(|events| !events.populated);
        if self.runs[&id].group().is_some_and(unused)
            && let Err(failure) = self.make_cgroup(id)
        {
            self.observe(id, Observation::LaunchFailed(failure));
        }
    }

    fn make_cgroup(&mut self, id: RunId) -> Result<Group, LaunchFailure> {
        let record = &self.runs[&id].record;
        let group = Group::at(record.cgroup.clone().unwrap_or_default().0);
        let dir = group.dir();
        let made = group.create().and_then(|()| label::write(dir, label::RUN, &adopt::label_of(record)));
        made.and_then(|()| self.controllers.pass_down(dir))
            .map_err(failure("cgroup", format!("make {}", dir.display())))?;
        crate::resources::limit(self.controllers, dir, &record.limits)
            .map_err(failure("limits", format!("limit {}", dir.display())))?;
        self.watch_cgroup(id, &group)
            .map_err(failure("cgroup", "watch it (is fs.inotify.max_user_watches reached?)".into()))?;
        Ok(group)
    }

    fn send_launch(
        &mut self,
        id: RunId,
        launch: &Launch,
        group: &Group,
        given: Descriptors,
    ) -> Result<(), LaunchFailure> {
        let Some(entry) = self.runs.get_mut(&id) else {
            return Ok(());
        };
        let record = &entry.record;
        let all = match (record.origin, record.streams.terminal) {
            (_, Some(size)) => descriptors::terminal(size),
            (Origin::Foreground, None) => Ok(given),
            (_, None) => descriptors::pipes(&self.home, id, launch.interactive),
        };
        let all = all.map_err(failure("stdio", "make its streams".into()))?;
        let program = Program {
            command: launch.command.clone(),
            env: environment(launch),
            cwd: record.cwd.clone().unwrap_or_default(),
            umask: launch.umask.unwrap_or(UMASK),
            open_files: launch.open_files,
            isolate_signals: record.isolated,
            ignore_hangup: launch.leftovers == Leftovers::Keep && all.contains_key(&Descriptor::Controlling),
            cgroup: group.main().into(),
        };
        let (descriptors, fds): (_, Vec<_>) = all.iter().map(|(role, fd)| (*role, fd.as_fd())).unzip();
        self.link.send(&Request::Launch { run: id, program, streams: record.streams.clone(), descriptors }, &[], &fds);
        crash_point!("daemon.launch.sent");
        entry.descriptors = descriptors::ours(all);
        entry.custody = Custody::Watching;
        Ok(())
    }

    /// Settles a launch of which nobody is left to report: its cgroup tells whether it happened.
    pub(super) fn resume_launch(&mut self, id: RunId) {
        let Some((origin, group)) = self.entry(id).and_then(|entry| Some((entry.record.origin, entry.group()?))) else {
            return;
        };
        // Processes first: a child that is not listed yet, or any more, has written its birth by the time that is read.
        let first = group.own_pids().unwrap_or_default().into_iter().min();
        // In `vigil exec`'s sandbox a child may have no way to write its birth, and another number for itself.
        let birth = Birth::read(&group.main()).ok().flatten().filter(|_| origin != Origin::InPlace);
        if let Some(birth) = birth.filter(|birth| birth.errno != 0) {
            let failure = failure("exec", "execute the command".into())(io::Error::from_raw_os_error(birth.errno));
            return self.observe(id, Observation::LaunchFailed(failure));
        }
        let found = || Identity::find(first?).ok()?.map(|(main, _)| main);
        let main = birth.map(|birth| Identity::alive_at(birth.pid, birth.at)).or_else(found);
        let used = || self.controllers.usage(group.dir()).cpu_usec.is_some_and(|used| used > 0);
        if main.is_none() && !used() && Events::read(group.dir()).is_ok_and(|events| !events.populated) {
            return self.launch_again(id, &group);
        }
        if let Some(entry) = self.entry_mut(id) {
            entry.record.main = main;
        }
        self.observe(id, Observation::Executed);
        self.find_main(id);
        self.reopen_and_hand_over(id);
    }

    /// Nothing was executed, so doing it now makes no duplicate. A client's descriptors cannot be had again.
    fn launch_again(&mut self, id: RunId, group: &Group) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        entry.descriptors.clear();
        descriptors::remove_fifos(&self.home, id);
        let record = &entry.record;
        let wanted =
            record.origin == Origin::Detached && record.life.kill_at().is_none() && entry.pidfd(Role::Main).is_none();
        let declared = self.store.declared(&record.name).ok().flatten().filter(|_| wanted);
        // With its cgroup gone, a child that a dead keeper forked and that is yet to move in can never run.
        match declared.filter(|_| group.remove().is_ok()) {
            Some(declared) => self.spawn(id, &declared.launch, Descriptors::new()),
            None => {
                let message = "interrupted: the launch was cut short before the command was executed".into();
                self.observe(
                    id,
                    Observation::LaunchFailed(LaunchFailure { step: "interrupted".into(), errno: None, message }),
                );
            }
        }
    }
}
