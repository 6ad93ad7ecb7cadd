//! `vigil exec`.

use std::time::Duration;

use super::run::options::{Common, entry};
use super::{Context, Outcome, status};
use crate::api::{Code, Error, Launch};
use crate::foreground::in_place::{InPlaceRun, NotExecuted};

/// How long an answer from the daemon is waited for, where the command does not depend on it.
const PATIENCE: Duration = Duration::from_secs(10);

/// Inside a run: run a command as a subagent, in place
///
/// The command keeps the caller's descriptors, namespaces, credentials and sandbox, and gets its own
/// cgroup and record. Its output is not logged. The exit status is as for `vigil run`.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil exec -- cargo test
  vigil exec --timeout 10m --memory 2G -- make -j8
  vigil exec --leftovers keep -- sh -c 'npm run dev &'")]
pub struct Args {
    #[command(flatten)]
    common: Common,
}

pub async fn run(Args { common }: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let launch = Launch { in_place: true, cwd: common.directory().ok(), ..common.launch() };
    let run = client.launch(&launch).await?;
    let env: Vec<_> = common.environment().into_iter().map(|(name, value)| entry(name, value)).collect();
    let subagent = InPlaceRun { client: &client, launch: &launch, run: &run, patience: PATIENCE };
    match subagent.execute(&env, common.cwd.as_deref()).await {
        Ok(status) => Ok(status),
        Err(NotExecuted::Vigil(error)) => Err(error),
        Err(NotExecuted::Launch(failure)) => {
            let missing = failure.step == "exec" && failure.errno == Some(libc::ENOENT);
            cx.report(&Error { run: Some(run.id), ..Code::LaunchFailed.error(failure.message) });
            Ok(if missing { status::NOT_FOUND } else { status::CANNOT_LAUNCH })
        }
    }
}
