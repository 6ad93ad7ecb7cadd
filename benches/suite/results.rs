//! What a run measured: the content of results.json, from which every table and chart is made.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use procfs::{CpuInfo, Current};
use serde::{Deserialize, Serialize};

use crate::common;
use crate::rig::{self, Rig, Samples};
use crate::supervisors::PEERS;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub brief: bool,
    pub machine: Machine,
    /// The version of each supervisor that took part.
    pub versions: BTreeMap<String, String>,
    /// The peers that did not.
    pub absent: Vec<String>,
    /// The rows that could not be measured.
    pub failed: Vec<String>,
    pub sizes: Sizes,
    /// By `row/variant`.
    pub timings: BTreeMap<String, Timing>,
    /// By `what/variant`: memory in MiB, and counts.
    pub figures: BTreeMap<String, f64>,
    /// What each supervisor did in each trial.
    pub correctness: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub kernel: String,
    pub cpu: String,
    pub cores: usize,
    pub file_system: String,
    /// The load average when the run began.
    pub load: f32,
}

/// How much work each row does.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sizes {
    /// Samples of anything that takes milliseconds.
    pub samples: usize,
    /// Samples of a daemon restart.
    pub restarts: usize,
    /// Samples of anything whose preparation takes seconds.
    pub rounds: usize,
    /// The numbers of live runs, from few to many. The second is the usual load.
    pub live: [usize; 4],
    /// The most live runs.
    #[serde(default)]
    pub crowd: usize,
    /// The tasks that a queue works off, and those that wait in a long one.
    #[serde(default)]
    pub tasks: usize,
    #[serde(default)]
    pub queued: usize,
    pub killed_at_once: usize,
    pub history: usize,
    pub output_mib: usize,
    pub idle_seconds: u64,
}

impl Sizes {
    pub const FULL: Self = Self {
        samples: 1000,
        restarts: 15,
        rounds: 5,
        live: [10, 200, 1000, 2000],
        crowd: 5000,
        tasks: 1000,
        queued: 100_000,
        killed_at_once: 1000,
        history: 50_000,
        output_mib: 256,
        idle_seconds: 5,
    };
    pub const BRIEF: Self = Self {
        samples: 6,
        restarts: 1,
        rounds: 1,
        live: [2, 4, 8, 16],
        crowd: 20,
        tasks: 12,
        queued: 50,
        killed_at_once: 10,
        history: 40,
        output_mib: 2,
        idle_seconds: 1,
    };

    /// The same loads with another number of samples. The slower rows take theirs in proportion, and at least three.
    pub fn with_samples(self, samples: usize) -> Self {
        let scaled = |count: usize| (count * samples).div_ceil(self.samples).max(3);
        Self { samples, restarts: scaled(self.restarts), rounds: scaled(self.rounds), ..self }
    }

    pub fn few(&self) -> usize {
        self.live[0]
    }

    pub fn usual(&self) -> usize {
        self.live[1]
    }

    pub fn many(&self) -> usize {
        self.live[3]
    }
}

/// A distribution of times, in microseconds. Percentiles are by nearest rank.
#[derive(Serialize, Deserialize)]
pub struct Timing {
    pub samples: usize,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    /// Percentiles 0, 2, 4 and so on to 100.
    pub curve: Vec<f64>,
}

impl Timing {
    fn of(mut samples: Samples) -> Self {
        samples.sort();
        let at = |percent: usize| micros(samples[(samples.len() * percent).div_ceil(100).saturating_sub(1)]);
        let curve = (0..=100).step_by(2).map(at).collect();
        Self { samples: samples.len(), p50: at(50), p99: at(99), max: at(100), curve }
    }
}

fn micros(time: Duration) -> f64 {
    (time.as_nanos() / 100) as f64 / 10.0
}

impl Results {
    pub fn new(rig: &Rig) -> Result<Self> {
        let vigil = rig::output(Command::new(common::binary()).arg("--version"))?;
        let mut versions = BTreeMap::from([("vigil".to_owned(), vigil.trim_start_matches("vigil ").to_owned())]);
        let mut absent = Vec::new();
        for peer in &PEERS {
            if rig.peers.iter().any(|present| present.name == peer.name) {
                versions.insert(peer.name.into(), peer.version(&rig.site("version")?));
            } else {
                absent.push(peer.name.into());
            }
        }
        let (timings, figures, correctness) = Default::default();
        let (brief, sizes, machine) = (rig.brief, rig.sizes, Machine::here(rig.dir())?);
        Ok(Self { brief, machine, versions, absent, failed: Vec::new(), sizes, timings, figures, correctness })
    }

    pub fn time(&mut self, key: impl Into<String>, samples: Samples) {
        self.timings.insert(key.into(), Timing::of(samples));
    }

    pub fn figure(&mut self, key: impl Into<String>, value: f64) {
        self.figures.insert(key.into(), value);
    }
}

impl Machine {
    fn here(dir: &Path) -> Result<Self> {
        Ok(Self {
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            cpu: CpuInfo::current()?.model_name(0).unwrap_or(std::env::consts::ARCH).to_owned(),
            cores: thread::available_parallelism()?.get(),
            file_system: rig::output(
                Command::new("findmnt").args(["-fno", "FSTYPE", "-d", "backward", "-T"]).arg(dir),
            )?,
            load: procfs::LoadAverage::current()?.one,
        })
    }
}
