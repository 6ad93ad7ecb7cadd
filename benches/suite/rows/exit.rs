//! How soon a client learns of an exit.

use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::common::{self, Process, Signal};
use crate::results::Results;
use crate::rig::{self, Pool, Rig};
use crate::supervisors::vigil::{self, Vigil};
use crate::supervisors::{INOTIFY, PIDFD, POWER, PROCESS, SYNCED};

const POLLING_PERIOD: Duration = Duration::from_secs(1);

fn race(row: &str, mut pools: Vec<Pool>, rig: &Rig, results: &mut Results) -> Result<()> {
    let times = rig::race(&mut Vec::from_iter(&mut pools), rig.sizes.samples)?;
    pools.iter().zip(times).for_each(|(pool, times)| results.time(format!("{row}/{}", pool.kind.name), times));
    Ok(())
}

pub fn single(rig: &Rig, results: &mut Results) -> Result<()> {
    let kinds = [&PIDFD, &SYNCED, &PROCESS, &POWER].into_iter().chain(rig.peers.iter().copied());
    race("exit", kinds.map(|kind| Pool::new(rig, kind, rig.sizes.usual())).collect::<Result<_>>()?, rig, results)
}

/// Each job's main process has exited long before, and the one that is killed is its orphan.
pub fn descendant(rig: &Rig, results: &mut Results) -> Result<()> {
    let pools = [&INOTIFY, &PROCESS, &POWER].into_iter().map(|kind| {
        let mut site = rig.site(kind.name)?;
        site.set_job(r#"sleep 1000000 & echo "$1 $!" >"$started""#)?;
        site.keep_leftovers = true;
        Pool::at(site, kind, rig.sizes.usual())
    });
    race("descendant", pools.collect::<Result<_>>()?, rig, results)
}

/// The kills are spread at random over one period, so that the samples need not take a second each.
pub fn polling(rig: &Rig, results: &mut Results) -> Result<()> {
    let mut pool = Pool::new(rig, &PIDFD, rig.sizes.samples)?;
    pool.fill()?;
    let jobs: Vec<_> = pool.jobs.iter().map(|(_, job)| job).collect();
    let mut offsets: Vec<_> = jobs.iter().map(|_| POLLING_PERIOD.mul_f64(fastrand::f64())).collect();
    offsets.sort();
    let (start, mut killed) = (Instant::now(), Vec::new());
    let seen = thread::scope(|scope| {
        let poller = scope.spawn(|| poll_until_all_ended(&jobs));
        for (job, offset) in jobs.iter().zip(offsets) {
            thread::sleep(offset.saturating_sub(start.elapsed()));
            killed.push(Instant::now());
            job.signal(Signal::KILL);
        }
        poller.join().expect("the poller")
    });
    results.time("exit/polling loop", seen.iter().zip(killed).map(|(seen, killed)| *seen - killed).collect());
    Ok(())
}

/// When each job was first seen to have ended.
fn poll_until_all_ended(jobs: &[&Process]) -> Vec<Instant> {
    let mut seen = vec![None; jobs.len()];
    while seen.contains(&None) {
        thread::sleep(POLLING_PERIOD);
        for (seen, job) in seen.iter_mut().zip(jobs) {
            *seen = seen.or_else(|| (!job.is_alive()).then(Instant::now));
        }
    }
    seen.into_iter().flatten().collect()
}

pub fn mass(rig: &Rig, results: &mut Results) -> Result<()> {
    let count = rig.sizes.killed_at_once;
    let mut pools = [Pool::new(rig, &PIDFD, count)?, Pool::new(rig, &POWER, count)?];
    let times = rig::interleave(&mut pools, rig.sizes.rounds, |pool| {
        pool.fill()?;
        let jobs: Vec<_> = pool.jobs.drain(..).map(|(_, job)| job).collect();
        if pool.kind.name == PIDFD.name {
            let (epoll, _pidfds) = watch(&jobs)?;
            return kill_all(&jobs, || wait_for_all(&epoll, count));
        }
        let mut events = Vigil::at(&pool.site).subscribe();
        kill_all(&jobs, || (0..count).try_for_each(|_| vigil::next_end(&mut events).map(drop)))
    })?;
    pools.iter().zip(times).for_each(|(pool, times)| results.time(format!("mass/{}", pool.kind.name), times));
    Ok(())
}

/// The time from the first kill until `all_told` returns. The client runs while the kills go on.
fn kill_all(jobs: &[Process], all_told: impl FnOnce() -> Result<()>) -> Result<Duration> {
    rig::settle();
    thread::scope(|scope| {
        let killer = scope.spawn(|| {
            let start = Instant::now();
            jobs.iter().for_each(|job| job.signal(Signal::KILL));
            start
        });
        all_told()?;
        Ok(Instant::now() - killer.join().expect("the killer"))
    })
}

/// An epoll instance in which each job fires once, and the pidfds that it needs.
fn watch(jobs: &[Process]) -> Result<(OwnedFd, Vec<OwnedFd>)> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let pidfds = jobs.iter().map(|job| {
        let pidfd = pidfd_open(Pid::from_raw(job.pid.cast_signed()).context("pid 0")?, PidfdFlags::empty())?;
        epoll::add(&epoll, &pidfd, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ONESHOT)?;
        Ok(pidfd)
    });
    let pidfds = pidfds.collect::<Result<_>>()?;
    Ok((epoll, pidfds))
}

fn wait_for_all(epoll: &OwnedFd, count: usize) -> Result<()> {
    let (mut fired, limit) = (Vec::with_capacity(count), common::patience().try_into()?);
    while fired.len() < count {
        ensure!(epoll::wait(epoll, spare_capacity(&mut fired), Some(&limit))? > 0, "a job outlived its kill");
    }
    Ok(())
}
