//! Admitting and recording a run: one that is asked for, or one that a restart policy calls for.

mod inheritance;

use std::collections::BTreeMap;
use std::path::Path;

use super::{Runtime, Upkeep};
use crate::api::{Code, Error, Launch, Result};
use crate::crash::crash_point;
use crate::daemon::auth::{self, Caller};
use crate::daemon::budget::Lease;
use crate::daemon::commit::Change;
use crate::daemon::refusal;
use crate::disk::Disk;
use crate::lifecycle::{Identity, Life, RunId};
use crate::linux::pidfd::Pidfd;
use crate::linux::{clock, isolate};
use crate::protocol::keeper::Descriptors;
use crate::random;
use crate::rules::access::{Request, Scope};
use crate::rules::inheritance::Differences;
use crate::rules::owners::Role;
use crate::rules::replay::{self, Replay};
use crate::rules::tasks::Membership;
use crate::rules::{Declared, Origin, Record, admission, restart, validate};

pub struct LaunchRequest {
    pub declared: Declared,
    /// None for an agent of a manifest, whose caller has been authorized and is not to become its parent.
    pub caller: Option<Caller>,
    /// How the sandbox of whoever asked differs from the keeper's.
    pub sandbox: Differences,
    /// The `Idempotency-Key`.
    pub key: Option<String>,
    /// What a foreground client sent.
    pub descriptors: Descriptors,
}

/// What became of a [`LaunchRequest`].
pub enum Admitted {
    Recorded(RunId),
    /// An earlier request with its key made this run.
    Replayed(RunId, Replay),
    /// This run has the name. Its main process is dead, so ask again when the rest has ended.
    AfterRun(RunId),
    /// Ask again when the keeper has been replaced.
    AfterKeeper,
    /// It was refused for want of descriptors. This run has ended, so ask again when the keeper has let go of it.
    AfterRelease(RunId, Error),
}

/// Why a run is launched.
pub(super) enum Occasion {
    Request,
    /// After this many restarts in a row.
    Restart(u32),
    Task(Membership),
}

/// The processes that a run depends on.
type Dependants = [(Role, Option<(Identity, Pidfd)>); 2];

pub(super) fn find_living(pid: u32, what: &str) -> Result<(Identity, Pidfd)> {
    if pid == 0 || pid > i32::MAX as u32 {
        return Err(Code::Invalid.error(format!("{what} has no pid in the daemon's namespace: {pid} is not one")));
    }
    let found = Identity::find(pid).and_then(|found| match found {
        Some((_, pidfd)) if pidfd.has_ended()? => Ok(None),
        found => Ok(found),
    });
    found
        .map_err(auth::unreadable(&format!("{what}, process {pid}")))?
        .ok_or_else(|| Code::NotFound.error(format!("{what}, process {pid}, does not exist or has ended")))
}

impl Runtime {
    /// Says why `launch` could never start on this host.
    pub fn check_launch(&self, launch: &Launch) -> Result<()> {
        validate::launch(launch)?;
        if launch.isolate_signals && !isolate::supported().map_err(|error| refusal("ask for Landlock", &error))? {
            return Err(Code::Unsupported
                .error("isolating signals needs Landlock's signal scope: Linux 6.12 or later, with Landlock enabled"));
        }
        self.cgroups.check(&admission::limits(launch, Some(&self.config.defaults)))
    }

