//! `vigil hook` and `vigil run --acp`, fed with what the real agents were recorded saying.

mod acp;
#[path = "../common/mod.rs"]
pub mod common;
mod decisions;
mod hibernation;
mod hook;
mod hook_caller;
mod kept;
mod sessions;
mod setup;
mod stand_in;

use common::*;
use serde_json::Value;

/// The lines of one of the recordings that `tests/agents/run record` makes.
fn recording(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(source(format!("tests/agents/fixtures/{name}.jsonl"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn items(vigil: &Vigil, run: &str) -> Vec<Value> {
    vigil.get(&format!("/v1/items?run={run}")).expect(200).list().to_vec()
}

/// A run's items as `kind state`, each indented below the one that holds it.
fn outline(vigil: &Vigil, run: &str) -> Vec<String> {
    fn below(items: &[Value], parent: &Value, indent: &str) -> Vec<String> {
        let lines = items.iter().filter(|item| item["parent"] == *parent).flat_map(|item| {
            let line = format!("{indent}{} {}", item.text("kind"), item.text("state"));
            [vec![line], below(items, &item["id"], &format!("{indent}  "))].concat()
        });
        lines.collect()
    }
    below(&items(vigil, run), &Value::Null, "")
}
