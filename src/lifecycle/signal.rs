//! Signals by name, real-time ones included.

use std::fmt;
use std::str::FromStr;

use nix::sys::signal::Signal as Named;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A signal, written `SIGTERM`. `term`, `15` and `SIGRTMIN+3` are read too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(into = "String", try_from = "String")]
#[schema(value_type = String, example = "SIGTERM")]
pub struct Signal(pub i32);

/// The C library keeps 32 and 33 for itself, so shells count from 34.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

impl Signal {
    /// `SIGTERM`.
    pub const TERM: Self = Self(libc::SIGTERM);
    /// `SIGKILL`.
    pub const KILL: Self = Self(libc::SIGKILL);
    /// `SIGCONT`.
    pub const CONT: Self = Self(libc::SIGCONT);
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Named::try_from(self.0) {
            Ok(named) => f.write_str(named.as_str()),
            Err(_) if self.0 == RTMIN => f.write_str("SIGRTMIN"),
            Err(_) if self.0 > RTMIN => write!(f, "SIGRTMIN+{}", self.0 - RTMIN),
            Err(_) => write!(f, "SIG{}", self.0),
        }
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let offset = |rest: &str| if rest.is_empty() { Some(0) } else { rest.parse::<i8>().ok().map(i32::from) };
        let real_time = |base: i32, rest: &str| offset(rest).map(|n| base + n).filter(|n| *n >= RTMIN);
        let number = if let Some(rest) = name.strip_prefix("RTMIN") {
            real_time(RTMIN, rest)
        } else if let Some(rest) = name.strip_prefix("RTMAX") {
            real_time(RTMAX, rest)
        } else {
            name.parse().ok().or_else(|| format!("SIG{name}").parse::<Named>().ok().map(|named| named as i32))
        };
        number
            .filter(|number| (1..=RTMAX).contains(number))
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a signal; use a name such as TERM, or a number from 1 to 64"))
    }
}

super::written_as_text!(Signal);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_reads_back_from_its_name() {
        for number in 1..=64 {
            assert_eq!(Signal(number).to_string().parse(), Ok(Signal(number)));
        }
        assert_eq!("usr1".parse(), Ok(Signal(libc::SIGUSR1)));
        assert_eq!("RTMAX-1".parse(), Ok(Signal(63)));
    }

    #[test]
    fn what_is_no_signal_is_refused() {
        for text in ["", "0", "-1", "65", "SIG", "NOPE", "RTMIN-20", "RTMAX+1"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }
}
