//! Admitting a launch: where the run belongs, whether it may start, and its record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Engine;
use super::entry::{Entry, Role};
use crate::api::limits::DEPTH;
use crate::api::{Code, Launch, Limits, Result};
use crate::crash::crash_point;
use crate::daemon::caller::Caller;
use crate::daemon::validate;
use crate::lifecycle::{Backoff, Life, Policy, RunId, State};
use crate::linux::cgroup::group::AGENTS;
use crate::linux::pidfd::Pidfd;
use crate::linux::process::{self, Identity};
use crate::linux::{clock, isolate};
use crate::protocol::keeper::{Descriptors, Streams};
use crate::store::{Declared, Origin, Record};

/// What is kept of each stream when neither the launch nor `config.toml` says.
pub const LOG_MAX: u64 = 64 << 20;

/// A request for a new run.
pub struct Application {
    pub declared: Declared,
    pub caller: Caller,
    /// The `Idempotency-Key`.
    pub key: Option<String>,
    /// What a foreground client sent.
    pub descriptors: Descriptors,
}

/// What became of a request for a new run.
pub enum Admission {
    /// It is recorded, by this request or an earlier one with its key.
    Recorded(RunId),
    /// This run has the name. Its main process is dead, so ask again when the rest has ended.
    After(RunId),
}

/// What a launch says about the world outside it, once that has been looked up.
pub(super) struct Setting {
    pub parent: Option<RunId>,
    pub owner: Option<(Identity, Pidfd)>,
    pub client: Option<(Identity, Pidfd)>,
    pub streak: u32,
}

/// The part of a launch that a later `start` repeats.
fn for_later(declared: &Declared, name: &str) -> Declared {
    let launch = Launch {
        name: Some(name.to_owned()),
        parent: None,
        no_parent: false,
        owner: None,
        acp: false,
        foreground: None,
        ..declared.launch.clone()
    };
    Declared { launch, source: declared.source.clone() }
}

pub(super) fn find_living(pid: u32, what: &str) -> Result<(Identity, Pidfd)> {
    if pid == 0 || pid > i32::MAX as u32 {
        return Err(Code::Invalid.error(format!("{what} has no pid in the daemon's namespace: {pid} is not one")));
    }
    let found = Identity::find(pid)
        .map_err(|error| Code::Forbidden.error(format!("cannot read {what}, process {pid}: {error}")))?;
    let living = found.filter(|(_, pidfd)| !pidfd.has_ended().unwrap_or(false));
    living.ok_or_else(|| Code::NotFound.error(format!("{what}, process {pid}, does not exist or has ended")))
}

impl Engine {
    /// Says why `launch` could never start on this host.
    pub fn check_launch(&self, launch: &Launch) -> Result<()> {
        validate::launch(launch)?;
        if launch.isolate_signals && !isolate::supported() {
            return Err(Code::Unsupported
                .error("isolating signals needs Landlock's signal scope: Linux 6.12 or later, with Landlock enabled"));
        }
        self.total_error.clone().map_or(Ok(()), Err)?;
        crate::resources::check(self.controllers, &self.limits_for(launch, false))
            .map_err(|why| Code::Unsupported.error(why))
    }

    pub fn launch(&mut self, application: &mut Application) -> Result<Admission> {
        if let Some(id) = application.key.as_deref().map(|key| self.store.run_with_key(key)).transpose()?.flatten() {
            return Ok(Admission::Recorded(id));
        }
        let (launch, caller) = (&mut application.declared.launch, application.caller);
        self.check_launch(launch)?;
        if let Some(holder) = self.holder_of(launch.name.as_deref())? {
            return Ok(Admission::After(holder));
        }
        launch.open_files = launch.open_files.or_else(|| process::open_files(caller.pid).map(Into::into));
        let has_client = launch.foreground.is_some() || launch.in_place;
        let setting = Setting {
            parent: self.parent_for(launch, caller)?,
            owner: launch.owner.map(|pid| find_living(pid, "the owner")).transpose()?,
            client: has_client.then(|| find_living(caller.pid, "the caller")).transpose()?,
            streak: 0,
        };
        let id = self.admit(&application.declared, setting, application.key.as_deref())?;
        self.spawn(id, &application.declared.launch, std::mem::take(&mut application.descriptors));
        let _ = self.settle();
        Ok(Admission::Recorded(id))
    }

