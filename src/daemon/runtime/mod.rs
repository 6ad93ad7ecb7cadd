//! The one loop: observe, commit, act. It owns the daemon's parts, and is the only code that joins them.
//!
//! Whatever it does for a run can fail. A failure sets that run's retry timer, which leads to the same review of the
//! run that recovery makes, so nothing has to remember what it was that failed.

mod adopt;
mod chores;
mod control;
mod items;
mod labels;
mod launch;
mod leftovers;
mod observe;
mod recover;
mod sessions;
mod spawn;
mod suspension;
mod tasks;
mod track;
mod view;
mod wrapped;

use std::io;
use std::time::{Duration, Instant};

use self::chores::Chores;
pub use self::chores::Upkeep;
pub use self::launch::{Admitted, LaunchRequest};
use self::tasks::Tasks;
pub use self::view::Snapshot;
use super::act::{self, Actions, Termed};
use super::budget::Descriptors;
use super::cgroups::{Cgroups, StopNote};
use super::commit::{Commits, Committed, Transaction};
use super::link::Link;
use super::metrics::Metrics;
use super::notify::bookmark::Bookmark;
use super::runs::Runs;
use super::watch::{Timer, Wake, Watch};
use crate::api::Result;
use crate::config::Config;
use crate::crash::crash_point;
use crate::home::Home;
use crate::lifecycle::{Action, Observation, RunId, Time};
use crate::linux::clock;
use crate::protocol::keeper::Request;
use crate::rules::owners::Role;

/// How long one piece of work may keep exits and requests waiting.
pub const SLICE: Duration = Duration::from_millis(4);
/// The pause before a commit that failed is tried again.
const COMMIT_RETRY: Duration = Duration::from_millis(250);

/// It lives on one thread, and none of its methods waits for another process.
pub struct Runtime {
    pub home: Home,
    pub config: Config,
    pub runs: Runs,
    pub tasks: Tasks,
    pub commits: Commits,
    pub link: Link,
    pub metrics: Metrics,
    pub descriptors: Descriptors,
    /// Set by `daemon stop --all`: nothing more is launched.
    pub closing: bool,
    pub watch: Watch,
    /// Where each `[[notify]]` rule goes on, until the notifier takes them.
    pub bookmarks: Vec<(Bookmark, u64)>,
    cgroups: Cgroups,
    actions: Actions,
    chores: Chores,
    started_at: Time,
    boot: String,
}

impl Runtime {
    /// Takes in all that the kernel, the keeper and the clock have to say now, and commits it as one transaction.
    /// Says whether there was anything.
    pub fn take_in(&mut self) -> bool {
        let wakes = self.watch.ready(false);
        if wakes.is_empty() {
            return false;
        }
        let (woken, ends) = (Instant::now(), self.metrics.ends());
        wakes.into_iter().for_each(|wake| self.wake(wake));
        self.settle();
        if self.commits.error().is_none() {
            self.metrics.time_exits(woken.elapsed(), self.metrics.ends() - ends);
        }
        true
    }

    fn wake(&mut self, wake: Wake) {
        match wake {
            Wake::Ended(id, Role::Main) => self.process_ended(id, Role::Main),
            // An earlier wake may have taken this one in already.
            Wake::Ended(id, role) => self.check_process(id, role),
            Wake::Cgroup(id) => self.read_cgroup(id),
            Wake::Overflow => self.runs.tree.deepest_first().into_iter().for_each(|id| self.read_cgroup(id)),
            Wake::Keeper | Wake::Timer(Timer::Keeper) => {
                while let Some(heard) = self.link.next(&mut self.watch) {
                    self.hear(heard);
                }
            }
            Wake::Timer(Timer::Run(id)) => self.observe(id, Observation::Tick),
            Wake::Timer(Timer::Retry(id)) => self.review(&[id]),
            Wake::Timer(Timer::Keep(id)) => self.review_keep(id),
            Wake::Timer(Timer::Commit) => self.commits.try_again(),
            Wake::Timer(Timer::Chores) => self.chores.resume(),
            Wake::Timer(Timer::Tasks) => self.tasks.woken = true,
        }
    }

    /// Commits what has been observed, and carries out its actions for one slice of time.
    /// If the commit fails they are carried out all the same, so that a stop works on a full disk.
    pub fn settle(&mut self) {
        let mut until = None;
        loop {
            // A restart has the first claim on room. Otherwise a task's start shares a transaction with the end before it.
            if self.tasks_are_due() && self.actions.is_empty() && !(self.actions.has_blocked() && self.commits.is_due())
            {
                self.advance_tasks();
            }
            if self.commits.is_due() {
                let _ = if self.commits.holds_an_end() { self.commit_soonest() } else { self.commit() };
            }
            self.note_unrecorded_stops();
            let in_time = Instant::now() < *until.get_or_insert_with(|| Instant::now() + SLICE);
            let Some((id, action)) = in_time.then(|| self.actions.pop()).flatten() else {
                if in_time && self.tasks_are_due() {
                    continue;
                }
                break;
            };
            let result = tracing::warn_span!("run", %id).in_scope(|| self.act(id, action));
            self.or_retry(id, "act on it", result);
        }
        self.link.flush(&mut self.watch);
        self.watch.arm();
    }

