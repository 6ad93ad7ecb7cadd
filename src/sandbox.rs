//! What to tell a caller whose sandbox keeps it from vigil's sockets.

use std::path::Path;
use std::{env, io};

use crate::api::{Code, Error};

const CODEX: &str = "`network_access = true` under `[sandbox_workspace_write]` in ~/.codex/config.toml";

/// The failure to connect to `socket`, if its cause is a sandbox.
/// A file's mode gives EACCES. EPERM comes from a seccomp filter or a security module.
pub fn refusal(socket: &Path, error: &io::Error) -> Option<Error> {
    (error.raw_os_error() == Some(libc::EPERM)).then(|| {
        let (whose, remedy) = match env::var_os("CODEX_SANDBOX_NETWORK_DISABLED") {
            Some(_) => ("Codex's", "set"),
            None => ("a", "allow unix sockets in it, which in Codex is"),
        };
        Code::Forbidden.error(format!(
            "{whose} sandbox forbids connecting to {}; run this command outside the sandbox, or {remedy} {CODEX}",
            socket.display()
        ))
    })
}
