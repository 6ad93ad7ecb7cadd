//! What `vigil wrap` reports of its host, and a kept run's wait for its next one.

use super::Runtime;
use crate::api::{Code, Result, Signal, WrapReport};
use crate::daemon::auth::Caller;
use crate::daemon::watch::Timer;
use crate::lifecycle::{Cause, Identity, Observation, Order, RunId};
use crate::linux::{clock, process};
use crate::rules::owners::{Keep, Role, Verdict};

/// The parent of a `vigil wrap`. None if it cannot be read, and its life then proves nothing.
pub(super) fn host_of(client: Identity) -> Option<Identity> {
    let parent = process::stat(client.pid).ok()??.ppid;
    Identity::find(parent as u32).ok()?.map(|(host, _)| host)
}

fn lives(host: Identity) -> bool {
    host.open().is_ok_and(|pidfd| pidfd.is_some()) && !process::is_dying(host.pid)
}

impl Runtime {
    pub fn take_wrap_report(&mut self, id: RunId, report: WrapReport, caller: &Caller) -> Result<()> {
        // A host that kills its agent and at once launches another must get another.
        let keep = self.runs.tree.live(id).and_then(|record| record.keep);
        if report == WrapReport::Took && keep.is_some_and(|keep| keep.is_killed(lives)) {
            self.kill_unowned(id);
        }
        let (record, (client, pidfd)) = (self.record(id)?, caller.open()?);
        let (name, is_kept) = (&record.name, record.keep.is_some());
        match report {
            WrapReport::Took if record.is_live() && !is_kept && !record.life.is_on_its_way_out(clock::mono()) => {
                let why = format!("the agent {name} is {}, and `wrap --keep` did not launch it", record.life.state());
                return Err(Code::AgentBusy.error(why + "; stop it, or use another name"));
            }
            WrapReport::Took if record.life.is_on_its_way_out(clock::mono()) => {
                return Err(
                    Code::NotRunning.error(format!("{name} has ended or is ending, so it cannot be taken back"))
                );
            }
            WrapReport::Took if record.client == Some(client) => {}
            WrapReport::Took => {
                let earlier = self.watch.pidfd(id, Role::Client).cloned();
                self.change_keep(id, Some(client), |keep| keep.hold(host_of(client)));
                let watched = self.watch.process(id, Role::Client, pidfd);
                self.or_retry(id, "watch a process", watched);
                let committed = self.commit();
                // Two relays would each take a part of the conversation.
                let _ = earlier.map(|earlier| earlier.signal(Signal::KILL));
                return committed;
            }
            // A report that is repeated, or that comes from a relay that was replaced, changes nothing.
            _ if !record.wrapped || record.client != Some(client) => {}
            WrapReport::Cancelled => self.observe(id, Observation::Cancel),
            WrapReport::Left if is_kept => {
                self.watch.forget_process(id, Role::Client);
                self.change_keep(id, None, |keep| keep.release(clock::mono()));
            }
            WrapReport::Left => self.observe(id, Observation::Stop(Order::new(Cause::OwnerDied))),
        }
        self.commit()
    }

    /// The host has killed the `vigil wrap` that it took for the command.
    pub(super) fn kill_unowned(&mut self, id: RunId) {
        self.observe(id, Observation::Stop(Order { kill_at: Some(clock::mono()), ..Order::new(Cause::OwnerDied) }));
    }

    /// The `wrap --keep` of a run has died without a word.
    pub(super) fn lose_relay(&mut self, id: RunId) {
        self.change_keep(id, None, |keep| keep.lose(clock::mono()));
    }

    fn change_keep(&mut self, id: RunId, client: Option<Identity>, change: impl FnOnce(&mut Keep)) {
        self.runs.tree.edit(id, |record| {
            record.client = client;
            record.keep.as_mut().map(change);
        });
        self.commits.save(id);
        self.review_keep(id);
    }

    /// Ends a kept run whose time has come, or else sets its timer.
    pub(super) fn review_keep(&mut self, id: RunId) {
        let Some(keep) = self.runs.tree.live(id).and_then(|record| record.keep) else {
            return;
        };
        match keep.verdict(clock::mono(), lives) {
            Verdict::Wait(until) => self.watch.set(Timer::Keep(id), until),
            Verdict::Stop => self.observe(id, Observation::Stop(Order::new(Cause::OwnerDied))),
            Verdict::Kill => self.kill_unowned(id),
        }
    }
}
