//! Standard output, whose reader may leave at any time.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use rustix::io::Errno;
use tokio::io::Interest;

use crate::api::{Code, Result};
use crate::linux::caller::write_all;
use crate::linux::reactor;

/// Whether the reader is still there.
fn delivered(to: impl AsFd, bytes: &[u8]) -> Result<bool> {
    match write_all(to, bytes) {
        Ok(()) => Ok(true),
        Err(Errno::PIPE) => Ok(false),
        Err(error) => Err(Code::Internal.error(format!("cannot write the output: {error}"))),
    }
}

/// Prints an answer. A reader that has left is no failure, and changes no exit status.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    delivered(io::stdout(), bytes.as_ref()).map(drop)
}

/// Writes the next part of a stream to `to`, and ends the process quietly if the reader has left.
pub fn stream(to: impl AsFd, bytes: impl AsRef<[u8]>) -> Result<()> {
    if !delivered(to, bytes.as_ref())? {
        std::process::exit(0);
    }
    Ok(())
}

/// Returns when `pipe` has no reader left, so that a follower with nothing to say ends too. Never, for a file.
pub async fn abandoned(pipe: impl AsFd) {
    if let Ok(pipe) = reactor::register(pipe, Interest::WRITABLE) {
        while let Ok(mut woken) = pipe.writable().await {
            if woken.ready().is_write_closed() {
                return;
            }
            woken.clear_ready();
        }
    }
    std::future::pending().await
}

/// Tells the user something that is no part of the answer, on standard error.
pub fn note(message: impl std::fmt::Display) {
    complain(format!("vigil: {message}\n"));
}

/// Passes on a launch's warnings.
pub fn warn<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    warnings.into_iter().for_each(|warning| note(format_args!("warning: {}", super::text::escape(warning))));
}

/// Writes to standard error, where a failure has nowhere to be reported.
pub fn complain(bytes: impl AsRef<[u8]>) {
    write_all(io::stderr(), bytes.as_ref()).ok();
}

/// Whether standard output takes colour.
pub fn has_colour() -> bool {
    let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    io::stdout().is_terminal() && !refused && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// The width of the terminal that standard output is, if it is one.
pub fn columns() -> Option<u16> {
    rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| size.ws_col).filter(|width| *width > 0)
}
