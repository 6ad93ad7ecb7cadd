//! The table of agents, and how to launch each.

use rusqlite::params;

use super::{Store, json};
use crate::api::{Launch, Result};
use crate::lifecycle::RunId;

/// What an agent's next run is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    pub launch: Launch,
    /// The manifest that declares the agent.
    pub source: Option<String>,
}

impl Store {
    pub fn latest_run(&self, name: &str) -> Result<Option<RunId>> {
        self.one("SELECT id FROM agents JOIN runs ON n = latest WHERE agents.name = ?", [name], |row| row.get(0))
    }

    /// None for an agent that vigil cannot launch: a tracked one, or one that was adopted from its cgroup.
    pub fn declared(&self, name: &str) -> Result<Option<Declared>> {
        let launch = self.documents("SELECT launch FROM launches WHERE name = ?", [name])?.pop();
        let source = self.one("SELECT source FROM agents WHERE name = ?", [name], |row| row.get(0))?.flatten();
        Ok(launch.map(|launch| Declared { launch, source }))
    }

    pub fn declare(&self, name: &str, declared: Option<&Declared>) -> Result<()> {
        match declared {
            Some(declared) => {
                self.execute("INSERT OR REPLACE INTO launches VALUES (?, ?)", params![name, json(&declared.launch)?])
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

    pub fn is_archived(&self, name: &str) -> Result<bool> {
        Ok(self.one("SELECT archived FROM agents WHERE name = ?", [name], |row| row.get(0))?.unwrap_or(false))
    }

    /// Hides an agent, and says whether that was a change.
    pub fn archive(&self, name: &str) -> Result<bool> {
        Ok(self.execute("UPDATE agents SET archived = 1 WHERE name = ? AND NOT archived", [name])? > 0)
    }
}
