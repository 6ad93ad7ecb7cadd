//! `vigil probe`.

use serde::Serialize;

use crate::api::Code;
use crate::linux::probe::{Answer, Finding, ProcessToken, TokenError};

/// Say whether the process behind a token is alive, has exited, or cannot be known
///
/// Prints `alive`, `exited` or `unknown`, and exits 0, 3 or 4. Only `exited` is proof that the
/// process is gone. Needs no daemon.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil probe \"$token\"
  if [ $? = 3 ]; then rm agent.lock; fi")]
pub struct Args {
    /// What `vigil identify` printed
    token: String,
    /// Vouch that the token was made on this machine, so that one from an earlier boot has exited
    #[arg(long)]
    same_host: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    state: Answer,
    reason: &'static str,
    detail: Option<&'a str>,
    pid: u32,
}

pub fn run(args: Args, cx: &super::Context) -> super::Outcome {
    let token: ProcessToken = args.token.parse().map_err(|error| match error {
        TokenError::Newer(_) => Code::Unsupported.error(format!("{error}; probe it with a newer vigil")),
        TokenError::Malformed => {
            Code::Invalid.error(format!("{error}; pass the whole line that `vigil identify` printed"))
        }
    })?;
    let finding = token.probe(args.same_host);
    let report = Report { state: finding.answer(), reason: (&finding).into(), detail: doubt(&finding), pid: token.pid };
    cx.print(&report, || report.state)?;
    if let Some(detail) = report.detail.filter(|_| !cx.json) {
        super::output::note(detail);
    }
    Ok(match report.state {
        Answer::Alive => 0,
        Answer::Exited => 3,
        Answer::Unknown => 4,
    })
}

/// Why the answer is `unknown`.
fn doubt(finding: &Finding) -> Option<&str> {
    match finding {
        Finding::OtherBoot => {
            Some("the token is from another host or boot; probe it there, or pass --same-host if it was made here")
        }
        Finding::OtherPidNamespace => Some("the token is from another pid namespace; probe it there"),
        Finding::Unreadable(why) => Some(why),
        Finding::Running | Finding::Gone | Finding::Ended | Finding::PidReused | Finding::Rebooted => None,
    }
}
