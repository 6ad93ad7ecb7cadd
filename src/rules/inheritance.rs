//! How a run differs from the command that its caller would have started itself, because the keeper forks it.

use std::collections::BTreeSet;

use rustix::process::Resource;
use rustix::thread::CapabilitySet;

use crate::api::Rlimit;
use crate::lifecycle::{Attributes, Confinement, ResourceLimits, Space, Surroundings, UNLIMITED};

/// Hosts differ by far above this many open files, and no program minds.
const AMPLE_FILES: u64 = 1 << 16;

/// Each limit by the name that `prlimit` has for it.
const RESOURCES: [(Resource, &str); 16] = [
    (Resource::As, "as"),
    (Resource::Core, "core"),
    (Resource::Cpu, "cpu"),
    (Resource::Data, "data"),
    (Resource::Fsize, "fsize"),
    (Resource::Locks, "locks"),
    (Resource::Memlock, "memlock"),
    (Resource::Msgqueue, "msgqueue"),
    (Resource::Nice, "nice"),
    (Resource::Nofile, "nofile"),
    (Resource::Nproc, "nproc"),
    (Resource::Rss, "rss"),
    (Resource::Rtprio, "rtprio"),
    (Resource::Rttime, "rttime"),
    (Resource::Sigpending, "sigpending"),
    (Resource::Stack, "stack"),
];

/// The keeper, as the parent of runs.
#[derive(Clone, Debug, Default)]
pub struct Parent {
    pub pid: u32,
    pub has: Surroundings,
    /// Whether its capabilities count outside a user namespace of its own.
    pub in_first_user_namespace: bool,
    /// systemd started it, with the limits that it gives to services.
    pub is_service: bool,
    /// It is from before runs took attributes from their callers.
    pub is_outdated: bool,
}

/// Each entry is a noun phrase, for a sentence about what a run has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Differences {
    /// What the keeper has, and cannot shed.
    pub imposed: Vec<String>,
    /// The parts of the caller's sandbox that the keeper is not in.
    pub escaped: Vec<String>,
}

/// What is known of whoever asks for a launch. The default is for one that cannot be seen.
#[derive(Clone, Debug, Default)]
pub struct Examined {
    pub attributes: Attributes,
    /// How its sandbox differs from the keeper's.
    pub sandbox: Differences,
}

/// The limit on open files among `attributes`.
pub fn open_files(attributes: &Attributes) -> Option<Rlimit> {
    attributes.limits.map(|limits| limits[Resource::Nofile as usize]).map(|(soft, hard)| Rlimit { soft, hard })
}

fn is_real_time(policy: i32) -> bool {
    matches!(policy, libc::SCHED_FIFO | libc::SCHED_RR)
}

fn listed(groups: impl IntoIterator<Item = u32>) -> String {
    groups.into_iter().map(|group| group.to_string()).collect::<Vec<_>>().join(" ")
}

impl Parent {
    fn can(&self, capability: CapabilitySet) -> bool {
        self.has.confinement.capabilities.0 & capability.bits() != 0
            && (self.in_first_user_namespace || capability == CapabilitySet::SETGID)
    }

    /// What the kernel will keep the keeper from giving to a run that asks for `wanted` and `open_files`.
    pub fn shortfalls(&self, wanted: &Attributes, open_files: Option<Rlimit>) -> Vec<String> {
        let own = &self.has.attributes;
        if self.is_outdated {
            let [own, wanted] = [own, wanted].map(|either| Attributes { limits: None, groups: None, ..either.clone() });
            return Vec::from_iter((own != wanted).then(|| "an older version's priorities and privileges".into()));
        }
        let mut limits = wanted.limits.unwrap_or_default();
        limits[Resource::Nofile as usize] = open_files.map_or((0, 0), |files| (files.soft, files.hard));
        let privileges = own.no_new_privs && !wanted.no_new_privs;
        let privileges = privileges.then(|| "no_new_privs (so no sudo)".into());
        [privileges, self.groups(wanted)]
            .into_iter()
            .chain(self.priorities(wanted))
            .flatten()
            .chain(self.limits(&limits))
            .collect()
    }

    fn groups(&self, wanted: &Attributes) -> Option<String> {
        let (own, wanted) = self.has.attributes.groups.as_ref().zip(wanted.groups.as_ref())?;
        let [own_list, wanted_list] = [own, wanted].map(|groups| {
            let others: BTreeSet<_> = groups.all().into_iter().filter(|group| *group != groups.primary).collect();
            listed([groups.primary].into_iter().chain(others))
        });
        (!own.is_same_as(wanted) && !self.can(CapabilitySet::SETGID))
            .then(|| format!("the groups {own_list} instead of {wanted_list}"))
    }

