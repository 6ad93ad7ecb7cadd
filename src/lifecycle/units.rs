//! Durations and sizes as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A duration such as `500ms`, `90s`, `2h` or `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(into = "String", try_from = "String")]
#[schema(value_type = String, example = "90s")]
pub struct Span(pub Duration);

const SECOND: u64 = 1_000_000;
const SPAN_UNITS: [(&[&str], u64); 7] = [
    (&["w", "week", "weeks"], 604_800 * SECOND),
    (&["d", "day", "days"], 86_400 * SECOND),
    (&["h", "hr", "hour", "hours"], 3_600 * SECOND),
    (&["m", "min", "minute", "minutes"], 60 * SECOND),
    (&["s", "sec", "second", "seconds"], SECOND),
    (&["ms"], 1_000),
    (&["us", "µs"], 1),
];
const LONGEST: u64 = 3_650 * 86_400 * SECOND;

/// Splits `1.5h30m` into `1.5`, `h` and `30m`.
fn term(text: &str) -> Option<(f64, &str, &str)> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let rest = text[digits..].trim_start();
    let letters = rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len());
    Some((text[..digits].parse().ok()?, &rest[..letters], rest[letters..].trim_start()))
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("{text:?} is not a duration; write it like 500ms, 90s or 2h");
        let mut rest = text.trim();
        if rest == "0" {
            return Ok(Self(Duration::ZERO));
        }
        let mut micros = 0.0;
        loop {
            let (number, unit, after) = term(rest).ok_or_else(bad)?;
            let (_, scale) = SPAN_UNITS.iter().find(|(names, _)| names.contains(&unit)).ok_or_else(bad)?;
            micros += number * *scale as f64;
            rest = after;
            if rest.is_empty() {
                break;
            }
        }
        if micros > LONGEST as f64 {
            return Err(format!("the duration {text:?} is longer than the limit of 3650d"));
        }
        Ok(Self(Duration::from_micros(micros.round() as u64)))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0.as_micros();
        match SPAN_UNITS[1..].iter().find(|(_, scale)| micros > 0 && micros.is_multiple_of(u128::from(*scale))) {
            Some((names, scale)) => write!(f, "{}{}", micros / u128::from(*scale), names[0]),
            None => f.write_str("0s"),
        }
    }
}

super::written_as_text!(Span);

/// A number of bytes. As text, suffixes are powers of 1024: `4G` is 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "WrittenSize")]
pub struct Size(pub u64);

/// A number of bytes, or text such as `512M`, whose suffixes are powers of 1024.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a size such as \"512M\", or a number of bytes")]
enum WrittenSize {
    Bytes(u64),
    Text(String),
}

impl utoipa::PartialSchema for Size {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        WrittenSize::schema()
    }
}

impl ToSchema for Size {}

const SIZE_UNITS: [&str; 6] = ["", "K", "M", "G", "T", "P"];
/// The largest whole number that every JSON reader keeps exact.
const LARGEST: u64 = 1 << 53;

impl TryFrom<WrittenSize> for Size {
    type Error = String;

    fn try_from(written: WrittenSize) -> Result<Self, String> {
        match written {
            WrittenSize::Bytes(bytes) => bytes.to_string().parse(),
            WrittenSize::Text(text) => text.parse(),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("{text:?} is not a size; write it like 512M or 4G");
        let Some((number, unit, "")) = term(text.trim()) else {
            return Err(bad());
        };
        let unit = unit.to_ascii_uppercase();
        let power = SIZE_UNITS
            .iter()
            .position(|prefix| matches!(unit.strip_prefix(prefix), Some("" | "B" | "IB")))
            .ok_or_else(bad)?;
        let bytes = number * (1u64 << (10 * power)) as f64;
        if bytes > LARGEST as f64 {
            return Err(format!("the size {text:?} is larger than the limit of 8P"));
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(5) };
        write!(f, "{}{}", self.0 >> (10 * power), SIZE_UNITS[power])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them_and_print_back() {
        for (text, micros, printed) in [
            ("500ms", 500_000, "500ms"),
            ("90s", 90_000_000, "90s"),
            ("1.5s", 1_500_000, "1500ms"),
            ("1h 30m", 5_400_000_000, "90m"),
            ("2 days", 172_800_000_000, "2d"),
            ("0", 0, "0s"),
        ] {
            let span: Span = text.parse().unwrap();
            assert_eq!((span.0.as_micros(), span.to_string().as_str()), (micros, printed));
        }
    }

    #[test]
    fn a_bad_duration_is_refused_by_name() {
        for text in ["", "5", "-1s", "1e3s", "s", "5 parsecs", "1..2s", "99999d"] {
            assert!(text.parse::<Span>().unwrap_err().contains(&format!("{text:?}")));
        }
    }

    #[test]
    fn size_suffixes_are_powers_of_1024() {
        for (text, bytes) in [("4G", 4 << 30), ("1.5k", 1536), ("64 MiB", 64 << 20), ("10", 10), ("2MB", 2 << 20)] {
            assert_eq!(text.parse(), Ok(Size(bytes)));
            assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }
        for text in ["", "G", "-1", "4X", "1G1", "9999P"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