    pub fn launch(&mut self, request: &mut LaunchRequest) -> Result<Admitted> {
        if let Some(id) = request.key.as_deref().map(|key| self.commits.store.run_with_key(key)).transpose()?.flatten()
        {
            return Ok(Admitted::Replayed(id, replay::compare(&*self.record(id)?, &request.declared.launch)));
        }
        let (launch, caller) = (&request.declared.launch, request.caller.as_ref());
        self.check_launch(launch)?;
        let enclosing = caller.map(|caller| caller.run(self)).transpose()?.flatten();
        let parent = match (&launch.parent, caller) {
            (Some(parent), Some(caller)) => Some(self.resolve(parent, caller)?),
            _ => enclosing.filter(|_| !launch.no_parent),
        };
        let (scope, holder) = (Scope::of(&self.runs.tree, enclosing), self.holder_of(launch.name.as_deref())?);
        auth::allow(self, &scope, parent, |parent| Request::LaunchBelow(parent))?;
        holder.map(|holder| auth::allow(self, &scope, Some(holder), |holder| Request::TakeName(holder))).transpose()?;
        if parent.is_none() && launch.in_place {
            return Err(Code::Invalid.error("`vigil exec` only works inside a run; use `vigil run` here"));
        }
        if let Some(holder) = self.in_the_way(holder)? {
            return Ok(Admitted::AfterRun(holder));
        }
        // `vigil exec` launches by itself.
        if !launch.in_place && !self.link.is_usable()? {
            return Ok(Admitted::AfterKeeper);
        }
        let client = caller.filter(|_| launch.foreground.is_some() || launch.in_place || launch.wrap).map(Caller::open);
        let owner = launch.owner.map(|pid| find_living(pid, "the owner"));
        let dependants = [(Role::Owner, owner.transpose()?), (Role::Client, client.transpose()?)];
        let admitted = self.admit(
            &request.declared,
            &request.sandbox,
            parent,
            dependants,
            Occasion::Request,
            request.key.as_deref(),
        );
        let id = match admitted {
            Ok(id) => id,
            Err(refusal) => return self.wait_or_refuse(refusal),
        };
        self.spawn(id, &request.declared, std::mem::take(&mut request.descriptors));
        Ok(Admitted::Recorded(id))
    }

    fn wait_or_refuse(&self, refusal: Error) -> Result<Admitted> {
        let lacks_descriptors =
            refusal.code == Code::AtCapacity && self.descriptors.lease_for_run(admission::MOST_DESCRIPTORS).is_err();
        match lacks_descriptors.then(|| self.runs.ended().find(|id| self.is_held(*id))).flatten() {
            Some(ended) => Ok(Admitted::AfterRelease(ended, refusal)),
            None => Err(refusal),
        }
    }

    pub(super) fn holder_of(&self, name: Option<&str>) -> Result<Option<RunId>> {
        Ok(name.map(|name| self.latest_run(name)).transpose()?.flatten())
    }

    /// `holder` if it will soon give up its name. One that is really alive makes the name busy.
    pub(super) fn in_the_way(&mut self, holder: Option<RunId>) -> Result<Option<RunId>> {
        let Some(id) = holder else {
            return Ok(None);
        };
        self.commit()?;
        Ok(self.runs.tree.get(id).map_or(Ok(false), admission::must_wait_for)?.then_some(id))
    }

    /// The launch that makes the next run of `id`'s agent.
    pub fn next_launch(&self, id: RunId) -> Result<Declared> {
        let last = self.record(id)?;
        let lives = |owner: Identity| owner.open()?.map_or(Ok(false), |pidfd| pidfd.has_ended().map(|ended| !ended));
        let owner_lives = last.owner.filter(|_| last.boot == self.boot).map_or(Ok(false), lives);
        let (stored, owner_lives) =
            (self.commits.store.declared(&last.name)?, owner_lives.map_err(auth::unreadable("the owner"))?);
        restart::next_launch(&self.runs.tree, &last, stored, owner_lives)
    }

    /// Launches the replacement of `id`, unless that was cancelled meanwhile. An error means that it is to be tried again.
    pub(super) fn replace(&mut self, id: RunId) -> Result<()> {
        let Some((last, streak)) =
            self.runs.tree.get(id).and_then(|last| Some((last, last.life.replacement()?.streak)))
        else {
            return Ok(());
        };
        // Each new keeper has every due replacement tried again.
        if self.closing || self.link.welcome().is_none() {
            return Ok(());
        }
        if let Some(obstacle) = restart::obstacle(&self.runs.tree, last, &self.config.capacity) {
            self.hold_replacement(id, obstacle);
            return Ok(());
        }
        self.commits.error().cloned().map_or_else(|| self.link.check(), Err)?;
        match self.launch_replacement(id, streak) {
            Err(error) if restart::is_hopeless(&error) => {
                tracing::warn!(%error, "its restart is cancelled");
                self.runs.tree.edit(id, |record| record.restart_refused = Some(error.message));
                self.retire(id);
                Ok(())
            }
            result => result,
        }
    }

