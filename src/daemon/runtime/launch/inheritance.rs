//! What a run would inherit from its caller, and what from the keeper instead.

use std::io;
use std::sync::Arc;

use super::Runtime;
use crate::api::{Inheritance, Launch, Result};
use crate::daemon::auth::{Caller, Peer};
use crate::daemon::refusal;
use crate::lifecycle::{Attributes, Confinement, Space};
use crate::linux::surroundings;
use crate::protocol::keeper::WITH_ATTRIBUTES;
use crate::rules::inheritance::{Differences, Examined, Parent, open_files};
use crate::start;

fn unread(error: io::Error) -> crate::api::Error {
    refusal("read the caller's and the keeper's attributes", &error)
}

impl Runtime {
    /// The keeper, or the last one while it is being replaced. Each is read once.
    fn parent(&mut self) -> io::Result<Option<Arc<Parent>>> {
        let is_known = |pid| self.link.parent.as_ref().is_some_and(|known| known.pid == pid);
        if let Some(keeper) = self.link.welcome().filter(|keeper| !is_known(keeper.pid)).cloned() {
            self.link.parent = surroundings::of(keeper.pid)?.map(|has| {
                let users = has.confinement.space(Space::User);
                Arc::new(Parent {
                    pid: keeper.pid,
                    in_first_user_namespace: users.is_none_or(|(_, inode)| inode == surroundings::FIRST_USER_NAMESPACE),
                    is_service: keeper.supervised,
                    is_outdated: keeper.protocol < WITH_ATTRIBUTES,
                    has,
                })
            });
        }
        Ok(self.link.parent.clone())
    }

    pub fn examine(&mut self, caller: &Caller) -> Result<Examined> {
        let (pid, pidfd) = match &caller.peer {
            Peer::Process(pid, pidfd) => (*pid, pidfd),
            Peer::Gone => return Ok(Examined::default()),
            Peer::Outside => {
                let sandbox = Differences { imposed: vec![format!("another {}", Space::Pid)], escaped: Vec::new() };
                return Ok(Examined { sandbox, ..Examined::default() });
            }
        };
        let Some(found) = surroundings::of(pid).map_err(unread)?.filter(|_| pidfd.owns_pid()) else {
            return Ok(Examined::default());
        };
        // Another user has asked for a service's account, and so for its groups and its sandbox.
        if found.confinement.user != rustix::process::geteuid().as_raw() {
            return Ok(Examined { attributes: Attributes { groups: None, ..found.attributes }, ..Examined::default() });
        }
        let sandbox = self.parent().and_then(|parent| {
            parent.map_or(Ok(Differences::default()), |parent| compare(&parent, pid, &found.confinement))
        });
        Ok(Examined { attributes: found.attributes, sandbox: sandbox.map_err(unread)? })
    }

    /// Whether the keeper only happened to be started, and could go without harm to any run.
    pub fn may_retire(&self) -> bool {
        start::was_on_demand()
            && self.link.welcome().is_some_and(|keeper| !keeper.supervised)
            && self.link.check().is_ok()
            && !self.closing
            && !self.runs.tree.live_records().any(|record| record.cgroup.is_some())
    }

    pub fn inheritance(&mut self, caller: &Examined) -> Result<Inheritance> {
        let launch = Launch { open_files: open_files(&caller.attributes), ..Launch::default() };
        let (found, warnings) = self.differences(&launch, &caller.attributes, &caller.sandbox)?;
        // A caller in a sandbox of its own would start a keeper that is no better.
        let would_help = !found.imposed.is_empty() && found.escaped.is_empty();
        Ok(Inheritance { warnings, replaceable: would_help && self.may_retire() })
    }

    /// All the ways in which a run would differ from its caller, and the warnings that say so.
    pub(in crate::daemon::runtime) fn differences(
        &mut self,
        launch: &Launch,
        attributes: &Attributes,
        sandbox: &Differences,
    ) -> Result<(Differences, Vec<String>)> {
        let Some(parent) = self.parent().map_err(unread)?.filter(|_| !launch.in_place) else {
            return Ok(Default::default());
        };
        let mut all = sandbox.clone();
        all.imposed.extend(parent.shortfalls(attributes, launch.open_files));
        let warnings = parent.warnings(&all);
        Ok((all, warnings))
    }
}

/// Of two different namespaces, the keeper's is the ordinary one if the caller has come from there.
fn compare(keeper: &Parent, pid: u32, caller: &Confinement) -> io::Result<Differences> {
    let others = keeper.other_spaces(caller);
    // The kernel shows a process's namespaces only to those in its own user namespace, or in one above that.
    let is_below = others.iter().any(|(space, _)| *space == Space::User);
    let mut spaces = Vec::new();
    for (space, keepers) in others {
        spaces.push((space, is_below || surroundings::descends_from(pid, space, keepers)?));
    }
    if caller.spaces.is_empty() && surroundings::maps_users_differently(pid)? {
        spaces.push((Space::User, keeper.in_first_user_namespace));
    }
    Ok(keeper.compare(caller, &spaces))
}
