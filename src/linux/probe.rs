//! Tokens that name one process for good, and the check of whether it still lives.
//!
//! Callers store tokens, so the text form is fixed: `v1:PID:START:NAMESPACE:BOOT`. The boot id has a
//! fixed length and comes last, so a token that was cut short is refused and never names another process.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs, thread};

use serde::Serialize;

use super::pidfd::Pidfd;
use super::{clock, process};

const SECOND: i64 = 1_000_000_000;

/// One process among all those of every host and boot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessToken {
    pub pid: u32,
    /// The process started less than one clock tick after this many nanoseconds since boot.
    start: i64,
    scope: PidScope,
}

/// Where a pid has its meaning.
#[derive(Clone, Debug, PartialEq, Eq)]
struct PidScope {
    /// The pid namespace's inode. It is reused only once the namespace is dead, and all its processes with it.
    namespace: u64,
    boot: String,
}

/// What a probe found. It decides the [`Answer`].
#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Finding {
    Running,
    /// No process has the pid.
    Gone,
    /// The pid's holder has ended, and may not be reaped yet.
    Ended,
    PidReused,
    /// The caller vouches for the host, and it has booted since.
    Rebooted,
    /// Another host, or another boot of this one. Clones of an image share a machine id, so nothing tells them apart.
    OtherBoot,
    OtherPidNamespace,
    /// Why.
    Unreadable(String),
}

/// Whether a token's process lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Answer {
    Alive,
    Exited,
    Unknown,
}

impl Finding {
    pub fn answer(&self) -> Answer {
        match self {
            Self::Running => Answer::Alive,
            Self::Gone | Self::Ended | Self::PidReused | Self::Rebooted => Answer::Exited,
            Self::OtherBoot | Self::OtherPidNamespace | Self::Unreadable(_) => Answer::Unknown,
        }
    }
}

impl ProcessToken {
    /// Names whichever process has `pid` now, zombie or not. None means that no process has it.
    pub fn identify(pid: u32) -> io::Result<Option<Self>> {
        let scope = PidScope::here()?;
        let Some(pidfd) = Pidfd::open(pid)? else {
            return Ok(None);
        };
        let Some(start) = start_of(&pidfd)? else {
            return Ok(None);
        };
        // Start times have the grain of a tick. Once this one is over, the pid's next holder gets another.
        let now = clock::since_boot().cast_signed() - boot_offset()?;
        if let Ok(rest) = u64::try_from(start + tick() - now) {
            thread::sleep(Duration::from_nanos(rest));
        }
        Ok(Some(Self { pid, start, scope }))
    }

    /// Looks for the process. `same_host` is the caller's word that the token was made on this machine.
    pub fn probe(&self, same_host: bool) -> Finding {
        self.look(same_host).unwrap_or_else(|error| Finding::Unreadable(error.to_string()))
    }

    fn look(&self, same_host: bool) -> io::Result<Finding> {
        let here = PidScope::here()?;
        if here.boot != self.scope.boot {
            return Ok(if same_host { Finding::Rebooted } else { Finding::OtherBoot });
        }
        if here.namespace != self.scope.namespace {
            return Ok(Finding::OtherPidNamespace);
        }
        let Some(pidfd) = Pidfd::open(self.pid)? else {
            return Ok(Finding::Gone);
        };
        let start = start_of(&pidfd);
        // Asked last, so that it overrules a read that the exit spoiled. An ended holder need not be
        // identified: it is the token's process, or came after it. `/proc` cannot answer this, because it
        // shows a zombie as soon as the main thread exits, while other threads may live.
        if pidfd.has_ended()? {
            return Ok(Finding::Ended);
        }
        Ok(match start? {
            None => Finding::Gone,
            // Time namespaces that are offset by part of a tick round one start differently.
            Some(start) if start.abs_diff(self.start) < tick().unsigned_abs() => Finding::Running,
            Some(_) => Finding::PidReused,
        })
    }
}

impl PidScope {
    fn here() -> io::Result<Self> {
        let namespace = fs::metadata("/proc/self/ns/pid").map_err(reading("/proc/self/ns/pid"))?.ino();
        let boot = process::boot_id().map_err(reading("the boot id"))?;
        if !is_boot_id(&boot) {
            return Err(io::Error::other(format!("the boot id {boot:?} is not a UUID")));
        }
        Ok(Self { namespace, boot })
    }
}

fn reading(what: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot read {what}: {error}"))
}

fn is_boot_id(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-'))
}

/// Nanoseconds in one tick of the start times in `/proc`.
fn tick() -> i64 {
    SECOND / rustix::param::clock_ticks_per_second().cast_signed()
}

/// When a process started, on the host's own clock. None means that it has been reaped.
fn start_of(pidfd: &Pidfd) -> io::Result<Option<i64>> {
    // `/proc` may belong to an outer pid namespace. A pidfd's fdinfo gives the number that it uses.
    let Some(pid) = pidfd.pid().map_err(reading("/proc/self/fdinfo"))? else {
        return Ok(None);
    };
    let Some(stat) = process::stat_of(pidfd, pid).map_err(reading("the start time"))? else {
        return Ok(None);
    };
    // The kernel adds the reader's offset to an unsigned number, so a negative one may have wrapped.
    Ok(Some(stat.starttime.cast_signed().wrapping_mul(tick()).wrapping_sub(boot_offset()?)))
}

