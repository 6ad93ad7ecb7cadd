//! The users who may connect.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use nix::unistd::{Gid, Group, Uid, User, geteuid, getgrouplist};

use crate::api::{Code, Error, Result};
use crate::config::Access;
use crate::daemon::shared::off_thread;

#[derive(Debug)]
pub struct Users {
    users: Vec<Uid>,
    groups: Arc<[Gid]>,
    members: Mutex<HashMap<Uid, Arc<Membership>>>,
}

/// Whether a user is in one of the groups, and when the look-up began. It is locked during one, so that the
/// connections that arrive meanwhile share the next.
#[derive(Debug, Default)]
struct Membership {
    found: tokio::sync::Mutex<Option<(bool, Instant)>>,
    was_refused: AtomicBool,
}

impl Users {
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
            members: Mutex::default(),
        })
    }

    fn membership(&self, uid: Uid) -> Arc<Membership> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner).entry(uid).or_default().clone()
    }

    /// Whether the user is not listed, as far as is known without a look-up.
    pub fn is_stranger(&self, uid: Uid) -> bool {
        !self.users.contains(&uid) && (self.groups.is_empty() || self.membership(uid).was_refused.load(Relaxed))
    }

    /// The user database may be on the network, so it is asked on another thread.
    pub async fn admit(&self, uid: Uid) -> Result<()> {
        if self.users.contains(&uid) {
            return Ok(());
        }
        if self.groups.is_empty() {
            return Err(refusal(uid));
        }
        let (membership, groups) = (self.membership(uid), self.groups.clone());
        let arrived = Instant::now();
        let mut found = membership.found.lock().await;
        // An earlier look-up could miss a change of groups that was made before this connection.
        if found.is_none_or(|(_, began)| began <= arrived) {
            let began = Instant::now();
            *found = Some((off_thread(move || is_member(uid, &groups)).await?, began));
        }
        let is_member = found.is_some_and(|(is_member, _)| is_member);
        membership.was_refused.store(!is_member, Relaxed);
        if is_member { Ok(()) } else { Err(refusal(uid)) }
    }
}

fn is_member(uid: Uid, listed: &[Gid]) -> bool {
    let groups = || {
        let user = User::from_uid(uid).ok()??;
        getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()
    };
    groups().is_some_and(|groups| groups.iter().any(|group| listed.contains(group)))
}

fn refusal(uid: Uid) -> Error {
    Code::Forbidden.error(format!("uid {uid} may not use this vigil; [access] in its config.toml says who may"))
}
