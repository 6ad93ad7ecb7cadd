//! Copying the database, and putting a copy in its place.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::{APPLICATION_ID, Journal, Store};
use crate::api::{Code, Error, Result};
use crate::config::Durability;

/// The endings of the files that SQLite keeps beside an open database.
pub const COMPANIONS: [&str; 2] = ["-wal", "-shm"];

pub fn with_ending(path: &Path, ending: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), ending.as_ref()]).into()
}

/// The database at `path` and its companions.
pub fn files_of(path: &Path) -> impl Iterator<Item = PathBuf> {
    COMPANIONS.into_iter().chain([""]).map(|ending| with_ending(path, ending))
}

pub fn file_error<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| {
        let code = match error.kind() {
            io::ErrorKind::NotFound => Code::NotFound,
            io::ErrorKind::PermissionDenied => Code::Forbidden,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Code::StorageFull,
            _ => Code::Invalid,
        };
        code.error(format!("cannot {verb} {}: {error}", path.display()))
    }
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(file_error("remove", path)(error)),
        _ => Ok(()),
    }
}

/// A private database that takes its final name only once it is whole and on the disk. Dropping it deletes it.
pub struct Draft {
    pub path: PathBuf,
    pub file: File,
    target: PathBuf,
}

impl Draft {
    /// `target` is absolute, as SQLite would take a relative `file:…` for a URI.
    pub fn of(target: &Path) -> Result<Self> {
        let path = target.with_file_name(format!(".vigil-{:016x}.partial", crate::random::bits()));
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        Ok(Self { file: file.map_err(file_error("write", target))?, path, target: target.to_owned() })
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(file_error("write", &self.target))
    }

    pub fn publish(self) -> Result<()> {
        self.sync()?;
        // SQLite would lay those of the file that is being replaced over the new one.
        COMPANIONS.iter().try_for_each(|ending| remove_if_present(&with_ending(&self.target, ending)))?;
        let named = fs::rename(&self.path, &self.target);
        named
            .and_then(|()| File::open(self.target.parent().unwrap_or(&self.target))?.sync_all())
            .map_err(file_error("write", &self.target))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        for ending in COMPANIONS.into_iter().chain(["-journal", ""]) {
            fs::remove_file(with_ending(&self.path, ending)).ok();
        }
    }
}

impl Store {
    /// Writes out the database as it is at one moment. Another connection's commits neither wait for that nor restart it.
    pub fn copy_into(&self, draft: &Draft) -> Result<()> {
        self.connection.execute("VACUUM INTO CAST(? AS TEXT)", [draft.path.as_os_str().as_bytes()])?;
        Ok(())
    }

    /// Whether the file is one of vigil's databases, of any version. It is read as bytes, so that nothing is made beside it.
    pub fn is_database(path: &Path) -> io::Result<bool> {
        let mut header = Vec::new();
        io::Read::read_to_end(&mut io::Read::take(File::open(path)?, 72), &mut header)?;
        let id = (APPLICATION_ID as u32).to_be_bytes();
        Ok(header.starts_with(b"SQLite format 3\0") && header.get(68..) == Some(&id))
    }

    /// Adds what only the journal of `database` has to the file `copy`, and gives the number of its last event.
    pub fn add_journal(copy: &Path, database: &Path) -> Result<u64> {
        let store = Self::on(Connection::open(copy)?, "FULL");
        let journal = Journal::read(database, &store, Durability::Power)?;
        store.transact(|| journal.write_to(&store))?;
        Ok(store.event_range()?.1)
    }

    /// Moves the write-ahead log into a database that no daemon has open, so that the one file holds all of it.
    pub fn fold_log(path: &Path) -> Result<()> {
        Self::on(Connection::open(path)?, "FULL").checkpoint(true)
    }

    /// Opens a draft once it has proved to be whole, and readable by this build.
    pub fn open_draft(draft: &Draft) -> Result<Self> {
        Self::verify(&draft.path)?;
        Self::open(&draft.path, Durability::Power)
    }
}
