//! Running another binary in this process, and taking up the descriptors that were left open for it.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::fcntl::AtFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::backoff::insist;

/// Opens an executable, so that it stays the same file whatever is renamed over its path.
pub fn open_binary(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// The binary that this process runs, even if it was deleted.
pub fn own_binary() -> io::Result<OwnedFd> {
    open_binary(Path::new("/proc/self/exe"))
}

/// Calls this thread `vigil` in `ps`. Before Linux 6.14, a binary run by descriptor is named after the number.
pub fn restore_name() {
    let _ = rustix::thread::set_name(c"vigil");
}

/// Variables as `NAME=VALUE`, which is how `exec` takes them.
pub fn environment(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Vec<OsString> {
    variables.into_iter().map(|(name, value)| [name, value].join(OsStr::new("="))).collect()
}

/// Executes `binary` with `kept` left open under their present numbers. If that fails, nothing has changed.
pub fn replace(
    binary: BorrowedFd<'_>,
    args: &[impl AsRef<OsStr>],
    env: &[impl AsRef<OsStr>],
    kept: &[BorrowedFd<'_>],
) -> io::Result<Infallible> {
    let (args, env) = (c_strings(args)?, c_strings(env)?);
    let result = kept
        .iter()
        .try_for_each(|fd| insist(|| fcntl_setfd(fd, FdFlags::empty())))
        .and_then(|()| Ok(nix::unistd::execveat(binary, c"", &args, &env, AtFlags::AT_EMPTY_PATH)?));
    for fd in kept {
        let _ = insist(|| fcntl_setfd(fd, FdFlags::CLOEXEC));
    }
    result
}

fn c_strings(texts: &[impl AsRef<OsStr>]) -> io::Result<Vec<CString>> {
    texts.iter().map(|text| Ok(CString::new(text.as_ref().as_bytes())?)).collect()
}

/// Takes a descriptor that the previous program left open. Each can be taken once.
pub fn inherit(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call only reads the flags of whatever has that number.
    if !matches!(insist(|| nix::errno::Errno::result(unsafe { libc::fcntl(fd, libc::F_GETFD) })), Ok(0)) {
        return Err(io::Error::other(format!("descriptor {fd} was not inherited")));
    }
    // SAFETY: it is open, and every descriptor that this program owns is close-on-exec, so this one has no owner.
    let owned = unsafe { OwnedFd::from_raw_fd(fd) };
    insist(|| fcntl_setfd(&owned, FdFlags::CLOEXEC))?;
    Ok(owned)
}
