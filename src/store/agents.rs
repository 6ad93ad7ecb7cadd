//! The table of agents, and how to launch each.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Store, json};
use crate::api::{Launch, Result};
use crate::lifecycle::{Attributes, RunId};
use crate::rules::Declared;

/// A row of `launches`: the request's own fields, and the caller's attributes beside them.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored<L, A> {
    #[serde(flatten)]
    pub launch: L,
    #[serde(default)]
    pub attributes: A,
}

impl Store {
    pub fn latest_run(&self, name: &str) -> Result<Option<RunId>> {
        self.one("SELECT id FROM agents JOIN runs ON n = latest WHERE agents.name = ?", [name], |row| row.get(0))
    }

    /// None for an agent that vigil cannot launch: a tracked one, or one that was adopted from its cgroup.
    pub fn declared(&self, name: &str) -> Result<Option<Declared>> {
        let stored: Option<Stored<Launch, Attributes>> =
            self.documents("SELECT launch FROM launches WHERE name = ?", [name])?.pop();
        let source = self.one("SELECT source FROM agents WHERE name = ?", [name], |row| row.get(0))?.flatten();
        Ok(stored.map(|Stored { launch, attributes }| Declared { launch, source, attributes }))
    }

    pub fn declare(&self, name: &str, declared: Option<&Declared>) -> Result<()> {
        match declared {
            Some(Declared { launch, attributes, .. }) => {
                let stored = json(&Stored { launch, attributes })?;
                self.execute("INSERT OR REPLACE INTO launches VALUES (?, ?)", params![name, stored])
            }
            None => self.execute("DELETE FROM launches WHERE name = ?", [name]),
        }?;
        let source = declared.and_then(|declared| declared.source.as_deref());
        self.execute("UPDATE agents SET source = ?2 WHERE name = ?1 AND source IS NOT ?2", params![name, source])
            .map(drop)
    }

    /// The names of the agents that a manifest declares.
    pub fn agents_from(&self, source: &str) -> Result<Vec<String>> {
        self.all("SELECT name FROM agents WHERE source = ? ORDER BY name", [source], |row| row.get(0))
    }

    /// The number of the latest run of each unarchived top-level agent, or of every agent, and whether it is archived.
    pub fn latest_numbers(&self, all: bool, after: u64) -> Result<Vec<(u64, bool)>> {
        let sql = match all {
            true => "SELECT latest, archived FROM agents WHERE latest > ?",
            false => "SELECT latest, 0 FROM agents WHERE top AND NOT archived AND latest > ?",
        };
        self.all(sql, [after], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    pub fn is_archived(&self, name: &str) -> Result<bool> {
        Ok(self.one("SELECT archived FROM agents WHERE name = ?", [name], |row| row.get(0))?.unwrap_or(false))
    }

    /// Hides an agent, and says whether that was a change.
    pub fn archive(&self, name: &str) -> Result<bool> {
        Ok(self.execute("UPDATE agents SET archived = 1 WHERE name = ? AND NOT archived", [name])? > 0)
    }
}