/// How far this process's time namespace sets the boot clock ahead of the host's, in nanoseconds.
fn boot_offset() -> io::Result<i64> {
    let own = match fs::read_link("/proc/self/ns/time") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        own => own?,
    };
    // The offsets that the kernel shows are those of the namespace for children.
    if own != fs::read_link("/proc/self/ns/time_for_children")? {
        return Err(io::Error::other("the clock offset is hidden, because children get another time namespace"));
    }
    let offsets = fs::read_to_string("/proc/self/timens_offsets").map_err(reading("/proc/self/timens_offsets"))?;
    let offset = offsets.lines().find_map(|line| {
        let (seconds, nanos) = line.strip_prefix("boottime")?.trim().split_once(' ')?;
        Some(seconds.parse::<i64>().ok()? * SECOND + nanos.trim().parse::<i64>().ok()?)
    });
    offset.ok_or_else(|| io::Error::other("/proc/self/timens_offsets has no boottime offset"))
}

impl fmt::Display for ProcessToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1:{}:{}:{}:{}", self.pid, self.start, self.scope.namespace, self.scope.boot)
    }
}

/// Why a text is not a token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token has version {0}, and this vigil reads version 1")]
    Newer(u32),
    #[error("the token is malformed")]
    Malformed,
}

impl FromStr for ProcessToken {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let (version, fields) = text.trim().split_once(':').ok_or(TokenError::Malformed)?;
        match version.strip_prefix('v').and_then(|number| number.parse().ok()) {
            Some(1) => parse_v1(fields).ok_or(TokenError::Malformed),
            Some(version @ 2..) => Err(TokenError::Newer(version)),
            _ => Err(TokenError::Malformed),
        }
    }
}

fn parse_v1(fields: &str) -> Option<ProcessToken> {
    let [pid, start, namespace, boot] = fields.splitn(4, ':').collect::<Vec<_>>().try_into().ok()?;
    let pid = pid.parse::<i32>().ok().filter(|pid| *pid > 0)?.cast_unsigned();
    let scope = PidScope { namespace: namespace.parse().ok()?, boot: is_boot_id(boot).then(|| boot.to_owned())? };
    Some(ProcessToken { pid, start: start.parse().ok()?, scope })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::Signal;

    const STORED: &str = "v1:4242:917340000000:4026531836:6f1c0a52-7d0e-4b57-9a43-0c1de2b8a911";

    #[test]
    fn a_stored_version_1_token_keeps_its_meaning() {
        let scope = PidScope { namespace: 4_026_531_836, boot: "6f1c0a52-7d0e-4b57-9a43-0c1de2b8a911".into() };
        let token = ProcessToken { pid: 4242, start: 917_340_000_000, scope };
        assert_eq!(token.to_string(), STORED);
        assert_eq!(format!("{STORED}\r\n").parse(), Ok(token));
    }

    #[test]
    fn a_token_cut_short_anywhere_is_refused() {
        for length in 0..STORED.len() {
            assert_eq!(STORED[..length].parse::<ProcessToken>(), Err(TokenError::Malformed), "{length}");
        }
    }

    #[test]
    fn a_process_whose_main_thread_exited_is_alive_while_another_thread_lives() {
        // SAFETY: the child only starts a thread, which the C library allows after a fork, and never returns.
        let pid = match unsafe { nix::unistd::fork() }.unwrap() {
            nix::unistd::ForkResult::Parent { child } => child.as_raw().cast_unsigned(),
            nix::unistd::ForkResult::Child => leave_one_thread(),
        };
        let pidfd = Pidfd::open(pid).unwrap().unwrap();
        let token = ProcessToken::identify(pid).unwrap().unwrap();
        // The kernel sends no event when a main thread exits alone.
        while process::stat(pid).unwrap().unwrap().state != 'Z' {
            thread::yield_now();
        }
        let with_a_thread = token.probe(false);
        pidfd.signal(Signal(libc::SIGKILL)).unwrap();
        nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid.cast_signed()), None).unwrap();
        assert_eq!((with_a_thread, token.probe(false)), (Finding::Running, Finding::Gone));
    }

    fn leave_one_thread() -> ! {
        extern "C" fn idle(_: *mut libc::c_void) -> *mut libc::c_void {
            loop {
                nix::unistd::pause();
            }
        }
        let mut id = 0;
        // SAFETY: `id` outlives the call, and nothing uses the descriptors or this thread's stack again.
        unsafe {
            // Other tests wait for their pipes to close.
            libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
            libc::pthread_create(&raw mut id, std::ptr::null(), idle, std::ptr::null_mut());
            libc::syscall(libc::SYS_exit, 0);
        }
        unreachable!("exit returned")
    }
}
