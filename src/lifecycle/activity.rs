//! What an agent is doing, as far as it has said.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoEnumIterator, IntoStaticStr};
use utoipa::ToSchema;

/// What a live run's items say that it is doing. The one that needs a person most sorts first.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    Display,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Activity {
    /// An approval is open.
    Waiting,
    /// A turn is open, and no approval is.
    Working,
    /// It has reported before, and has no open turn or approval.
    Idle,
}

impl FromStr for Activity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::iter()
            .find(|activity| <&str>::from(activity) == text.trim())
            .ok_or_else(|| format!("{text:?} is not an activity; write waiting, working or idle"))
    }
}

/// Any of several activities, written with commas: `waiting,idle`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Activities(pub Vec<Activity>);

impl Activities {
    /// Whether a run with this `activity` has one of them.
    pub fn include(&self, activity: Option<Activity>) -> bool {
        activity.is_some_and(|activity| self.0.contains(&activity))
    }
}

impl fmt::Display for Activities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(<&str>::from).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Activities {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

super::written_as_text!(Activities);
