//! Bringing the keeper and the daemon up.

mod daemon;
pub mod home_root;
pub mod hung;
pub mod init;
mod keeper;
pub mod manager;
mod program;
mod strays;
mod stub;
mod waiting;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::daemon::{daemon, daemon_from_keeper};
use self::home_root::Owner;
pub use self::keeper::{KEEPER_UNIT, KeeperSite, Renewal, keeper, keeper_site, mend_claim};
pub use self::program::{ON_DEMAND, binary, on_demand, was_on_demand};
pub use self::stub::{rescue, stub, unit_dir};
use crate::api::{Code, Error, Result};
use crate::home::Home;
use crate::linux::cgroup::root;

/// How long a process that is on its way out may take to leave its cgroup.
const LEAVING: Duration = Duration::from_secs(1);

/// A link to the socket of `vigil.socket`, in a home that the installed service runs.
pub fn service_link(home: &Home) -> PathBuf {
    home.dir().join("service.sock")
}

/// Whether a daemon's process is there, by its lock or its cgroup.
pub fn has_daemon(home: &Home) -> bool {
    let is_locked = home.lock_path("daemon").exists() && matches!(home.try_lock("daemon"), Ok(None));
    is_locked || Owner::of(home.dir()).known_root().is_some_and(|root| root::is_populated(&root.join(root::DAEMON)))
}

/// Removes the cgroups of a vigil whose processes have all exited, unless another has started meanwhile.
pub fn remove_cgroups(home: &Home, root: &Path) -> Result<()> {
    let _starting = keeper::start_lock(home)?;
    if root::is_unit(root) || home.try_lock(keeper::LOCK)?.is_none() {
        return Ok(());
    }
    // A process's pidfd can fire a moment before its cgroup counts as empty.
    for name in root::PARTS {
        root::empties(&root.join(name), LEAVING);
    }
    let released = Owner::of(home.dir()).release(root);
    released.map_err(|error| failure(format!("remove the cgroup {}", root.display()), &error))
}

fn failure(action: impl std::fmt::Display, error: &io::Error) -> Error {
    let code = if error.kind() == io::ErrorKind::StorageFull { Code::StorageFull } else { Code::DaemonUnreachable };
    code.error(format!("cannot {action}: {error}"))
}
