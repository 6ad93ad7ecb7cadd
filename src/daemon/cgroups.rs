//! The agents' cgroups: making and removing a run's, and what they can tell when nothing else can.

use std::cell::Cell;
use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::api::{Code, LaunchFailure, Limits, Result, Text, Usage};
use crate::lifecycle::{Identity, Order, Rest, RunId};
use crate::linux::cgroup::controllers::{self, Controllers};
use crate::linux::cgroup::group::{self, AGENTS, Events, Group};
use crate::linux::cgroup::label::{self, Birth};
use crate::linux::systemd;
use crate::resources;
use crate::rules::{Origin, Record};

/// How often to yield to an exiting process that has yet to leave its cgroup. That takes it
/// microseconds, while `cgroup.events` may hold the news back for 10 ms or more.
const YIELDS: u32 = 8;
/// Below `agents/`: an empty cgroup for each [`StopNote`].
const NOTES: &str = "unrecorded";

pub struct Cgroups {
    pub root: PathBuf,
    pub agents: PathBuf,
    controllers: Controllers,
    /// Whether systemd-oomd is installed. Elsewhere no exit pays for looking for its mark.
    has_oomd: bool,
    /// The configured total, until it is enforced. Meanwhile launches are refused, and what lives is still looked after.
    unenforced: Cell<Option<Limits>>,
}

/// What became of a launch, by its cgroup.
pub enum Evidence {
    NeverExecuted,
    /// `exec` failed with this error number.
    Failed(i32),
    /// With its main process, if that can still be told.
    Executed(Option<Identity>),
}

/// A stop that the database could not take. It is kept in the kernel, which needs no disk, for the next daemon.
#[derive(Serialize, Deserialize)]
pub struct StopNote {
    /// The newest event at the time. Any later one was committed together with the stop.
    pub seq: u64,
    pub order: Order,
    pub reason: Option<String>,
    /// Whether the main process had ended by itself before the stop.
    pub after_exit: bool,
}

/// Names a step of a launch in its failure.
pub fn launch_failure(step: &str, what: String) -> impl FnOnce(io::Error) -> LaunchFailure {
    move |error| LaunchFailure {
        step: step.to_owned(),
        errno: error.raw_os_error(),
        message: format!("{step}: cannot {what}: {error}"),
    }
}

impl Cgroups {
    pub fn new(root: PathBuf, total: &Limits) -> io::Result<Self> {
        let (agents, controllers) = (root.join(AGENTS), Controllers::enable(&root)?);
        let unenforced = Cell::new(resources::relimit(controllers, &agents, total).is_err().then_some(*total));
        Ok(Self { root, agents, controllers, has_oomd: systemd::has_oomd(), unenforced })
    }

    /// Refuses limits that cannot be enforced.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        // What failed at the start may have passed.
        if let Some(total) = self.unenforced.get() {
            resources::relimit(self.controllers, &self.agents, &total).map_err(|why| {
                Code::Unsupported.error(format!("the [total] of config.toml cannot be enforced: {why}"))
            })?;
            self.unenforced.set(None);
        }
        resources::check(self.controllers, limits).map_err(|why| Code::Unsupported.error(why))
    }

    /// Makes a run's cgroup, or finishes what an earlier call began.
    pub fn make(&self, group: &Group, record: &Record) -> Result<(), LaunchFailure> {
        let dir = group.dir();
        let made = group.create().and_then(|()| label::write(dir, label::RUN, &label_of(record)));
        made.and_then(|()| self.controllers.pass_down(dir))
            .map_err(launch_failure("cgroup", format!("make {}", dir.display())))?;
        resources::limit(self.controllers, dir, &record.limits)
            .map_err(launch_failure("limits", format!("limit {}", dir.display())))
    }

    /// The files that change when something happens to a run.
    pub fn files_to_watch(&self, group: &Group) -> impl Iterator<Item = PathBuf> {
        [Events::file(group.dir())]
            .into_iter()
            .chain(self.controllers.memory.then(|| group.main().join("memory.events")))
    }

    /// systemd-oomd marks a cgroup before it kills, and kills all in it. So its kill is counted with the main process's end.
    pub fn oom_kills(&self, group: &Group, main_ended: bool) -> io::Result<u64> {
        let by_kernel = if self.controllers.memory { controllers::oom_kills(&group.main())? } else { 0 };
        Ok(by_kernel + u64::from(main_ended && self.has_oomd && label::is_marked_by_oomd(&group.main())?))
    }

    /// What the run's own processes, and its whole tree, have used. They differ only if it `had_subagent`.
    pub fn usage(&self, group: &Group, tree_cpu_time: Option<u64>, had_subagent: bool) -> (Usage, Usage) {
        let tree = self.controllers.usage(group.dir(), tree_cpu_time).into();
        (if had_subagent { self.controllers.usage(&group.main(), None).into() } else { tree }, tree)
    }

    pub fn remove(&self, group: &Group, is_subagent: bool) -> io::Result<()> {
        if is_subagent { self.controllers.remove_subagent(group) } else { group.remove() }
    }

    /// Every run's cgroup that is there, each before those inside it. `has_main` names runs that are known to have one.
    pub fn found(&self, has_main: impl Fn(RunId) -> bool) -> io::Result<Vec<(RunId, Group)>> {
        let (mut found, mut unread) = (Vec::new(), vec![self.agents.clone()]);
        while let Some(dir) = unread.pop() {
            for (id, entry) in runs_below(&dir)? {
                let dir = entry.path();
                found.push((id, Group::at(&dir)));
                // A directory has two links, and one more for each directory in it. Asking that is faster than listing it.
                if !(has_main(id) && entry.metadata().is_ok_and(|dir| dir.nlink() == 3)) {
                    unread.push(dir);
                }
            }
        }
        Ok(found)
    }

    pub fn note_stop(&self, id: RunId, note: &StopNote) -> io::Result<()> {
        let dir = self.agents.join(NOTES).join(id.to_string());
        fs::create_dir_all(&dir)?;
        label::write(&dir, label::STOP, &serde_json::to_vec(note)?)
    }

    pub fn stop_notes(&self) -> io::Result<Vec<(RunId, StopNote)>> {
        let mut notes = Vec::new();
        for (id, entry) in runs_below(&self.agents.join(NOTES))? {
            let dir = entry.path();
            notes.extend(
                label::read(&dir, label::STOP)?.and_then(|note| Some((id, serde_json::from_slice(&note).ok()?))),
            );
        }
        Ok(notes)
    }

    pub fn remove_stop_notes(&self) -> io::Result<()> {
        group::remove_tree(&self.agents.join(NOTES))
    }
}

