//! Which errors each system call can give, and what to call it in a report.
//!
//! The table follows the man pages. A call that is not in it can give none of the four errors, except for these:
//! `close` frees its descriptor even when it fails, and `brk` fails by returning the old break. A filter can imitate
//! neither.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt};

use libc::c_long;
use rustix::io::Errno;

use self::Fault::{Eio, Emfile, Enomem, Enospc};
use self::Object::{At, Fd, Nothing, Path};
use super::seccomp::Held;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Fault {
    Emfile,
    Enospc,
    Eio,
    Enomem,
}

impl Fault {
    pub fn errno(self) -> Errno {
        match self {
            Emfile => Errno::MFILE,
            Enospc => Errno::NOSPC,
            Eio => Errno::IO,
            Enomem => Errno::NOMEM,
        }
    }
}

/// Which argument says what a call works on.
#[derive(Clone, Copy)]
enum Object {
    Nothing,
    Fd(usize),
    Path(usize),
    /// A directory's descriptor, and then a path.
    At(usize),
}

type Row = (c_long, &'static str, Object, &'static [Fault]);

macro_rules! rows {
    ($($($call:ident)+ => $object:expr, $faults:expr;)+) => {
        &[$($((libc::$call, stringify!($call), $object, &$faults),)+)+]
    };
}

const CALLS: &[Row] = rows! {
    SYS_openat SYS_openat2 => At(0), [Emfile, Enospc, Enomem];
    SYS_read SYS_readv SYS_pread64 SYS_preadv SYS_ftruncate => Fd(0), [Eio];
    SYS_write SYS_writev SYS_pwrite64 SYS_pwritev SYS_fsync SYS_fdatasync SYS_fallocate => Fd(0), [Enospc, Eio];
    SYS_splice SYS_copy_file_range => Fd(2), [Enospc, Eio, Enomem];
    SYS_sendfile => Fd(0), [Eio, Enomem];
    SYS_tee SYS_fstat SYS_fgetxattr SYS_fremovexattr SYS_flistxattr => Fd(0), [Enomem];
    SYS_newfstatat SYS_statx => At(0), [Enomem];
    SYS_fstatfs SYS_fchmod SYS_fchown SYS_fchdir => Fd(0), [Eio, Enomem];
    SYS_statfs SYS_chdir => Path(0), [Eio, Enomem];
    SYS_faccessat SYS_faccessat2 SYS_readlinkat SYS_unlinkat SYS_fchmodat SYS_fchownat => At(0), [Eio, Enomem];
    SYS_mkdirat SYS_mknodat SYS_renameat2 => At(0), [Enospc, Enomem];
    SYS_linkat => At(2), [Enospc, Eio, Enomem];
    SYS_symlinkat => At(1), [Enospc, Eio, Enomem];
    SYS_setxattr SYS_lsetxattr => Path(0), [Enospc, Enomem];
    SYS_fsetxattr => Fd(0), [Enospc, Enomem];
    SYS_getxattr SYS_lgetxattr SYS_removexattr SYS_listxattr => Path(0), [Enomem];
    SYS_dup SYS_fcntl SYS_ioctl => Fd(0), [Emfile];
    SYS_pipe2 SYS_socketpair => Nothing, [Emfile];
    SYS_socket SYS_accept SYS_accept4 SYS_pidfd_open SYS_memfd_create SYS_clone3 => Nothing, [Emfile, Enomem];
    SYS_epoll_create1 SYS_eventfd2 SYS_signalfd4 SYS_timerfd_create SYS_inotify_init1 => Nothing, [Emfile, Enomem];
    SYS_pidfd_getfd => Nothing, [Emfile];
    SYS_epoll_ctl => Fd(2), [Enospc, Enomem];
    SYS_inotify_add_watch => Path(1), [Enospc, Enomem];
    SYS_bind SYS_sendto SYS_sendmsg SYS_recvfrom SYS_recvmsg SYS_ppoll SYS_pselect6 => Nothing, [Enomem];
    SYS_mmap SYS_mremap SYS_mprotect SYS_clone => Nothing, [Enomem];
    SYS_execve => Path(0), [Emfile, Eio, Enomem];
    SYS_execveat => At(0), [Emfile, Eio, Enomem];
};

/// The calls that newer architectures have only in the forms above.
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[Row] = rows! {
    SYS_open => Path(0), [Emfile, Enospc, Enomem];
    SYS_stat SYS_lstat SYS_rmdir SYS_chown => Path(0), [Enomem];
    SYS_access SYS_readlink SYS_unlink SYS_chmod => Path(0), [Eio, Enomem];
    SYS_mkdir SYS_mknod SYS_rename => Path(0), [Enospc, Enomem];
    SYS_renameat => At(0), [Enospc, Enomem];
    SYS_link SYS_symlink => Path(1), [Enospc, Eio, Enomem];
    SYS_pipe => Nothing, [Emfile];
    SYS_poll SYS_select SYS_fork SYS_vfork => Nothing, [Enomem];
};
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[Row] = &[];