    /// The run that has `name` and will soon be out of the way. One that is really alive makes the name busy.
    pub(super) fn holder_of(&mut self, name: Option<&str>) -> Result<Option<RunId>> {
        let Some(id) = name.map(|name| self.store.latest_run(name)).transpose()?.flatten() else {
            return Ok(None);
        };
        self.check_main(id);
        self.settle()?;
        let Some(Record { life, name, .. }) = self.entry(id).filter(|entry| entry.is_live()).map(|entry| &entry.record)
        else {
            return Ok(None);
        };
        if life.main_has_ended() && (life.kill_at().is_some() || life.is_settling()) {
            return Ok(Some(id));
        }
        Err(Code::AgentBusy
            .error(format!("the agent {name} is {} as run {id}; stop it, or use another name", life.state())))
    }

    fn parent_for(&self, launch: &Launch, caller: Caller) -> Result<Option<RunId>> {
        let enclosing = self.run_of(caller)?;
        let parent = match &launch.parent {
            Some(parent) => Some(self.resolve(parent, caller)?),
            None => enclosing.filter(|_| !launch.no_parent),
        };
        self.confine(enclosing, parent, "launch a run")?;
        if parent.is_none() && launch.in_place {
            return Err(Code::Invalid.error("`vigil exec` only works inside a run; use `vigil run` here"));
        }
        Ok(parent)
    }

    /// Says why `id` can take no subagent now.
    fn check_parent(&self, id: RunId) -> Result<()> {
        let record = self.record(id)?;
        let state = record.life.state();
        if !matches!(state, State::Starting | State::Running | State::Lingering) {
            return Err(
                Code::NotRunning.error(format!("the parent, {}, is {state} and takes no subagent", record.name))
            );
        }
        if self.ancestors(id).count() >= DEPTH {
            return Err(
                Code::TooLarge.error(format!("the tree would be deeper than the limit of {DEPTH} levels of subagents"))
            );
        }
        Ok(())
    }

    pub(super) fn check_room(&self, labels: &BTreeMap<String, String>) -> Result<()> {
        if self.closing {
            return Err(Code::NotRunning.error("vigil is shutting down, and launches nothing more"));
        }
        let live = || self.runs.values().filter(|entry| entry.is_live());
        let full = |what: String, cap: u32| {
            Err(Code::AtCapacity.error(format!("{what} are at the cap of {cap} that config.toml sets")))
        };
        if let Some(cap) = self.config.capacity.runs.filter(|cap| live().count() >= *cap as usize) {
            return full("the live runs".into(), cap);
        }
        let caps = &self.config.capacity.labels;
        for (key, value) in labels {
            let sharing = || live().filter(|entry| entry.record.labels.get(key) == Some(value)).count();
            if let Some(cap) =
                caps.get(&format!("{key}={value}")).or(caps.get(key)).filter(|cap| sharing() >= **cap as usize)
            {
                return full(format!("the live runs labelled {key}={value}"), *cap);
            }
        }
        Ok(())
    }

    /// A subagent shares its parent's limits, so the defaults are for top-level runs.
    fn limits_for(&self, launch: &Launch, subagent: bool) -> Limits {
        let defaults = Some(&self.config.defaults).filter(|_| !subagent);
        Limits {
            memory: launch.memory.or(defaults.and_then(|defaults| defaults.memory)),
            cpus: launch.cpus.or(defaults.and_then(|defaults| defaults.cpus)),
            pids: launch.pids.or(defaults.and_then(|defaults| defaults.pids)),
        }
    }

    pub(super) fn default_policy(&self) -> Policy {
        let policy = Policy::default();
        Policy { grace: self.config.defaults.grace.unwrap_or(policy.grace), ..policy }
    }

    fn policy_for(&self, launch: &Launch, streak: u32) -> Policy {
        Policy {
            grace: launch.grace.unwrap_or(self.default_policy().grace),
            leftovers: launch.leftovers,
            timeout: launch.timeout,
            idle_timeout: launch.idle_timeout,
            heartbeat: launch.heartbeat,
            restart: launch.restart,
            backoff: Backoff {
                first: launch.backoff,
                longest: launch.max_backoff,
                max_restarts: launch.max_restarts,
                healthy_after: launch.healthy_after,
                streak,
                jitter: crate::random::bits() as u8,
            },
        }
    }

