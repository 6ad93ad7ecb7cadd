//! A keeper and a daemon whose home was deleted. They hold none of the new home's locks, and nobody can reach them.

use std::path::Path;

use super::{LEAVING, failure};
use crate::api::{Code, Result};
use crate::linux::cgroup::group::{self, Group};
use crate::linux::cgroup::root::{self, DAEMON, KEEPER};

/// Makes way for a new keeper in `root`, or refuses if that would cost agents their streams.
pub fn clear(home: &Path, root: &Path) -> Result<()> {
    if root::empties(&root.join(KEEPER), LEAVING) {
        return Ok(());
    }
    // The keeper goes first. The daemon cannot replace it while the caller holds the start lock.
    let dirs = [KEEPER, DAEMON].map(|name| root.join(name));
    if root::has_agents(root) {
        let pids = dirs.iter().flat_map(|dir| group::pids_below(dir).unwrap_or_default());
        let pids = pids.map(|pid| pid.to_string()).collect::<Vec<_>>().join(" ");
        return Err(Code::DaemonUnreachable.error(format!(
            "{} was deleted while its vigil still has agents in {}; run `kill -STOP {pids} && kill -KILL {pids}`, \
             and the next command adopts them, without their input and output",
            home.display(),
            root.display()
        )));
    }
    for dir in dirs {
        Group::kill(&dir).map_err(|error| failure(format!("end what is left in {}", dir.display()), &error))?;
        root::empties(&dir, LEAVING);
    }
    Ok(())
}
