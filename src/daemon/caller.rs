//! Who is at the other end of a connection, and whether they may be.

use std::ffi::CString;
use std::io::ErrorKind;
use std::path::PathBuf;

use nix::unistd::{Gid, Group, Uid, User, geteuid, getgrouplist};

use crate::api::{Code, Result};
use crate::config::Access;
use crate::linux::cgroup::mount;
use crate::linux::pidfd::Pidfd;

/// The process that connected, as the kernel names it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    /// 0 when it is outside the daemon's pid namespace.
    pub pid: u32,
}

impl Caller {
    /// Its cgroup's path. That is empty for a caller whom the daemon cannot see, and who is therefore in no run.
    pub fn cgroup(self) -> Result<PathBuf> {
        if self.pid == 0 {
            return Ok(PathBuf::new());
        }
        match mount::membership(self.pid) {
            Ok(path) => Ok(path),
            // It may have been a run's, and taking it for an outsider would leak its subagent.
            Err(_) if matches!(Pidfd::open(self.pid), Ok(None)) => Err(Code::NotRunning.error("the caller has ended")),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                Ok(PathBuf::new())
            }
            Err(error) => Err(Code::Internal.error(format!("cannot read the caller's cgroup: {error}"))),
        }
    }
}

/// The users who may connect.
#[derive(Clone, Debug)]
pub struct Gate {
    users: Vec<Uid>,
    groups: Vec<Gid>,
}

impl Gate {
    pub fn new(access: &Access) -> Result<Self> {
        if geteuid().is_root() && !(access.users.is_empty() && access.groups.is_empty()) {
            let why = "[access] in config.toml would let other users run commands as root; use the system service, which runs as its own user";
            return Err(Code::Invalid.error(why));
        }
        let unknown = |what: &str, name: &String| {
            Code::Invalid.error(format!("[access] in config.toml names the {what} {name:?}, which does not exist"))
        };
        let uid = |name: &String| {
            User::from_name(name).ok().flatten().map(|user| user.uid).ok_or_else(|| unknown("user", name))
        };
        let gid = |name: &String| {
            Group::from_name(name).ok().flatten().map(|group| group.gid).ok_or_else(|| unknown("group", name))
        };
        Ok(Self {
            users: access.users.iter().map(uid).chain([Ok(geteuid()), Ok(Uid::from_raw(0))]).collect::<Result<_>>()?,
            groups: access.groups.iter().map(gid).collect::<Result<_>>()?,
        })
    }

    pub fn admit(&self, uid: Uid) -> Result<()> {
        let groups = || {
            let user = User::from_uid(uid).ok()??;
            getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()
        };
        if self.users.contains(&uid)
            || groups().is_some_and(|groups| groups.iter().any(|group| self.groups.contains(group)))
        {
            return Ok(());
        }
        Err(Code::Forbidden
            .error(format!("uid {uid} may not use this vigil; [access] in its config.toml says who may")))
    }
}
