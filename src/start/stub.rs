//! The main process of the systemd unit that owns the cgroup tree.
//!
//! systemd starts no new main process in a unit that still has agents, and nothing unprivileged can
//! enter the unit from outside. So the main process is this stub, which only replaces a dead keeper.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::home_root::Owner;
use super::keeper::{KeeperClaim, LOCK};
use super::waiting::{self, tries};
use super::{failure, program, service_link};
use crate::api::{Code, Result};
use crate::backoff::{Backoff, insist};
use crate::diagnostics;
use crate::home::Home;
use crate::lifecycle::Exit;
use crate::linux::cgroup::mount;
use crate::linux::cgroup::root;
use crate::linux::{reexec, spawn, systemd};

/// Set by `vigil-keeper.service`: where `vigil.socket` listens.
const SERVICE_SOCKET: &str = "VIGIL_SERVICE_SOCKET";
/// A keeper that lived this long is replaced at once. It is also the longest pause before any other is.
const STEADY: Duration = Duration::from_secs(5);

/// Runs keepers until one exits for good.
pub fn stub(home: &Home) -> Result<()> {
    reexec::restore_name();
    home.create()?;
    diagnostics::init(home);
    let root = unit_dir()?;
    let claim = KeeperClaim::take(home, wait_for_lock(home)?)?;
    Owner::of(home.dir()).claim(&root)?;
    // A cgroup that passes controllers down may hold no process itself.
    enter(&root.join(root::STUB)).map_err(|error| failure(format!("enter {}", root.display()), &error))?;
    link_service(home).map_err(|error| failure(format!("link {}", service_link(home).display()), &error))?;
    let binary = program::binary()?;
    systemd::ready();
    let mut backoff = Backoff::between(Duration::from_millis(10), STEADY);
    loop {
        let started = Instant::now();
        match run_keeper(home, &claim, &binary, &root) {
            Ok(Some(Exit::Code(0))) => return Ok(()),
            Ok(exit) => tracing::warn!(?exit, "the keeper died; starting another"),
            Err(error) => tracing::error!(%error, "cannot start the keeper"),
        }
        if started.elapsed() >= STEADY {
            backoff.reset();
        } else {
            std::thread::sleep(backoff.failed());
        }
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

fn link_service(home: &Home) -> io::Result<()> {
    let link = service_link(home);
    match std::env::var_os(SERVICE_SOCKET) {
        Some(socket) if fs::read_link(&link).is_ok_and(|target| target == socket) => Ok(()),
        Some(socket) => {
            fs::remove_file(&link).ok();
            std::os::unix::fs::symlink(socket, link)
        }
        None => Ok(()),
    }
}

/// The binary is opened by its path if possible, since an upgrade may have put a newer binary there.
fn run_keeper(home: &Home, claim: &KeeperClaim, binary: &Path, root: &Path) -> io::Result<Option<Exit>> {
    let binary = reexec::open_binary(binary).or_else(|_| reexec::own_binary())?;
    let keeper = claim.start_keeper(home, binary, root, &["--supervised".as_ref()], spawn::own)?;
    let executed = keeper.report.wait();
    // Returning early would start a second keeper beside this one.
    insist(|| poll(&mut [PollFd::new(&keeper.pidfd, PollFlags::IN)], None))?;
    let exit = insist(|| keeper.pidfd.reap_child())?;
    executed.map(|()| exit).map_err(|failure| io::Error::other(failure.message))
}
