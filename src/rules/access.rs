//! Who may do what. Whatever is not allowed here is refused.

use super::Record;
use super::tree::Tree;
use crate::api::{Code, Result};
use crate::lifecycle::RunId;

/// How far a caller's rights reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    /// It is in no isolated run.
    Host,
    /// It is in this isolated run, or below it. It cannot signal outside, so vigil does nothing outside for it.
    Tree { root: RunId, name: String },
}

/// What a caller asks for. A slice is a run followed by the runs above it, and is empty for the top level.
#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    Read,
    /// To change a run, its items or its streams.
    Change(&'a [Record]),
    /// To launch a run below this one.
    LaunchBelow(&'a [Record]),
    /// To launch under the name of the agent whose latest run this is.
    TakeName(&'a [Record]),
    /// To allow or deny an approval.
    Answer,
    /// To act on the daemon, on all history, or on a process that vigil did not launch.
    Manage,
}

impl Scope {
    /// The scope of a caller that is inside the run `enclosing`.
    pub fn of(tree: &Tree, enclosing: Option<RunId>) -> Self {
        let outermost = enclosing.and_then(|id| tree.lineage(id).filter(|record| record.isolated).last());
        outermost.map_or(Self::Host, |record| Self::Tree { root: record.id, name: record.name.clone() })
    }

    pub fn allow(&self, request: Request<'_>) -> Result<()> {
        let Self::Tree { root, name } = self else {
            return Ok(());
        };
        let inside = |lineage: &[Record]| lineage.iter().any(|record| record.id == *root);
        let (allowed, what) = match request {
            Request::Read => (true, ""),
            Request::Change(lineage) => (inside(lineage), "act on anything outside its own tree"),
            Request::LaunchBelow(lineage) => (inside(lineage), "launch a run outside its own tree"),
            // An agent that was restarted may use the names of its earlier runs' subagents again.
            Request::TakeName(lineage) => (
                lineage.iter().any(|record| record.name == *name),
                "launch under the name of an agent outside its tree",
            ),
            // An approval asks someone who is not the agent, so that holds for its own too.
            Request::Answer => (false, "answer an approval"),
            Request::Manage => (false, "act on anything outside its own tree"),
        };
        allowed.then_some(()).ok_or_else(|| Code::Forbidden.error(format!("{name} is isolated, and cannot {what}")))
    }
}
