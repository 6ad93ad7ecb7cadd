//! What the death of a process that a run depends on means for the run.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Origin, Record};
use crate::lifecycle::{Identity, Mono, Span};

/// A host that outlives its `wrap --keep` by this long did not die with it, but killed it.
const DYING_TOGETHER: Duration = Duration::from_secs(1);

/// The part that a process plays for a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Main,
    /// The process that `--owner` names.
    Owner,
    /// The `vigil run` or `vigil wrap` that relays its streams, or the `vigil exec` that is its parent.
    Client,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consequence {
    Nothing,
    /// The run is stopped, and not restarted.
    Stop,
    /// The same with no grace.
    Kill,
    /// The run is kept, and its [`Keep`] decides.
    LoseRelay,
    /// Nobody is left to say whether the command was executed, so the cgroup has to.
    SettleLaunch,
    /// Its status is to be read from the kernel, now that nobody else may tell it.
    ReadStatus,
}

pub fn after_death(role: Role, record: &Record) -> Consequence {
    let life = &record.life;
    match (role, record.origin) {
        (Role::Main, _) => Consequence::ReadStatus,
        (Role::Client, Origin::InPlace) if life.is_unborn() => Consequence::SettleLaunch,
        (Role::Client, Origin::InPlace) if life.awaits_status() => Consequence::ReadStatus,
        // The command of a dead `vigil exec` falls to the keeper, and goes on.
        (Role::Client, Origin::InPlace) => Consequence::Nothing,
        (Role::Client, _) if life.main_has_ended() => Consequence::Nothing,
        (Role::Client, _) if record.keep.is_some() => Consequence::LoseRelay,
        (Role::Client, _) if record.wrapped => Consequence::Kill,
        (Role::Client | Role::Owner, _) => Consequence::Stop,
    }
}

/// How a run of `wrap --keep` stands with its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Keep {
    limit: Span,
    /// The parent of its last `wrap --keep`, unless that has said that it left.
    host: Option<Identity>,
    /// Since when it has had no `wrap --keep`.
    alone_since: Option<Mono>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Ask again then, or only after a change.
    Wait(Option<Mono>),
    /// Nobody came back for it.
    Stop,
    /// Its host killed what it took for the agent.
    Kill,
}

impl Keep {
    pub fn new(limit: Span) -> Self {
        Self { limit, host: None, alone_since: None }
    }

    pub fn hold(&mut self, host: Option<Identity>) {
        (self.host, self.alone_since) = (host, None);
    }

    pub fn release(&mut self, now: Mono) {
        (self.host, self.alone_since) = (None, Some(now));
    }

    pub fn lose(&mut self, now: Mono) {
        self.alone_since = Some(now);
    }

    /// Whether its last `wrap --keep` has died, and that one's host has not.
    pub fn is_killed(&self, lives: impl Fn(Identity) -> bool) -> bool {
        self.alone_since.is_some() && self.host.is_some_and(lives)
    }

    pub fn verdict(&self, now: Mono, lives: impl Fn(Identity) -> bool) -> Verdict {
        let Some(since) = self.alone_since else {
            return Verdict::Wait(None);
        };
        let (stop_at, judge_at) = (since + self.limit.0, since + DYING_TOGETHER);
        match self.host {
            _ if now >= judge_at && self.is_killed(lives) => Verdict::Kill,
            _ if now >= stop_at => Verdict::Stop,
            Some(_) if now < judge_at => Verdict::Wait(Some(judge_at.min(stop_at))),
            _ => Verdict::Wait(Some(stop_at)),
        }
    }
}
