//! The parts that this program plays when a row starts it again, inside a run or a namespace.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::rows::commands;
use crate::supervisors::systemd;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Times short commands, and prints the samples as JSON.
    Commands,
    /// Prints a line every millisecond.
    Ticker,
    /// Connects the socket on stdin to systemd.
    Connect,
}

impl Role {
    pub fn play(self) -> Result<()> {
        match self {
            Self::Commands => commands::play(),
            Self::Connect => systemd::connect_stdin(),
            Self::Ticker => loop {
                writeln!(io::stdout(), "tick")?;
                thread::sleep(Duration::from_millis(1));
            },
        }
    }
}
