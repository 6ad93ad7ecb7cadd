//! Reading a process's priorities, limits and groups, and giving them to this one.

use std::io;
use std::sync::LazyLock;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Resource};
use rustix::thread::CpuSet;

use crate::backoff::may_pass;
use crate::lifecycle::{Attributes, Groups, ResourceLimits, UNLIMITED};

const IOPRIO_WHO_PROCESS: i32 = 1;
/// Long enough to tell of an exit with cold caches, and shorter than the kernel's usual turn.
const SHORT_TURN_NANOS: u64 = 400_000;
const OWN_OOM_SCORE: &std::ffi::CStr = c"/proc/self/oom_score_adj";

/// The soft limits that the kernel starts with, where that is less than the hard one.
const USUAL_SOFT: [(Resource, u64); 4] =
    [(Resource::Stack, 8 << 20), (Resource::Core, 0), (Resource::Nice, 0), (Resource::Rtprio, 0)];

// SAFETY: the call takes no pointer.
static ONLINE_CPUS: LazyLock<i64> = LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as _);

fn checked(result: libc::c_long) -> Result<libc::c_long, Errno> {
    if result < 0 { Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())) } else { Ok(result) }
}

/// What system calls tell of any process, or of this one. What a seccomp filter hides stays at its default.
pub(super) fn by_calls(pid: Option<Pid>) -> Attributes {
    let (raw, mut priority) = (Pid::as_raw(pid), 0_i32);
    // SAFETY: `struct sched_param` is one int, which outlives the call. musl's wrappers of these always fail.
    let (policy, io) = unsafe {
        let policy = checked(libc::syscall(libc::SYS_sched_getscheduler, raw)).unwrap_or(0) as i32;
        if policy != libc::SCHED_OTHER {
            libc::syscall(libc::SYS_sched_getparam, raw, &raw mut priority);
        }
        (policy, checked(libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, raw)).unwrap_or(0) as i32)
    };
    let nice = rustix::process::getpriority_process(pid).unwrap_or(0);
    let (nice, policy) = match policy & !libc::SCHED_RESET_ON_FORK {
        plain if plain == policy => (nice, (policy, priority)),
        // Its children get no priority above the ordinary one.
        plain @ (libc::SCHED_OTHER | libc::SCHED_BATCH | libc::SCHED_IDLE) => (nice.max(0), (plain, 0)),
        _ => (0, (libc::SCHED_OTHER, 0)),
    };
    let cpus = rustix::thread::sched_getaffinity(pid).ok().filter(|set| i64::from(set.count()) < *ONLINE_CPUS);
    let cpus = cpus.map(|set| (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect());
    // Older kernels give a level along with the class `none`, and refuse to set that.
    let io = if io >> 13 == 0 { 0 } else { io };
    Attributes { nice, policy, cpus, io, limits: limits(raw), ..Attributes::default() }
}

/// None for another user's process.
fn limits(pid: i32) -> Option<ResourceLimits> {
    let mut limits = ResourceLimits::default();
    for (resource, limit) in (0..).zip(&mut limits) {
        let mut read = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: a null new limit only reads, and `read` outlives the call.
        checked(unsafe { libc::prlimit64(pid, resource, std::ptr::null(), &raw mut read) }.into()).ok()?;
        *limit = (read.rlim_cur, read.rlim_max);
    }
    Some(limits)
}

/// This process's own. It opens one file, and so is cheap enough for every launch.
pub fn own() -> io::Result<Attributes> {
    let mut score = [0; 16];
    let length = rustix::io::read(rustix::fs::open(OWN_OOM_SCORE, OFlags::CLOEXEC, Mode::empty())?, &mut score)?;
    let supplementary = rustix::process::getgroups()?.into_iter().map(Gid::as_raw).collect();
    Ok(Attributes {
        oom_score_adj: String::from_utf8_lossy(&score[..length]).trim().parse().unwrap_or(0),
        // SAFETY: this value only asks.
        personality: unsafe { libc::personality(0xffff_ffff) }.max(0) as u32,
        groups: Some(Groups { primary: rustix::process::getegid().as_raw(), supplementary }),
        no_new_privs: rustix::thread::no_new_privs().unwrap_or(false),
        ..by_calls(None)
    })
}

/// The calls that turn one set of attributes into another. Where the two are the same, there is none.
#[derive(Debug, Default)]
pub struct Changes {
    /// Each resource's number, its new limits, and the hard limit that it has now.
    limits: Vec<(u8, (u64, u64), u64)>,
    nice: Option<i32>,
    policy: Option<(i32, i32)>,
    cpus: Option<CpuSet>,
    io: Option<i32>,
    oom_score_adj: Option<String>,
    personality: Option<u32>,
    groups: Option<(Gid, Vec<Gid>)>,
    no_new_privs: bool,
}

