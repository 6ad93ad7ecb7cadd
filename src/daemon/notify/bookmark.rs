//! How far each rule has got among the events: one small file for each, in the home's `notify/`.
//!
//! It is not in the database, since a restore would rewind it, and all that was told since the backup would be told again.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;

use crate::api::{Cursor, Result};
use crate::config::{Config, Durability};
use crate::daemon::commit::Commits;
use crate::home::Home;
use crate::rules::notify::keys;

#[derive(Clone, Debug)]
pub struct Bookmark {
    path: PathBuf,
    durability: Durability,
}

/// Always of one length, so that it is overwritten in place: that cannot tear, and works on a full disk.
pub fn encode(cursor: &Cursor) -> Vec<u8> {
    format!("{:<63}\n", cursor.to_string()).into_bytes()
}

impl Bookmark {
    /// Nobody reads it until this is closed, in every process that has it.
    pub fn open(&self) -> io::Result<File> {
        self.path.parent().into_iter().try_for_each(|dir| DirBuilder::new().recursive(true).mode(0o700).create(dir))?;
        let file = OpenOptions::new().create(true).truncate(false).write(true).mode(0o600).open(&self.path)?;
        file.lock_shared().map(|()| file)
    }

    pub fn write(&self, cursor: &Cursor) -> io::Result<()> {
        let file = self.open()?;
        file.write_all_at(&encode(cursor), 0).and_then(|()| self.sync(&file))
    }

    pub fn sync(&self, file: &File) -> io::Result<()> {
        if self.durability == Durability::Power { file.sync_data() } else { Ok(()) }
    }

    fn read(&self) -> io::Result<Option<Cursor>> {
        let mut text = Vec::new();
        match File::open(&self.path).and_then(|mut file| file.lock().and_then(|()| file.read_to_end(&mut text))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|_| String::from_utf8_lossy(&text).trim().parse().ok()),
        }
    }
}

/// Each rule's bookmark, and the event after which it goes on. Those of rules that are gone are deleted.
///
/// Call it before the daemon's first commit. A new rule, and one whose place is not in this history, then begin with
/// what the recovery finds, even if this daemon dies before it has told of that.
pub fn place_all(home: &Home, config: &Config, Commits { store, feed, .. }: &Commits) -> Result<Vec<(Bookmark, u64)>> {
    let dir = home.bookmarks();
    let paths: Vec<_> = keys(&config.notify).into_iter().map(|key| dir.join(key)).collect();
    for stale in fs::read_dir(&dir).into_iter().flatten().flatten().filter(|found| !paths.contains(&found.path())) {
        fs::remove_file(stale.path()).ok();
    }
    let place = |path| {
        let (bookmark, head) = (Bookmark { path, durability: config.durability }, feed.head());
        let stored = bookmark.read().map_err(crate::daemon::failed("read a notification's bookmark"))?;
        // After a restore its epoch ends earlier than it did, or is not there at all.
        let end =
            stored.as_ref().map(|at| at.epoch.as_ref().map_or(Ok(Some(head)), |epoch| store.end_of_epoch(epoch, head)));
        let seq = stored.as_ref().zip(end.transpose()?.flatten()).map_or(head, |(at, end)| at.seq.min(end));
        if stored.is_none_or(|at| at.seq != seq || seq == head)
            && let Err(error) = bookmark.write(&Cursor { epoch: store.last_epoch()?, seq })
        {
            tracing::warn!(%error, "cannot write a notification's bookmark");
        }
        Ok((bookmark, seq))
    };
    paths.into_iter().map(place).collect()
}
