//! Running a test again, inside namespaces of its own.

use std::process::Command;
use std::{env, thread};

use super::{Run, cgroup};

const INSIDE: &str = "VIGIL_TEST_INSIDE";

/// Runs `test` where it may mount things, and nothing else sees them. Call it as the whole of a `#[test]`.
#[track_caller]
pub fn in_mount_namespace(test: impl FnOnce()) {
    inside(&["--mount"], test);
}

/// Runs `test` with pids and mounts of its own. When it ends, so does every process that it started.
#[track_caller]
pub fn in_pid_namespace(test: impl FnOnce()) {
    inside(&["--pid", "--fork", "--kill-child", "--mount-proc"], test);
}

#[track_caller]
fn inside(namespaces: &[&str], test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let name = thread::current().name().expect("the test's name").to_owned();
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    // The shell stays as the first process, which reaps orphans as an init does.
    unshare.args(namespaces).args(["sh", "-c", "\"$@\"; exit $?", "sh"]);
    unshare.arg(env::current_exe().unwrap()).args([&name, "--exact", "--nocapture"]);
    let job = unshare.env(INSIDE, "1").env("VIGIL_TEST_CGROUP", cgroup::base()).job();
    // Each wait inside has its own guard, and must be left to fail first and clean up.
    (0..10).any(|_| job.process.ends());
    let output = job.finish();
    print!("{}", output.out());
    eprint!("{}", output.err());
    assert!(output.status.success() && output.out().contains(" 1 passed;"), "{name} failed inside its namespace");
}
