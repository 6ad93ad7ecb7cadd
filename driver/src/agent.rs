//! A task's agent in the node's vigil: launching it, and following it through vigil's restarts.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use vigil::api::{Cause, Code, Cursor, Launch, Restart, Result, Run, RunFilter, RunId, State, Until};
use vigil::client::Client;
use vigil::fleet::job;

use crate::claims::Claimant;
use crate::ends::End;
use crate::messages::{Exit, TaskConfig, Waited};
use crate::settings::Settings;
use crate::task::Plan;

/// The time between two tries of something that has failed.
pub const RETRY: Duration = Duration::from_millis(500);

/// Repeats a request for as long as vigil cannot answer it. Nomad would take a failure for the task's end.
pub async fn insist<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    loop {
        match request().await {
            Err(error) if error.code != Code::NotFound => tokio::time::sleep(RETRY).await,
            answer => return answer,
        }
    }
}

/// Nomad's own environment, which the driver has too.
pub fn inherited() -> BTreeMap<String, String> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

/// The newest run that has the task's label.
pub async fn of_task(client: &Client, task: &TaskConfig) -> Result<Option<Run>> {
    let label = vec![format!("{}={}", job::TASK_LABEL, task.key())];
    let runs = client.runs(&RunFilter { all: true, label, ..RunFilter::default() }).await?;
    Ok(runs.into_iter().rfind(|run| run.parent.is_none()))
}

/// A launch whose answer was lost may have happened, so it is asked for until vigil says which.
async fn launch_once(client: &Client, launch: &Launch, key: &str) -> Result<Run> {
    loop {
        match client.launch_once(launch, key).await {
            Err(error) if error.code == Code::DaemonUnreachable => tokio::time::sleep(RETRY).await,
            Err(error) if error.code == Code::LaunchFailed => match error.run {
                Some(run) => return insist(|| async { client.inspect(&run.to_string()).await }).await,
                None => return Err(error),
            },
            Err(mut error) if error.code == Code::Unsupported && launch.memory.is_some() => {
                error.message += "; in a job file, `memory_limit = false` makes Nomad's memory only a reservation";
                return Err(error);
            }
            answer => return answer,
        }
    }
}

/// Gives the task's run, which may have failed to launch or have ended. A failure means that this call launched nothing.
pub async fn launch(settings: &Settings, task: &TaskConfig, mut plan: Plan) -> Result<Run> {
    let client = settings.vigil();
    // A task with a token has one launch for good. One without is launched anew, as Nomad's `restart` block expects,
    // unless its last launch is still going: Nomad forgets a start that it did not see the end of.
    let counts = |run: &Run| plan.token.is_some() || run.state.is_live() || run.next_restart_at.is_some();
    let earlier = insist(|| of_task(&client, task)).await?.filter(counts);
    let Some(token) = &plan.token else {
        return if let Some(run) = earlier { Ok(run) } else { launch_once(&client, &plan.launch, &task.id).await };
    };
    let claimant = Claimant { nomad: settings.nomad()?, task, token };
    let launched = match earlier {
        Some(run) => Ok(run),
        None => {
            claimant.take().await?;
            if plan.stored_environment {
                plan.launch.env = claimant.environment().await?;
            }
            launch_once(&client, &plan.launch, &format!("nomad/{token}/{}", task.allocation)).await
        }
    };
    let record = async { if let Ok(run) = &launched { claimant.record(run.id).await } else { Ok(()) } };
    let forget = async { if plan.stored_environment { claimant.forget_environment().await } else { Ok(()) } };
    let (recorded, forgotten) = tokio::join!(record, forget);
    recorded.err().into_iter().chain(forgotten.err()).for_each(crate::warn);
    launched
}

fn is_of_same_task(one: &Run, other: &Run) -> bool {
    one.labels.get(job::TASK_LABEL) == other.labels.get(job::TASK_LABEL)
}

/// The newest run of a task. Its agent's name may have gone to another task since.
pub async fn latest(client: &Client, known: RunId) -> Result<Run> {
    let known = client.inspect(&known.to_string()).await?;
    if known.state.is_live() || known.restart == Restart::Never {
        return Ok(known);
    }
    let newest = client.inspect(&known.name).await?;
    Ok(if is_of_same_task(&newest, &known) { newest } else { known })
}

/// Waits for the run that vigil's restart policy puts in the place of one that has ended. None means that there will be none.
pub async fn successor(client: &Client, end: &End) -> Result<Option<Run>> {
    if end.restart == Restart::Never {
        return Ok(None);
    }
    let ended = &client.inspect(&end.id.to_string()).await?;
    loop {
        let status = client.status().await?;
        let history = client.history(&ended.name).await?;
        let is_due = history.iter().any(|run| run.id == ended.id && run.next_restart_at.is_some());
        match history.into_iter().find(|run| run.attempt > ended.attempt) {
            None if is_due => {}
            next => return Ok(next.filter(|next| is_of_same_task(next, ended))),
        }
        let mut events = client.follow(Some(Cursor { epoch: Some(status.epoch), seq: status.seq }));
        while events.next().await?.is_some_and(|event| event.run.is_none_or(|run| run.name != ended.name)) {}
    }
}

pub async fn ended(client: &Client, run: RunId) -> Result<Run> {
    insist(|| async { client.wait(&run.to_string(), Until::End).await }).await
}

/// An ended run, in Nomad's terms. Nomad takes an exit code of 0 for success unless there is an error beside it.
pub fn outcome(run: &End) -> Waited {
    let signal = run.signal.map_or(0, |signal| signal.0);
    let code = run.exit_code.map_or(if signal > 0 { 128 + signal } else { -1 }, i32::from);
    let error = match (run.state, run.cause) {
        (State::Error, _) => run.error.clone().unwrap_or_else(|| "the launch failed".to_owned()),
        (State::Lost, Some(cause)) => format!("lost ({cause}): the agent is gone, and its status with it"),
        (State::Stopped, Some(cause)) if cause != Cause::Requested => format!("vigil stopped it ({cause})"),
        _ => String::new(),
    };
    Waited { exit: Some(Exit { code, signal, oom: run.cause == Some(Cause::Oom) }), error }
}
