//! The measurements. Each can be run alone.

pub mod commands;
mod correctness;
pub mod crowd;
mod exit;
mod footprint;
mod launch;
mod neighbours;
mod output;
pub mod queue;
mod scale;
pub mod terminals;
mod upgrade;

use anyhow::Result;

pub use correctness::TRIALS;

use crate::results::Results;
use crate::rig::Rig;

#[derive(Clone, Copy, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Row {
    /// From a kill until a client knows, beside the floor and the peers
    Exit,
    /// The same for a loop that looks once a second
    Polling,
    /// The same for the last descendant, which only the cgroup shows
    Descendant,
    /// Many runs killed at once
    Mass,
    /// A launch over HTTP
    Launch,
    /// Exit and launch with thousands of live runs, beside a vigil with few
    Crowd,
    /// `vigil exec`, `hook`, `probe` and `run`, and `vigil-shell`
    Commands,
    /// Output through the keeper
    Output,
    /// Memory and idle wake-ups, beside the peers
    Footprint,
    /// The pauses in an upgrade with many live runs
    Upgrade,
    /// Memory and daemon restart as live runs grow
    Scale,
    /// Memory over many launches, then exit and restart on that history
    History,
    /// An exit while the daemon lists, closes or prunes much for somebody else
    Neighbours,
    /// Other runs beside a flooding terminal, and a key's echo beside tmux
    Terminals,
    /// Trivial tasks four at a time, beside xargs and pueue; an exit and an addition beside a long queue
    Queue,
    /// What each supervisor gets right
    Correctness,
}

impl Row {
    pub fn measure(self, rig: &Rig, results: &mut Results) -> Result<()> {
        match self {
            Self::Exit => exit::single(rig, results),
            Self::Polling => exit::polling(rig, results),
            Self::Descendant => exit::descendant(rig, results),
            Self::Mass => exit::mass(rig, results),
            Self::Launch => launch::measure(rig, results),
            Self::Crowd => crowd::measure(rig, results),
            Self::Commands => commands::measure(rig, results),
            Self::Output => output::measure(rig, results),
            Self::Footprint => footprint::measure(rig, results),
            Self::Upgrade => upgrade::measure(rig, results),
            Self::Scale => scale::fresh(rig, results),
            Self::History => scale::with_history(rig, results),
            Self::Neighbours => neighbours::measure(rig, results),
            Self::Terminals => terminals::measure(rig, results),
            Self::Queue => queue::measure(rig, results),
            Self::Correctness => correctness::measure(rig, results),
        }
    }
}
