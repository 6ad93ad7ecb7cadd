//! Whether the coding agents on this host report to vigil.

use std::path::Path;

use rustix::fs::Access;
use strum::IntoEnumIterator;

use super::{Check, Verdict};
use crate::adapters::agents::Agent;
use crate::adapters::settings::{self, Found};
use crate::cli::setup;

pub fn checks() -> Vec<Check> {
    Agent::iter().filter_map(check).collect()
}

fn can_run(program: &str) -> bool {
    let runs = |path: &Path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    match program.contains('/') {
        true => runs(program.as_ref()),
        false => {
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| runs(&dir.join(program)))
        }
    }
}

/// None for an agent that is not installed.
fn check(agent: Agent) -> Option<Check> {
    let (name, habits): (&str, _) = (agent.into(), agent.habits());
    let file = (habits.settings)().filter(|file| file.exists() || can_run(name))?;
    let document = match setup::read(agent, &file) {
        Ok(document) => document,
        Err(error) => return Some(Check::from_message(name, Verdict::Warn, &error.message)),
    };
    let (found, file) = (settings::found(&document.value(), agent), file.display());
    let approvals = found.iter().any(|one| one.command.approvals);
    let again = format!("vigil setup {name}{}", if approvals { " --approvals" } else { "" });
    let missing = habits.events.iter().find(|(event, _)| !found.iter().any(|one| one.event == *event));
    let gone = found.iter().map(|one| &one.command.program).find(|program| !can_run(program));
    let is_old = |one: &Found| !one.command.never_fails;
    Some(match (missing, gone, setup::switched_off(agent, &document)) {
        _ if found.is_empty() => Check::warn(name, format!("{file} has no hooks of vigil's"), again),
        (_, Some(program), _) => Check::warn(name, format!("its hooks run {program}, which is gone"), again),
        (Some((event, _)), ..) => Check::warn(name, format!("{file} lacks vigil's {event} hook"), again),
        _ if found.iter().any(is_old) => Check::warn(name, "its hooks would fail if vigil were moved", again),
        (.., Some(switch)) => Check::warn(name, format!("{switch}, so no hook runs"), format!("change that in {file}")),
        _ if !(habits.trusts_hooks)(&(habits.settings)()?) => {
            Check::warn(name, "it has not been told to trust its hooks", habits.after_setup)
        }
        _ => Check::ok(
            name,
            format!("reports to vigil{}", if approvals { ", which can answer its approvals" } else { "" }),
        ),
    })
}
