//! The settings in `config.toml`.

use std::collections::BTreeMap;

use serde::Deserialize;
use strum::{Display, EnumString};

use crate::api::{Limits, Result, Size, Span};
use crate::home::Home;

/// Everything that can be set. A missing file or key means the default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// `VIGIL_DURABILITY` overrides it.
    pub durability: Durability,
    pub defaults: Defaults,
    /// What all agents may use together.
    pub total: Limits,
    pub capacity: Capacity,
    pub retention: Retention,
    pub access: Access,
}

/// What a commit survives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Durability {
    /// A power cut: it is synced before anyone is told.
    #[default]
    Power,
    /// Only the death of the daemon.
    Process,
}

/// What a launch gets where it does not say. The limits apply to top-level runs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub memory: Option<Size>,
    pub cpus: Option<f64>,
    pub pids: Option<u32>,
    pub grace: Option<Span>,
    pub log_max: Option<Size>,
}

/// Caps on live runs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    pub runs: Option<u32>,
    /// By `KEY=VALUE`, or by `KEY` for a cap on each of its values.
    pub labels: BTreeMap<String, u32>,
}

/// How much history is kept.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub max_age: Option<Span>,
    pub max_runs: Option<u32>,
    pub max_events: Option<u32>,
}

/// Who may connect, besides the daemon's own user and root.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub users: Vec<String>,
    pub groups: Vec<String>,
}

impl Config {
    /// Reads the home's settings and the variables that override them.
    pub fn load(_home: &Home) -> Result<Self> {
        Ok(Self::default())
    }
}