    /// It is tried again after each change, and announced only when the reason is new.
    fn hold_replacement(&mut self, id: RunId, obstacle: String) {
        self.actions.block_replacement(id);
        self.runs.resources_mut(id).into_iter().for_each(|resources| resources.refusal = None);
        if self.runs.tree.get(id).is_some_and(|last| last.restart_obstacle.as_ref() != Some(&obstacle)) {
            self.runs.tree.edit(id, |last| last.restart_obstacle = Some(obstacle));
            self.runs
                .tree
                .node(id)
                .inspect(|node| self.commits.add(Change::Announce("restart_waiting", node.record.clone())));
        }
    }

    fn launch_replacement(&mut self, id: RunId, streak: u32) -> Result<()> {
        let last = self.record(id)?;
        if self.latest_run(&last.name)? != Some(id) {
            return Err(Code::NotRunning.error("its agent has a newer run"));
        }
        let (parent, had_owner, declared) = (last.parent, last.owner.is_some(), self.next_launch(id)?);
        self.check_launch(&declared.launch)?;
        let owner = declared.launch.owner.map(|pid| find_living(pid, "the owner")).transpose()?;
        if had_owner && owner.is_none() {
            return Err(Code::NotFound.error("its owner has died"));
        }
        let dependants = [(Role::Owner, owner), (Role::Client, None)];
        let new =
            self.admit(&declared, &Differences::default(), parent, dependants, Occasion::Restart(streak), None)?;
        self.metrics.restarts.inc();
        self.spawn(new, &declared, Descriptors::new());
        Ok(())
    }

    /// Commits the intent to launch.
    pub(super) fn admit(
        &mut self,
        declared: &Declared,
        sandbox: &Differences,
        parent: Option<RunId>,
        dependants: Dependants,
        occasion: Occasion,
        key: Option<&str>,
    ) -> Result<RunId> {
        let launch = &declared.launch;
        let (_, warnings) = self.differences(launch, &declared.attributes, sandbox)?;
        let (streak, task) = match occasion {
            Occasion::Request => (0, None),
            Occasion::Restart(streak) => (streak, None),
            Occasion::Task(task) => (0, Some(task)),
        };
        let blank = Record { warnings, task, ..self.blank_record(launch, launch.command[0].as_ref(), streak)? };
        let parent = parent.map(|parent| self.record(parent)).transpose()?;
        parent.iter().try_for_each(|parent| admission::check_parent(&self.runs.tree, parent))?;
        let mut record =
            admission::record(blank, launch, parent.as_deref(), &self.config.defaults, &self.cgroups.agents);
        record.digest = key.map(|_| replay::digest(launch));
        record.cwd.get_or_insert_with(|| std::env::home_dir().unwrap_or("/".into()).into());
        [record.owner, record.client] = dependants.each_ref().map(|(_, process)| process.as_ref().map(|(who, _)| *who));
        if let Some(keep) = &mut record.keep {
            keep.hold(record.client.and_then(super::wrapped::host_of));
        }
        let lease = self.make_room(&record.labels, admission::descriptors(&record, launch.interactive))?;
        let later =
            (record.origin != Origin::InPlace && !record.wrapped).then(|| restart::for_later(declared, &record.name));
        let id = self.insert(record, later.as_ref(), key, lease)?;
        crash_point!("daemon.launch.recorded");
        for (role, (_, pidfd)) in dependants.into_iter().filter_map(|(role, process)| Some((role, process?))) {
            let watched = self.watch.process(id, role, pidfd);
            self.or_retry(id, "watch a process", watched);
        }
        Ok(id)
    }

