//! What the death of a process that a run depends on means for the run.

use super::{Origin, Record};

/// The part that a process plays for a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Main,
    /// The process that `--owner` names.
    Owner,
    /// The `vigil run` that relays its streams, or the `vigil exec` that is its parent.
    Client,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consequence {
    Nothing,
    /// The run is stopped, and not restarted.
    Stop,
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
        (Role::Client | Role::Owner, _) => Consequence::Stop,
    }
}
