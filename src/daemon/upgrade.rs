//! Moving the daemon and the keeper to a new binary.

use std::path::Path;

use super::Seat;
use super::shared::Daemon;
use crate::api::{Code, Result};

/// What the daemon that executed this one left open.
pub fn inherited() -> Option<Seat> {
    None
}

/// Returns only if the daemon stays as it is.
pub async fn to(_daemon: &Daemon, _binary: &Path) -> Result<std::convert::Infallible> {
    Err(Code::Unsupported.error("UNBUILT"))
}

pub async fn on_hangup(_daemon: &Daemon) {}
