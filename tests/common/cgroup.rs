//! The cgroups of tests, read without any of vigil's code.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, fs};

use rustix::fs::{Access, access};

const REMEDY: &str = "the tests need a cgroup v2 directory that this user can write. Run them as root, or with \
    `systemd-run --user --scope -p Delegate=yes cargo test`, or from inside a delegated subtree";

static BASE: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let given = env::var_os("VIGIL_TEST_CGROUP").map(PathBuf::from);
    given.or_else(writable_ancestor).or_else(enter_delegated_scope).inspect(|base| super::janitor::look_in(base))
});

/// The directory in which each test makes its root.
pub fn base() -> &'static Path {
    BASE.as_deref().expect(REMEDY)
}

/// Where cgroup v2 is mounted.
pub fn mount() -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    mounts.lines().find(|line| line.contains(" - cgroup2 "))?.split(' ').nth(4).map(PathBuf::from)
}

/// The directory of the cgroup that a process is in.
pub fn of(pid: u32) -> Option<PathBuf> {
    let listed = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    Some(mount()?.join(listed.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

/// The highest one, since only a cgroup with no process of its own can hand controllers down.
fn writable_ancestor() -> Option<PathBuf> {
    let writable = |dir: &&Path| access(dir.join("cgroup.procs"), Access::WRITE_OK).is_ok();
    of(process::id())?.ancestors().take_while(writable).last().map(Path::to_path_buf)
}

/// A login session's own cgroup belongs to root, so ask the user's systemd for one that does not.
fn enter_delegated_scope() -> Option<PathBuf> {
    let pid = process::id().to_string();
    Command::new("busctl")
        .args(["--user", "--quiet", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        .args([&format!("vigil-tests-{pid}.scope"), "fail", "2", "PIDs", "au", "1", &pid, "Delegate", "b", "true", "0"])
        .status()
        .ok()
        .filter(|status| status.success())?;
    super::try_eventually(writable_ancestor)
}

/// Whether `key` is 1 in the `cgroup.events` of `dir`. A missing directory holds nothing.
fn flag(dir: &Path, key: &str) -> bool {
    fs::read_to_string(dir.join("cgroup.events")).is_ok_and(|events| events.contains(&format!("{key} 1")))
}

/// Whether any process is in `dir` or below it.
pub fn populated(dir: impl AsRef<Path>) -> bool {
    flag(dir.as_ref(), "populated")
}

/// Whether every process in `dir` and below it is frozen.
pub fn frozen(dir: impl AsRef<Path>) -> bool {
    flag(dir.as_ref(), "frozen")
}

/// The cgroups directly below `dir`.
pub fn children(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

/// The processes in `dir` and below it.
pub fn pids(dir: impl AsRef<Path>) -> Vec<u32> {
    let own = fs::read_to_string(dir.as_ref().join("cgroup.procs")).unwrap_or_default();
    own.lines().map(|pid| pid.parse().unwrap()).chain(children(dir).into_iter().flat_map(pids)).collect()
}

/// Kills everything in a test's root and removes it. False means that something survived.
pub fn destroy(root: &Path) -> bool {
    // A process that is starting the daemon can add to the tree between any two steps, so all of them are repeated.
    let gone = || {
        let _ = fs::write(root.join("cgroup.kill"), "1");
        remove(root);
        (!root.exists()).then_some(())
    };
    super::try_eventually(gone).is_some()
}

fn remove(dir: &Path) {
    children(dir).iter().for_each(|child| remove(child));
    let _ = fs::remove_dir(dir);
}