    fn priorities(&self, wanted: &Attributes) -> [Option<String>; 4] {
        let (own, bound) = (&self.has.attributes, !self.can(CapabilitySet::SYS_NICE));
        // The child has its new limits by the time that it asks for a priority.
        let allowance = |resource: Resource| {
            let [own, wanted] = [own, wanted].map(|either| either.limits.unwrap_or_default()[resource as usize]);
            wanted.0.min(own.1)
        };
        let nice_allowed = (20 - wanted.nice) as u64 <= allowance(Resource::Nice);
        let policy_allowed = match (own.policy, wanted.policy) {
            (own, wanted) if own == wanted => true,
            (_, (policy, priority)) if is_real_time(policy) => priority as u64 <= allowance(Resource::Rtprio),
            ((own, _), _) => own != libc::SCHED_IDLE || nice_allowed,
        };
        // A score that is not negative can be lowered again, down to what systemd gave the user's manager.
        let protected = wanted.oom_score_adj < own.oom_score_adj.min(0) && !self.can(CapabilitySet::SYS_RESOURCE);
        [
            (bound && wanted.nice < own.nice && !nice_allowed)
                .then(|| format!("the nice value {} instead of {}", own.nice, wanted.nice)),
            (bound && !policy_allowed).then(|| "another scheduling policy".into()),
            (bound && wanted.io >> 13 == 1 && own.io != wanted.io).then(|| "no real-time I/O class".into()),
            protected.then(|| format!("the OOM score {} instead of {}", own.oom_score_adj, wanted.oom_score_adj)),
        ]
    }

    fn limits(&self, wanted: &ResourceLimits) -> Vec<String> {
        let Some(own) = self.has.attributes.limits.filter(|_| !self.can(CapabilitySet::SYS_RESOURCE)) else {
            return Vec::new();
        };
        let shortfall = |(resource, name): &(Resource, &str)| {
            let (most, (soft, hard)) = (own[*resource as usize].1, wanted[*resource as usize]);
            let asked = if self.is_service { soft } else { hard };
            let is_enough = match resource {
                Resource::Nofile => most >= asked.min(AMPLE_FILES),
                // The kernel works these out from the memory that it finds, which differs from boot to boot.
                Resource::Nproc | Resource::Sigpending => most >= asked - asked / 10,
                // systemd gives logins more of this than services.
                Resource::Memlock if self.is_service => true,
                _ => most >= asked,
            };
            let asked = if asked == UNLIMITED { "none".into() } else { asked.to_string() };
            (!is_enough).then(|| format!("a hard {name} limit of {most} instead of {asked}"))
        };
        RESOURCES.iter().filter_map(shortfall).collect()
    }

    /// The spaces in which a caller can be seen to differ from the keeper, each with the keeper's identity.
    pub fn other_spaces(&self, caller: &Confinement) -> Vec<(Space, (u64, u64))> {
        let differs = |(space, own): &(Space, _)| caller.space(*space).is_some_and(|theirs| theirs != *own);
        let mut others: Vec<_> = self.has.confinement.spaces.iter().copied().filter(differs).collect();
        if others.iter().any(|(space, _)| *space == Space::Mount) {
            others.retain(|(space, _)| *space != Space::Root);
        }
        others
    }

    /// Compares sandboxes. `spaces` are those that differ, each with whether it is the caller that has left.
    pub fn compare(&self, caller: &Confinement, spaces: &[(Space, bool)]) -> Differences {
        let (own, mut found) = (&self.has.confinement, Differences::default());
        for (space, caller_left) in spaces {
            match caller_left {
                true => found.escaped.push(space.to_string()),
                false => found.imposed.push(format!("another {space}")),
            }
        }
        found.imposed.extend((own.seccomp_filters > caller.seccomp_filters).then(|| "a seccomp filter".into()));
        found.escaped.extend((own.seccomp_filters < caller.seccomp_filters).then(|| "seccomp filter".into()));
        // Capabilities mean something only within one user namespace.
        if !spaces.iter().any(|(space, _)| *space == Space::User) {
            // systemd gives CAP_WAKE_ALARM to logins at a seat, and not to their services.
            let lacks = |(effective, bound): (u64, u64), other: (u64, u64)| {
                (other.0 & !effective | other.1 & !bound) & !CapabilitySet::WAKE_ALARM.bits() != 0
            };
            found.imposed.extend(lacks(own.capabilities, caller.capabilities).then(|| "fewer capabilities".into()));
            let restricted = lacks(caller.capabilities, own.capabilities);
            found.escaped.extend(restricted.then(|| "limit on capabilities".into()));
        }
        match (&own.label, &caller.label) {
            (Some(own), None) if !self.is_service => found.imposed.push(format!("the security label {own}")),
            (None, Some(theirs)) => found.escaped.push(format!("security label {theirs}")),
            _ => {}
        }
        found
    }

