//! The kinds of event that this version records.

use strum::IntoEnumIterator;

use super::State;

/// By group, all but `run.<state>`.
const KINDS: &[(&str, &[&str])] = &[
    (
        "run",
        &["activity", "adopted", "oom", "drained", "healthy", "relabelled", "restart_waiting", "restart_cancelled"],
    ),
    (
        "item",
        &["pending", "running", "completed", "failed", "cancelled", "interrupted", "allowed", "denied", "expired"],
    ),
    ("task", &["queued", "started", "exited", "failed", "cancelled"]),
    ("queue", &["changed", "removed"]),
    ("agent", &["archived", "removed"]),
    ("daemon", &["started"]),
];

/// Each kind, and each group's name.
pub fn all() -> Vec<String> {
    let groups = KINDS.iter().flat_map(|(group, kinds)| {
        kinds.iter().map(move |kind| format!("{group}.{kind}")).chain([(*group).to_owned()])
    });
    State::iter().map(|state| format!("run.{state}")).chain(groups).collect()
}
