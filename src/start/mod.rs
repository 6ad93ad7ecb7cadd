//! Bringing the keeper and the daemon up.

use std::os::unix::net::UnixStream;

use crate::api::{Code, Result};
use crate::home::Home;

/// Connects to the home's keeper, starting one first if there is none. Blocks.
pub fn keeper(_home: &Home) -> Result<UnixStream> {
    Err(Code::Internal.error("start::keeper"))
}

/// Has a daemon started unless one is there, and returns once it answers requests. Blocks.
pub fn daemon(_home: &Home) -> Result<()> {
    Err(Code::Internal.error("start::daemon"))
}