    /// Whether [`Self::work`] has something to do that is not to wait for a quiet moment.
    pub fn has_work(&self) -> bool {
        !self.actions.is_empty() || self.tasks_are_due() || self.has_urgent_chores()
    }

    /// Does a short piece of what is left to do.
    pub fn work(&mut self) {
        if self.actions.is_empty() || self.has_urgent_chores() {
            self.do_a_chore();
        }
        self.settle();
    }

    fn act(&mut self, id: RunId, action: Action) -> io::Result<()> {
        match action {
            Action::Replace => self.replace(id).map_err(|error| {
                self.runs.resources_mut(id).into_iter().for_each(|resources| resources.refusal = Some(error.clone()));
                self.runs.notify(id);
                io::Error::other(error)
            }),
            _ if self.runs.tree.live(id).is_none() => Ok(()),
            Action::TermMain | Action::TermAll => {
                crash_point!("daemon.stop.committed");
                let whom = if action == Action::TermMain { Termed::Main } else { Termed::All };
                self.actions.term(id, whom, &self.runs, &self.watch)
            }
            Action::Kill => act::kill(id, &self.runs, &self.watch),
            Action::AskOutput => {
                self.link.ask_for_output(id);
                Ok(())
            }
        }
    }

    /// After a failure, has the run reviewed soon. Its record stays true meanwhile: it only lags.
    fn or_retry<T>(&mut self, id: RunId, what: &str, result: io::Result<T>) -> Option<T> {
        if let (Err(error), Some(resources)) = (&result, self.runs.resources_mut(id)) {
            self.watch.set_once(Timer::Retry(id), || {
                tracing::warn!(run = %id, %error, "cannot {what}, and will try again");
                resources.failed(clock::mono())
            });
        }
        result.ok()
    }

    /// As [`Self::commit`], but what is pending may reach only the journal for now.
    pub fn commit_soonest(&mut self) -> Result<()> {
        match self.commits.commit_to_journal(&self.runs.tree) {
            Some(committed) => self.follow_commit(committed),
            None if self.commits.is_pending() => self.commit()?,
            None => {}
        }
        Ok(())
    }

    /// Brings the database up to date now, even if the last try failed.
    pub fn commit(&mut self) -> Result<()> {
        if !self.commits.is_pending() && !self.commits.is_behind() {
            return Ok(());
        }
        self.transact(|_| Ok(())).inspect_err(|error| {
            self.commits.fail(error.clone());
            self.commits.unrecorded().iter().for_each(|id| self.runs.notify(*id));
            self.watch.set_once(Timer::Commit, || COMMIT_RETRY);
        })
    }

    /// Commits what is pending together with what `write` adds, and tells those who wait.
    pub fn transact<T>(&mut self, write: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        let (began, was_failing) = (Instant::now(), self.commits.error().is_some());
        let (value, committed) = self.commits.transact(&self.runs.tree, write)?;
        self.metrics.time_commit(began.elapsed());
        if was_failing {
            self.watch.set(Timer::Commit, None);
            self.chores.add(Upkeep::StopNotes);
        }
        if self.commits.journal.is_untidy() {
            self.chores.add(Upkeep::Journal);
        }
        self.follow_commit(committed);
        Ok(value)
    }

    fn follow_commit(&mut self, committed: Committed) {
        for id in &committed.runs {
            self.runs.notify(*id);
            self.release_soon(*id);
        }
        self.tasks.woken = true;
        committed.tasks.into_iter().for_each(|update| self.tasks.schedule.apply(update));
        if !committed.changes.is_empty() {
            self.actions.unblock_replacements();
        }
        self.chores.log_later(committed.changes);
    }

    /// While commits fail, a stop is noted in the kernel before it acts. Otherwise a daemon that followed this one
    /// would take the run's end for a crash, and might restart it.
    fn note_unrecorded_stops(&mut self) {
        for id in self.commits.take_refused() {
            let Some((record, (order, after_exit))) =
                self.runs.tree.get(id).and_then(|record| Some((record, record.life.order_given()?)))
            else {
                continue;
            };
            let note =
                StopNote { seq: self.commits.feed.head(), order, reason: record.stop_reason.clone(), after_exit };
            // Each failed commit gives the run again, so this is tried again too.
            let _ = self.cgroups.note_stop(id, &note);
        }
    }

    /// The daemon's last act: it does what is left, and tells the keeper not to revive it, or to exit too.
    pub fn depart(&mut self) {
        self.tasks.halted = true;
        let _ = self.commit();
        while self.has_work() {
            self.work();
        }
        let _ = self.commit();
        self.keep_up(Upkeep::Journal);
        let emptied = self.closing
            && !self.commits.is_pending()
            && !self.runs.tree.live_records().any(|record| record.cgroup.is_some());
        self.link.say_last(if emptied { Request::Exit } else { Request::Goodbye });
    }

    /// Every change of a run's state starts here.
    fn observe(&mut self, id: RunId, observation: Observation) {
        // An exit that came before a stop or a deadline is the run's own.
        if matches!(
            observation,
            Observation::Stop(_) | Observation::Cancel | Observation::Tick | Observation::Output(_)
        ) {
            self.check_main(id);
        }
        self.runs.tree.observe(id, observation, clock::now());
        self.follow_steps();
    }
}
