//! Where the cgroup v2 hierarchy is, and where a process is in it.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

/// The cgroup v2 path of `process` (a pid, or `self`), from the root of this process's cgroup namespace.
pub fn membership(process: impl std::fmt::Display) -> io::Result<PathBuf> {
    let listed = fs::read(format!("/proc/{process}/cgroup"))?;
    let path = listed.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"0::"));
    let path = path.ok_or_else(|| io::Error::other("the process is in no cgroup v2 hierarchy"))?;
    Ok(OsString::from_vec(path.to_vec()).into())
}

/// The directory of this process's own cgroup.
pub fn own_dir() -> io::Result<PathBuf> {
    Ok(Mount::find()?.own_dir)
}

/// Whether `dir` is a directory of a cgroup v2 hierarchy.
pub fn is_cgroup(dir: &Path) -> bool {
    use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
    dir.is_dir() && statfs(dir).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

/// The mount of the cgroup v2 hierarchy through which this process sees its own cgroup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub point: PathBuf,
    pub own_dir: PathBuf,
    /// Whether v1 hierarchies are mounted too. A controller that one of them has is missing from v2.
    pub hybrid: bool,
}

impl Mount {
    pub fn find() -> io::Result<Self> {
        Self::choose(&fs::read("/proc/self/mountinfo")?, &membership("self")?, is_cgroup)
            .ok_or_else(|| io::Error::new(ErrorKind::NotFound, "no cgroup v2 mount shows this process's cgroup"))
    }

    /// A mount may show only a part of the hierarchy, or be covered by a later one, hence `exists`.
    fn choose(mountinfo: &[u8], own: &Path, exists: impl Fn(&Path) -> bool) -> Option<Self> {
        let entries: Vec<_> = mountinfo.split(|byte| *byte == b'\n').filter_map(Entry::parse).collect();
        let hybrid = entries.iter().any(|entry| entry.kind == b"cgroup");
        entries.iter().filter(|entry| entry.kind == b"cgroup2").find_map(|entry| {
            let below = own.strip_prefix(unescape(entry.shows)).ok()?;
            let point = unescape(entry.point);
            let own_dir: PathBuf = point.components().chain(below.components()).collect();
            let inside = !below.components().any(|part| part == Component::ParentDir);
            (inside && exists(&own_dir)).then_some(Self { point, own_dir, hybrid })
        })
    }
}

/// A line of `mountinfo`. The `procfs` crate's reader fails on the whole file when any path is not UTF-8.
struct Entry<'a> {
    shows: &'a [u8],
    point: &'a [u8],
    kind: &'a [u8],
}

impl<'a> Entry<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.split(|byte| *byte == b' ');
        let (shows, point) = (fields.nth(3)?, fields.next()?);
        Some(Self { shows, point, kind: fields.skip_while(|field| *field != b"-").nth(1)? })
    }
}

/// The kernel writes white space and backslashes in a path as `\` and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_dir(mountinfo: &str, own: &str) -> Option<PathBuf> {
        Mount::choose(mountinfo.as_bytes(), Path::new(own), |_| true).map(|mount| mount.own_dir)
    }

    #[test]
    fn a_hybrid_host_has_the_hierarchy_elsewhere() {
        let mountinfo = b"37 36 0:33 / /sys/fs/cgroup/cpu rw shared:5 - cgroup cgroup rw,cpu\n\
                          46 36 0:42 / /sys/fs/cgroup/unified rw shared:6 master:1 - cgroup2 cgroup2 rw\n";
        let point = PathBuf::from("/sys/fs/cgroup/unified");
        let expected = Mount { own_dir: point.join("a/b"), point, hybrid: true };
        assert_eq!(Mount::choose(mountinfo, Path::new("/a/b"), |_| true), Some(expected));
    }

    #[test]
    fn a_container_may_see_only_its_own_part() {
        let mountinfo = "9 8 0:4 /pods/one /mnt/my\\040cgroups rw - cgroup2 cgroup rw\n";
        assert_eq!(own_dir(mountinfo, "/pods/one/app"), Some("/mnt/my cgroups/app".into()));
        assert_eq!(own_dir(mountinfo, "/pods/other"), None);
    }

    #[test]
    fn a_cgroup_outside_the_namespace_has_no_directory() {
        assert_eq!(own_dir("9 8 0:4 / /sys/fs/cgroup rw - cgroup2 cgroup rw\n", "/../other"), None);
        assert_eq!(own_dir("9 8 0:4 /../.. /sys/fs/cgroup rw - cgroup2 cgroup rw\n", "/"), None);
    }
}
