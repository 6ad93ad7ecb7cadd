//! The cgroup hierarchy, vigil's place in it, and what can be enforced there.

use std::path::{Path, PathBuf};

use super::{Check, Verdict};
use crate::api::{Result, Status};
use crate::home::Home;
use crate::linux::cgroup::controllers::Controllers;
use crate::linux::cgroup::group::{self, AGENTS};
use crate::linux::cgroup::mount::Mount;
use crate::resources;
use crate::start::home_root::{self, Owner};
use crate::start::manager::{self, Manager};
use crate::start::{self, KeeperSite};

/// Where agents go, or would.
struct Tree {
    /// The root, or the cgroup of the manager that would make it.
    dir: PathBuf,
    described: String,
    controllers: Controllers,
}

pub fn checks(home: Option<&Home>, running: Option<&Status>) -> Vec<Check> {
    let mount = match home_root::find_mount() {
        Ok(mount) => mount,
        Err(error) => return vec![Check::from_message("cgroup v2", Verdict::Fail, &error.message)],
    };
    let mode = if mount.hybrid { "hybrid, beside v1" } else { "unified" };
    let mut checks = vec![Check::ok("cgroup v2", format!("{mode}, at {}", mount.point.display())), kill_file(&mount)];
    let tree = match (running, home) {
        (Some(status), _) => Ok(in_use(status.cgroup_root.as_ref())),
        (None, Some(home)) => planned(home, &mount),
        (None, None) => return checks,
    };
    match tree {
        Ok(tree) => {
            checks.push(Check::ok("delegation", tree.described));
            checks.extend(tree.controllers.each().map(controller));
            checks.push(match manager::logout_warning(&tree.dir) {
                Some(warning) => Check::from_message("lingering", Verdict::Warn, &warning),
                None => Check::ok("lingering", "agents outlive a logout"),
            });
            checks.extend(super::systemd::checks(&tree.dir));
        }
        Err(error) => checks.push(Check::from_message("delegation", Verdict::Fail, &error.message)),
    }
    checks
}

/// The top cgroup never has the file, so where there is no other, only the kernel's version can tell.
fn kill_file(mount: &Mount) -> Check {
    let present = match group::children(&mount.point).unwrap_or_default().as_slice() {
        [] => procfs::KernelVersion::current().is_ok_and(|version| version >= procfs::KernelVersion::new(5, 14, 0)),
        some => some.iter().any(|dir| dir.join("cgroup.kill").exists()),
    };
    if present {
        Check::ok("cgroup.kill", "a whole tree can be ended at once")
    } else {
        Check::fail("cgroup.kill", "this kernel lacks it", "use Linux 5.14 or later")
    }
}

fn in_use(root: &Path) -> Tree {
    let controllers = Controllers::offered(&root.join(AGENTS)).unwrap_or_default();
    Tree { dir: root.to_owned(), described: format!("vigil owns {}", root.display()), controllers }
}

fn planned(home: &Home, mount: &Mount) -> Result<Tree> {
    Ok(match start::keeper_site(home)? {
        KeeperSite::OldUnit(root) => in_use(&root),
        KeeperSite::Root(dir) => {
            Owner::of(home.dir()).check(&dir)?;
            let controllers = Controllers::expected(&dir).unwrap_or_default();
            Tree { described: format!("vigil may own {}", dir.display()), controllers, dir }
        }
        KeeperSite::NewUnit(manager) => {
            let shown = manager.systemctl(&["show", "--value", "--property=ControlGroup"])?;
            let dir = mount.point.join(shown.trim().trim_start_matches('/'));
            let whose = if manager == Manager::User { "user" } else { "system" };
            let controllers = Controllers::offered(&dir).unwrap_or_default();
            Tree { dir, described: format!("systemd's {whose} manager will delegate a unit"), controllers }
        }
    })
}

fn controller((name, present): (&'static str, bool)) -> Check {
    if present {
        Check::ok(name, "limits are enforced")
    } else {
        Check::warn(name, "the controller is missing, so such a limit is refused", resources::remedy(name))
    }
}
