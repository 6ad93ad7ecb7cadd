//! Editing a JSON file in place. Every byte that an edit is not about stays: order, spacing, numbers and comments.

use std::fmt;
use std::ops::Range;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::ser::PrettyFormatter;
use serde_json::value::RawValue;

/// One step down into a document.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    Key(&'a str),
    Index(usize),
}

/// A JSON text that is known to parse.
pub struct Document {
    text: String,
    /// The same bytes with spaces in the place of comments and of a byte order mark.
    bare: String,
    comments: bool,
}

/// A member of an object or an element of an array.
struct Entry {
    key: Option<String>,
    /// Where its key, or else its value, begins.
    start: usize,
    value: Range<usize>,
}

/// An object's members in their order, as they are written.
struct Members<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

fn bare(text: &str, comments: bool) -> String {
    let (mut bare, mut rest) = (String::new(), text);
    while let Some(first) = rest.chars().next() {
        let (length, is_kept) = match first {
            '\u{feff}' if bare.is_empty() => (first.len_utf8(), false),
            '/' if comments && rest.starts_with("//") => (rest.find(['\r', '\n']).unwrap_or(rest.len()), false),
            '/' if comments && rest.starts_with("/*") => rest[2..].find("*/").map_or((1, true), |end| (end + 4, false)),
            '"' => {
                let mut escaped = false;
                let end = rest[1..].find(|letter| {
                    let ends = letter == '"' && !escaped;
                    escaped = letter == '\\' && !escaped;
                    ends
                });
                (end.map_or(rest.len(), |end| end + 2), true)
            }
            _ => (first.len_utf8(), true),
        };
        let piece;
        (piece, rest) = rest.split_at(length);
        match is_kept {
            true => bare.push_str(piece),
            // Line ends stay, so that an error names the right line.
            false => bare.extend(piece.bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' })),
        }
    }
    bare
}

impl Document {
    /// A text with no value in it is taken for an empty object.
    pub fn parse(mut text: String, comments: bool) -> serde_json::Result<Self> {
        if bare(&text, comments).trim().is_empty() {
            text +=
                if text.ends_with('\n') || text.trim_start_matches('\u{feff}').is_empty() { "{}\n" } else { "\n{}\n" };
        }
        let bare = bare(&text, comments);
        serde_json::from_str::<Value>(&bare)?;
        Ok(Self { text, bare, comments })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn value(&self) -> Value {
        serde_json::from_str(&self.bare).unwrap_or_default()
    }

    fn span(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.bare.as_ptr().addr();
        start..start + part.len()
    }

    fn entries(&self, container: &Range<usize>) -> Vec<Entry> {
        let text = &self.bare[container.clone()];
        let entry = |key: Option<&RawValue>, value: &RawValue| Entry {
            key: key.and_then(|key| serde_json::from_str(key.get()).ok()),
            start: self.span(key.unwrap_or(value).get()).start,
            value: self.span(value.get()),
        };
        match serde_json::from_str(text) {
            Ok(Members(members)) => members.into_iter().map(|(key, value)| entry(Some(key), value)).collect(),
            Err(_) => {
                let elements: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
                elements.into_iter().map(|value| entry(None, value)).collect()
            }
        }
    }

    /// Of two members with one key the last counts, as it does for the agents.
    fn position(entries: &[Entry], place: Place) -> Option<usize> {
        match place {
            Place::Key(key) => entries.iter().rposition(|entry| entry.key.as_deref() == Some(key)),
            Place::Index(index) => (index < entries.len()).then_some(index),
        }
    }

    fn find(&self, path: &[Place]) -> Option<Range<usize>> {
        path.iter().try_fold(self.span(self.bare.trim()), |container, place| {
            let mut entries = self.entries(&container);
            Self::position(&entries, *place).map(|at| entries.swap_remove(at).value)
        })
    }

    pub fn has_comment(&self, path: &[Place]) -> bool {
        self.find(path).is_some_and(|value| self.text[value.clone()] != self.bare[value])
    }

    /// The white space that the line with `at` in it begins with.
    fn indent_at(&self, at: usize) -> &str {
        let line = &self.text[self.text[..at].rfind('\n').map_or(0, |end| end + 1)..at];
        &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
    }

    /// Where the white space before `at` begins.
    fn before(&self, at: usize) -> usize {
        self.text[..at].trim_end().len()
    }

    /// Makes these changes, which are in the order of the text.
    fn replace(&mut self, changes: &[(Range<usize>, &str)]) {
        changes.iter().rev().for_each(|(range, new)| self.text.replace_range(range.clone(), new));
        self.bare = bare(&self.text, self.comments);
    }

    /// Adds `value` at the end of the array at `path` or, with a `key`, of the object, in the file's own style.
    pub fn append(&mut self, path: &[Place], key: Option<&str>, value: &impl Serialize) -> Option<()> {
        let (container, root) = (self.find(path)?, self.find(&[])?);
        let (last, close) = (self.entries(&container).pop(), container.end - 1);
        let first_indent = self.entries(&root).first().map(|first| self.indent_at(first.start));
        let step = first_indent.filter(|indent| !indent.is_empty()).unwrap_or("  ");
        let outer = self.indent_at(container.start);
        let newline = if self.text.contains("\r\n") { "\r\n" } else { "\n" };

        let mut written = key.map_or(String::new(), |key| format!("{}: ", Value::from(key))).into_bytes();
        let formatter = PrettyFormatter::with_indent(step.as_bytes());
        value.serialize(&mut serde_json::Serializer::with_formatter(&mut written, formatter)).ok()?;
        let line_start = format!("{newline}{outer}{step}");
        let mut added = format!("\n{}", String::from_utf8(written).ok()?).replace('\n', &line_start);
        let end = self.before(close);
        match last {
            Some(last) => self.replace(&[(last.value.end..last.value.end, ","), (end..end, &added)]),
            None => {
                added += &format!("{newline}{outer}");
                self.replace(&[(end..close, &added)]);
            }
        }
        Some(())
    }

    /// Takes out the entry at `path` with its comma, and so undoes [`Self::append`].
    pub fn remove(&mut self, path: &[Place]) -> Option<()> {
        let (place, above) = path.split_last()?;
        let container = self.find(above)?;
        let entries = self.entries(&container);
        let at = Self::position(&entries, *place)?;
        let comma_after = |entry: &Entry| {
            self.bare[entry.value.end..].find(',').map(|offset| entry.value.end + offset..entry.value.end + offset + 1)
        };
        let (mut start, end) = (self.before(entries[at].start), entries[at].value.end);
        // Whatever follows on this line must not become part of a comment on the line before.
        let follows_comment = self.bare[..start].ends_with(' ');
        if follows_comment && !self.text[end..].trim_start_matches([',', ' ', '\t']).starts_with(['\r', '\n']) {
            start = entries[at].start;
        }
        match (at.checked_sub(1), entries.len()) {
            (None, 1) if !follows_comment && self.before(container.end - 1) == end => {
                self.replace(&[(start..container.end - 1, "")]);
            }
            (None, 1) => self.replace(&[(start..end, "")]),
            (Some(earlier), count) if at + 1 == count => {
                self.replace(&[(comma_after(&entries[earlier])?, ""), (start..end, "")]);
            }
            _ => self.replace(&[(start..end, ""), (comma_after(&entries[at])?, "")]),
        }
        Some(())
    }
}
