//! Changing a run's labels.

use std::collections::BTreeMap;

use super::tree::Tree;
use super::{Record, admission, validate};
use crate::api::{Code, ENTRY_LABEL, LabelChanges, MANIFEST_LABEL, Result};
use crate::config::Capacity;

pub type Labels = BTreeMap<String, String>;

/// `labels` after `changes`.
pub fn changed(labels: &Labels, LabelChanges { set, unset }: &LabelChanges) -> Result<Labels> {
    let mut new = labels.clone();
    unset.iter().for_each(|key| drop(new.remove(key)));
    new.extend(set.clone());
    if let Some(key) = [MANIFEST_LABEL, ENTRY_LABEL].into_iter().find(|key| new.get(*key) != labels.get(*key)) {
        return Err(Code::Invalid.error(format!("the label {key} is set by `vigil apply`, and cannot be changed")));
    }
    validate::identity(None, &new).map(|()| new)
}

/// Refuses labels that would take a live run past a cap of `[capacity]`. Those that it has already are counted already.
pub fn check_caps(tree: &Tree, record: &Record, new: &Labels, caps: &Capacity) -> Result<()> {
    let mut gained = new.clone();
    gained.retain(|key, value| record.is_live() && record.labels.get(key) != Some(&*value));
    admission::check_caps(tree, &gained, &Capacity { runs: None, ..caps.clone() })
}
