//! Labels: matching them, and changing them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::is_default;

/// The body of `POST /v1/runs/{ref}/labels`. Labels that it does not name stay.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelChanges {
    /// Labels to add, or to give a new value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub set: BTreeMap<String, String>,
    /// The keys of labels to remove. One that is also in `set` is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unset: Vec<String>,
}

/// Whether `labels` have each of `wanted`, which are `KEY=VALUE` or `KEY`.
pub(crate) fn include(labels: &BTreeMap<String, String>, wanted: &[String]) -> bool {
    wanted.iter().all(|wanted| match wanted.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(wanted),
    })
}