fn runs_below(dir: &Path) -> io::Result<Vec<(RunId, DirEntry)>> {
    let named = |entry: DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry));
    Ok(group::entries_below(dir)?.into_iter().filter_map(named).collect())
}

/// The record as it is put on its cgroup. Of one that is too long, the end of the command goes, then the labels.
fn label_of(record: &Record) -> Vec<u8> {
    let encode = |record: &Record| serde_json::to_vec(record).ok().filter(|label| label.len() <= label::VALUE_MAX);
    encode(record).unwrap_or_else(|| {
        let start = |text: &Text| Text::from(text.as_bytes()[..text.as_bytes().len().min(200)].to_vec());
        let short =
            Record { command: record.command.iter().take(16).map(start).collect(), cwd: None, ..record.clone() };
        encode(&short).or_else(|| encode(&Record { labels: Default::default(), ..short })).unwrap_or_default()
    })
}

/// What is in the cgroup besides the ended process `main` and the subagents.
pub fn rest(group: &Group, main: Option<Identity>) -> io::Result<Rest> {
    for _ in 0..YIELDS {
        if !Events::read(group.dir())?.populated {
            return Ok(Rest::Nothing);
        }
        if group.own_pids()?.iter().any(|pid| main.is_none_or(|main| main.pid != *pid)) {
            return Ok(Rest::Something);
        }
        let own = group.own_dirs()?.iter().map(|dir| Events::read(dir)).collect::<io::Result<Vec<_>>>()?;
        if own.iter().all(|events| !events.populated) {
            return Ok(Rest::Nothing);
        }
        std::thread::yield_now();
    }
    Ok(Rest::Settling)
}

/// Finds out what became of a launch that nobody has reported on. If it never happened, the cgroup is removed, after
/// which it never can: a child that a keeper has forked already, or forks later, has no cgroup to be born in.
pub fn settle_launch(group: &Group, origin: Origin) -> io::Result<Evidence> {
    // An open directory keeps its attributes when it is removed.
    let main = match File::open(group.main()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return group.remove().map(|()| Evidence::NeverExecuted);
        }
        main => main?,
    };
    // In `vigil exec`'s sandbox a child may have no way to write its birth, and another number for itself.
    let born = || match Birth::read(&main)?.filter(|_| origin != Origin::InPlace) {
        Some(Birth { errno: 0, pid, at }) => Ok(Some(Evidence::Executed(Some(Identity::alive_at(pid, at))))),
        birth => Ok::<_, io::Error>(birth.map(|birth| Evidence::Failed(birth.errno))),
    };
    // Processes first: a child that is not listed yet, or any more, has written its birth by the time that is read.
    let first = group.own_pids()?.into_iter().min();
    if let Some(evidence) = born()? {
        return Ok(evidence);
    }
    if first.is_some() || Events::read(group.dir())?.populated || controllers::cpu_time(group.dir())? > 0 {
        return Ok(Evidence::Executed(first.map(Identity::find).transpose()?.flatten().map(|(main, _)| main)));
    }
    group.remove()?;
    // A keeper that was only slow may have launched it, and seen it end, since the last look.
    Ok(born()?.unwrap_or(Evidence::NeverExecuted))
}
