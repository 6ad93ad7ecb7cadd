//! A JSON object from an agent, read one field at a time.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// Each field is parsed only when it is asked for. So an unreadable one (of another type, nested too deeply, or with
/// half a surrogate pair) spoils no other, and a large one that is not needed is never copied.
#[derive(Debug, Default, Deserialize)]
pub struct Fields<'a>(#[serde(borrow)] HashMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.0.get(name)?.get()).ok()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name)
    }

    pub fn is(&self, name: &str, text: &str) -> bool {
        self.text(name).is_some_and(|found| found == text)
    }

    pub fn value(&self, name: &str) -> Value {
        self.get(name).unwrap_or_default()
    }

    pub fn object(&self, name: &str) -> Self {
        self.get(name).unwrap_or_default()
    }

    pub fn objects(&self, name: &str) -> Vec<Self> {
        self.get(name).unwrap_or_default()
    }
}
