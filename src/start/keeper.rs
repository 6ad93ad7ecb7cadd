//! Starting a keeper: where it goes, and what it is handed.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::home_root::{self, Owner};
use super::manager::Manager;
use super::waiting::{self, tries};
use super::{failure, hung, program, strays};
use crate::api::{Code, Result};
use crate::home::Home;
use crate::lifecycle::LaunchFailure;
use crate::linux::cgroup::root;
use crate::linux::spawn::{self, Own};
use crate::linux::{reexec, socket};
use crate::sandbox;

pub const LOCK: &str = "keeper";
/// Set by `vigil.service`, whose keeper only systemd may start.
pub const KEEPER_UNIT: &str = "VIGIL_KEEPER_UNIT";
/// How long a keeper whose socket was removed has to listen again. An older one never does.
const MENDING: Duration = Duration::from_secs(10);

/// Connects to the home's keeper, starting one first if there is none. Blocks, with a deadline.
/// A hung keeper still takes connections.
pub fn keeper(home: &Home) -> Result<UnixStream> {
    if let Some(keeper) = connect(home)? {
        return Ok(keeper);
    }
    if program::is_confined() {
        return Err(Code::DaemonUnreachable.error(
            "vigil is not running, and a sandboxed agent cannot start it; run `vigil daemon start` outside the agent",
        ));
    }
    home.create()?;
    let _starting = start_lock(home)?;
    let since = Instant::now();
    // A dying keeper's socket closes a moment before its lock does.
    for () in tries(Duration::from_secs(20)) {
        if let Some(keeper) = connect(home)? {
            return Ok(keeper);
        }
        if since.elapsed() < MENDING && nudge_keeper(home) {
            continue;
        }
        if let Some(lock) = home.try_lock(LOCK)?
            && let Some(keeper) = start(home, lock)?
        {
            return Ok(keeper);
        }
    }
    Err(Code::DaemonUnreachable.error(format!(
        "a keeper holds {}/keeper.lock, but its socket is gone; end the process that `fuser` shows for that file",
        home.dir().display()
    )))
}

/// The right to start the home's next keeper, which keeps other commands from doing so first.
pub struct Renewal {
    home: Home,
    starting: File,
}

impl Renewal {
    /// Fails where this process could not start a keeper, so that the old one is not ended for nothing.
    pub fn begin(home: Home) -> Result<Self> {
        home.create()?;
        keeper_site(&home)?;
        Ok(Self { starting: start_lock(&home)?, home })
    }

    /// Starts a keeper once the old one has left, and then a daemon.
    pub fn finish(self) -> Result<()> {
        let Self { home, starting } = self;
        let freed = tries(Duration::from_secs(10)).find_map(|()| home.try_lock(LOCK).transpose());
        freed.map(|lock| start(&home, lock?)).transpose()?;
        drop(starting);
        super::daemon(&home)
    }
}

/// Has a keeper that is there put its files back, unless its home was deleted while it had no agents.
fn nudge_keeper(home: &Home) -> bool {
    let owner = Owner::of(home.dir());
    let wanted = owner.known_root().filter(|root| !owner.has_forgotten(root) || root::has_agents(root));
    wanted.is_some_and(|root| root::nudge(&root, root::KEEPER))
}

fn connect(home: &Home) -> Result<Option<UnixStream>> {
    let path = home.keeper_socket();
    match waiting::connect(&path) {
        Ok(keeper) => Ok(Some(keeper)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::ConnectionRefused => Ok(None),
            ErrorKind::WouldBlock => Err(Code::DaemonUnreachable.error(hung::keeper_advice(home))),
            _ => Err(sandbox::refusal(&path, &error)
                .unwrap_or_else(|| failure(format!("connect to {}", path.display()), &error))),
        },
    }
}

/// Waits until no other process is starting or removing this home's processes, for a minute at most.
pub fn start_lock(home: &Home) -> Result<File> {
    let path = home.dir().join("start.lock");
    let opened = OpenOptions::new().create(true).append(true).mode(0o600).open(&path);
    opened.and_then(waiting::lock).map_err(|error| {
        let mut failure = failure(format!("lock {}", path.display()), &error);
        if error.kind() == ErrorKind::ReadOnlyFilesystem {
            failure.message += "; make the home writable, or from a sandbox run `vigil daemon start` outside it first";
        }
        failure
    })
}

/// Where a new keeper goes.
pub enum KeeperSite {
    /// Below a root that is not systemd's to make.
    Root(PathBuf),
    /// Into a unit that still has agents, although its stub was killed too.
    OldUnit(PathBuf),
    /// Into a transient unit of this manager.
    NewUnit(Manager),
}

