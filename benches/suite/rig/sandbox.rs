//! One directory and one cgroup that hold the whole run, and a parent that removes them however it ends.
//! If the parent itself is killed, the janitor of the tests does that.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, wait};

use crate::common::{cgroup, janitor};

const DIR: &str = "VIGIL_BENCH_DIR";
const CGROUP: &str = "VIGIL_BENCH_CGROUP";

pub struct Sandbox {
    pub dir: PathBuf,
    pub cgroup: PathBuf,
}

impl Sandbox {
    /// Joins the sandbox that the parent made. None means that this process is that parent.
    pub fn enter() -> Result<Option<Self>> {
        let Some((dir, cgroup)) = env::var_os(DIR).zip(env::var_os(CGROUP)) else {
            return Ok(None);
        };
        let sandbox = Self { dir: dir.into(), cgroup: cgroup.into() };
        let own = sandbox.cgroup.join("harness");
        fs::create_dir(&own)?;
        fs::write(own.join("cgroup.procs"), "0")?;
        Ok(Some(sandbox))
    }

    /// Makes a sandbox below `parent`, runs this program again in it to measure `vigil`, and removes it.
    pub fn run_again_inside(parent: &Path, vigil: &Path) -> Result<ExitCode> {
        let dir = janitor::scratch_in(&std::path::absolute(parent)?);
        let root = cgroup::base().join(janitor::prefix());
        set_child_subreaper(Some(getpid()))?;
        fs::create_dir(&root).with_context(|| format!("cannot make the cgroup {}", root.display()))?;
        let mut again = Command::new(env::current_exe()?);
        again.env(janitor::SHARED_PREFIX, janitor::prefix()).env("VIGIL_TEST_BINARY", vigil);
        let passed = watch(again.args(env::args_os().skip(1)).env(DIR, dir.path()).env(CGROUP, &root));
        ensure!(cgroup::destroy(&root), "processes survive in {}", root.display());
        dir.close()?;
        Ok(if passed? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Reaps orphans until the command ends or this process is interrupted. True means that it succeeded.
fn watch(command: &mut Command) -> Result<bool> {
    let mut child = command.spawn()?;
    // Blocked only now, because a child would inherit the mask.
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    signals.thread_block()?;
    loop {
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid == Pid::from_child(&child) {
                return Ok(status.exit_status() == Some(0));
            }
        }
        if signals.wait()? != Signal::SIGCHLD {
            child.kill()?;
            return Ok(child.wait()?.success());
        }
    }
}
