//! Items as clients see them, and the requests that act on one.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::{ItemKind, ItemState, RunId, Span, Time, is_default};

/// Any JSON of the caller's. vigil keeps it unread, so no number loses a digit.
// It includes null, so a field of it is not `nullable`: null would then fit both arms of a `oneOf`.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(value_type = Value)]
pub struct Data(Box<RawValue>);

impl Data {
    /// The JSON text.
    pub fn get(&self) -> &str {
        self.0.get()
    }
}

impl<'de> Deserialize<'de> for Data {
    /// JSON has a line break only between tokens, and an event must stay on one line.
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        RawValue::from_string(raw.get().replace(['\n', '\r'], "")).map(Self).map_err(serde::de::Error::custom)
    }
}

impl std::str::FromStr for Data {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json)
    }
}

impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

/// Work inside a run that has no process of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Item {
    /// Its id.
    pub id: String,
    /// The run that holds it.
    pub run: RunId,
    /// The item that holds it.
    #[schema(required)]
    pub parent: Option<String>,
    /// The caller's own id, unique within the run.
    #[schema(required)]
    pub key: Option<String>,
    /// The conversation that it belongs to.
    #[schema(required)]
    pub session: Option<String>,
    /// What it stands for.
    pub kind: ItemKind,
    /// A line for people.
    #[schema(required)]
    pub title: Option<String>,
    /// Where it is in its life.
    pub state: ItemState,
    /// Whether it outlives the item that holds it.
    pub background: bool,
    /// The subagent whose result closes it.
    #[schema(required)]
    pub child: Option<RunId>,
    /// Whether it only reflects a question that the agent asks elsewhere.
    pub mirrored: bool,
    /// Given when it opened.
    #[schema(required, nullable = false)]
    pub data: Option<Data>,
    /// Given when it closed.
    #[schema(required, nullable = false)]
    pub result: Option<Data>,
    /// When it opened.
    pub started_at: Time,
    /// When it times out.
    #[schema(required)]
    pub expires_at: Option<Time>,
    /// When it closed.
    #[schema(required)]
    pub ended_at: Option<Time>,
}

/// The body of `POST /v1/runs/{ref}/items`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OpenItem {
    /// What it stands for.
    pub kind: ItemKind,
    /// The id of an open item of the same run that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// The caller's own id. A repeated key returns the first item, unchanged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The conversation. A run has one open turn in each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// A line for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// Open it as `pending`. An approval always is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pending: bool,
    /// Let it outlive the item that holds it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub background: bool,
    /// A subagent of the run, whose result closes the item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub child: Option<String>,
    /// The agent asks this approval elsewhere, so an answer here is refused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mirrored: bool,
    /// Close the session's open turn as `interrupted`, instead of refusing this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub supersede: bool,
    /// Close it after this long, as if what holds it had closed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// Kept with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub data: Option<Data>,
}

impl OpenItem {
    /// A request with nothing set but the kind.
    pub fn new(kind: ItemKind) -> Self {
        Self {
            kind,
            parent: None,
            key: None,
            session: None,
            title: None,
            pending: false,
            background: false,
            child: None,
            mirrored: false,
            supersede: false,
            timeout: None,
            data: None,
        }
    }
}

/// The body of `POST /v1/items/{id}/end`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EndItem {
    /// A closed state of its kind. The default is `completed`, or `expired` for an approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<ItemState>,
    /// Kept with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub result: Option<Data>,
}

/// The body of `POST /v1/items/{id}/allow` and `/deny`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    /// Kept with the approval, and given to whoever waits for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub result: Option<Data>,
}

/// Which items to list: the query of `GET /v1/items`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ItemFilter {
    /// Only this run's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Only this kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<ItemKind>,
    /// Only the one with this key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Only this conversation's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// Only open ones.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub open: bool,
}
