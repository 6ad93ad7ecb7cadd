//! Running a test again, inside namespaces of its own.

use std::process::{Command, Stdio};
use std::{env, thread};

use super::{Job, Run, cgroup, janitor};

const INSIDE: &str = "VIGIL_TEST_INSIDE";
const PIDS: [&str; 4] = ["--pid", "--fork", "--kill-child", "--mount-proc"];

/// Runs `test` where it may mount things, and nothing else sees them. Call it as the whole of a `#[test]`.
#[track_caller]
pub fn in_mount_namespace(test: impl FnOnce()) {
    inside(&["--mount"], test);
}

/// Runs `test` with pids and mounts of its own. When it ends, so does every process that it started.
#[track_caller]
pub fn in_pid_namespace(test: impl FnOnce()) {
    inside(&PIDS, test);
}

/// The same for a test that may run for hours. It has no limit as a whole, and its stderr is shown as it comes.
#[track_caller]
pub fn in_pid_namespace_at_length(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let job = Job::start(again(&PIDS).stdin(Stdio::null()).stdout(Stdio::piped()));
    while !job.process.ends() {}
    conclude(job);
}

#[track_caller]
fn inside(namespaces: &[&str], test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let job = again(namespaces).job();
    // Each wait inside has its own guard, and must be left to fail first and clean up.
    (0..10).any(|_| job.process.ends());
    conclude(job);
}

fn test_name() -> String {
    thread::current().name().expect("the test's name").to_owned()
}

/// The command that runs this test alone in new namespaces.
fn again(namespaces: &[&str]) -> Command {
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    // The shell stays as the first process, which reaps orphans as an init does.
    unshare.args(namespaces).args(["sh", "-c", "\"$@\"; exit $?", "sh"]);
    unshare.arg(env::current_exe().unwrap()).args([&test_name(), "--exact", "--nocapture", "--include-ignored"]);
    unshare.env(INSIDE, "1").env("VIGIL_TEST_CGROUP", cgroup::base()).env(janitor::SHARED_PREFIX, janitor::prefix());
    unshare
}

#[track_caller]
fn conclude(job: Job) {
    let output = job.finish();
    print!("{}", output.out());
    eprint!("{}", output.err());
    let passed = output.status.success() && output.out().contains(" 1 passed;");
    assert!(passed, "{} failed inside its namespace", test_name());
}
