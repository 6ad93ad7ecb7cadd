//! Choosing a cgroup directory that vigil may own, and making it one home's root.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use nix::unistd::{AccessFlags, eaccess};

use super::waiting;
use crate::api::{Code, Error, Result};
use crate::backoff::unless_fault;
use crate::linux::cgroup::group::{self, AGENTS};
use crate::linux::cgroup::label;
use crate::linux::cgroup::mount::{self, Mount};
use crate::linux::cgroup::root::{PARTS, can_enter, is_populated, is_writable};

/// In the home: the root that it last had.
const RECORD: &str = "cgroup-root";

pub fn find_mount() -> Result<Mount> {
    Mount::find().map_err(|error| {
        let remedy = "run `sudo mkdir -p /run/cgroup2 && sudo mount -t cgroup2 none /run/cgroup2`";
        Code::Unsupported.error(format!("vigil needs cgroup v2: {error}; {remedy}"))
    })
}

/// `VIGIL_CGROUP_ROOT`, which need not exist yet.
pub fn given() -> Result<Option<PathBuf>> {
    let Some(dir) = env::var_os("VIGIL_CGROUP_ROOT").filter(|dir| !dir.is_empty()).map(PathBuf::from) else {
        return Ok(None);
    };
    let resolved = std::path::absolute(&dir).ok().and_then(|dir| {
        let (existing, real) = dir.ancestors().find_map(|above| Some((above, above.canonicalize().ok()?)))?;
        let missing = dir.strip_prefix(existing).ok()?;
        let below = mount::is_cgroup(&real) && !missing.iter().any(|part| part == "..");
        below.then(|| real.iter().chain(missing).collect())
    });
    resolved.map(Some).ok_or_else(|| {
        Code::Invalid.error(format!(
            "VIGIL_CGROUP_ROOT {} is not a directory of a cgroup v2 mount; `findmnt -t cgroup2` lists those",
            dir.display()
        ))
    })
}

/// A home, as the owner of a root.
pub struct Owner(PathBuf);

impl Owner {
    /// A home is the same one by any of its names.
    pub fn of(home: &Path) -> Self {
        Self(home.canonicalize().unwrap_or_else(|_| home.to_owned()))
    }

