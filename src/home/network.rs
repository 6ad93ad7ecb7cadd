//! Recognising a home that is on another machine's disk.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{major, minor};

use super::Home;

/// As `mountinfo` names them, without any `fuse.` in front.
const FILE_SYSTEMS: [&str; 17] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "9p",
    "virtiofs",
    "ceph",
    "ceph-fuse",
    "afs",
    "lustre",
    "gpfs",
    "beegfs",
    "glusterfs",
    "sshfs",
    "rclone",
    "s3fs",
    "gcsfuse",
];

impl Home {
    /// What is wrong with keeping the home where it is, or would be made, with the remedy after a semicolon.
    pub fn network_warning(&self) -> Option<String> {
        let device = self.dir().ancestors().find_map(|dir| fs::metadata(dir).ok())?.dev();
        // Only a file system with no block device has this major number.
        let mountinfo = (major(device) == 0).then(|| fs::read("/proc/self/mountinfo").ok()).flatten()?;
        let kind = network_kind(&String::from_utf8_lossy(&mountinfo), minor(device))?;
        Some(format!(
            "the home {} is on a network file system ({kind}), where the database can be corrupted, and a second \
             machine or a stalled server stops vigil; set VIGIL_HOME to a directory on a local disk",
            self.dir().display()
        ))
    }
}

fn network_kind(mountinfo: &str, minor: u32) -> Option<&'static str> {
    let device = format!("0:{minor}");
    let line = mountinfo.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
    let kind = line.split(' ').skip_while(|field| *field != "-").nth(1)?.trim_start_matches("fuse.");
    FILE_SYSTEMS.into_iter().find(|known| *known == kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mount_is_found_by_its_device_and_only_a_remote_one_counts() {
        let mountinfo = "20 1 0:5 / /home rw shared:1 - nfs4 files:/home rw\n\
                         21 20 0:51 / /home/a/local rw - tmpfs nfs rw\n\
                         22 1 0:52 / /mnt rw - fuse.sshfs a@b: rw\n\
                         23 1 0:53 / /box rw - fuse.fuse-overlayfs overlay rw\n";
        let kinds = [5, 51, 52, 53, 54].map(|minor| network_kind(mountinfo, minor));
        assert_eq!(kinds, [Some("nfs4"), None, Some("sshfs"), None, None]);
    }
}
