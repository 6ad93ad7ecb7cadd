//! A file system in memory, which a test can fill at once. Mount it only inside a mount namespace.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::common::*;

/// A limit that no test comes near. Only what is written takes memory.
const ROOMY: u64 = 16 << 30;
/// What others may write between a look at the file system and its shrinking.
const MARGIN: u64 = 256 << 10;

/// Dropping it unmounts it.
pub struct Tmpfs {
    dir: PathBuf,
}

/// Dropping it frees the space again.
pub struct Filled<'a>(&'a Tmpfs);

impl Tmpfs {
    pub fn mount(dir: &Path) -> Self {
        fs::create_dir_all(dir).unwrap();
        let tmpfs = Self { dir: dir.into() };
        tmpfs.set(0, ROOMY).expect("cannot mount a tmpfs");
        tmpfs
    }

    pub fn used(&self) -> u64 {
        let found = rustix::fs::statvfs(&self.dir).unwrap();
        (found.f_blocks - found.f_bfree) * found.f_frsize
    }

    /// Leaves about `free` bytes. It shrinks the file system first, since writing gigabytes would take seconds.
    pub fn fill(&self, free: u64) -> Filled<'_> {
        until("the tmpfs to shrink", || self.set(libc::MS_REMOUNT, self.used() + free.max(MARGIN)).is_ok());
        let mut filler = File::create(self.filler()).unwrap();
        if free == 0 {
            assert_eq!(io::copy(&mut io::repeat(0), &mut filler).unwrap_err().kind(), ErrorKind::StorageFull);
        }
        Filled(self)
    }

    fn filler(&self) -> PathBuf {
        self.dir.join("filler")
    }

    fn c_dir(&self) -> CString {
        CString::new(self.dir.as_os_str().as_bytes()).unwrap()
    }

    fn set(&self, flags: libc::c_ulong, size: u64) -> io::Result<()> {
        let (dir, kind, options) = (self.c_dir(), c"tmpfs", CString::new(format!("size={size},mode=700")).unwrap());
        // SAFETY: each pointer is to a C string that outlives the call.
        let result = unsafe { libc::mount(kind.as_ptr(), dir.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast()) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl Drop for Filled<'_> {
    fn drop(&mut self) {
        self.0.set(libc::MS_REMOUNT, ROOMY).unwrap();
        fs::remove_file(self.0.filler()).unwrap();
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        // SAFETY: the path is a C string that outlives the call.
        unsafe { libc::umount2(self.c_dir().as_ptr(), libc::MNT_DETACH) };
    }
}
