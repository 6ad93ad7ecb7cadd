//! Where the daemon's and the keeper's own log goes: the journal in one of vigil's systemd units,
//! and otherwise a bounded file in the home.

use std::cell::Cell;
use std::fs::{self, File, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use strum::EnumString;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::disk::Disk;
use crate::home::Home;
use crate::linux::cgroup::{mount, root};

/// The size at which the file becomes `vigil.log.1`.
const FILE_MAX: u64 = 1 << 20;
/// The size up to which the file grows even when the disk is nearly full.
const ALWAYS_ALLOWED: u64 = 64 << 10;

/// The values of `VIGIL_LOG_TO`.
#[derive(Clone, Copy, PartialEq, EnumString)]
#[strum(serialize_all = "snake_case")]
enum Target {
    Journal,
    File,
    Stderr,
}

impl Target {
    fn usual() -> Self {
        if io::stderr().is_terminal() {
            Self::Stderr
        } else if mount::membership("self").is_ok_and(|own| own.ancestors().take(2).any(root::is_unit)) {
            Self::Journal
        } else {
            Self::File
        }
    }
}

/// The file that holds the log outside systemd.
pub fn file(home: &Home) -> PathBuf {
    home.dir().join("vigil.log")
}

/// Installs the tracing subscriber of a long-lived process, and has a panic logged and then end the process.
pub fn init(home: &Home) {
    let level = setting::<LevelFilter>("VIGIL_LOG", "off, error, warn, info, debug or trace");
    let target = setting::<Target>("VIGIL_LOG_TO", "journal, file or stderr");
    let chosen = target.clone().ok().flatten().unwrap_or_else(Target::usual);
    let journal = (chosen == Target::Journal).then(tracing_journald::layer).and_then(Result::ok);
    let sink = match journal {
        Some(journal) => journal.with_field_prefix(Some("VIGIL".into())).with_syslog_identifier("vigil".into()).boxed(),
        None if chosen == Target::Stderr => fmt::layer().with_writer(io::stderr).log_internal_errors(false).boxed(),
        None => fmt::layer().with_writer(Arc::new(Bounded(file(home)))).log_internal_errors(false).boxed(),
    };
    let filter = level.clone().ok().flatten().unwrap_or(LevelFilter::INFO);
    if tracing_subscriber::registry().with(sink).with(filter).try_init().is_err() {
        return;
    }
    for complaint in level.err().into_iter().chain(target.err()) {
        tracing::warn!("{complaint}");
    }
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        tracing::error!("{panic}");
        if CONTAINED.get() {
            return;
        }
        print(panic);
        // This process's state may now be wrong. Its replacement rebuilds that from the database and the kernel.
        std::process::abort();
    }));
}

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, in which a panic is logged and gives none. The caller must then discard all that `work` could change.
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outer = CONTAINED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    CONTAINED.set(outer);
    result.ok()
}

fn setting<T: FromStr>(variable: &str, choices: &str) -> Result<Option<T>, String> {
    let given = std::env::var(variable).ok().filter(|text| !text.is_empty());
    given.map(|text| text.parse().map_err(|_| format!("ignoring {variable}={text:?}; use {choices}"))).transpose()
}

/// Opened for each line, since several processes write to it and any of them may set it aside.
struct Bounded(PathBuf);

impl Bounded {
    fn open(&self) -> io::Result<File> {
        OpenOptions::new().create(true).append(true).mode(0o600).open(&self.0)
    }
}

impl Write for &Bounded {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut file = self.open()?;
        let opened = file.metadata()?;
        // The last free bytes are for records. A small file goes on, since it says why the disk is short.
        if opened.len() >= ALWAYS_ALLOWED && Disk::of(&self.0).is_ok_and(|disk| disk.free < disk.floor()) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        if opened.len() >= FILE_MAX {
            if file.try_lock().is_ok() && fs::metadata(&self.0).is_ok_and(|named| named.ino() == opened.ino()) {
                fs::rename(&self.0, self.0.with_extension("log.1"))?;
            }
            file = self.open()?;
        }
        file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_file_is_bounded_and_keeps_the_newest_lines() {
        let dir = tempfile::tempdir().unwrap();
        let log = Bounded(dir.path().join("vigil.log"));
        for line in 0..100 {
            (&log).write_all(format!("{line:>65535}\n").as_bytes()).unwrap();
        }
        let sizes: Vec<_> = fs::read_dir(&dir).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).collect();
        assert!(sizes.len() == 2 && sizes.iter().all(|size| *size <= FILE_MAX), "{sizes:?}");
        assert!(fs::read_to_string(&log.0).unwrap().ends_with(" 99\n"));
    }
}
