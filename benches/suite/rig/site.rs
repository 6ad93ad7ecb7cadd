//! One supervisor's directory and cgroup, and the job that it runs.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result};
use procfs::FromRead;
use procfs::process::{Process as Proc, Stat};

use super::Feed;
use crate::common::{self, Process, cgroup, quoted};

/// The usual job. `$started` is where a job reports its slot and the process that stands for it.
pub const SLEEP: &str = r#"echo "$1 $$" >"$started"; exec sleep 1000000"#;

/// Dropping it ends everything in it.
pub struct Site {
    pub dir: PathBuf,
    pub cgroup: PathBuf,
    /// Whether supervisors are set up to keep exit codes, where that costs them time.
    pub keep_codes: bool,
    /// Whether vigil lets descendants outlive a main process.
    pub keep_leftovers: bool,
    started: Feed,
}

impl Site {
    pub(super) fn create(dir: PathBuf, cgroup: PathBuf) -> Result<Self> {
        fs::create_dir(&dir)?;
        fs::create_dir(&cgroup)?;
        let site =
            Self { started: Feed::fifo(&dir.join("started"))?, dir, cgroup, keep_codes: false, keep_leftovers: false };
        site.set_job(SLEEP)?;
        Ok(site)
    }

    /// The script that every supervisor runs, with a slot's number as its argument.
    pub fn job(&self) -> PathBuf {
        self.dir.join("job")
    }

    pub fn set_job(&self, body: &str) -> Result<()> {
        self.script(&self.job(), &format!("dir={}; started=$dir/started\n{body}", quoted(&self.dir)))
    }

    pub fn script(&self, path: &Path, body: &str) -> Result<()> {
        fs::write(path, format!("#!/bin/sh\n{body}\n"))?;
        Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
    }

    /// The slot and the pid of the next job that reports.
    pub(super) fn started(&mut self) -> Result<(usize, u32)> {
        let line = self.started.line().with_context(|| format!("no job started in {}", self.dir.display()))?;
        let (slot, pid) = line.split_once(' ').context("a job's report is malformed")?;
        Ok((slot.parse()?, pid.parse()?))
    }

    /// A command with a small environment, and this site for a home.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap_or_default()).env("HOME", &self.dir);
        command.current_dir(&self.dir).stdin(Stdio::null());
        command
    }

    /// The same, in this site's cgroup.
    pub fn confined(&self, program: impl AsRef<OsStr>) -> Command {
        self.confined_to(&self.cgroup, program)
    }

    pub fn confined_to(&self, cgroup: &Path, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#]).arg(cgroup).arg(program);
        command
    }

    /// Starts a server that stays in the foreground.
    pub fn serve(&self, command: &mut Command) -> Result<Process> {
        let log = File::options().create(true).append(true).open(self.dir.join("server.log"))?;
        let mut child = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        let process = Process::open(child.id());
        thread::spawn(move || child.wait());
        Ok(process)
    }

    /// The supervisor's own processes: all here but the jobs, and those that only hold namespaces for it.
    fn staff(&self) -> impl Iterator<Item = Proc> {
        let processes = cgroup::pids(&self.cgroup).into_iter().filter_map(|pid| Proc::new(pid.cast_signed()).ok());
        processes
            .filter(|process| process.stat().is_ok_and(|stat| !["sleep", "unshare", "nsenter"].contains(&&*stat.comm)))
    }

    /// The proportional set size of the supervisor's processes together, in MiB.
    pub fn memory(&self) -> Result<f64> {
        let mut bytes = 0;
        for process in self.staff() {
            let rollup = process.smaps_rollup()?.memory_map_rollup;
            bytes += rollup.iter().filter_map(|map| map.extension.map.get("Pss")).sum::<u64>();
        }
        Ok((bytes as f64 / f64::from(1 << 20) * 100.0).round() / 100.0)
    }

    /// How often the supervisor's threads have been switched out, which each wake-up ends in.
    pub fn switches(&self) -> u64 {
        let threads = self.staff().filter_map(|process| process.tasks().ok()).flatten().flatten();
        let counts = threads.filter_map(|thread| thread.status().ok());
        counts.flat_map(|status| [status.voluntary_ctxt_switches, status.nonvoluntary_ctxt_switches]).flatten().sum()
    }

    /// Waits until a job has become `sleep` and sleeps.
    pub fn await_sleep(process: &Process) {
        let path = format!("/proc/{}/stat", process.pid);
        common::until("a job to sleep", || {
            Stat::from_file(&path).is_ok_and(|it| it.comm == "sleep" && it.state == 'S')
        });
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        cgroup::destroy(&self.cgroup);
        let _ = fs::remove_dir_all(&self.dir);
    }
}
