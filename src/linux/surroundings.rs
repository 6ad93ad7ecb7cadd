//! Reading all that another process would pass on to a child.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use rustix::process::Pid;
use strum::IntoEnumIterator;

use super::{attributes, process};
use crate::backoff::unless_fault;
use crate::lifecycle::{Attributes, Groups, ResourceLimits, Space, Surroundings, UNLIMITED};

/// The inode of the first user namespace. Only there does a capability override the kernel's limits.
pub const FIRST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// `/proc/PID`. Each of its readers gives none for what is hidden or gone, and fails only for a fault of the host.
struct Directory(OwnedFd);

impl Directory {
    fn of(pid: u32) -> io::Result<Option<Self>> {
        let opened = rustix::fs::open(format!("/proc/{pid}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        unless_fault(opened.map(Self).map_err(io::Error::from))
    }

    fn read(&self, name: &str) -> io::Result<Option<String>> {
        let read = || {
            let (mut file, mut text) =
                (File::from(rustix::fs::openat(&self.0, name, OFlags::CLOEXEC, Mode::empty())?), Vec::new());
            let mut buffer = [0; 4096];
            // These files fill every read but their last.
            loop {
                let length = file.read(&mut buffer)?;
                text.extend(&buffer[..length]);
                if length < buffer.len() {
                    return Ok(String::from_utf8_lossy(&text).into_owned());
                }
            }
        };
        unless_fault(read())
    }

    fn space(&self, space: Space) -> io::Result<Option<(u64, u64)>> {
        let link = match space {
            Space::User => "ns/user",
            Space::Network => "ns/net",
            Space::Mount => "ns/mnt",
            Space::Pid => "ns/pid",
            Space::Ipc => "ns/ipc",
            Space::Uts => "ns/uts",
            Space::Cgroup => "ns/cgroup",
            Space::Time => "ns/time",
            Space::Root => {
                let root = rustix::fs::statx(&self.0, "root", AtFlags::STATX_DONT_SYNC, StatxFlags::INO);
                let root = root.map(|root| (rustix::fs::makedev(root.stx_dev_major, root.stx_dev_minor), root.stx_ino));
                return unless_fault(root.map_err(io::Error::from));
            }
        };
        let mut name = [0; 64];
        let length = unless_fault(rustix::fs::readlinkat_raw(&self.0, link, &mut name[..]).map_err(io::Error::from))?;
        let inode = |length| str::from_utf8(&name[..length]).ok()?.split(['[', ']']).nth(1)?.parse().ok();
        Ok(length.and_then(inode).map(|inode| (0, inode)))
    }
}

/// None if the process is gone, or `/proc` hides it.
pub fn of(pid: u32) -> io::Result<Option<Surroundings>> {
    let Some(dir) = Directory::of(pid)? else {
        return Ok(None);
    };
    let Some(mut found) = dir.read("status")?.as_deref().and_then(parse_status) else {
        return Ok(None);
    };
    let by_calls = attributes::by_calls(Pid::from_raw(pid as i32));
    let number =
        |name, radix| io::Result::Ok(dir.read(name)?.and_then(|text| i64::from_str_radix(text.trim(), radix).ok()));
    found.attributes = Attributes {
        oom_score_adj: number("oom_score_adj", 10)?.unwrap_or(0) as i32,
        personality: number("personality", 16)?.unwrap_or(0) as u32,
        limits: match by_calls.limits {
            None => dir.read("limits")?.as_deref().and_then(parse_limits),
            limits => limits,
        },
        groups: found.attributes.groups,
        no_new_privs: found.attributes.no_new_privs,
        ..by_calls
    };
    let label = dir.read("attr/current")?.map(|label| label.trim_end_matches(['\0', '\n']).to_owned());
    found.confinement.label = label.filter(|label| !label.contains("unconfined") && !label.ends_with("(complain)"));
    for space in Space::iter() {
        found.confinement.spaces.extend(dir.space(space)?.map(|identity| (space, identity)));
    }
    Ok(Some(found))
}

fn parse_status(status: &str) -> Option<Surroundings> {
    let (mut found, mut group, mut supplementary) = (Surroundings::default(), None, Vec::new());
    for (key, value) in status.lines().filter_map(|line| line.split_once(":\t")) {
        let effective = || value.split('\t').nth(1)?.parse().ok();
        match key {
            "Uid" => found.confinement.user = effective()?,
            "Gid" => group = effective(),
            "Groups" => supplementary = value.split_whitespace().filter_map(|group| group.parse().ok()).collect(),
            "NoNewPrivs" => found.attributes.no_new_privs = value == "1",
            "Seccomp_filters" => found.confinement.seccomp_filters = value.parse().ok()?,
            "CapEff" => found.confinement.capabilities.0 = u64::from_str_radix(value, 16).ok()?,
            "CapBnd" => found.confinement.capabilities.1 = u64::from_str_radix(value, 16).ok()?,
            _ => {}
        }
    }
    found.attributes.groups = Some(Groups { primary: group?, supplementary });
    Some(found)
}

/// The file has a heading, and then a line for each resource, whose name fills 26 columns.
fn parse_limits(text: &str) -> Option<ResourceLimits> {
    let (mut limits, mut lines) = (ResourceLimits::default(), text.lines().skip(1));
    for limit in &mut limits {
        let mut values = lines.next()?.get(26..)?.split_whitespace().map(|word| word.parse().unwrap_or(UNLIMITED));
        *limit = values.next().zip(values.next())?;
    }
    Some(limits)
}

/// Whether any ancestor of the process can be seen to be in the space with this identity.
pub fn descends_from(mut pid: u32, space: Space, identity: (u64, u64)) -> io::Result<bool> {
    // The bound ends a walk that reused pids have turned into a circle.
    for _ in 0..1024 {
        match unless_fault(process::stat(pid))?.flatten() {
            Some(stat) if stat.ppid > 0 => pid = stat.ppid as u32,
            _ => break,
        }
        if Directory::of(pid)?.map(|dir| dir.space(space)).transpose()?.flatten() == Some(identity) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the process is in another user namespace than this one. Unlike its namespaces, anyone can read that.
pub fn maps_users_differently(pid: u32) -> io::Result<bool> {
    let [theirs, ours] = [&pid.to_string(), "self"].map(|who| unless_fault(fs::read(format!("/proc/{who}/uid_map"))));
    Ok(theirs?.zip(ours?).is_some_and(|(theirs, ours)| theirs != ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proc_and_the_system_calls_agree_about_this_process() {
        let (read, own) = (of(std::process::id()).unwrap().unwrap(), attributes::own().unwrap());
        assert_eq!(read.attributes, own);
        assert_eq!(parse_limits(&fs::read_to_string("/proc/self/limits").unwrap()), own.limits);
        assert_eq!(read.confinement.user, rustix::process::geteuid().as_raw());
        assert!(read.confinement.space(Space::Mount).is_some() && read.confinement.space(Space::Root).is_some());
    }
}
