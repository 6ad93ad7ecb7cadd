//! vigil's exit statuses, which follow a shell's.

use crate::api::{Cause, Run, State};

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const USAGE: u8 = 2;
pub const TIMED_OUT: u8 = 124;
/// vigil's own failure, or a run whose status is unknown.
pub const VIGIL_FAILED: u8 = 125;
pub const CANNOT_LAUNCH: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// The status that a shell would give for a run whose main process has ended.
pub fn of_run(run: &Run) -> u8 {
    match (run.state, run.cause) {
        (State::Error, _) if run.error_step.as_deref() == Some("exec") && run.errno == Some(libc::ENOENT) => NOT_FOUND,
        (State::Error, _) => CANNOT_LAUNCH,
        (State::Lost, _) => VIGIL_FAILED,
        (_, Some(Cause::Timeout | Cause::IdleTimeout)) => TIMED_OUT,
        _ => run.exit_code.or_else(|| u8::try_from(128 + run.signal?.0).ok()).unwrap_or(VIGIL_FAILED),
    }
}