    /// What to tell whoever launches.
    pub fn warnings(&self, differences: &Differences) -> Vec<String> {
        let Differences { imposed, escaped } = differences;
        let remedy = match self {
            Self { is_outdated: true, .. } => "run `vigil daemon upgrade`",
            Self { is_service: true, .. } => "a service has them from systemd, and new groups only after a new login",
            _ => "when no agent is needed, run `vigil daemon stop --all`, and launch from a plain shell",
        };
        let imposed = (!imposed.is_empty()).then(|| {
            format!(
                "from the keeper, pid {}, a run gets what its caller has not: {}; {remedy}",
                self.pid,
                imposed.join(", ")
            )
        });
        let escaped = (!escaped.is_empty()).then(|| {
            let remedy = "to keep a sandbox, make it part of the command, or use `vigil exec` inside a run";
            format!("a run is outside its caller's {}; {remedy}", escaped.join(", "))
        });
        imposed.into_iter().chain(escaped).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::Groups;

    fn plain() -> Attributes {
        let mut limits = [(1000, UNLIMITED); 16];
        (limits[Resource::Nice as usize], limits[Resource::Rtprio as usize]) = ((0, 0), (0, 0));
        let groups = Some(Groups { primary: 100, supplementary: vec![27] });
        Attributes { limits: Some(limits), groups, ..Attributes::default() }
    }

    fn keeper(attributes: Attributes, capabilities: u64) -> Parent {
        let confinement = Confinement { capabilities: (capabilities, u64::MAX), ..Confinement::default() };
        Parent { has: Surroundings { attributes, confinement }, in_first_user_namespace: true, ..Parent::default() }
    }

    fn limited(resource: Resource, limit: (u64, u64)) -> Attributes {
        let mut attributes = plain();
        attributes.limits.as_mut().unwrap()[resource as usize] = limit;
        attributes
    }

    #[test]
    fn root_can_undo_all_but_no_new_privs_and_a_user_only_what_the_kernel_allows() {
        let groups = Some(Groups { primary: 100, supplementary: vec![27, 999] });
        for (tainted, shortfall) in [
            (Attributes { nice: 19, ..plain() }, "the nice value 19 instead of 0"),
            (Attributes { policy: (libc::SCHED_IDLE, 0), ..plain() }, "another scheduling policy"),
            (Attributes { groups, ..plain() }, "the groups 100 27 999 instead of 100 27"),
            (limited(Resource::Core, (0, 0)), "a hard core limit of 0 instead of none"),
        ] {
            assert_eq!(keeper(tainted.clone(), 0).shortfalls(&plain(), None), [shortfall]);
            assert!(keeper(tainted.clone(), u64::MAX).shortfalls(&plain(), None).is_empty());
            assert!(keeper(tainted.clone(), 0).shortfalls(&tainted, None).is_empty());
        }
        let locked = Attributes { no_new_privs: true, ..plain() };
        assert_eq!(keeper(locked, u64::MAX).shortfalls(&plain(), None).len(), 1);
        let undoable = Attributes { cpus: Some(vec![0]), io: 3 << 13, oom_score_adj: 500, nice: -5, ..plain() };
        assert!(keeper(undoable, 0).shortfalls(&plain(), None).is_empty());
    }

    #[test]
    fn what_sets_every_service_apart_from_a_login_is_not_reported() {
        let mut attributes = Attributes { oom_score_adj: 200, ..limited(Resource::Memlock, (8, 8)) };
        attributes.limits.as_mut().unwrap()[Resource::Nofile as usize] = (524_288, 524_288);
        let service = Parent { is_service: true, ..keeper(attributes, 0) };
        let files = Some(Rlimit { soft: 1 << 20, hard: 1 << 20 });
        assert!(service.shortfalls(&plain(), files).is_empty());
        let starved = Parent { is_service: true, ..keeper(limited(Resource::Nofile, (256, 256)), 0) };
        assert_eq!(starved.shortfalls(&plain(), files), ["a hard nofile limit of 256 instead of 1048576"]);
    }

    #[test]
    fn a_sandbox_counts_against_whoever_is_in_it() {
        let (parent, free) = (keeper(plain(), 0), keeper(plain(), 0).has.confinement);
        let filtered = Confinement { seccomp_filters: 1, label: Some("jail".into()), ..free.clone() };
        let found = parent.compare(&filtered, &[(Space::Network, true)]);
        assert!(found.imposed.is_empty());
        assert_eq!(found.escaped, ["network namespace", "seccomp filter", "security label jail"]);

        let jailed = Parent { has: Surroundings { confinement: filtered, ..parent.has.clone() }, ..parent };
        let found = jailed.compare(&free, &[(Space::Network, false)]);
        assert!(found.escaped.is_empty());
        assert_eq!(found.imposed, ["another network namespace", "a seccomp filter", "the security label jail"]);
    }
}