/// Decides where the home's next keeper goes, and changes nothing.
pub fn keeper_site(home: &Home) -> Result<KeeperSite> {
    let owner = Owner::of(home.dir());
    // A unit with nothing left in it is about to be removed.
    let in_use = |dir: &PathBuf| root::has_agents(dir) || root::is_populated(&dir.join(root::DAEMON));
    let current = owner.try_current().map_err(|error| failure("find the home's cgroup", &error))?;
    match (home_root::given()?, current.filter(|dir| !root::is_unit(dir) || in_use(dir))) {
        (Some(given), Some(current)) if given != current && root::has_agents(&current) => {
            Err(Code::Invalid.error(format!(
                "this home has agents in the cgroup {}; unset VIGIL_CGROUP_ROOT until they have ended",
                current.display()
            )))
        }
        (Some(given), _) => Ok(KeeperSite::Root(given)),
        (None, Some(current)) if root::is_unit(&current) => Ok(KeeperSite::OldUnit(current)),
        (None, Some(current)) if in_use(&current) || root::can_enter(&current) => Ok(KeeperSite::Root(current)),
        (None, _) => match Manager::running() {
            Some(manager) => Ok(KeeperSite::NewUnit(manager)),
            None => discover(&owner).map(KeeperSite::Root),
        },
    }
}

fn discover(owner: &Owner) -> Result<PathBuf> {
    owner.discover().map_err(|error| Manager::explain_absence().unwrap_or(error))
}

/// Starts a keeper. None means that systemd did, so that there is no connection to it yet.
fn start(home: &Home, lock: File) -> Result<Option<UnixStream>> {
    match (keeper_site(home)?, std::env::var(KEEPER_UNIT)) {
        (KeeperSite::OldUnit(root), _) => {
            drop(lock);
            Manager::rescue(&root).map(|()| None)
        }
        (_, Ok(unit)) => Err(Code::DaemonUnreachable.error(format!("{unit} is not running; start it with systemctl"))),
        (KeeperSite::Root(root), _) => start_below(home, &root, lock).map(Some),
        (KeeperSite::NewUnit(manager), _) => {
            drop(lock);
            let Err(refusal) = manager.start_transient(home) else { return Ok(None) };
            // A manager that a container merely sees is out of reach.
            let root = Owner::of(home.dir()).discover().map_err(|_| refusal)?;
            home.try_lock(LOCK)?.map(|lock| start_below(home, &root, lock)).transpose()
        }
    }
}

fn start_below(home: &Home, root: &Path, lock: File) -> Result<UnixStream> {
    let owner = Owner::of(home.dir());
    if owner.has_forgotten(root) {
        strays::clear(home.dir(), root)?;
    }
    owner.claim(root)?;
    let claim = KeeperClaim::take(home, lock)?;
    // Connected first, so that the keeper has a caller from its first moment.
    let started = socket::connect(&home.keeper_socket()).and_then(|keeper| {
        claim.start_keeper(home, reexec::own_binary()?, root, &[], spawn::own_detached)?;
        Ok(keeper)
    });
    started.map_err(|error| {
        if !root::is_populated(root) {
            owner.release(root).ok();
        }
        failure(format!("start the keeper in {}", root.display()), &error)
    })
}

/// What makes a process the home's keeper: the lock, and the socket on which connections queue for it.
pub struct KeeperClaim {
    pub lock: OwnedFd,
    pub listener: UnixListener,
}

fn listen(home: &Home) -> Result<UnixListener> {
    let path = home.keeper_socket();
    socket::listen(&path).map_err(|error| failure(format!("listen on {}", path.display()), &error))
}

/// Puts back those of the keeper's files that were removed. Gives the listener of a new socket, if it took one.
pub fn mend_claim(home: &Home, root: &Path, lock: &mut OwnedFd) -> Result<Option<UnixListener>> {
    home.keep_lock(LOCK, lock)?;
    Owner::of(home.dir()).record(root);
    super::stub::link_service(home)?;
    socket::is_deserted(&home.keeper_socket()).then(|| listen(home)).transpose()
}

impl KeeperClaim {
    pub fn take(home: &Home, lock: File) -> Result<Self> {
        Ok(Self { lock: lock.into(), listener: listen(home)? })
    }

    /// Starts a keeper, which inherits the lock and the socket.
    pub fn start_keeper<T>(
        &self,
        home: &Home,
        binary: OwnedFd,
        root: &Path,
        options: &[&OsStr],
        spawn: fn(&Own<'_>) -> Result<T, LaunchFailure>,
    ) -> io::Result<T> {
        let args = [&["keeper".as_ref(), "--cgroup-root".as_ref(), root.as_os_str()], options].concat();
        let claim = Some((self.listener.as_fd(), self.lock.as_fd()));
        program::Start { home, binary, args: &args, cgroup: root::fresh(root, root::KEEPER)?, claim }.with(spawn)
    }
}