    /// Refuses a run that vigil could not stop, hand over and record the end of.
    pub(super) fn make_room(&mut self, labels: &BTreeMap<String, String>, descriptors: usize) -> Result<Lease> {
        if self.closing {
            return Err(Code::NotRunning.error("vigil is shutting down, and launches nothing more"));
        }
        admission::check_caps(&self.runs.tree, labels, &self.config.capacity)?;
        self.check_disk(0)?;
        self.descriptors.lease_for_run(descriptors).or_else(|_| {
            self.runs.close_exit_files();
            self.release_now();
            self.descriptors.lease_for_run(descriptors)
        })
    }

    /// Refuses new work that would write `bytes`, if that would take the room that is kept for the ends of runs.
    pub fn check_disk(&mut self, bytes: u64) -> Result<()> {
        let disk = Disk::of(self.home.dir()).map_err(|error| refusal("measure the home's disk", &error))?;
        let floor = disk.floor();
        let kept = floor + (self.runs.tree.bytes_to_end() + self.commits.backlog().bytes().1) as u64;
        let needed = kept + bytes;
        // The file does not shrink when rows are deleted, but their room is used again.
        if disk.free >= needed || disk.free >= floor / 2 && disk.free + self.commits.store.free_bytes()? >= needed {
            return Ok(());
        }
        self.chores.add(Upkeep::Erase);
        Err(Code::StorageFull.error(format!(
            "the disk of {} is full but for the {kept} bytes that are kept for records; free some space, as with `vigil prune`",
            self.home.dir().display()
        )))
    }

    /// A record with a new id, under the launch's name or one made from the program's.
    pub(super) fn blank_record(&mut self, launch: &Launch, program: &Path, streak: u32) -> Result<Record> {
        let policy = admission::policy(launch, &self.config.defaults, streak, random::bits() as u8);
        loop {
            let id = RunId(random::bits());
            let name = launch.name.clone().unwrap_or_else(|| admission::name_for(program, id));
            if launch.name.is_some() || !self.is_name_used(&name)? {
                let record = Record::new(id, name, Origin::Tracked, Life::new(policy, clock::now()), self.boot.clone());
                return Ok(Record { number: self.runs.next_number(), ..record });
            }
        }
    }

    /// Commits a new run as its agent's latest. That takes the place of any restart that was pending.
    pub(super) fn insert(
        &mut self,
        mut record: Record,
        declared: Option<&Declared>,
        key: Option<&str>,
        lease: Lease,
    ) -> Result<RunId> {
        let previous = self.latest_run(&record.name)?.map(|id| self.find_record(id)).transpose()?.flatten();
        record.attempt = previous.as_ref().map_or(1, |previous| previous.attempt + 1);
        // A task lasts through its restarts. Waking it is a `start`, which waits for no slot and so takes none.
        let restarted = previous.as_ref().filter(|previous| previous.life.replacement().is_some());
        record.task = record.task.or_else(|| restarted?.task.clone());
        if record.session.is_some() && previous.as_ref().is_some_and(|previous| previous.life.is_asleep()) {
            record.life = record.life.waking();
        }
        let replaced = previous
            .filter(|previous| previous.life.replacement().is_some() || previous.life.is_asleep())
            .map(|previous| Record { life: previous.life.replaced(), ..previous.into_owned() });
        let has_tasks = !self.tasks.schedule.is_empty();
        self.transact(|transaction| {
            replaced.iter().try_for_each(|replaced| transaction.store.update_run(replaced))?;
            transaction.store.insert_run(&record, key)?;
            transaction.store.declare(&record.name, declared)?;
            transaction.event(format!("run.{}", record.life.state()), Some(record.view()), None)?;
            if has_tasks { transaction.give_name_to(&record) } else { Ok(()) }
        })?;
        if let Some(replaced) = replaced {
            let id = replaced.id;
            self.runs.tree.edit(id, |record| *record = replaced);
            self.runs.notify(id);
            self.free_slot(id);
            self.release_soon(id);
        }
        record.task.iter().for_each(|task| self.tasks.schedule.take_slot(record.id, &task.queue));
        let (id, parent) = (record.id, record.parent);
        self.runs.enter(record, lease);
        parent.inspect(|parent| self.runs.tree.recount(*parent, clock::now()));
        self.follow_steps();
        Ok(id)
    }
}
