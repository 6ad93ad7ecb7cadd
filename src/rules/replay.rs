//! Whether a request that repeats an idempotency key is the one that first had it.

use strum::IntoStaticStr;

use super::Record;
use crate::api::Launch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Replay {
    Same,
    Different,
    /// The first was recorded by a version that kept no digest, and its command is this one's.
    Unknown,
}

/// A checksum of what was asked. It is too short to give an environment away, and leaves out the fields that the daemon
/// fills in from the calling process, since another process may repeat the request.
pub fn digest(launch: &Launch) -> u32 {
    let asked = Launch { owner: None, open_files: None, ..launch.clone() };
    crc32fast::hash(&serde_json::to_vec(&asked).unwrap_or_default())
}

pub fn compare(first: &Record, launch: &Launch) -> Replay {
    match first.digest {
        _ if first.command != launch.command => Replay::Different,
        Some(first) if first == digest(launch) => Replay::Same,
        Some(_) => Replay::Different,
        None => Replay::Unknown,
    }
}