impl Changes {
    /// The limit on open files is left out: a child has to set that last.
    pub fn between(present: &Attributes, wanted: &Attributes) -> Self {
        fn changed<T: PartialEq>(present: T, wanted: T) -> Option<T> {
            (present != wanted).then_some(wanted)
        }
        let limits = (0..).zip(present.limits.unwrap_or([(UNLIMITED, UNLIMITED); 16])).filter_map(|(number, now)| {
            let usual = USUAL_SOFT.iter().find(|(resource, _)| *resource as u8 == number);
            let usual = (usual.map_or(now.1, |(_, soft)| now.1.min(*soft)), now.1);
            let new = wanted.limits.map_or(usual, |limits| limits[usize::from(number)]);
            (new != now && number != Resource::Nofile as u8).then_some((number, new, now.1))
        });
        let cpus = changed(&present.cpus, &wanted.cpus).map(|cpus| {
            let mut set = CpuSet::new();
            (0..CpuSet::MAX_CPU)
                .filter(|cpu| cpus.as_ref().is_none_or(|cpus| cpus.binary_search(cpu).is_ok()))
                .for_each(|cpu| set.set(cpu));
            set
        });
        let groups = changed(&present.groups, &wanted.groups).and_then(Option::as_ref).map(|groups| {
            (Gid::from_raw(groups.primary), groups.supplementary.iter().copied().map(Gid::from_raw).collect())
        });
        Self {
            limits: limits.collect(),
            nice: changed(present.nice, wanted.nice),
            policy: changed(present.policy, wanted.policy),
            cpus,
            io: changed(present.io, wanted.io),
            oom_score_adj: changed(present.oom_score_adj, wanted.oom_score_adj).map(|score| score.to_string()),
            personality: changed(present.personality, wanted.personality),
            groups,
            no_new_privs: wanted.no_new_privs && !present.no_new_privs,
        }
    }

    /// Makes every change that this process is allowed, and fails only for a fault of the host.
    /// It allocates nothing, so a child can call it between clone and exec.
    pub fn apply(&self) -> Result<(), Errno> {
        // These come first, since two of them say how far a priority may be raised.
        for (number, (soft, hard), present_hard) in &self.limits {
            let set = |hard: u64| {
                let new = libc::rlimit64 { rlim_cur: hard.min(*soft), rlim_max: hard };
                // SAFETY: a null old limit only sets, and `new` outlives the call.
                checked(unsafe { libc::prlimit64(0, (*number).into(), &raw const new, std::ptr::null_mut()) }.into())
            };
            unless_denied(Some(set(*hard).or_else(|_| set(*present_hard.min(hard)))))?;
        }
        unless_denied(self.nice.map(|nice| rustix::process::setpriority_process(None, nice)))?;
        // SAFETY: `struct sched_param` is one int, which outlives its call. The other calls take no pointer.
        unsafe {
            let schedule = |(policy, priority): (i32, i32)| {
                libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority)
            };
            unless_denied(self.policy.map(schedule).map(checked))?;
            unless_denied(self.io.map(|io| checked(libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, io))))?;
            unless_denied(self.personality.map(|persona| checked(libc::personality(persona.into()).into())))?;
        }
        unless_denied(self.cpus.as_ref().map(|cpus| rustix::thread::sched_setaffinity(None, cpus)))?;
        unless_denied(self.oom_score_adj.as_ref().map(|score| {
            let file = rustix::fs::open(OWN_OOM_SCORE, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, score.as_bytes())
        }))?;
        if let Some((primary, supplementary)) = &self.groups {
            unless_denied(Some(rustix::thread::set_thread_groups(supplementary)))?;
            unless_denied(Some(rustix::thread::set_thread_res_gid(*primary, *primary, *primary)))?;
        }
        if self.no_new_privs { rustix::thread::set_no_new_privs(true) } else { Ok(()) }
    }
}

fn unless_denied<T>(result: Option<Result<T, Errno>>) -> Result<(), Errno> {
    match result {
        Some(Err(errno)) if may_pass(&errno.into()) => Err(errno),
        _ => Ok(()),
    }
}

/// Undoes what makes this process slower than others, or the first to be killed for memory, as far as it is allowed.
pub fn lift_priorities() -> io::Result<()> {
    let present = own()?;
    let (nice, oom_score_adj) = (present.nice.min(0), present.oom_score_adj.min(0));
    let is_slow = matches!(present.policy.0, libc::SCHED_BATCH | libc::SCHED_IDLE);
    let policy = if is_slow { (libc::SCHED_OTHER, 0) } else { present.policy };
    let io = if present.io >> 13 == 1 { present.io } else { 0 };
    let lifted = Attributes { nice, oom_score_adj, policy, io, cpus: None, ..present.clone() };
    Ok(Changes::between(&present, &lifted).apply()?)
}

/// Asks to run in short turns, which lets this thread go first when it wakes on a busy core. Its share of the
/// core stays the same, and no child inherits the turns.
pub fn ask_for_short_turns() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zero is valid for every field, and `now` outlives both calls, which are given its size.
    unsafe {
        let mut now: libc::sched_attr = std::mem::zeroed();
        libc::syscall(libc::SYS_sched_getattr, 0, &raw mut now, size, 0);
        // Before Linux 6.12 a turn's length reads 0. The flag would also take a raised priority from children.
        if now.sched_policy == libc::SCHED_OTHER as u32 && now.sched_nice >= 0 && now.sched_runtime > SHORT_TURN_NANOS {
            (now.sched_runtime, now.sched_flags) = (SHORT_TURN_NANOS, libc::SCHED_FLAG_RESET_ON_FORK as u64);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const now, 0);
        }
    }
}

/// Restores the kernel's defaults for what children inherit and no other process can read: the timer slack,
/// transparent huge pages, the NUMA policy and what a core dump holds.
pub fn reset_tuning() {
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(50_000));
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    // SAFETY: the default policy takes no list of nodes.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, 0, 0_usize, 0_usize) };
    let _ = std::fs::write("/proc/self/coredump_filter", "0x33");
}
