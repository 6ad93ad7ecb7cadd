//! Reads a TOML file, with errors that name the line, the key and the nearest valid one.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::api::{Code, Error, Result};

/// The largest file that is read.
const BYTES_MAX: u64 = 1 << 20;
/// Anything longer before a `=` is not a key, and is not quoted.
const KEY_SHOWN_MAX: usize = 128;

/// A file's text.
#[derive(Debug)]
pub struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    /// None if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(BYTES_MAX + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Code::Invalid.error(format!("cannot read {}: {error}", path.display()))),
            Ok(length) if length as u64 > BYTES_MAX => {
                Err(Code::TooLarge.error(format!("{} is larger than the limit of 1M", path.display())))
            }
            Ok(_) => Self::new(path, &bytes).map(Some),
        }
    }

    pub fn new(path: &Path, bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = line_at(bytes, error.valid_up_to());
            Code::Invalid.error(format!("{}, line {line}: this is not UTF-8; save the file as UTF-8", path.display()))
        })?;
        // The parser takes CRLF, but would keep it inside a multi-line string, such as a script.
        Ok(Self { path: path.to_owned(), text: text.replace("\r\n", "\n") })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let start = |error: &toml::de::Error| error.span().map(|span| span.start);
        let parsed = Deserializer::parse(&self.text).map_err(|error| self.malformed(start(&error), error.message()))?;
        serde_path_to_error::deserialize(parsed).map_err(|error| {
            let message = error.inner().message();
            let message =
                with_nearest(message).unwrap_or_else(|| message.replace("expected u32", "expected a whole number"));
            self.error(start(error.inner()), error.path().to_string().trim_matches('.'), message)
        })
    }

    /// The directory that paths in it are relative to.
    pub fn dir(&self) -> PathBuf {
        std::path::absolute(&self.path).ok().and_then(|path| Some(path.parent()?.to_owned())).unwrap_or_default()
    }

    /// A complaint about the value at `keys`, or about the closest table above it that the file has.
    pub fn refuse(&self, keys: &[&str], why: impl Display) -> Error {
        let root = DeTable::parse(&self.text).ok().map(|root| DeValue::Table(root.into_inner()));
        let found = keys.iter().scan(root.as_ref(), |table, key| {
            let value = match ((*table)?, key.parse::<usize>()) {
                (DeValue::Array(array), Ok(index)) => array.get(index)?,
                (table, _) => table.get(*key)?,
            };
            *table = Some(value.get_ref());
            Some(value.span().start)
        });
        self.error(found.last(), &keys.join("."), why)
    }

    /// A syntax error. Of its line only the key is shown, since the value may be a secret, and a
    /// character that a word processor or a web page has slipped in, since that is hard to see.
    fn malformed(&self, offset: Option<usize>, why: &str) -> Error {
        let line = offset.and_then(|at| self.text.lines().nth(line_at(self.text.as_bytes(), at) - 1));
        let line = line.unwrap_or_default().trim_start();
        let key = line.split_once('=').map(|(key, _)| key).or(line.starts_with('[').then_some(line));
        let key = key.map(str::trim).filter(|key| key.len() <= KEY_SHOWN_MAX && !key.starts_with('#'));
        let odd = line.chars().find(|c| matches!(c, '\r' | '\u{a0}' | '\u{2000}'..='\u{201f}'));
        let odd = odd.map(|c| format!("; the line has the character {c:?} (U+{:04X})", u32::from(c)));
        self.error(offset, key.unwrap_or_default(), format_args!("{why}{}", odd.unwrap_or_default()))
    }

    fn error(&self, offset: Option<usize>, key: &str, why: impl Display) -> Error {
        let line = offset.map(|at| format!(", line {}", line_at(self.text.as_bytes(), at))).unwrap_or_default();
        let key = if key.is_empty() { String::new() } else { format!("{key}: ") };
        Code::Invalid.error(format!("{}{line}: {key}{why}", self.path.display()))
    }
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Rewords serde's "unknown field `x`, expected one of `a`, `b`", which is its only account of the valid names.
fn with_nearest(message: &str) -> Option<String> {
    let (what, rest) = message.strip_prefix("unknown ")?.split_once(" `")?;
    let (found, expected) = rest.rsplit_once("`, expected ")?;
    let valid: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&found.to_lowercase(), name);
    let nearest = valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    let what = if what == "field" { "key" } else { "value" };
    Some(match likeness(nearest) > 0.8 {
        true => format!("unknown {what} `{found}`; did you mean `{nearest}`?"),
        false => format!("unknown {what} `{found}`; the nearest is `{nearest}`, of {}", valid.join(", ")),
    })
}
