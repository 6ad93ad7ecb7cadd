//! All SQL: the database of agents, runs, items and events.

mod agents;
mod events;
mod items;
mod record;
mod runs;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Params, Row};
use rusqlite_migration::{M, Migrations};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use agents::Declared;
pub use events::StoredEvent;
pub use record::{Origin, Record};

use crate::api::{Code, Error, Result};
use crate::config::Durability;

/// A released migration never changes. The schema's version is the length of this list.
const MIGRATIONS: &[M<'static>] = &[M::up(include_str!("migrations/1.sql"))];
const APPLICATION_ID: i64 = 1_986_619_244;
/// How long a commit waits for another program's write lock. Every run waits with it.
const PATIENCE: Duration = Duration::from_millis(500);
/// About twice the write-ahead log that is usual between two checkpoints.
const INHERITED_LOG_BYTES: u64 = 8 << 20;

/// The open database.
#[derive(Debug)]
pub struct Store(Connection);

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let (code, advice) = match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => (Code::StorageFull, "free some space"),
            Some(ErrorCode::SystemIoFailure) => (Code::StorageFull, "check that its disk has room and works"),
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
                (Code::StorageFull, "end the program that holds its lock")
            }
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied) => {
                (Code::StorageFull, "make the home writable")
            }
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => (
                Code::Internal,
                "it is corrupt, so restore a backup or move it aside; live agents are adopted either way",
            ),
            _ => (Code::Internal, "this is a fault in vigil"),
        };
        code.error(format!("the database failed: {error}; {advice}"))
    }
}

/// Names the file in a failure.
pub fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.code.error(format!("{}: {}", path.display(), error.message))
}

impl Store {
    /// Says why this build could not open the database at `path`, without changing it. A missing one is fine.
    pub fn check(path: &Path) -> Result<()> {
        if !path.exists() {
            return Ok(());
        }
        let read = || -> Result<()> {
            let store = Self(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?);
            let number = |sql: &str| store.0.query_row(sql, [], |row| row.get::<_, i64>(0));
            let (version, known) = (number("PRAGMA user_version")?, MIGRATIONS.len() as i64);
            if version > known {
                let why =
                    format!("the database has format {version}, newer than this vigil's {known}; use a newer vigil");
                return Err(Code::Unsupported.error(why));
            }
            if number("SELECT count(*) FROM sqlite_schema")? > 0 && number("PRAGMA application_id")? != APPLICATION_ID {
                return Err(Code::Unsupported.error("the database is another program's; move it aside"));
            }
            Ok(())
        };
        read().map_err(in_file(path))
    }

    /// As [`Self::check`], and reads every page for damage.
    pub fn verify(path: &Path) -> Result<()> {
        Self::check(path)?;
        let read = || -> Result<()> {
            let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            match connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))?.as_str() {
                "ok" => Ok(()),
                damage => Err(Code::Internal.error(format!("the database is corrupt: {damage}"))),
            }
        };
        if path.exists() { read().map_err(in_file(path)) } else { Ok(()) }
    }

    /// Opens the database, making or migrating it as needed.
    pub fn open(path: &Path, durability: Durability) -> Result<Self> {
        Self::check(path)?;
        Self::connect(path, durability).map_err(in_file(path))
    }

    fn connect(path: &Path, durability: Durability) -> Result<Self> {
        // SQLite would make it readable by all, and gives its journal the same mode.
        let created = OpenOptions::new().create(true).append(true).mode(0o600).open(path);
        drop(created.map_err(|error| Code::StorageFull.error(format!("the database cannot be written: {error}")))?);
        let mut connection = Connection::open(path)?;
        connection.set_prepared_statement_cache_capacity(64);
        // Otherwise SQLite plans some cached statements again for each value that is bound.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        // In WAL mode NORMAL syncs at checkpoints only: a power cut may lose commits, but never corrupts.
        let synchronous = if durability == Durability::Power { "FULL" } else { "NORMAL" };
        // Checkpoints are taken off the exit path, and a deleted environment is overwritten.
        connection.execute_batch(&format!(
            "PRAGMA synchronous = {synchronous}; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = ON; PRAGMA cache_size = -1024;"
        ))?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut connection).map_err(|error| match error {
            rusqlite_migration::Error::RusqliteError { err, .. } => err.into(),
            error => Code::Internal.error(format!("the database cannot be migrated: {error}")),
        })?;
        connection.busy_timeout(PATIENCE)?;
        let store = Self(connection);
        // Daemons that each die before their first checkpoint would let the log grow for ever, and every start reads it.
        if std::fs::metadata(path.with_extension("db-wal")).is_ok_and(|log| log.len() > INHERITED_LOG_BYTES) {
            let _ = store.checkpoint(true);
        }
        Ok(store)
    }

    /// Commits all that `write` does, or none of it.
    pub fn transact<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.execute("BEGIN IMMEDIATE", [])?;
        let result = write().and_then(|value| self.execute("COMMIT", []).map(|_| value));
        if !self.0.is_autocommit() {
            self.execute("ROLLBACK", [])?;
        }
        result
    }

    /// Whether a commit waits for a lock. Once one has failed, waiting again would only slow every answer.
    pub fn set_patient(&self, patient: bool) -> Result<()> {
        Ok(self.0.busy_timeout(if patient { PATIENCE } else { Duration::ZERO })?)
    }

    /// How many rows have been written since the database was opened.
    pub fn rows_written(&self) -> u64 {
        self.0.total_changes()
    }

    /// Moves the write-ahead log into the database. With `erase` the log is emptied, and deleted rows with it.
    pub fn checkpoint(&self, erase: bool) -> Result<()> {
        let sql = if erase { "PRAGMA wal_checkpoint(TRUNCATE)" } else { "PRAGMA wal_checkpoint(PASSIVE)" };
        self.one(sql, [], |_| Ok(())).map(drop)
    }

    fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.0.prepare_cached(sql)?.execute(params)?)
    }

    fn one<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.0.prepare_cached(sql)?.query_row(params, read).optional()?)
    }

    fn all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.0.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    /// The JSON documents in the first column. One that cannot be read is logged and left out, so that it harms no other.
    fn documents<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        Ok(self.all(sql, params, document)?.into_iter().flatten().collect())
    }
}

fn document<T: DeserializeOwned>(row: &Row<'_>) -> rusqlite::Result<Option<T>> {
    let parsed = serde_json::from_slice(row.get_ref(0)?.as_bytes()?);
    Ok(parsed.inspect_err(|error| tracing::error!(%error, "a stored row cannot be read, and is passed over")).ok())
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Code::Internal.error(format!("cannot encode a row: {error}")))
}
