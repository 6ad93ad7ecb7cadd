//! What each supervisor says when a job daemonizes, or when it is killed itself.

use std::io::Write;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::common::{self, Process};
use crate::results::Results;
use crate::rig::{Pool, Rig, SLEEP, Site};
use crate::supervisors::{Kind, POWER, Status};

/// The trials, in the order of the results.
pub const TRIALS: [&str; 5] = [
    "Notices a double-forked child",
    "Server killed: keeps the exit code",
    "Server killed: no duplicate",
    "Job's parent killed: keeps the exit code",
    "Job's parent killed: no duplicate",
];

const REPORT: &str = r#"echo "$1 $$" >"$started""#;
const ORPHAN: &str = r#"(setsid sleep 1000000 >/dev/null 2>&1 & echo "$1 $!" >"$started")"#;

/// How long a supervisor has to come to the right answer.
const ALLOWANCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Victim {
    Server,
    /// The same process as the server, for all but vigil, runit and s6.
    Parent,
}

pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    for kind in [&POWER].into_iter().chain(rig.peers.iter().copied()) {
        let pool = |job: &str| start(rig, kind, job);
        let verdicts = [
            double_fork(pool(&gated(ORPHAN))?),
            exit_code(pool(&gated(REPORT))?, Victim::Server),
            duplicate(pool(SLEEP)?, Victim::Server),
            exit_code(pool(&gated(REPORT))?, Victim::Parent),
            duplicate(pool(SLEEP)?, Victim::Parent),
        ];
        let verdicts = verdicts.into_iter().map(|verdict| verdict.map(str::to_owned)).collect::<Result<_>>();
        results.correctness.insert(kind.name.trim_end_matches(" power").into(), verdicts.context(kind.name)?);
    }
    Ok(())
}

/// A supervisor with one job, and the process that the job reported.
fn start(rig: &Rig, kind: &'static Kind, job: &str) -> Result<(Pool, Process)> {
    let mut site = rig.site(kind.name)?;
    site.set_job(job)?;
    site.keep_codes = true;
    let mut pool = Pool::at(site, kind, 1)?;
    pool.supervisor.start(&pool.site, &[0])?;
    let (_, process) = pool.started()?;
    common::until("the job to be live", || pool.supervisor.status(&pool.site, 0).ok() == Some(Status::Live));
    Ok((pool, process))
}

/// A job that does `first`, and exits with 7 when its gate opens.
fn gated(first: &str) -> String {
    format!(r#"mkfifo "$dir/gate"; exec 3<>"$dir/gate"; {first}; read _ <&3; exit 7"#)
}

/// Lets a gated job exit.
fn open_gate(site: &Site) -> Result<()> {
    Ok(fs::File::options().read(true).write(true).open(site.dir.join("gate"))?.write_all(b"\n")?)
}

/// Whether the supervisor says `wanted` within the allowance.
fn comes_to(pool: &mut Pool, wanted: Status) -> bool {
    let start = Instant::now();
    while pool.supervisor.status(&pool.site, 0).ok() != Some(wanted) {
        if start.elapsed() > ALLOWANCE {
            return false;
        }
        thread::sleep(ALLOWANCE / 20);
    }
    true
}

/// This is also the control for the other trials: with no crash, every supervisor must give the code.
fn double_fork((mut pool, orphan): (Pool, Process)) -> Result<&'static str> {
    Site::await_sleep(&orphan);
    open_gate(&pool.site)?;
    common::until("the exit code", || comes_to(&mut pool, Status::NotLive(Some(7))));
    Ok(if orphan.is_alive() { "no" } else { "yes" })
}

fn crash(pool: &Pool, job: &Process, victim: Victim) -> Result<Process> {
    let server = pool.supervisor.server()?;
    match victim {
        Victim::Server => server.kill(),
        Victim::Parent => Process::open(job.status("PPid").context("the job is gone")?.parse()?).kill(),
    }
    Ok(server)
}

/// Starts the server again if it died. Otherwise it is left to repair the damage.
fn recover(pool: &mut Pool, server: &Process) -> Result<()> {
    if server.is_alive() { Ok(()) } else { pool.reboot(pool.kind) }
}

/// The job exits with 7 after the crash, and before the restart.
fn exit_code((mut pool, job): (Pool, Process), victim: Victim) -> Result<&'static str> {
    let server = crash(&pool, &job, victim)?;
    open_gate(&pool.site)?;
    job.wait();
    recover(&mut pool, &server)?;
    Ok(if comes_to(&mut pool, Status::NotLive(Some(7))) { "yes" } else { "no" })
}

/// After the crash, a client does what an orchestrator would: it starts the job again unless it is said to be live.
fn duplicate((mut pool, job): (Pool, Process), victim: Victim) -> Result<&'static str> {
    Site::await_sleep(&job);
    let server = crash(&pool, &job, victim)?;
    recover(&mut pool, &server)?;
    if comes_to(&mut pool, Status::Live) && job.is_alive() {
        return Ok("yes");
    }
    pool.supervisor.start(&pool.site, &[0])?;
    pool.started()?;
    Ok(if job.is_alive() { "no" } else { "the job dies" })
}
