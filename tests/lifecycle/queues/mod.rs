//! Queues, dependencies and the tasks that wait in them.

mod dependencies;
mod manifests;
mod slots;
mod verbs;

use std::fs;

use crate::common::*;

/// Adds a task called `name` to the queue `q`. It notes its name in the file `ran`, and then runs `script`.
#[track_caller]
fn add(vigil: &Vigil, name: &str, options: &[&str], script: &str) -> Value {
    let queue: &[&str] = if options.contains(&"--queue") { &[] } else { &["--queue", "q"] };
    vigil.detach(&[&["--name", name], queue, options].concat(), &format!("echo {name} >> ran; {script}"))
}

/// The tasks that have run, in that order.
fn ran(vigil: &Vigil) -> String {
    fs::read_to_string(vigil.path("ran")).unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn task(vigil: &Vigil, name: &str) -> Value {
    vigil.get(&format!("/v1/tasks/{name}")).expect(200)
}

#[track_caller]
fn states(vigil: &Vigil) -> String {
    vigil.get("/v1/tasks").expect(200).each("state").join(" ")
}

/// The status of `queue wait`.
#[track_caller]
fn finish(vigil: &Vigil, queue: &str) -> i32 {
    vigil.cli(&["queue", "wait", queue]).code()
}
