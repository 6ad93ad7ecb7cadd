//! What names a run, an agent and a process.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A run's id: `r_` and 16 hexadecimal digits. Unlike a name, it is safe in a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(into = "String", try_from = "String")]
#[schema(value_type = String, example = "r_3f9a1c07be52d648")]
pub struct RunId(pub u64);

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r_{:016x}", self.0)
    }
}

impl FromStr for RunId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.strip_prefix("r_")
            .filter(|hex| hex.len() == 16 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')))
            .and_then(|hex| u64::from_str_radix(hex, 16).ok())
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a run id"))
    }
}

super::written_as_text!(RunId);

/// One process among all those of one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    /// A tick since boot by which the process had started. Any later holder of the pid started after it.
    pub born_by: u64,
}

/// The most characters in an agent's name.
pub const NAME_MAX: usize = 128;

/// Says why `name` cannot be an agent's name.
pub fn check_name(name: &str) -> Result<(), String> {
    if let Some(bad) = name.chars().find(|c| !c.is_ascii_alphanumeric() && !"._-:/".contains(*c)) {
        Err(format!("a name cannot contain {bad:?}; use A-Z a-z 0-9 . _ - : /"))
    } else if name.is_empty() || name.len() > NAME_MAX {
        Err(format!("a name has 1 to {NAME_MAX} characters, and this one has {}", name.len()))
    } else if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        Err(format!("the name {name:?} must start with a letter or digit"))
    } else if name.parse::<RunId>().is_ok() {
        Err(format!("the name {name:?} is shaped like a run id; choose another"))
    } else {
        Ok(())
    }
}
