//! The parts that this program plays as an agent, inside a run.

use std::io::{self, Write};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};

use crate::common;
use crate::rig::{self, Samples};

/// The variable that tells [`Role::Commands`] how many samples to take.
pub const ROUNDS: &str = "VIGIL_BENCH_ROUNDS";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Times short commands, and prints the samples as JSON.
    Commands,
    /// Prints a line every millisecond.
    Ticker,
}

impl Role {
    pub fn play(self) -> Result<()> {
        match self {
            Self::Commands => Ok(serde_json::to_writer(io::stdout(), &commands(env::var(ROUNDS)?.parse()?)?)?),
            Self::Ticker => loop {
                writeln!(io::stdout(), "tick")?;
                thread::sleep(Duration::from_millis(1));
            },
        }
    }
}

fn commands(rounds: usize) -> Result<Vec<(&'static str, Samples)>> {
    let (vigil, plain) = (common::binary(), rig::program("true")?);
    let token = rig::output(Command::new(&vigil).args(["identify", &process::id().to_string()]))?;
    let mut lines = [
        ("`true`", &plain, vec![]),
        ("`vigil probe`", &vigil, vec!["probe", &token]),
        ("`vigil exec -- true`", &vigil, vec!["exec", "--", "true"]),
        ("`vigil run -- true`", &vigil, vec!["run", "--no-parent", "--", "true"]),
    ];
    let samples = rig::interleave(&mut lines, rounds, |(name, program, arguments)| {
        let mut command = Command::new(program);
        command.args(arguments).stdout(Stdio::null());
        rig::settle();
        let start = Instant::now();
        let status = command.status()?;
        ensure!(status.success(), "{name} ended with {status}");
        Ok(start.elapsed())
    })?;
    Ok(lines.iter().map(|line| line.0).zip(samples).collect())
}
