//! Ids that are given by their first digits.

use crate::api::{Code, Result};

const DIGITS: usize = 16;

/// The one id that begins with `given`, if that is `mark`, such as `r_`, and some but not all of an id's digits.
/// `within` gives at least two of the ids in a range, where there are that many.
pub fn complete(
    given: &str,
    mark: &str,
    within: impl FnOnce(&str, &str) -> Result<Vec<String>>,
) -> Result<Option<String>> {
    let is_start =
        |digits: &str| (1..DIGITS).contains(&digits.len()) && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    if !given.strip_prefix(mark).is_some_and(is_start) {
        return Ok(None);
    }
    match &within(given, &format!("{given:f<width$}", width = mark.len() + DIGITS))?[..] {
        [one, other, ..] => Err(Code::Invalid
            .error(format!("{given} is ambiguous, as both {one} and {other} begin with it; give more of the id"))),
        found => Ok(found.first().cloned()),
    }
}
