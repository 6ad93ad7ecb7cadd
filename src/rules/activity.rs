//! How a run's activity follows from its open items.

use serde::{Deserialize, Serialize};

use crate::lifecycle::{Activity, ItemKind, Time};

/// A run's activity, and when that began.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Doing {
    pub activity: Activity,
    pub since: Time,
}

/// The activity that an open item gives its run. Commands, tool calls and subagents give none by themselves.
pub fn of_item(kind: ItemKind) -> Option<Activity> {
    match kind {
        ItemKind::Approval => Some(Activity::Waiting),
        ItemKind::Turn => Some(Activity::Working),
        ItemKind::Command | ItemKind::Tool | ItemKind::Subagent => None,
    }
}

/// The activity of a run whose open items give these, if any does.
pub fn most_pressing(given: impl IntoIterator<Item = Option<Activity>>) -> Option<Activity> {
    given.into_iter().flatten().min()
}

/// What a run that was doing `before` changes to when its open items give `open`. None means no change.
pub fn change(before: Option<Doing>, open: Option<Activity>, now: Time) -> Option<Doing> {
    let activity = open.or(before.map(|_| Activity::Idle))?;
    (before.map(|before| before.activity) != Some(activity)).then_some(Doing { activity, since: now })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::Activity::{Idle, Waiting, Working};

    #[test]
    fn an_approval_outranks_a_turn_and_other_items_say_nothing() {
        let of = |kinds: &[ItemKind]| most_pressing(kinds.iter().copied().map(of_item));
        assert_eq!(of(&[ItemKind::Turn, ItemKind::Tool, ItemKind::Approval]), Some(Waiting));
        assert_eq!(of(&[ItemKind::Tool, ItemKind::Turn]), Some(Working));
        assert_eq!(of(&[ItemKind::Tool, ItemKind::Command, ItemKind::Subagent]), None);
    }

    #[test]
    fn only_a_run_that_has_reported_is_idle_and_an_unchanged_activity_keeps_its_time() {
        let (then, now) = (Time::from_micros(1), Time::from_micros(2));
        let working = Some(Doing { activity: Working, since: then });
        assert_eq!(change(None, None, now), None);
        assert_eq!(change(working, Some(Working), now), None);
        assert_eq!(change(working, None, now), Some(Doing { activity: Idle, since: now }));
    }
}