/// Every call that can fail.
pub fn numbers() -> impl Iterator<Item = c_long> {
    CALLS.iter().chain(OLDER_CALLS).map(|row| row.0)
}

/// A call that is being held, with its row of the table.
pub struct Call<'a> {
    held: &'a Held,
    name: &'static str,
    object: Object,
    faults: &'static [Fault],
}

impl<'a> Call<'a> {
    pub fn of(held: &'a Held) -> Self {
        let &(_, name, object, faults) = CALLS.iter().chain(OLDER_CALLS).find(|row| row.0 == held.number).unwrap();
        Self { held, name: name.trim_start_matches("SYS_"), object, faults }
    }

    /// The errors that it can give with these arguments.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        self.faults.iter().copied().filter(|fault| self.can_give(*fault))
    }

    pub fn can_give(&self, fault: Fault) -> bool {
        let args = self.held.args.map(|argument| argument as i32);
        let first_word = |index| self.memory(index).first_chunk().copied().map_or(0, i32::from_ne_bytes);
        self.faults.contains(&fault)
            && match (self.name, fault, self.object) {
                ("open", Enospc, _) => args[1] & libc::O_CREAT != 0,
                ("openat", Enospc, _) => args[2] & libc::O_CREAT != 0,
                ("openat2", Enospc, _) => first_word(2) & libc::O_CREAT != 0,
                ("fcntl", ..) => matches!(args[1], libc::F_DUPFD | libc::F_DUPFD_CLOEXEC),
                ("ioctl", ..) => args[1] == libc::TIOCGPTPEER as i32,
                ("clone3", Emfile, _) => first_word(0) & libc::CLONE_PIDFD != 0,
                ("epoll_ctl", ..) => args[1] == libc::EPOLL_CTL_ADD,
                (_, Enospc | Eio, Fd(index)) => self.is_file(index),
                _ => true,
            }
    }

    /// The call and what it works on, without the ids and numbers that differ between two runs. `own` is the name of
    /// the test's scratch directory and of its cgroup.
    pub fn describe(&self, own: &str) -> String {
        let object = match self.object {
            Nothing => return self.name.to_owned(),
            Fd(index) => self.target(index),
            Path(index) => self.path(index),
            At(index) => std::path::Path::new(&self.target(index)).join(self.path(index + 1)).display().to_string(),
        };
        let object = object.rsplit_once(own).map_or(&*object, |(_, below)| below.trim_start_matches('/'));
        let is_mark = |c: char| !c.is_alphanumeric() && c != '_';
        let pieces = object.trim_end_matches(" (deleted)").trim_end_matches('/').split_inclusive(is_mark);
        let general = pieces.map(|piece| match piece.trim_end_matches(is_mark) {
            word if word.starts_with("r_") => piece.replacen(word, "RUN", 1),
            word if !word.is_empty() && word.chars().all(|c| c.is_ascii_digit()) => piece.replacen(word, "N", 1),
            _ => piece.replace(' ', "_"),
        });
        format!("{}({})", self.name, general.collect::<String>())
    }

    fn descriptor(&self, index: usize) -> String {
        format!("/proc/{}/fd/{}", self.held.thread, self.held.args[index] as i32)
    }

    fn target(&self, index: usize) -> String {
        fs::read_link(self.descriptor(index)).unwrap_or_default().display().to_string()
    }

    /// Pipes, sockets, terminals and the like have no disk that could fail or fill.
    fn is_file(&self, index: usize) -> bool {
        let kind = fs::metadata(self.descriptor(index)).map(|found| found.file_type());
        self.target(index).starts_with('/') && kind.is_ok_and(|kind| !kind.is_fifo() && !kind.is_char_device())
    }

    /// The first bytes that an argument points to.
    fn memory(&self, index: usize) -> [u8; 512] {
        let mut bytes = [0; 512];
        let memory = File::open(format!("/proc/{}/mem", self.held.thread));
        // The read stops short at the end of a mapping, and fails if the caller has been killed.
        let _ = memory.and_then(|memory| memory.read_at(&mut bytes, self.held.args[index]));
        bytes
    }

    fn path(&self, index: usize) -> String {
        String::from_utf8_lossy(self.memory(index).split(|byte| *byte == 0).next().unwrap()).into_owned()
    }
}
