//! What a process passes on to its children, besides its environment and descriptors.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter};

/// A limit that is none.
pub const UNLIMITED: u64 = u64::MAX;

/// The soft and hard value of each resource limit, by the kernel's number for it.
pub type ResourceLimits = [(u64, u64); 16];

/// What a run takes over from its caller, and what is stored for its next start. The default is what init has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attributes {
    pub nice: i32,
    /// The scheduling policy, and the priority that goes with a real-time one.
    pub policy: (i32, i32),
    /// None is every CPU, also those that the host gains later.
    pub cpus: Option<Vec<usize>>,
    /// The I/O class and level, as `ioprio_get` gives them.
    pub io: i32,
    pub oom_score_adj: i32,
    /// What `setarch` sets.
    pub personality: u32,
    /// None is the kernel's usual soft limits, below the keeper's hard ones.
    pub limits: Option<ResourceLimits>,
    /// None is the keeper's.
    pub groups: Option<Groups>,
    pub no_new_privs: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Groups {
    pub primary: u32,
    pub supplementary: Vec<u32>,
}

impl Groups {
    /// Whether they give the same access, and the same group to new files.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.primary == other.primary && self.all() == other.all()
    }

    pub fn all(&self) -> BTreeSet<u32> {
        self.supplementary.iter().copied().chain([self.primary]).collect()
    }
}

/// What a run can only have from the keeper, which forks it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Confinement {
    pub user: u32,
    pub seccomp_filters: u32,
    /// The effective capabilities, and the bounding set, which limits what `sudo` can gain.
    pub capabilities: (u64, u64),
    /// The label of an AppArmor profile or SELinux domain that restricts it.
    pub label: Option<String>,
    /// The spaces that could be read, with the device and inode that identify each.
    pub spaces: Vec<(Space, (u64, u64))>,
}

/// A namespace, or the root directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
pub enum Space {
    #[strum(to_string = "user namespace")]
    User,
    #[strum(to_string = "network namespace")]
    Network,
    #[strum(to_string = "mount namespace")]
    Mount,
    #[strum(to_string = "pid namespace")]
    Pid,
    #[strum(to_string = "IPC namespace")]
    Ipc,
    #[strum(to_string = "host name namespace")]
    Uts,
    #[strum(to_string = "cgroup namespace")]
    Cgroup,
    #[strum(to_string = "time namespace")]
    Time,
    #[strum(to_string = "root directory")]
    Root,
}

impl Confinement {
    pub fn space(&self, wanted: Space) -> Option<(u64, u64)> {
        self.spaces.iter().find(|(space, _)| *space == wanted).map(|(_, identity)| *identity)
    }
}

/// All that a process passes on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Surroundings {
    pub attributes: Attributes,
    pub confinement: Confinement,
}
