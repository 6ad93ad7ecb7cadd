//! The main process of the systemd unit that owns the cgroup tree.
//!
//! systemd starts no new main process in a unit that still has agents, and nothing unprivileged can
//! enter the unit from outside. So the main process is this stub, which only replaces a dead keeper.
//! It executes whatever binary its keeper has moved to, so that an upgrade leaves nothing of the old one running.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, io};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};

use super::home_root::Owner;
use super::keeper::{KeeperClaim, LOCK, mend_claim};
use super::waiting::{self, tries};
use super::{failure, program, service_link};
use crate::api::{Code, Result};
use crate::backoff::{Backoff, insist};
use crate::diagnostics;
use crate::home::Home;
use crate::lifecycle::Exit;
use crate::linux::cgroup::mount;
use crate::linux::cgroup::root;
use crate::linux::pidfd::Pidfd;
use crate::linux::{reexec, spawn, systemd};

/// Set by `vigil-keeper.service`: where `vigil.socket` listens.
const SERVICE_SOCKET: &str = "VIGIL_SERVICE_SOCKET";
/// A keeper that lived this long is replaced at once. It is also the longest pause before any other is.
const STEADY: Duration = Duration::from_secs(5);
/// `PID LOCK LISTENER KEEPER`, from a stub that has executed its keeper's binary.
const INHERITED: &str = "_VIGIL_STUB";

/// Runs keepers until one exits for good.
pub fn stub(home: &Home) -> Result<()> {
    reexec::restore_name();
    let nudges = insist(watch_nudges).map_err(|error| failure("watch for signals", &error))?;
    let inherited = inherited();
    if inherited.is_none() {
        home.create()?;
    }
    diagnostics::init(home);
    let root = unit_dir()?;
    let (claim, mut running) = match inherited {
        Some((claim, keeper)) => (claim, Some(keeper)),
        None => (take_unit(home, &root)?, None),
    };
    let mut stub = Stub { home, root, claim, nudges, binary: program::binary().ok() };
    let mut backoff = Backoff::between(Duration::from_millis(10), STEADY);
    loop {
        let started = Instant::now();
        match running.take().map_or_else(|| stub.start_keeper(), Ok).and_then(|keeper| stub.attend(&keeper)) {
            Ok(Some(Exit::Code(0))) => return Ok(()),
            Ok(exit) => tracing::warn!(?exit, "the keeper died; starting another"),
            Err(error) => tracing::error!(%error, "cannot start the keeper"),
        }
        if started.elapsed() >= STEADY {
            backoff.reset();
        } else {
            std::thread::sleep(backoff.failed());
        }
        match mend_claim(home, &stub.root, &mut stub.claim.lock) {
            Ok(listener) => listener.into_iter().for_each(|listener| stub.claim.listener = listener),
            Err(error) => tracing::warn!(%error, "cannot put the keeper's files back"),
        }
    }
}

fn take_unit(home: &Home, root: &Path) -> Result<KeeperClaim> {
    let claim = KeeperClaim::take(home, wait_for_lock(home)?)?;
    Owner::of(home.dir()).claim(root)?;
    // A cgroup that passes controllers down may hold no process itself.
    enter(&root.join(root::STUB)).map_err(|error| failure(format!("enter {}", root.display()), &error))?;
    link_service(home)?;
    systemd::ready();
    Ok(claim)
}

