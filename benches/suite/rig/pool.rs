//! A supervisor with sleeping jobs, and the clock that runs from a job's kill until its client knows.

use std::collections::{HashSet, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Rig, Samples, Site, settle, shuffled, warm_up};
use crate::common::{Process, Signal};
use crate::supervisors::{Kind, Supervisor};

/// The most jobs that a pool loses before it is filled again.
const BLOCK: usize = 50;
/// Longer than the 10 ms for which the kernel holds back a cgroup's next notification.
const REST: Duration = Duration::from_millis(30);

pub struct Pool {
    pub kind: &'static Kind,
    pub supervisor: Box<dyn Supervisor>,
    /// Oldest first.
    pub jobs: VecDeque<(usize, Process)>,
    pub site: Site,
    /// How many jobs it holds when it is full.
    pub slots: usize,
}

impl Pool {
    pub fn new(rig: &Rig, kind: &'static Kind, slots: usize) -> Result<Self> {
        Self::at(rig.site(kind.name)?, kind, slots)
    }

    /// Starts the supervisor, and no job yet.
    pub fn at(site: Site, kind: &'static Kind, slots: usize) -> Result<Self> {
        let supervisor = (kind.boot)(&site, slots).with_context(|| format!("cannot start {}", kind.name))?;
        Ok(Self { kind, supervisor, jobs: VecDeque::new(), site, slots })
    }

    /// Starts a supervisor again, on the state that the last one left.
    pub fn reboot(&mut self, kind: &'static Kind) -> Result<()> {
        self.supervisor = (kind.boot)(&self.site, self.slots)?;
        self.kind = kind;
        Ok(())
    }

    /// The next job that reports, and its slot.
    pub fn started(&mut self) -> Result<(usize, Process)> {
        let (slot, pid) = self.site.started()?;
        Ok((slot, self.supervisor.reported(&self.site, slot, pid)?))
    }

    /// Starts a job in every free slot, and waits until they are asleep.
    pub fn fill(&mut self) -> Result<()> {
        let taken: HashSet<_> = self.jobs.iter().map(|(slot, _)| *slot).collect();
        let slots: Vec<_> = (0..self.slots).filter(|slot| !taken.contains(slot)).collect();
        // Few enough at a time that their reports fit in a pipe.
        for slots in slots.chunks(250) {
            self.supervisor.start(&self.site, slots).with_context(|| format!("{} started no job", self.kind.name))?;
            for _ in slots {
                let (slot, process) = self.started()?;
                Site::await_sleep(&process);
                self.jobs.push_back((slot, process));
            }
        }
        thread::sleep(REST);
        Ok(())
    }

    /// Kills the oldest job, and returns how long its client took to learn of it.
    fn sample(&mut self) -> Result<Duration> {
        let (slot, process) = self.jobs.pop_front().context("the pool is empty")?;
        self.supervisor.listen(slot)?;
        settle();
        let start = Instant::now();
        process.signal(Signal::KILL);
        self.supervisor.told(slot, &process).with_context(|| format!("{} reported no exit", self.kind.name))?;
        Ok(start.elapsed())
    }
}

/// Takes `samples` exit latencies from each pool, in turns. Jobs are replaced between blocks of rounds.
pub fn race(pools: &mut [&mut Pool], samples: usize) -> Result<Vec<Samples>> {
    let mut times = vec![Samples::new(); pools.len()];
    for round in 0..warm_up(samples) + samples {
        for pool in pools.iter_mut().filter(|pool| pool.jobs.len() + BLOCK.min(pool.slots / 2) <= pool.slots) {
            pool.fill()?;
        }
        for turn in shuffled(pools.len()) {
            let kept = round.checked_sub(warm_up(samples));
            if kept.unwrap_or(round) % pools[turn].kind.every == 0 {
                let time = pools[turn].sample()?;
                times[turn].extend(kept.map(|_| time));
            }
        }
    }
    Ok(times)
}
