//! The agents of a manifest that wait as tasks.

use std::collections::{BTreeSet, VecDeque};

use super::conclude;
use crate::api::{Apply, ApplyAction, ApplyStep, Code, Result};
use crate::daemon::queues;
use crate::daemon::runtime::Runtime;
use crate::daemon::shared::{Daemon, Pace};
use crate::rules::Declared;
use crate::rules::inheritance::Differences;
use crate::rules::tasks::Standing;

/// Cancels the queued tasks that the plan replaces or removes, before a stop or a new slot could start one of them.
pub async fn prepare(daemon: &Daemon, apply: &Apply, plan: &[ApplyStep]) -> Result<()> {
    let mut pace = Pace::new();
    for step in plan {
        let reason = match step.action {
            ApplyAction::Replace => "its manifest changed",
            ApplyAction::Remove => "it left its manifest",
            _ => continue,
        };
        daemon.change(|runtime| {
            match runtime.find_named_task(&step.name)?.filter(|it| it.standing == Standing::Queued) {
                Some(task) => runtime.transact(|transaction| transaction.cancel_task(&task, reason.to_owned(), true)),
                None => Ok(()),
            }
        })?;
        pace.step().await;
    }
    for (name, changes) in &apply.queues {
        daemon.change(|runtime| runtime.set_queue(name, changes))?;
        pace.step().await;
    }
    Ok(())
}

/// Adds the launches that are `waiting`, each with the index of its step and after its dependencies. Then brings back
/// what was cancelled because of an agent that is now launched anew.
pub async fn add(
    daemon: &Daemon,
    steps: &mut [ApplyStep],
    waiting: impl Iterator<Item = (usize, Declared)>,
    sandbox: &Differences,
) -> Result<()> {
    let has_no_record = |step: &ApplyStep| step.error.as_ref().is_some_and(|error| error.code != Code::LaunchFailed);
    let mut missing: BTreeSet<_> = steps.iter().filter(|step| has_no_record(step)).map(|it| it.name.clone()).collect();
    let mut pace = Pace::new();
    for (index, declared) in waiting {
        let step = &mut steps[index];
        // It would otherwise take the result of that agent's last run for that of the new one.
        let added = match declared.launch.after.iter().find(|name| missing.contains(*name)) {
            Some(name) => Err(Code::NotRunning.error(format!("it comes after {name}, which was not applied"))),
            None => daemon.command(|runtime| runtime.add_task(&declared, None, sandbox, None)).await,
        };
        missing.extend(added.is_err().then(|| step.name.clone()));
        let added = added.map(|task| step.warnings = task.warnings);
        conclude(daemon, step, added);
        pace.step().await;
    }
    let mut let_down = VecDeque::new();
    for step in steps.iter().filter(|step| !matches!(step.action, ApplyAction::Unchanged | ApplyAction::Relabel)) {
        let_down.extend(daemon.peek(|runtime| runtime.commits.store.let_down_by(&step.name))?);
        pace.step().await;
    }
    queues::retry(daemon, let_down, |_| false).await.map(drop)
}

/// Gives each step its task, as that is now.
pub async fn show(daemon: &Daemon, steps: &mut [ApplyStep]) -> Result<()> {
    let mut pace = Pace::new();
    for step in steps {
        let look = |runtime: &Runtime| -> Result<()> {
            if let Some(task) = runtime.find_named_task(&step.name)? {
                let run = task.run.and_then(|run| runtime.view(run).ok());
                (step.run, step.state) = run.map(|run| (run.id, run.state)).unzip();
                step.task = Some(runtime.view_task(&task));
            }
            Ok(())
        };
        daemon.peek(look)?;
        pace.step().await;
    }
    Ok(())
}
