//! What runs would inherit from whoever started vigil.

use super::{Check, Verdict};
use crate::client::Client;

/// None for a daemon that is too old to say.
pub async fn checks(client: &Client) -> Vec<Check> {
    let Ok(found) = client.inheritance().await else {
        return Vec::new();
    };
    let check = |warning: &String| {
        let check = Check::from_message("inheritance", Verdict::Warn, warning);
        let replaced = "`vigil daemon start` from this shell replaces it, as the next launch would";
        if found.replaceable { Check { fix: Some(replaced.into()), ..check } } else { check }
    };
    match &found.warnings[..] {
        [] => vec![Check::ok("inheritance", "a run gets this shell's priorities, limits, groups and namespaces")],
        warnings => warnings.iter().map(check).collect(),
    }
}
