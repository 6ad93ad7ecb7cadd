//! `vigil doctor`. It starts nothing and changes nothing.

mod agents;
mod cgroups;
mod inheritance;
mod installation;
mod kernel;
mod systemd;

use serde::Serialize;
use strum::Display;

use super::{Context, Outcome, status, text};
use crate::home::Home;

/// Check that this host can run agents, and say how to fix what cannot
///
/// A warning means that some feature is missing. A failure means that vigil cannot work, and makes the exit status 1.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil doctor\n  vigil --host ssh://build-box doctor")]
pub struct Args {}

#[derive(Clone, Copy, PartialEq, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Verdict,
    detail: String,
    fix: Option<String>,
}

impl Check {
    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Verdict::Ok, detail: detail.into(), fix: None }
    }

    fn warn(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name, status: Verdict::Warn, detail: detail.into(), fix: Some(fix.into()) }
    }

    fn fail(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Verdict::Fail, ..Self::warn(name, detail, fix) }
    }

    /// From one of vigil's own messages, which give the remedy after a semicolon.
    fn from_message(name: &'static str, status: Verdict, message: &str) -> Self {
        let (detail, fix) = message.split_once("; ").unwrap_or((message, "correct that, and run `vigil doctor` again"));
        Self { status, ..Self::warn(name, detail, fix) }
    }

    fn lines(&self) -> String {
        let fix = self.fix.iter().map(|fix| format!("{:20}fix: {}\n", "", text::escape(fix))).collect::<String>();
        format!("{:<6}{:<14}{}\n{fix}", self.status, self.name, text::escape(&self.detail))
    }
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    checks: Vec<Check>,
}

pub async fn run(_args: Args, cx: &Context) -> Outcome {
    let asked = super::daemon::status_unless_hung(&cx.client()?).await;
    let running = asked.as_ref().and_then(|answer| answer.as_ref().ok());
    // Behind VIGIL_SOCKET the home is another user's, and only its daemon can speak for it.
    let home = crate::client::named_socket().is_none().then(Home::find).transpose()?;
    let mut checks = kernel::checks(running);
    checks.extend(cgroups::checks(home.as_ref(), running));
    checks.extend(installation::checks(home.as_ref(), asked.as_ref()));
    if running.is_some() {
        checks.extend(inheritance::checks(&cx.client()?).await);
    }
    checks.extend(agents::checks());
    let report = Report { ok: checks.iter().all(|check| check.status != Verdict::Fail), checks };
    cx.print(&report, || report.checks.iter().map(Check::lines).collect::<String>())?;
    Ok(if report.ok { status::SUCCESS } else { status::FAILURE })
}
