//! Visiting every cgroup below one, however deep.
//!
//! An agent can nest cgroups until no path names them and no stack or descriptor table could hold a level each.
//! So the walk keeps one directory open, and climbs through `..`. That is safe because cgroup v2 allows no rename.

use std::ffi::{CStr, CString};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawDir, openat};

/// A cgroup can only be removed while it is empty, so one that is gone holds nothing.
pub fn or_gone<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV) => {
            Ok(T::default())
        }
        result => result,
    }
}

/// Opens a file or a directory for reading.
pub fn open_in(dir: impl AsFd, name: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    Ok(openat(dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Calls `enter` on `top` and on each cgroup below it. Once all that is below a cgroup has been visited, `leave` gets
/// its parent and its name, except for `top`. A cgroup that vanishes meanwhile is passed over.
pub fn walk(
    top: &Path,
    mut enter: impl FnMut(BorrowedFd<'_>) -> io::Result<()>,
    mut leave: impl FnMut(BorrowedFd<'_>, &CStr) -> io::Result<()>,
) -> io::Result<()> {
    enum Move {
        Into(CString),
        OutOf(CString),
    }
    let Some(mut here) = or_gone(open_in(CWD, top).map(Some))? else {
        return Ok(());
    };
    let mut visit = |dir: &OwnedFd| or_gone(enter(dir.as_fd()).and_then(|()| names_in(dir)));
    let mut moves: Vec<_> = visit(&here)?.into_iter().map(Move::Into).collect();
    while let Some(next) = moves.pop() {
        match next {
            Move::Into(name) => {
                if let Some(child) = or_gone(open_in(&here, &name).map(Some))? {
                    here = child;
                    moves.push(Move::OutOf(name));
                    moves.extend(visit(&here)?.into_iter().map(Move::Into));
                }
            }
            Move::OutOf(name) => {
                here = open_in(&here, c"..")?;
                or_gone(leave(here.as_fd(), &name))?;
            }
        }
    }
    Ok(())
}

/// The names of the cgroups directly below `dir`.
fn names_in(dir: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let (mut entries, mut names) = (RawDir::new(dir, &mut buffer), Vec::new());
    while let Some(entry) = entries.next().transpose()? {
        if entry.file_type() == FileType::Directory && ![c".", c".."].contains(&entry.file_name()) {
            names.push(entry.file_name().to_owned());
        }
    }
    Ok(names)
}
