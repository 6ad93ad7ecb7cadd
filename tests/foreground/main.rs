//! `run`, `exec`, `vigil-shell` and `apply`, as a person's shell or an agent uses them.

#[path = "../common/mod.rs"]
pub mod common;

mod exec;
mod manifest;
mod pipes;
mod terminal;
mod turn;
mod wrap;

use common::*;

/// Runs a bash script in which a pipeline fails if any part of it does.
fn bash(vigil: &Vigil, script: &str) -> Output {
    vigil.program("bash").args(["-o", "pipefail", "-c", script]).finish()
}

/// Writes a shell script into the scratch directory, to be run as `sh NAME`.
fn script(vigil: &Vigil, name: &str, text: &str) {
    std::fs::write(vigil.path(name), text).unwrap();
}
