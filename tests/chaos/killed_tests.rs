//! A test that is killed leaves no process, cgroup or directory. `tests/common/janitor.rs` sees to that.
//!
//! Each test here runs itself again as the victim, which sets a busy scene, says where that is, and waits to be killed.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use rustix::process::{Pid, kill_process_group};

use crate::common::*;

/// In the victim, the FIFO on which it names its scratch directory.
const REPORT: &str = "VIGIL_TEST_VICTIM";

/// Leaves agents that run and that are frozen, a stopped daemon, and clients that would start vigil again.
fn set_the_scene_and_wait() {
    let vigil = Vigil::started();
    let (stubborn, paused) = (vigil.stubborn(&[]), vigil.sleeper(&[]));
    vigil.ok(&["pause", paused.id()]);
    let waiting = vigil.spawn(&["wait", stubborn.id()]);
    let _on_a_terminal = vigil.pty(&["events", "-f"]);
    let looping = vigil.shell("setsid sh -c 'echo apart; while sleep 0.1; do vigil ps; done' & wait").job();
    looping.expect("apart");
    let _unrelated = Command::new("setsid").args(["sleep", "3600"]).job();
    waiting.process.suspend();
    vigil.daemon().suspend();
    fs::write(env::var_os(REPORT).unwrap(), format!("{}\n", vigil.dir().display())).unwrap();
    loop {
        thread::park();
    }
}

/// `process` and all below it.
fn family(process: Process) -> Vec<Process> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.pid)).into_iter().flatten().flatten();
    let listed: String = threads.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    let children = listed.split_whitespace().filter_map(|pid| Process::try_open(pid.parse().unwrap()));
    children.flat_map(family).chain([process]).collect()
}

fn check_nothing_is_left(surroundings: fn(fn()), end: impl FnOnce(&Process)) {
    if env::var_os(REPORT).is_some() {
        return surroundings(set_the_scene_and_wait);
    }
    let own = Vigil::new();
    let report = own.gate();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact"]).env(REPORT, report.path()).process_group(0);
    let victim = command.env("VIGIL_TEST_CGROUP", cgroup::base()).job();
    let scratch = PathBuf::from(report.hear());
    let root = cgroup::base().join(scratch.file_name().unwrap());

    let commands = family(Process::open(victim.process.pid));
    let supervised: Vec<_> = cgroup::pids(&root).into_iter().filter_map(Process::try_open).collect();
    assert!(commands.len() >= 7 && supervised.len() == 4, "the scene is not set: {commands:?}, {supervised:?}");
    end(&victim.process);

    // The janitor is one of these, so nothing more is removed once they have ended.
    commands.iter().chain(&supervised).for_each(Process::wait);
    assert!(!root.exists(), "{} is left", root.display());
    assert!(!scratch.exists(), "{} is left", scratch.display());
}

/// The leader is a child that has not been reaped, so no other group can have its number.
fn signal_group(leader: &Process, signal: Signal) {
    kill_process_group(Pid::from_raw(leader.pid.cast_signed()).unwrap(), signal).unwrap();
}

#[test]
fn a_killed_test_leaves_nothing() {
    check_nothing_is_left(|scene| scene(), Process::kill);
}

#[test]
fn a_test_whose_process_group_is_killed_leaves_nothing() {
    check_nothing_is_left(|scene| scene(), |victim| signal_group(victim, Signal::KILL));
}

#[test]
fn an_interrupted_test_in_a_mount_namespace_leaves_nothing() {
    check_nothing_is_left(in_mount_namespace, |victim| signal_group(victim, Signal::INT));
}

#[test]
fn a_killed_test_in_a_pid_namespace_leaves_nothing() {
    check_nothing_is_left(in_pid_namespace, Process::kill);
}
