//! Where the cgroup v2 hierarchy is, and where a process is in it.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// The cgroup v2 path of `process` (a pid, or `self`), from the root of this process's cgroup namespace.
pub fn membership(process: impl std::fmt::Display) -> io::Result<PathBuf> {
    let listed = fs::read(format!("/proc/{process}/cgroup"))?;
    let path = listed.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"0::"));
    let path = path.ok_or_else(|| io::Error::other("the process is in no cgroup v2 hierarchy"))?;
    Ok(OsString::from_vec(path.to_vec()).into())
}

/// The directory of this process's own cgroup.
pub fn own_dir() -> io::Result<PathBuf> {
    Err(io::ErrorKind::Unsupported.into())
}
