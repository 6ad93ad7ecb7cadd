//! Refusing to show a terminal on itself, which would be an endless loop of output.

use std::sync::{Arc, Mutex, PoisonError};

use super::source::Source;
use crate::api::{Code, Result, RunId};
use crate::daemon::auth::Caller;
use crate::daemon::runtime::Runtime;
use crate::lifecycle::Identity;
use crate::rules::Origin;

/// A client that shows one run's terminal on another's.
#[derive(Clone, Copy)]
struct Nested {
    shown: RunId,
    on: RunId,
    client: Identity,
}

/// The clients that attached through this daemon from inside a run's terminal.
#[derive(Clone, Default)]
pub struct Nesting(Arc<Mutex<Vec<Nested>>>);

impl Nesting {
    /// Notes that `caller` attaches to `source`, unless that closes a circle.
    pub fn admit(&self, caller: &Caller, source: &Source) -> Result<()> {
        let Some(on) = source.daemon.peek(|runtime| terminal_of(caller, runtime)) else {
            return Ok(());
        };
        let (client, mut nested) = (caller.open()?.0, self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let lives =
            |client: Identity| matches!(client.open(), Ok(Some(pidfd)) if matches!(pidfd.has_ended(), Ok(false)));
        nested.retain(|it| it.client != client && lives(it.client));
        let mut reached = vec![on];
        while let Some(next) = nested.iter().find(|it| reached.contains(&it.shown) && !reached.contains(&it.on)) {
            reached.push(next.on);
        }
        if reached.contains(&source.id) {
            let name = &source.name;
            let why = format!("this terminal is shown in that of {name}, which would show itself without end");
            return Err(Code::Invalid.error(format!("{why}; attach from outside it, or use `vigil capture {name}`")));
        }
        nested.push(Nested { shown: source.id, on, client });
        Ok(())
    }
}

/// The run on whose terminal the caller's output lands. A foreground subagent's is relayed to its parent's.
fn terminal_of(caller: &Caller, runtime: &Runtime) -> Option<RunId> {
    let mut lineage = runtime.runs.tree.lineage(caller.run(runtime).ok()??);
    let holder = lineage.find(|record| record.streams.terminal.is_some() || record.origin == Origin::Detached)?;
    holder.streams.terminal.map(|_| holder.id)
}
