//! What an agent gives away outside its hooks, in its transcript or its title, and which items that closes.

use serde_json::{Value, json};

use crate::api::{Data, Item, ItemKind, ItemState, Time};

/// A transcript's times are cut to this.
const MILLISECOND: std::time::Duration = std::time::Duration::from_millis(1);

/// Something that has happened in a conversation. A sign closes nothing newer than itself, so it can be read twice.
#[derive(Clone, Debug, PartialEq)]
pub enum Sign {
    /// A turn ended in this state, with this result.
    TurnEnded(Which, ItemState, Value),
    /// The user answered in the agent's own prompt.
    Answered(Which, ItemState),
}

/// What a sign is about.
#[derive(Clone, Debug, PartialEq)]
pub enum Which {
    /// The turn or the tool call to which the agent gave this id.
    Named(String),
    /// Whatever was open at this time.
    OpenAt(Time),
}

/// An item to close, with its state and its result.
pub type Closing<'a> = (&'a Item, ItemState, Option<Data>);

/// The result of an approval that vigil could have answered, and that was answered in the agent's own prompt.
pub fn answered_in_agent() -> Value {
    json!({ "answered_in": "agent" })
}

impl Sign {
    /// What it closes among the `open` items of its conversation, in that order.
    pub fn closes<'a>(&self, open: &'a [Item]) -> Vec<Closing<'a>> {
        let of = |kind| open.iter().filter(move |item| item.kind == kind);
        match self {
            Self::TurnEnded(which, state, result) => of(ItemKind::Turn)
                .filter(|turn| which.means(turn, Some(turn)))
                .map(|turn| (turn, *state, super::as_data(result)))
                .collect(),
            Self::Answered(which, state) => {
                let mut closings = Vec::new();
                for approval in of(ItemKind::Approval) {
                    let call = of(ItemKind::Tool).find(|tool| approval.parent.as_ref() == Some(&tool.id));
                    if which.means(approval, call) {
                        let result = (!approval.mirrored).then(answered_in_agent);
                        closings.push((approval, *state, result.as_ref().and_then(super::as_data)));
                        let refused = call.filter(|_| *state == ItemState::Denied);
                        closings.extend(refused.map(|call| (call, ItemState::Cancelled, None)));
                    }
                }
                closings
            }
        }
    }
}

impl Which {
    /// `named` is the item that would have the id. Only what a mirror opened is meant, whose data has an `id` field.
    fn means(&self, item: &Item, named: Option<&Item>) -> bool {
        let id_of =
            |item: &Item| serde_json::from_str::<Value>(item.data.as_ref()?.get()).ok()?.get_mut("id").map(Value::take);
        match self {
            Self::Named(id) => named.and_then(id_of).is_some_and(|found| found == **id),
            Self::OpenAt(time) => {
                let is_own = item.kind != ItemKind::Approval || item.mirrored;
                item.started_at < *time + MILLISECOND && is_own && id_of(item).is_some()
            }
        }
    }
}