    /// Tells this home from the others on the host. It is FNV-1a, which unlike std's hash never changes.
    pub fn tag(&self) -> String {
        let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        format!("{:016x}", self.0.as_os_str().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325, step))
    }

    fn owns(&self, dir: &Path) -> bool {
        label::home_of(dir).is_ok_and(|home| home.as_ref() == Some(&self.0))
    }

    /// The root that the home has had since this boot. The label is the proof, as it goes with the cgroup.
    pub fn current(&self) -> Option<PathBuf> {
        self.try_current().ok().flatten()
    }

    /// As [`Self::current`], and fails on a fault that may pass: taken for "none", it would give the home a second root.
    pub fn try_current(&self) -> io::Result<Option<PathBuf>> {
        let recorded = unless_fault(fs::read(self.0.join(RECORD)))?.map(|path| PathBuf::from(OsString::from_vec(path)));
        let first_owned = |dirs: &mut dyn Iterator<Item = &Path>| {
            for dir in dirs {
                if unless_fault(label::home_of(dir))?.flatten().as_ref() == Some(&self.0) {
                    return Ok(Some(dir.to_owned()));
                }
            }
            io::Result::Ok(None)
        };
        match first_owned(&mut recorded.as_deref().into_iter())? {
            None => first_owned(&mut unless_fault(mount::own_dir())?.iter().flat_map(|own| own.ancestors())),
            found => Ok(found),
        }
    }

    /// As [`Self::current`], and finds a root whose record was deleted where it is in the usual place.
    pub fn known_root(&self) -> Option<PathBuf> {
        let usual = || given().ok()?.or_else(|| self.discover().ok()).filter(|root| self.owns(root));
        self.current().or_else(usual)
    }

    /// Whether `root` is labelled as this home's while the home has no record of any, as after it was deleted.
    pub fn has_forgotten(&self, root: &Path) -> bool {
        self.owns(root) && matches!(self.0.join(RECORD).try_exists(), Ok(false))
    }

    /// A place for a new root, in the highest cgroup above this process that it may write to.
    pub fn discover(&self) -> Result<PathBuf> {
        let mount = find_mount()?;
        let is_root = |dir: &Path| label::home_of(dir).is_ok_and(|home| home.is_some());
        let is_taken = |dir: &Path| is_root(dir) || dir.ends_with(AGENTS) && dir.parent().is_some_and(is_root);
        let above = mount.own_dir.ancestors().take_while(|dir| dir.starts_with(&mount.point));
        let parent = above.filter(|dir| is_writable(dir) && !is_taken(dir)).last();
        parent.map(|dir| dir.join(format!("vigil-{}", self.tag()))).ok_or_else(|| no_access(&mount.point))
    }

    /// Says why this process could not start a keeper for this home in `root`, and changes nothing.
    pub fn check(&self, root: &Path) -> Result<()> {
        if group::runs_in(root).next().is_some() && root.ancestors().skip(1).any(|dir| self.owns(dir)) {
            return Err(Code::Invalid.error(format!(
                "the cgroup root {} is inside one of this home's own runs; choose one outside",
                root.display()
            )));
        }
        // A home that was deleted, and has left no process, has no claim any more.
        let has_claim = |home: &PathBuf| *home != self.0 && (home.try_exists().unwrap_or(true) || is_populated(root));
        if let Some(other) = label::home_of(root).ok().flatten().filter(has_claim) {
            return Err(Code::Invalid.error(format!(
                "the cgroup {} belongs to the home {}; give each home its own VIGIL_CGROUP_ROOT",
                root.display(),
                other.display()
            )));
        }
        let usable = root.ancestors().find(|dir| dir.exists()).is_some_and(is_writable) && can_enter(root);
        usable.then_some(()).ok_or_else(|| no_access(root))
    }

    /// Makes `root` if it is missing, and labels it as this home's.
    pub fn claim(&self, root: &Path) -> Result<()> {
        let failed = |error| Code::Unsupported.error(format!("cannot claim the cgroup {}: {error}", root.display()));
        self.check(root)?;
        fs::create_dir_all(root).map_err(failed)?;
        // Each home has its own start lock, so two that race for one root meet only here.
        let _lock = fs::File::open(root).and_then(waiting::lock).map_err(failed)?;
        self.check(root)?;
        label::set_home(root, &self.0).map_err(failed)?;
        self.record(root);
        Ok(())
    }

    /// A full disk must not keep vigil from starting, since it has agents to stop.
    pub(super) fn record(&self, root: &Path) {
        let (file, path) = (self.0.join(RECORD), root.as_os_str().as_bytes());
        if !fs::read(&file).is_ok_and(|recorded| recorded == path)
            && let Err(error) = fs::write(&file, path)
        {
            tracing::warn!(%error, file = %file.display(), "cannot record the cgroup root");
        }
    }

    /// Removes what vigil made in `root`, then the root itself, or only its label where it is not ours to remove.
    pub fn release(&self, root: &Path) -> io::Result<()> {
        if !self.owns(root) {
            return Ok(());
        }
        PARTS.iter().try_for_each(|name| group::remove_tree(&root.join(name)))?;
        fs::remove_dir(root).or_else(|_| Ok(rustix::fs::removexattr(root, "user.vigil.home")?))
    }
}

/// The failure for a process that may not write to `dir`, or not move there, with the commands that let it.
pub fn no_access(dir: &Path) -> Error {
    let point = Mount::find().map_or_else(|_| "/sys/fs/cgroup".into(), |mount| mount.point);
    let quoted = |path: &Path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
    let uid = nix::unistd::geteuid();
    let remedy = if eaccess(&point, AccessFlags::W_OK) == Err(nix::Error::EROFS) {
        format!(
            "the cgroup mount is read-only, so run `sudo mount -o remount,rw {}`, or start the container with a writable one",
            quoted(&point)
        )
    } else {
        let tree = if dir == point { point.join(format!("user-{uid}")) } else { dir.to_owned() };
        let (shell, procs) = (quoted(&tree.join("shell")), quoted(&tree.join("shell/cgroup.procs")));
        format!(
            "to delegate one and move this shell into it, run \
             `sudo mkdir -p {shell} && sudo chown -R {uid} {} && echo $$ | sudo tee {procs}`",
            quoted(&tree)
        )
    };
    Code::Unsupported.error(format!("uid {uid} has no cgroup that it may use in {}; {remedy}", dir.display()))
}
