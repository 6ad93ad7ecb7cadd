//! Measures vigil from outside, beside the kernel's floor and other supervisors.
//!
//! `rows` holds the measurements, `supervisors` what is measured, `rig` the means, and `report`
//! turns the results into tables and charts. docs/performance.md describes the method.

#[path = "../../tests/common/mod.rs"]
pub mod common;
mod inside;
mod report;
mod results;
mod rig;
mod rows;
mod supervisors;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;
use std::{fs, panic};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use results::{Results, Sizes};
use rig::{Rig, Sandbox};
use rows::Row;
use supervisors::{Kind, PEERS};

/// Measure vigil beside the kernel's floor and the supervisors that are on PATH
#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Options {
    /// What to measure [default: everything]
    rows: Vec<Row>,
    /// Take a few samples of small loads, to check that the benchmarks work
    #[arg(long)]
    brief: bool,
    /// Measure this binary instead of the one that Cargo built. `commands` needs a vigil-shell beside it.
    #[arg(long, value_name = "FILE", env = "VIGIL_TEST_BINARY")]
    vigil: Option<PathBuf>,
    /// Take this many samples instead of 1000, of the same loads. Slower rows take theirs in proportion.
    #[arg(long, value_name = "COUNT")]
    samples: Option<NonZeroUsize>,
    /// Measure only these of the other supervisors
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = PEERS.each_ref().map(|peer| peer.name))]
    peers: Vec<String>,
    /// Leave out the other supervisors
    #[arg(long, conflicts_with = "peers")]
    no_peers: bool,
    /// Also replace the results in docs/
    #[arg(long, conflicts_with_all = ["rows", "brief", "samples"])]
    docs: bool,
    /// Report an earlier run's results.json, and measure nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["rows", "brief", "samples"])]
    from: Option<PathBuf>,
    /// Where the supervisors keep their state, which decides the cost of a synced write
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// `cargo bench` passes this. `cargo test` does not, and gets a brief run.
    #[arg(long, hide = true)]
    bench: bool,
    #[arg(long, hide = true)]
    inside: Option<inside::Role>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(role) = options.inside {
        role.play()?;
    } else if let Some(file) = &options.from {
        let text = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        report::write(&serde_json::from_slice(&text)?, options.docs)?;
    } else if let Some(sandbox) = Sandbox::enter()? {
        let results = measure(&options, sandbox)?;
        report::write(&results, options.docs)?;
        ensure!(results.failed.is_empty(), "these rows failed: {}", results.failed.join(", "));
    } else {
        let vigil = options.vigil.unwrap_or_else(common::binary);
        let vigil = fs::canonicalize(&vigil).with_context(|| format!("cannot find {}", vigil.display()))?;
        return Sandbox::run_again_inside(&options.dir, &vigil);
    }
    Ok(ExitCode::SUCCESS)
}

/// The peers that take part. One that was asked for by name must be able to.
fn peers(options: &Options) -> Result<Vec<&'static Kind>> {
    let mut peers = Vec::new();
    for peer in &PEERS {
        if options.peers.iter().any(|name| name == peer.name) {
            peer.check().with_context(|| format!("cannot measure {}", peer.name))?;
            peers.push(peer);
        } else if options.peers.is_empty() && !options.no_peers {
            match peer.check() {
                Ok(()) => peers.push(peer),
                Err(why) => eprintln!("{} is left out: {why:#}", peer.name),
            }
        }
    }
    Ok(peers)
}

fn measure(options: &Options, sandbox: Sandbox) -> Result<Results> {
    let brief = options.brief || !options.bench;
    let sizes = if brief { Sizes::BRIEF } else { Sizes::FULL };
    let sizes = options.samples.map_or(sizes, |samples| sizes.with_samples(samples.get()));
    let rig = Rig::new(sandbox, brief, sizes, peers(options)?)?;
    let mut results = Results::new(&rig)?;
    for row in if options.rows.is_empty() { Row::value_variants() } else { &options.rows } {
        let start = Instant::now();
        // The helpers that come from the tests fail by panicking.
        match panic::catch_unwind(panic::AssertUnwindSafe(|| row.measure(&rig, &mut results))) {
            Ok(Ok(())) => eprintln!("{row}: took {:.0?}", start.elapsed()),
            failure => {
                eprintln!(
                    "{row}: failed: {:#}",
                    failure.ok().and_then(Result::err).unwrap_or(anyhow::anyhow!("panic"))
                );
                results.failed.push(row.to_string());
            }
        }
    }
    Ok(results)
}
