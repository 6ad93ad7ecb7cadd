//! Choosing runs and events by state and by time.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use utoipa::{IntoParams, ToSchema};

use super::{Activities, Activity, Cursor, Run, Span, State, Time, is_default};

/// Any of several states, written with commas: `crashed,lost`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct States(pub Vec<State>);

impl fmt::Display for States {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(<&str>::from).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for States {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = |word: &str| {
            let what = if word.parse::<Activity>().is_ok() { "an activity, not a state" } else { "not a state" };
            let all: Vec<&str> = State::iter().map(Into::into).collect();
            format!("{word:?} is {what}; the states are {}", all.join(", "))
        };
        let state = |word| State::iter().find(|state| <&str>::from(state) == word).ok_or_else(|| unknown(word));
        text.split(',').map(str::trim).map(state).collect::<Result<_, _>>().map(Self)
    }
}

crate::lifecycle::written_as_text!(States);

/// A moment as people write it: `now`, a duration ago such as `1h`, `today`, `yesterday`, a date or a time.
/// One without an offset is in the zone of whoever reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum When {
    /// This long before the request, by the daemon's clock.
    Ago(Span),
    /// At this time.
    At(Time),
}

impl When {
    /// The moment of the request.
    pub const NOW: Self = Self::Ago(Span(Duration::ZERO));

    /// The time that it means at `now`.
    pub fn time(self, now: Time) -> Time {
        match self {
            Self::Ago(span) => Time(now.0.checked_sub(span.0).unwrap_or(jiff::Timestamp::MIN)),
            Self::At(time) => time,
        }
    }
}

impl fmt::Display for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ago(span) => span.fmt(f),
            Self::At(time) => time.fmt(f),
        }
    }
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let local = |time: jiff::civil::DateTime| TimeZone::system().to_timestamp(time).ok().map(Time).map(Self::At);
        let today = || TimeZone::system().to_datetime(jiff::Timestamp::now()).start_of_day();
        let when = match text.trim() {
            "now" => Some(Self::NOW),
            "today" => local(today()),
            "yesterday" => today().yesterday().ok().and_then(local),
            text => (text.parse().ok().map(Self::At))
                .or_else(|| text.strip_suffix(" ago").unwrap_or(text).parse().ok().map(Self::Ago))
                .or_else(|| local(text.parse().ok()?)),
        };
        when.ok_or_else(|| format!("{text:?} is no time or duration; write 2026-01-02T03:04:05Z, today or 10m"))
    }
}

crate::lifecycle::written_as_text!(When);

impl When {
    /// The time in a `since` that may also be a cursor. `20260102` is an event's number and no date, while
    /// `2026-01-02T03:04` is a time and no `EPOCH:SEQ`.
    pub(crate) fn unless_cursor(since: &str) -> Option<Self> {
        since.parse().ok().filter(|_| since.parse::<u64>().is_err())
    }
}

/// The `state` and `activity` of `GET /v1/runs`. A run must pass both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StateFilter {
    /// Only runs in one of these states.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "crashed,lost")]
    pub state: Option<States>,
    /// Only runs with one of these activities.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "waiting,idle")]
    pub activity: Option<Activities>,
}

impl StateFilter {
    /// Whether `run` passes.
    pub fn admits(&self, run: &Run) -> bool {
        self.state.as_ref().is_none_or(|wanted| wanted.0.contains(&run.state))
            && self.activity.as_ref().is_none_or(|wanted| wanted.include(run.activity))
    }
}

/// Which runs of all agents to list: the query of `GET /v1/history`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryFilter {
    /// Only runs that had not ended by this time, or by this long ago.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "8h")]
    pub since: Option<When>,
    /// Only runs that had started by this time, or by this long ago.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "1h")]
    pub until: Option<When>,
    /// Only runs in one of these states.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "crashed,lost")]
    pub state: Option<States>,
    /// Only runs with this `KEY=VALUE`, or with this `KEY`. It may be repeated.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub label: Vec<String>,
    /// Leave out subagents.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub top_level: bool,
}

impl HistoryFilter {
    /// Whether `run` passes, for a request that was made at `now`.
    pub fn admits(&self, run: &Run, now: Time) -> bool {
        self.since.zip(run.ended_at).is_none_or(|(since, end)| end >= since.time(now))
            && self.until.is_none_or(|until| run.started_at <= until.time(now))
            && self.state.as_ref().is_none_or(|wanted| wanted.0.contains(&run.state))
            && !(self.top_level && run.parent.is_some())
            && super::labels::include(&run.labels, &self.label)
    }
}

/// The `agent` of `GET /v1/items`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OfAgent {
    /// In place of `run`: the items of every run of this agent, the earlier attempts too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
}

/// The query of `GET /v1/events/cursor`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CursorQuery {
    /// A time, or a duration ago. The default is now.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "1h")]
    pub since: Option<When>,
}

/// The answer of `GET /v1/events/cursor`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CursorAt {
    /// The `since` that gives the events which were recorded after that time.
    #[schema(value_type = String, example = "5b0c7e1f9a3d2468:7")]
    pub cursor: Cursor,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_read_as_people_write_it_and_survives_the_wire() {
        let now: Time = "2026-01-02T03:00:00Z".parse().unwrap();
        for (text, expected) in [
            ("now", "2026-01-02T03:00:00Z"),
            ("1h30m", "2026-01-02T01:30:00Z"),
            ("2 hours ago", "2026-01-02T01:00:00Z"),
            ("2026-01-01T12:00:00+02:00", "2026-01-01T10:00:00Z"),
        ] {
            let when: When = text.parse().unwrap();
            assert_eq!(when.time(now), expected.parse().unwrap(), "{text}");
            assert_eq!(when.to_string().parse(), Ok(when));
        }
        let [yesterday, today] = ["yesterday", "today"].map(|day| day.parse::<When>().unwrap().time(now));
        assert!(yesterday < today);
        assert!("2026-01-02 03:04".parse::<When>().is_ok() && "soon".parse::<When>().is_err());
    }
}
