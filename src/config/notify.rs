//! `[[notify]]`: the commands that tell a person about their agents.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;
use std::time::Duration;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use strum::{Display, EnumString};

use super::document::Document;
use super::manifest::{Command, Word, resolve};
use crate::api::{Result, Span, Text};

const RULES_MAX: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(30);

/// What a rule can be `on`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Occasion {
    Waiting,
    Working,
    Idle,
    Exited,
    Crashed,
    Stopped,
    Error,
    Lost,
    /// Its restart policy will not bring it back.
    GaveUp,
}

/// One `[[notify]]`, checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// Sorted, with no repeat.
    pub on: Vec<Occasion>,
    /// `KEY=VALUE` or `KEY`, sorted. A run must have all.
    pub labels: Vec<String>,
    pub command: Vec<Text>,
    pub timeout: Duration,
}

/// One `[[notify]]`, as it is written.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `on` and `command`")]
pub struct Written {
    #[serde(deserialize_with = "one_or_more")]
    on: Vec<Occasion>,
    command: Command,
    labels: Option<Labels>,
    timeout: Option<Span>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = r#"expected a table such as { team = "web" }, or a list such as ["team=web"]"#)]
enum Labels {
    One(String),
    List(Vec<String>),
    Table(BTreeMap<String, Word>),
}

/// Reads an array, or one element with no brackets around it: `on = "crashed"`, or `[notify]`.
pub fn one_or_more<'de, D: Deserializer<'de>, T: Deserialize<'de>>(given: D) -> Result<Vec<T>, D::Error> {
    struct Elements<T>(PhantomData<T>);
    impl<'de, T: Deserialize<'de>> Visitor<'de> for Elements<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, array: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(array))
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
            T::deserialize(MapAccessDeserializer::new(table)).map(|one| vec![one])
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            T::deserialize(StrDeserializer::new(text)).map(|one| vec![one])
        }
    }
    given.deserialize_any(Elements(PhantomData))
}

/// Checks the rules. A program with a `/` in its name is relative to the file.
pub fn rules(written: &[Written], document: &Document) -> Result<Vec<Rule>> {
    if written.len() > RULES_MAX {
        return Err(document.refuse(&["notify"], format!("there can be at most {RULES_MAX} rules")));
    }
    let check = |(index, written): (usize, &Written)| {
        written.check(&document.dir()).map_err(|(key, why)| document.refuse(&["notify", &index.to_string(), key], why))
    };
    written.iter().enumerate().map(check).collect()
}

impl Written {
    fn check(&self, dir: &Path) -> Result<Rule, (&'static str, &'static str)> {
        let words = match &self.command {
            Command::Shell(script) if script.trim().is_empty() => Vec::new(),
            Command::Shell(script) => vec!["/bin/sh", "-c", script],
            Command::Arguments(words) => words.iter().map(String::as_str).collect(),
        };
        let program = words.first().filter(|program| !program.is_empty()).ok_or(("command", "it is empty"))?;
        let mut command: Vec<_> = words.iter().copied().map(Text::from).collect();
        if program.contains('/') {
            command[0] = resolve(dir, Path::new(program)).into();
        }
        let (mut on, timeout) = (self.on.clone(), self.timeout.map_or(TIMEOUT, |span| span.0));
        let mut labels = match &self.labels {
            None => Vec::new(),
            Some(Labels::One(label)) => vec![label.clone()],
            Some(Labels::List(labels)) => labels.clone(),
            Some(Labels::Table(labels)) => {
                labels.iter().map(|(key, value)| format!("{key}={}", value.text())).collect()
            }
        };
        on.sort_unstable();
        on.dedup();
        labels.sort_unstable();
        if on.is_empty() {
            Err(("on", r#"it is empty; write something like ["waiting", "crashed"]"#))
        } else if words.iter().any(|word| word.contains('\0')) {
            Err(("command", "it contains a NUL"))
        } else if labels.iter().any(|label| label.is_empty() || label.starts_with('=')) {
            Err(("labels", "a label's key is empty"))
        } else if timeout.is_zero() {
            Err(("timeout", "it must be more than 0"))
        } else {
            Ok(Rule { on, labels, command, timeout })
        }
    }
}
