//! A file system in memory. Mount it only inside a mount namespace.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::*;

/// Dropping it unmounts it.
pub struct Tmpfs {
    dir: PathBuf,
}

impl Tmpfs {
    pub fn mount(dir: &Path, size: &str) -> Self {
        fs::create_dir_all(dir).unwrap();
        let options = format!("size={size},mode=700");
        Command::new("mount").args(["-t", "tmpfs", "-o", &options, "none"]).arg(dir).finish().ok();
        Self { dir: dir.into() }
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.dir).finish();
    }
}
