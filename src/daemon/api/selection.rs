//! The events that one follower asked for.

use axum::extract::FromRequestParts;
use bytes::Bytes;
use http::request::Parts;
use serde::Deserialize;

use super::extract::{Fields, Query, from_fields};
use crate::api::{Error, EventFilter, EventQuery, Result, When, labels};

/// After passing over this many events, the follower is told where it stands. It would otherwise resume at a place
/// that is long past, and may have been pruned.
const UNTOLD: u64 = 1000;

/// The query of `GET /v1/events`. It is read by hand, because the filters may be repeated, and `since` may be a time.
pub struct Asked(pub EventQuery, pub EventFilter, pub Option<When>);

impl<S: Sync> FromRequestParts<S> for Asked {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (mut filter, mut rest, mut time) = (EventFilter::default(), Fields::new(), None);
        for (name, value) in Query::<Fields>::from_request_parts(parts, &()).await?.0 {
            match name.as_str() {
                "run" => filter.run.push(value),
                "label" => filter.label.push(value),
                "kind" => filter.kind.push(value),
                "since" if When::unless_cursor(&value).is_some() => time = When::unless_cursor(&value),
                _ => rest.push((name, value)),
            }
        }
        Ok(Self(from_fields(&rest)?, filter, time))
    }
}

/// The part of an event that a filter looks at.
#[derive(Deserialize)]
struct Outline {
    kind: String,
    run: Option<Subject>,
    task: Option<Subject>,
}

#[derive(Deserialize)]
struct Subject {
    id: String,
    name: String,
    #[serde(default)]
    labels: std::collections::BTreeMap<String, String>,
}

pub struct Selection {
    filter: EventFilter,
    untold: u64,
}

impl Selection {
    pub fn new(filter: EventFilter) -> Self {
        Self { filter, untold: 0 }
    }

    /// What is to be sent of a page of server-sent events.
    pub fn of(&mut self, page: Bytes) -> Bytes {
        if self.filter == EventFilter::default() {
            return page;
        }
        let mut selected = String::new();
        for frame in String::from_utf8_lossy(&page).split_inclusive("\n\n") {
            let (id, json) = frame.split_once("\ndata: ").unwrap_or_default();
            if serde_json::from_str(json).is_ok_and(|event| self.selects(&event)) {
                selected += frame;
                self.untold = 0;
            } else {
                self.untold = (self.untold + 1) % UNTOLD;
                if self.untold == 0 {
                    selected.extend([id, "\n\n"]);
                }
            }
        }
        selected.into()
    }

    fn selects(&self, event: &Outline) -> bool {
        let EventFilter { run, label, kind } = &self.filter;
        let is_kind = |kind: &String| *kind == event.kind || event.kind.split('.').next() == Some(kind);
        let is_subject = |it: &Subject| {
            (run.is_empty() || run.contains(&it.id) || run.contains(&it.name)) && labels::include(&it.labels, label)
        };
        (kind.is_empty() || kind.iter().any(is_kind))
            && (run.is_empty() && label.is_empty() || event.run.iter().chain(&event.task).any(is_subject))
    }
}
