//! The table of runs.

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSqlOutput, ValueRef};
use rusqlite::{ToSql, params};

use super::{Record, Store, document, json};
use crate::api::Result;
use crate::lifecycle::{RunId, Time};

impl ToSql for RunId {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(self.to_string().into())
    }
}

impl FromSql for RunId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map_err(|error: String| FromSqlError::Other(error.into()))
    }
}

fn closed_at(record: &Record) -> Option<i64> {
    record.life.ended_at().filter(|_| !record.is_open()).map(Time::as_micros)
}

impl Store {
    /// Adds a run as its agent's latest, making the agent if it is new. It replaces an unreadable row of the same id.
    pub fn insert_run(&self, record: &Record, key: Option<&str>) -> Result<()> {
        self.execute(
            "INSERT OR REPLACE INTO runs (id, name, parent, key, closed_at, record) VALUES (?, ?, ?, ?, ?, ?)",
            params![record.id, record.name, record.parent, key, closed_at(record), json(record)?],
        )?;
        self.execute(
            "INSERT INTO agents (name, latest, top, archived) VALUES (?1, ?2, ?3, 0)
             ON CONFLICT DO UPDATE SET latest = ?2, top = ?3, archived = 0",
            params![record.name, self.0.last_insert_rowid(), record.parent.is_none()],
        )?;
        Ok(())
    }

    pub fn update_run(&self, record: &Record) -> Result<()> {
        // Naming a column rewrites its index, which would add a page to every commit of a live run.
        match closed_at(record) {
            None => self.execute("UPDATE runs SET record = ? WHERE id = ?", params![json(record)?, record.id]),
            closed => self.execute(
                "UPDATE runs SET record = ?, closed_at = ? WHERE id = ?",
                params![json(record)?, closed, record.id],
            ),
        }
        .map(drop)
    }

    pub fn run(&self, id: RunId) -> Result<Option<Record>> {
        Ok(self.documents("SELECT record FROM runs WHERE id = ?", [id])?.pop())
    }

    /// The run that a request with this idempotency key made.
    pub fn run_with_key(&self, key: &str) -> Result<Option<RunId>> {
        self.one("SELECT id FROM runs WHERE key = ?", [key], |row| row.get(0))
    }

    /// The runs that a daemon has something to do about, parents before their subagents.
    pub fn open_runs(&self) -> Result<Vec<Record>> {
        self.documents("SELECT record FROM runs WHERE closed_at IS NULL ORDER BY n", [])
    }

    /// An agent's runs, oldest first.
    pub fn history(&self, name: &str) -> Result<Vec<Record>> {
        self.documents("SELECT record FROM runs WHERE name = ? ORDER BY n", [name])
    }

    /// The latest run of each unarchived top-level agent, or of every agent, and whether it is archived.
    /// `pick` sees one record at a time, so only what it keeps takes memory.
    pub fn latest_runs<T>(&self, all: bool, mut pick: impl FnMut(Record, bool) -> Option<T>) -> Result<Vec<T>> {
        let only = if all { "" } else { "WHERE top AND NOT archived" };
        let sql = format!("SELECT record, archived FROM agents JOIN runs ON n = latest {only}");
        let picked = self.all(&sql, [], |row| {
            let archived = row.get(1)?;
            Ok(document(row)?.and_then(|record| pick(record, archived)))
        })?;
        Ok(picked.into_iter().flatten().collect())
    }

    /// The run and every run that was ever below it.
    pub fn subtree(&self, id: RunId) -> Result<Vec<RunId>> {
        let sql =
            "WITH RECURSIVE below (id) AS (VALUES (?) UNION SELECT runs.id FROM runs JOIN below ON parent = below.id)
                   SELECT id FROM below";
        self.all(sql, [id], |row| row.get(0))
    }

    /// When the newest closed run ended, after passing over `skip` newer ones.
    pub fn closing_time(&self, skip: u32) -> Result<Option<Time>> {
        let sql = "SELECT closed_at FROM runs WHERE closed_at IS NOT NULL ORDER BY closed_at DESC LIMIT 1 OFFSET ?";
        self.one(sql, [skip], |row| row.get(0).map(Time::from_micros))
    }

    /// Up to `most` of the closed runs that ended by `cutoff`, oldest first, each with its end.
    pub fn closed_by(&self, cutoff: Time, most: u32) -> Result<Vec<(RunId, Time)>> {
        let sql = "SELECT id, closed_at FROM runs WHERE closed_at <= ? ORDER BY closed_at LIMIT ?";
        self.all(sql, params![cutoff.as_micros(), most], |row| Ok((row.get(0)?, Time::from_micros(row.get(1)?))))
    }

    /// How many closed runs ended by `cutoff`, and how many agents have no other.
    pub fn count_closed_by(&self, cutoff: Time) -> Result<(u64, u64)> {
        let sql = "SELECT (SELECT count(*) FROM runs WHERE closed_at <= ?1),
                          (SELECT count(*) FROM agents WHERE NOT EXISTS
                              (SELECT 1 FROM runs WHERE runs.name = agents.name AND (closed_at IS NULL OR closed_at > ?1)))";
        Ok(self.one(sql, [cutoff.as_micros()], |row| Ok((row.get(0)?, row.get(1)?)))?.unwrap_or_default())
    }

    /// Deletes a run with its items, and says whether its agent went with it.
    pub fn delete_run(&self, id: RunId) -> Result<bool> {
        self.execute("DELETE FROM items WHERE run = ?", [id])?;
        let Some(name) =
            self.one("DELETE FROM runs WHERE id = ? RETURNING name", [id], |row| row.get::<_, String>(0))?
        else {
            return Ok(false);
        };
        let sql = "UPDATE agents SET (latest, top) = (SELECT n, parent IS NULL FROM runs WHERE name = ?1 ORDER BY n DESC LIMIT 1)
                   WHERE name = ?1 AND EXISTS (SELECT 1 FROM runs WHERE name = ?1)";
        if self.execute(sql, [&name])? > 0 {
            return Ok(false);
        }
        self.execute("DELETE FROM launches WHERE name = ?", [&name])?;
        self.execute("DELETE FROM agents WHERE name = ?", [&name])?;
        Ok(true)
    }
}
