//! The [`Step`]s that every agent's dialect is read into.

mod fields;
mod recorder;
mod signs;

pub use fields::Fields;
pub use recorder::{ask, mirror_of, record};
use serde_json::Value;
pub use signs::{Sign, Which, answered_in_agent};

use crate::api::{Data, ItemState};

/// The most bytes that are kept of one string in an item's data.
const STRING_BYTES: usize = 4096;
/// The most bytes of JSON that are kept of a tool's input or an outcome.
const VALUE_BYTES: usize = 32 << 10;
/// The most characters in a title.
const TITLE_CHARS: usize = 200;

/// One thing that happened in one of an agent's conversations.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// A prompt was sent. Whatever the last one left open is over.
    TurnBegan { id: Option<String>, prompt: String },
    /// The prompt was answered, or given up.
    TurnEnded { id: Option<String>, end: ItemEnd },
    /// A tool call was announced.
    ToolOpened { call: Call, pending: bool },
    /// A pending tool call began.
    ToolBegan(Call),
    /// A tool call ended. `verdict` is the answer that this implies for an approval still open inside it.
    ToolEnded { call: Call, end: ItemEnd, verdict: Option<ItemState> },
    /// The agent asked its user for permission.
    Asked { id: Option<String>, call: Call, data: Value },
    /// The user answered.
    Answered { id: String, end: ItemEnd },
    /// The user refused what the agent asked first of all that is open.
    Refused,
    /// An in-process subagent began. `background` is set when it is known to outlive its turn.
    SubagentBegan { id: String, title: String, background: bool },
    /// It finished.
    SubagentEnded { id: String, end: ItemEnd },
    /// Of the background subagents, only these still work.
    StillWorking(Vec<String>),
    /// The conversation is over.
    SessionEnded,
}

/// A tool call, as far as the agent names it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub id: Option<String>,
    pub tool: Option<String>,
    pub title: String,
    /// Already cut down by [`brief`].
    pub input: Value,
    /// The in-process subagent that makes the call.
    pub subagent: Option<String>,
}

/// How an item closes.
#[derive(Clone, Debug, PartialEq)]
pub struct ItemEnd {
    pub state: ItemState,
    pub result: Value,
}

impl From<ItemState> for ItemEnd {
    fn from(state: ItemState) -> Self {
        Self { state, result: Value::Null }
    }
}

impl ItemEnd {
    /// An end whose result is `{name: value}`, or nothing if the agent gave no value.
    pub fn with(state: ItemState, name: &str, value: Value) -> Self {
        let result = if value.is_null() { value } else { serde_json::json!({ name: brief(value) }) };
        Self { state, result }
    }
}

/// Cuts a value down to what is worth keeping in every event about its item. A tool's input can be a whole file.
pub fn brief(mut value: Value) -> Value {
    clip_strings(&mut value);
    if value.to_string().len() > VALUE_BYTES { Value::Null } else { value }
}

fn clip_strings(value: &mut Value) {
    match value {
        Value::String(text) if text.len() > STRING_BYTES => {
            let end = (0..=STRING_BYTES).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
            text.replace_range(end.., "…");
        }
        Value::Array(values) => values.iter_mut().for_each(clip_strings),
        Value::Object(fields) => fields.values_mut().for_each(clip_strings),
        _ => {}
    }
}

fn as_data(value: &Value) -> Option<Data> {
    if value.is_null() { None } else { value.to_string().parse().ok() }
}

/// The start of `text`, on one line.
fn title(text: &str) -> Option<String> {
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let mut line = words.skip(1).filter(|letter| !letter.is_control());
    let mut title: String = line.by_ref().take(TITLE_CHARS).collect();
    title.extend(line.next().map(|_| '…'));
    (!title.is_empty()).then_some(title)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_title_is_one_bounded_line_without_control_characters() {
        assert_eq!(title("  fix\n\tthe \x1b[2Jbug ").as_deref(), Some("fix the [2Jbug"));
        assert_eq!(title(&"é".repeat(500)), Some("é".repeat(TITLE_CHARS) + "…"));
        assert_eq!(title(" \n"), None);
    }

    #[test]
    fn long_strings_are_cut_between_characters_and_huge_values_are_dropped() {
        let cut = brief(json!({"path": "a", "content": "€".repeat(5000)}));
        assert_eq!(cut, json!({"path": "a", "content": "€".repeat(STRING_BYTES / 3) + "…"}));
        assert_eq!(brief(json!(vec![1; VALUE_BYTES])), Value::Null);
    }
}