fn watch_nudges() -> nix::Result<SignalFd> {
    let nudge = SigSet::from(root::NUDGE);
    nudge.thread_block()?;
    SignalFd::with_flags(&nudge, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

/// What this process had before it executed its present binary.
fn inherited() -> Option<(KeeperClaim, Keeper)> {
    let numbers: Vec<i32> = env::var(INHERITED).ok()?.split(' ').filter_map(|number| number.parse().ok()).collect();
    let [own, lock, listener, pid] = numbers[..] else { return None };
    (own as u32 == std::process::id()).then_some(())?;
    let claim = KeeperClaim { lock: reexec::inherit(lock).ok()?, listener: reexec::inherit(listener).ok()?.into() };
    Some((claim, Keeper { pid: pid as u32, pidfd: insist(|| Pidfd::open(pid as u32)).ok()?? }))
}

/// The stub's child. Its pid stays its own until the stub reaps it.
struct Keeper {
    pid: u32,
    pidfd: Pidfd,
}

struct Stub<'a> {
    home: &'a Home,
    root: PathBuf,
    claim: KeeperClaim,
    /// A keeper sends one whenever it has executed a binary.
    nudges: SignalFd,
    /// Where this binary was installed.
    binary: Option<PathBuf>,
}

impl Stub<'_> {
    /// The binary is opened by its path if possible, since an upgrade may have put a newer binary there.
    fn start_keeper(&self) -> io::Result<Keeper> {
        let installed = self.binary.as_deref().and_then(|path| reexec::open_binary(path).ok());
        let binary = installed.map_or_else(reexec::own_binary, Ok)?;
        let child = self.claim.start_keeper(self.home, binary, &self.root, &["--supervised".as_ref()], spawn::own)?;
        if let Err(failure) = child.report.wait() {
            tracing::error!("cannot start the keeper: {}", failure.message);
        }
        Ok(Keeper { pid: child.pid, pidfd: child.pidfd })
    }

    /// Returns once the keeper has ended. Returning early would start a second one beside it.
    fn attend(&self, keeper: &Keeper) -> io::Result<Option<Exit>> {
        loop {
            let mut ready = [PollFd::new(&keeper.pidfd, PollFlags::IN), PollFd::new(&self.nudges, PollFlags::IN)];
            insist(|| poll(&mut ready, None))?;
            if !ready[0].revents().is_empty() {
                return insist(|| keeper.pidfd.reap_child());
            }
            let _ = self.nudges.read_signal();
            if let Err(error) = self.follow(keeper) {
                tracing::warn!(%error, "the stub cannot move to the keeper's binary");
            }
        }
    }

    /// Executes the keeper's binary, unless this process runs it already.
    fn follow(&self, keeper: &Keeper) -> io::Result<()> {
        let binary = File::from(reexec::open_binary(format!("/proc/{}/exe", keeper.pid).as_ref())?);
        let (theirs, own) = (binary.metadata()?, fs::metadata("/proc/self/exe")?);
        if (theirs.dev(), theirs.ino()) == (own.dev(), own.ino()) {
            return Ok(());
        }
        let kept = [self.claim.lock.as_fd(), self.claim.listener.as_fd()];
        let numbers = format!("{} {} {} {}", std::process::id(), kept[0].as_raw_fd(), kept[1].as_raw_fd(), keeper.pid);
        let variables =
            env::vars_os().filter(|(name, _)| name != INHERITED).chain([(INHERITED.into(), numbers.into())]);
        let args: Vec<_> = env::args_os().collect();
        reexec::replace(binary.as_fd(), &args, &reexec::environment(variables), &kept).map(drop)
    }
}

/// Starts a new stub if the last was killed along with its keeper. The caller is in the unit, as its `ExecReload=`.
pub fn rescue(home: &Home) -> Result<()> {
    if home.try_lock(LOCK)?.is_none() {
        return Ok(());
    }
    let root = unit_dir()?;
    start_stub(home, &root).map_err(|error| failure(format!("start a keeper in {}", root.display()), &error))
}

fn start_stub(home: &Home, root: &Path) -> io::Result<()> {
    let (binary, cgroup) = (reexec::own_binary()?, root::fresh(root, root::STUB)?);
    let args = ["keeper".as_ref(), "--stub".as_ref()];
    program::Start { home, binary, args: &args, cgroup, claim: None }.with(spawn::own_detached)?;
    // The new stub is not the main process, so systemd ignores its notice that it is ready.
    let listens = tries(Duration::from_secs(30)).any(|()| waiting::connect(&home.keeper_socket()).is_ok());
    if listens { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
}

/// The cgroup of the unit that this process is in.
pub fn unit_dir() -> Result<PathBuf> {
    let own = mount::own_dir().map_err(|error| failure("find this process's cgroup", &error))?;
    own.ancestors().take(2).find(|dir| root::is_unit(dir)).map(Path::to_owned).ok_or_else(|| {
        Code::Invalid.error("only systemd runs this, in a unit named vigil*.service; see `vigil service install`")
    })
}

/// A starting command holds the lock for a moment, to see whether it is free.
fn wait_for_lock(home: &Home) -> Result<fs::File> {
    for () in tries(Duration::from_secs(2)) {
        if let Some(lock) = home.try_lock(LOCK)? {
            return Ok(lock);
        }
    }
    Err(Code::AgentBusy.error(format!(
        "the home {} has a keeper outside this unit; end it with `vigil daemon stop --all`",
        home.dir().display()
    )))
}

fn enter(cgroup: &Path) -> io::Result<()> {
    fs::create_dir_all(cgroup)?;
    fs::write(cgroup.join("cgroup.procs"), "0")
}

pub(super) fn link_service(home: &Home) -> Result<()> {
    let link = service_link(home);
    match env::var_os(SERVICE_SOCKET) {
        Some(socket) if !fs::read_link(&link).is_ok_and(|target| target == socket) => {
            fs::remove_file(&link).ok();
            symlink(socket, &link).map_err(|error| failure(format!("link {}", link.display()), &error))
        }
        _ => Ok(()),
    }
}