    /// A record with a new id, under `name` or one made from the program's.
    pub(super) fn new_record(
        &self,
        name: Option<&str>,
        program: &Path,
        origin: Origin,
        policy: Policy,
    ) -> Result<Record> {
        let stem = program.file_name().unwrap_or_default().to_string_lossy();
        let stem: String = stem
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || "._-".contains(*c))
            .skip_while(|c| !c.is_ascii_alphanumeric())
            .take(24)
            .collect();
        loop {
            let id = RunId(crate::daemon::random());
            let generated = format!("{}-{:06x}", if stem.is_empty() { "run" } else { &stem }, id.0 >> 40);
            if name.is_some() || self.store.latest_run(&generated)?.is_none() {
                let name = name.map_or(generated, str::to_owned);
                return Ok(Record::new(id, name, origin, Life::new(policy, clock::now()), self.boot.clone()));
            }
        }
    }

    /// Commits the intent to launch.
    pub(super) fn admit(&mut self, declared: &Declared, setting: Setting, key: Option<&str>) -> Result<RunId> {
        let launch = &declared.launch;
        self.ensure_keeper()?;
        setting.parent.map(|parent| self.check_parent(parent)).transpose()?;
        self.check_room(&launch.labels)?;
        let origin = match (launch.in_place, &launch.foreground) {
            (true, _) => Origin::InPlace,
            (false, Some(_)) => Origin::Foreground,
            (false, None) => Origin::Detached,
        };
        let policy = self.policy_for(launch, setting.streak);
        let blank = self.new_record(launch.name.as_deref(), launch.command[0].as_ref(), origin, policy)?;
        let parent = setting.parent.and_then(|parent| self.entry(parent));
        let above =
            parent.and_then(Entry::group).map_or_else(|| self.root.join(AGENTS), |group| group.dir().to_owned());
        let record = Record {
            parent: setting.parent,
            background: launch.background,
            command: launch.command.clone(),
            cwd: Some(launch.cwd.clone().unwrap_or_else(|| std::env::home_dir().unwrap_or(PathBuf::from("/")).into())),
            labels: launch.labels.clone(),
            cgroup: Some(above.join(blank.id.to_string()).into()),
            isolated: launch.isolate_signals || parent.is_some_and(|parent| parent.record.isolated),
            limits: self.limits_for(launch, parent.is_some()),
            owner: setting.owner.as_ref().map(|(owner, _)| *owner),
            client: setting.client.as_ref().map(|(client, _)| *client),
            streams: Streams {
                log_max: launch.log_max.or(self.config.defaults.log_max).map_or(LOG_MAX, |size| size.0),
                lossless: launch.lossless,
                terminal: launch.tty.then(|| launch.tty_size.unwrap_or_default()),
                progress: Default::default(),
            },
            ..blank
        };
        let later = (origin != Origin::InPlace).then(|| for_later(declared, &record.name));
        let id = self.insert(record, later.as_ref(), key)?;
        crash_point!("daemon.launch.recorded");
        for (role, process) in [(Role::Owner, setting.owner), (Role::Client, setting.client)] {
            if let Some((_, pidfd)) = process {
                self.watch_process(id, role, pidfd);
            }
        }
        Ok(id)
    }

    /// Commits a new run as its agent's latest. That takes the place of any restart that was pending.
    pub(super) fn insert(
        &mut self,
        mut record: Record,
        declared: Option<&Declared>,
        key: Option<&str>,
    ) -> Result<RunId> {
        let previous = self
            .store
            .latest_run(&record.name)?
            .and_then(|id| self.record(id).ok())
            .map(|previous| previous.into_owned());
        record.attempt = previous.as_ref().map_or(1, |previous| previous.attempt + 1);
        let replaced = previous
            .filter(|previous| previous.life.replacement().is_some())
            .map(|previous| Record { life: previous.life.replaced(), ..previous });
        self.transact(|ledger| {
            replaced.iter().try_for_each(|replaced| ledger.store.update_run(replaced))?;
            ledger.store.insert_run(&record, key)?;
            ledger.store.declare(&record.name, declared)?;
            ledger.event(format!("run.{}", record.life.state()), Some(record.view()), None)
        })?;
        if let Some((entry, replaced)) =
            replaced.and_then(|replaced| Some((self.runs.get_mut(&replaced.id)?, replaced)))
        {
            entry.changed.notify_waiters();
            self.chores.ended.insert(replaced.id);
            entry.record = replaced;
        }
        let id = record.id;
        self.enter(record);
        self.tell_ancestors(id);
        Ok(id)
    }
}
