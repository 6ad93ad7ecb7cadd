//! Reading vigil's JSON as an outside program would.

use std::path::PathBuf;

use serde_json::Value;

use super::Process;

/// Fields that must be there. Each method panics with the whole value if one is not.
pub trait Fields {
    fn text(&self, key: &str) -> &str;
    fn number(&self, key: &str) -> u64;
    /// The elements of an array.
    fn list(&self) -> &[Value];

    #[track_caller]
    fn id(&self) -> &str {
        self.text("id")
    }

    #[track_caller]
    fn time(&self, key: &str) -> jiff::Timestamp {
        self.text(key).parse().unwrap()
    }

    /// The directory of a run.
    #[track_caller]
    fn cgroup(&self) -> PathBuf {
        self.text("cgroup").into()
    }

    /// The main process of a run, which must not have been reaped yet.
    #[track_caller]
    fn process(&self) -> Process {
        Process::open(self.number("pid").try_into().unwrap())
    }

    /// One field of each element of an array.
    fn each(&self, key: &str) -> Vec<&str> {
        self.list().iter().map(|element| element.text(key)).collect()
    }
}

impl Fields for Value {
    #[track_caller]
    fn text(&self, key: &str) -> &str {
        let Some(text) = self[key].as_str() else { panic!("no string {key:?} in {self}") };
        text
    }

    #[track_caller]
    fn number(&self, key: &str) -> u64 {
        let Some(number) = self[key].as_u64() else { panic!("no number {key:?} in {self}") };
        number
    }

    #[track_caller]
    fn list(&self) -> &[Value] {
        let Some(list) = self.as_array() else { panic!("not an array: {self}") };
        list
    }
}

/// Asserts that `found` has every field of the object `wanted`. A null must be present too.
#[track_caller]
pub fn assert_fields(found: &Value, wanted: Value) {
    for (key, value) in wanted.as_object().unwrap() {
        assert_eq!(found.get(key), Some(value), "{key:?} of {found}");
    }
}
