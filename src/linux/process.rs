//! What `/proc` says about a process, read so that a reused pid cannot be mistaken for it.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use procfs::FromRead;
use procfs::process::Stat;

use super::pidfd::Pidfd;
use crate::lifecycle::Exit;
pub use crate::lifecycle::Identity;

/// Names this boot of this kernel.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The pid that was given out last in this namespace.
pub fn last_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().next_back()?.parse().ok()
}

/// `/proc/PID/stat`. None means only that it is not there to read, which `hidepid` can cause too.
pub fn stat(pid: u32) -> io::Result<Option<Stat>> {
    let mut text = [0; 2048];
    match fs::File::open(format!("/proc/{pid}/stat")).and_then(|mut file| file.read(&mut text)) {
        Ok(length) => Stat::from_read(&text[..length]).map(Some).map_err(io::Error::other),
        Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The `stat` of the process behind `pidfd`, which had `pid`. None means that it has been reaped.
pub fn stat_of(pidfd: &Pidfd, pid: u32) -> io::Result<Option<Stat>> {
    let read = stat(pid);
    if !pidfd.owns_pid() {
        return Ok(None);
    }
    read?.map(Some).ok_or_else(|| io::Error::new(ErrorKind::PermissionDenied, format!("/proc hides process {pid}")))
}

impl Identity {
    /// Opens whichever process has `pid` now, zombie or not.
    pub fn find(pid: u32) -> io::Result<Option<(Self, Pidfd)>> {
        let Some(pidfd) = Pidfd::open(pid)? else {
            return Ok(None);
        };
        Ok(stat_of(&pidfd, pid)?.map(|stat| (Self { pid, born_by: stat.starttime }, pidfd)))
    }

    /// The process that had `pid` at `boot_nanos` on `CLOCK_BOOTTIME`.
    pub fn alive_at(pid: u32, boot_nanos: u64) -> Self {
        Self { pid, born_by: boot_nanos / (1_000_000_000 / rustix::param::clock_ticks_per_second()) }
    }

    /// Opens this process again. None means that it has been reaped, whoever has its pid now.
    pub fn open(self) -> io::Result<Option<Pidfd>> {
        Ok(Self::find(self.pid)?.filter(|(found, _)| found.born_by <= self.born_by).map(|(_, pidfd)| pidfd))
    }
}

/// The result of a process that has ended and is not this one's child, where the kernel still gives it.
/// None means that it no longer does. A failure says nothing either way.
pub fn exit_of(pidfd: &Pidfd, pid: u32) -> io::Result<Option<Exit>> {
    match zombie_exit(pidfd, pid) {
        Ok(Some(exit)) => Ok(Some(exit)),
        unread => pidfd.kept_exit()?.map_or(unread, |exit| Ok(Some(exit))),
    }
}

/// The result of a zombie whose `stat` is open already. None where that file alone does not prove it.
pub fn exit_in(stat: &fs::File) -> Option<Exit> {
    let mut text = [0; 2048];
    let length = stat.read_at(&mut text, 0).ok()?;
    let stat = Stat::from_read(&text[..length]).ok().filter(|stat| stat.state == 'Z')?;
    // Without ptrace access both of these fields read 0.
    stat.exit_code.filter(|status| *status != 0 || stat.wchan != 0).map(Exit::from_wait_status)
}

fn zombie_exit(pidfd: &Pidfd, pid: u32) -> io::Result<Option<Exit>> {
    let read = || {
        let status = stat(pid)?.and_then(|stat| stat.exit_code);
        // Without ptrace access the field reads 0. Following `ns/pid` takes the same access.
        if status == Some(0) {
            fs::read_link(format!("/proc/{pid}/ns/pid"))?;
        }
        Ok::<_, io::Error>(status)
    };
    match read() {
        _ if !pidfd.owns_pid() => Ok(None),
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => Ok(None),
        status => Ok(status?.map(Exit::from_wait_status)),
    }
}

/// Whether the process is one of the kernel's own threads.
pub fn is_kernel_thread(pid: u32) -> io::Result<bool> {
    const PF_KTHREAD: u32 = 0x0020_0000;
    Ok(stat(pid)?.is_some_and(|stat| stat.flags & PF_KTHREAD != 0))
}

/// Whether the process has begun to exit, or has a KILL waiting, or a TERM that it does nothing about.
///
/// The kernel turns such a TERM into KILL at once, unless the process is frozen or has another signal to see to.
pub fn is_dying(pid: u32) -> bool {
    const PF_EXITING_OR_SIGNALED: u32 = 0x4 | 0x400;
    const FATAL: u64 = 1 << (libc::SIGKILL - 1) | 1 << (libc::SIGTERM - 1);
    let status = procfs::process::Status::from_file(format!("/proc/{pid}/status"));
    let killed = status.is_ok_and(|it| (it.sigpnd | it.shdpnd) & !(it.sigblk | it.sigign | it.sigcgt) & FATAL != 0);
    killed || stat(pid).is_ok_and(|stat| stat.is_none_or(|stat| stat.flags & PF_EXITING_OR_SIGNALED != 0))
}

/// A process's parent and arguments.
#[derive(Clone, Debug)]
pub struct Description {
    pub pid: u32,
    pub parent_pid: u32,
    pub command: Vec<OsString>,
}

/// None if the process is gone.
pub fn describe(pid: u32) -> Option<Description> {
    let stat = stat(pid).ok()??;
    let command = arguments(pid, usize::MAX).unwrap_or_else(|| vec![stat.comm.into()]);
    Some(Description { pid, parent_pid: stat.ppid as u32, command })
}

/// A process's arguments, as far as their first `bytes`. None if it shows none, as in its `exec` or its exit.
pub fn arguments(pid: u32, bytes: usize) -> Option<Vec<OsString>> {
    let mut line = Vec::new();
    fs::File::open(format!("/proc/{pid}/cmdline")).ok()?.take(bytes as u64).read_to_end(&mut line).ok()?;
    if line.len() == bytes
        && let Err(cut) = str::from_utf8(&line)
        && cut.error_len().is_none()
    {
        line.truncate(cut.valid_up_to());
    }
    let line = Some(line.strip_suffix(b"\0").unwrap_or(&line)).filter(|line| !line.is_empty())?;
    Some(line.split(|byte| *byte == 0).map(|argument| OsString::from_vec(argument.to_vec())).collect())
}

/// A process's limit on descriptors.
#[derive(Clone, Copy, Debug)]
pub struct OpenFiles {
    pub soft: u64,
    pub hard: u64,
}

/// None where this process may not ask.
pub fn open_files(pid: u32) -> Option<OpenFiles> {
    let pid = i32::try_from(pid).ok().filter(|pid| *pid > 0)?;
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: a null new limit only reads, and `limit` outlives the call.
    let result = unsafe { libc::prlimit64(pid, libc::RLIMIT_NOFILE, std::ptr::null(), &raw mut limit) };
    (result == 0).then_some(OpenFiles { soft: limit.rlim_cur, hard: limit.rlim_max })
}

/// Raises this process's descriptor limit as far as it may go.
pub fn raise_open_files() -> io::Result<()> {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// Returns the heap's free pages to the kernel. glibc keeps those that lie below anything still in use.
pub fn give_back_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only releases memory that the allocator holds as free.
    unsafe {
        libc::malloc_trim(0);
    }
}
