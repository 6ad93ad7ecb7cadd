//! The cgroup directory that holds all of one vigil: its parts, and who may use it.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, eaccess};

use super::group::{self, AGENTS, Events};
use super::mount;
use crate::lifecycle::Signal;
use crate::linux::pidfd::Pidfd;

pub const KEEPER: &str = "keeper";
pub const DAEMON: &str = "daemon";
/// Holds a cgroup for each notification's command.
pub const NOTIFY: &str = "notify";
/// What vigil makes in a root that is not a unit's.
pub const PARTS: [&str; 4] = [AGENTS, DAEMON, KEEPER, NOTIFY];
/// Under systemd, the process that replaces a dead keeper.
pub const STUB: &str = "stub";
/// Has the keeper look at its files, and the stub at the keeper's binary. A version that does not know it ignores it.
pub const NUDGE: nix::sys::signal::Signal = nix::sys::signal::Signal::SIGURG;

/// Sends [`NUDGE`] to the processes in one of a root's parts, and says whether there was any.
pub fn nudge(root: &Path, part: &str) -> bool {
    let listed = || group::pids_below(&root.join(part)).unwrap_or_default().into_iter().filter(|pid| *pid > 0);
    let opened: Vec<_> = listed().filter_map(|pid| Some((pid, Pidfd::open(pid).ok()??))).collect();
    // A pid that is listed after its pidfd was opened is that pidfd's process, unless that has ended.
    let inside = opened.iter().filter(|(pid, _)| listed().any(|found| found == *pid));
    inside.filter(|(_, pidfd)| pidfd.signal(Signal(NUDGE as i32)).is_ok()).count() > 0
}

/// Whether `dir` is the cgroup of one of vigil's systemd units, which systemd makes and removes.
pub fn is_unit(dir: &Path) -> bool {
    dir.file_name().is_some_and(|name| name.as_bytes().starts_with(b"vigil") && name.as_bytes().ends_with(b".service"))
}

/// Whether an agent lives below `root`. A cgroup that cannot be read is not known to be empty.
pub fn has_agents(root: &Path) -> bool {
    is_populated(&root.join(AGENTS))
}

pub fn is_populated(dir: &Path) -> bool {
    Events::read(dir).map_or(true, |events| events.populated)
}

/// Whether `dir` is empty, or becomes so within `patience`.
pub fn empties(dir: &Path, patience: Duration) -> bool {
    Events::await_empty(dir, patience).is_ok_and(|events| !events.populated)
}

/// Makes `<root>/<name>`. Some kernels kill a newcomer to a cgroup that once got `cgroup.kill`, so an empty one is made anew.
pub fn fresh(root: &Path, name: &str) -> io::Result<PathBuf> {
    let dir = root.join(name);
    fs::remove_dir(&dir).ok();
    fs::create_dir_all(&dir).map(|()| dir)
}

/// Whether this process may make cgroups in `dir` and move processes into it.
pub fn is_writable(dir: &Path) -> bool {
    [dir, &dir.join("cgroup.procs")].into_iter().all(|path| eaccess(path, AccessFlags::W_OK).is_ok())
}

/// Whether this process could move into `root`, which takes write access to the nearest cgroup above both.
pub fn can_enter(root: &Path) -> bool {
    match mount::own_dir() {
        Ok(own) => own.ancestors().find(|dir| root.starts_with(dir)).is_none_or(is_writable),
        Err(_) => true,
    }
}

/// Whether `clone3` gets past the seccomp filter, so that a process can be born in its cgroup.
pub fn can_clone_into() -> bool {
    // SAFETY: the kernel refuses arguments of size 0 before it reads them or makes a process.
    unsafe { libc::syscall(libc::SYS_clone3, std::ptr::null::<u8>(), 0) };
    nix::Error::last() == nix::Error::EINVAL
}
