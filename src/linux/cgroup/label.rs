//! Extended attributes, by which a cgroup names its home, its run and its main process.
//!
//! They live in the kernel, so they last exactly as long as the cgroup, whatever becomes of the database.

use std::ffi::{CStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, fgetxattr, getxattr, setxattr};
use rustix::io::Errno;

use super::{group, mount};

/// On the root: the home that owns it.
const HOME: &CStr = c"user.vigil.home";
/// On `<run>/`: enough of the run's record to adopt it.
pub const RUN: &CStr = c"user.vigil.run";
/// On `<run>/`: who has had TERM.
pub const TERMED: &CStr = c"user.vigil.termed";
/// On `<run>/`: the forks that were refused in subagents' cgroups which are gone, where the kernel forgets them.
pub const DENIED: &CStr = c"user.vigil.denied";
/// On a cgroup of its own: a stop that the database could not take.
pub const STOP: &CStr = c"user.vigil.stop";
/// On `<run>/main/`: the [`Birth`] of the main process.
pub const BIRTH: &CStr = c"user.vigil.birth";
/// The longest value that the kernel takes.
pub const VALUE_MAX: usize = 64 << 10;

pub fn read(dir: &Path, name: &CStr) -> io::Result<Option<Vec<u8>>> {
    let mut value = Vec::with_capacity(VALUE_MAX);
    match getxattr(dir, name, rustix::buffer::spare_capacity(&mut value)) {
        Ok(_) => Ok(Some(value)),
        Err(Errno::NODATA | Errno::NOENT) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub fn write(dir: &Path, name: &CStr, value: &[u8]) -> io::Result<()> {
    Ok(setxattr(dir, name, value, XattrFlags::empty())?)
}

/// The count in [`DENIED`] of an open cgroup. A missing or malformed label counts none.
pub fn denied(dir: impl AsFd) -> io::Result<u64> {
    let mut count = [0; 8];
    match fgetxattr(dir, DENIED, &mut count) {
        Ok(8) => Ok(u64::from_ne_bytes(count)),
        Ok(_) | Err(Errno::NODATA | Errno::RANGE) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

/// Whether systemd-oomd has chosen this cgroup. It writes the first label before it kills, and the second after.
/// Its early versions write only the second.
pub fn is_marked_by_oomd(dir: &Path) -> io::Result<bool> {
    Ok(read(dir, c"user.oomd_ooms")?.is_some() || read(dir, c"user.oomd_kill")?.is_some())
}

pub fn home_of(root: &Path) -> io::Result<Option<PathBuf>> {
    Ok(read(root, HOME)?.map(|home| OsString::from_vec(home).into()))
}

pub fn set_home(root: &Path, home: &Path) -> io::Result<()> {
    write(root, HOME, home.as_os_str().as_bytes())
}

/// The home of the run that this process is in.
pub fn enclosing_home() -> Option<PathBuf> {
    group::runs_in(&mount::membership("self").ok()?).next()?;
    mount::own_dir().ok()?.ancestors().find_map(|dir| home_of(dir).ok().flatten())
}

/// What a new process writes on its own cgroup before it executes the command, and again if that
/// fails. So a launch is known to have happened, and to whom, whichever of vigil's processes dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Birth {
    pub pid: u32,
    /// Why the command was not executed, or 0.
    pub errno: i32,
    /// `CLOCK_BOOTTIME` in nanoseconds. A process with this pid that started later is another one.
    pub at: u64,
}

impl Birth {
    /// Allocates nothing, so a child can call it between clone and exec.
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.pid) | u128::from(self.errno as u32) << 32 | u128::from(self.at) << 64).to_le_bytes()
    }

    /// Reads it from the open directory `main`.
    pub fn read(main: impl AsFd) -> io::Result<Option<Self>> {
        let mut value = [0; 16];
        let bits = match fgetxattr(main, BIRTH, &mut value) {
            Ok(16) => u128::from_le_bytes(value),
            Ok(_) | Err(Errno::NODATA | Errno::RANGE) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        Ok(Some(Self { pid: bits as u32, errno: (bits >> 32) as i32, at: (bits >> 64) as u64 }))
    }
}
