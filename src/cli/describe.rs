//! Runs and items in words, the same in every verb.

use std::collections::HashMap;

use super::table::{Field, Table};
use super::{text, tree};
use crate::api::{Cause, Item, Run, RunId, Time, limits};

/// How a run's main process ended, and why: `code 3`, `SIGSEGV`, `timeout, SIGTERM`. While it lives, that is empty
/// or `suspended`.
pub fn result(run: &Run) -> String {
    if run.suspended == Some(true) {
        return "suspended".into();
    }
    let cause = match run.cause {
        None | Some(Cause::ExitCode | Cause::Signal) => None,
        Some(Cause::Launch) => Some(format!("{} failed", run.error_step.as_deref().unwrap_or("launch"))),
        Some(cause) => Some(cause.to_string()),
    };
    let (code, signal) = (run.exit_code.map(|code| format!("code {code}")), run.signal.map(String::from));
    [cause, code, signal].into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// What its agent is doing, and for how long: `waiting 3m`.
pub fn activity(run: &Run, now: Time) -> Option<String> {
    match run.activity.zip(run.activity_since) {
        Some((activity, since)) => Some(format!("{activity} {}", lifetime(since, None, now))),
        None => run.hibernated.then(|| "hibernated".into()),
    }
}

/// What becomes of an ended run's restart, and why: `in 4s`, `waits` or `gave up`.
pub fn restart(run: &Run, now: Time) -> Option<(String, Option<&str>)> {
    match (run.next_restart_at, run.restart_waits.as_deref(), run.restart_gave_up.as_deref()) {
        (Some(_), Some(why), _) => Some(("waits".into(), Some(why))),
        (Some(due), None, _) => Some((text::due(due, now), None)),
        (None, _, why) => why.map(|why| ("gave up".into(), Some(why))),
    }
}

pub fn because(what: &str, why: Option<&str>) -> String {
    why.map_or_else(|| what.to_owned(), |why| format!("{what}: {why}"))
}

/// `left tmux behind`, or `left tmux and 2 more behind`.
pub fn left_behind(run: &Run) -> Option<String> {
    let (first, others) = run.left_behind.split_first()?;
    // A program that sets its own title puts all of it in its first argument.
    let program = first.command.first().map(text::plain).unwrap_or_default();
    let name = program.split([' ', ':']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let more = match others.len() {
        0 => String::new(),
        count if run.left_behind.len() < limits::LEFT_BEHIND => format!(" and {count} more"),
        count => format!(" and at least {count} more"),
    };
    Some(format!("left {}{more} behind", text::without_end(name, 24)))
}

/// `fixer crashed (code 3)`.
pub fn summary(run: &Run) -> String {
    let detail = run.error.clone().unwrap_or_else(|| result(run));
    let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
    text::escape(&format!("{} {}{detail}", run.name, run.state))
}

/// How long something lasted, or has lasted so far.
pub fn lifetime(started_at: Time, ended_at: Option<Time>, now: Time) -> String {
    text::duration(text::between(started_at, ended_at.unwrap_or(now)))
}

/// Items as a tree. Those of a run that is in `agents` show its name.
pub fn items(items: &[Item], agents: &HashMap<RunId, String>) -> Table<8> {
    let now = text::now();
    let row = |(branch, item): (String, &Item)| -> [Field; 8] {
        let expiry = item.expires_at.filter(|_| item.state.is_open());
        [
            Field::from(format!("{branch}{}", item.id)).or_just(format!("{branch}{}", text::short_id(&item.id))),
            agents.get(&item.run).cloned().into(),
            format!("{}{}", item.kind, if item.background { " &" } else { "" }).into(),
            item.state.into(),
            item.session.as_deref().map(|session| Field::from(session).or_just(text::without_end(session, 9))).into(),
            lifetime(item.started_at, item.ended_at, now).into(),
            expiry.map(|time| text::relative(time, now)).into(),
            item.title.as_deref().or(item.key.as_deref()).into(),
        ]
    };
    Table {
        headings: ["ITEM", "AGENT", "KIND", "STATE", "SESSION", "TIME", "EXPIRES", "TITLE"],
        rows: tree::arrange(items, |item| (&item.id, item.parent.as_ref())).into_iter().map(row).collect(),
    }
}
