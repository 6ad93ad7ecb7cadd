//! `vigil identify`.

use std::io::ErrorKind;

use crate::api::Code;
use crate::linux::probe::ProcessToken;

/// Print a token that names a process for good, for `probe` to check later
///
/// Unlike a pid, the token never comes to mean another process. Needs no daemon.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  token=$(vigil identify 4242)
  vigil probe \"$token\"")]
pub struct Args {
    /// The process
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,
}

pub fn run(Args { pid }: Args, cx: &super::Context) -> super::Outcome {
    let found = ProcessToken::identify(pid).map_err(|error| {
        let code = if error.kind() == ErrorKind::PermissionDenied { Code::Forbidden } else { Code::Unsupported };
        code.error(format!("cannot identify process {pid}: {error}; run this as its user, with /proc mounted"))
    })?;
    let token = found.ok_or_else(|| Code::NotFound.error(format!("no process has pid {pid}")))?.to_string();
    cx.print(&serde_json::json!({ "token": token, "pid": pid }), || &token)
}
