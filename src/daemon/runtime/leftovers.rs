//! Naming the processes that outlive a run's main process, before they are ended.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::Runtime;
use crate::api::limits::{LEFT_BEHIND, LEFT_BEHIND_COMMAND_BYTES};
use crate::api::{LeftBehind, Text};
use crate::lifecycle::RunId;
use crate::linux::process;

/// Reading a process's arguments waits for its memory, which is stuck only in a process that is stuck in the kernel.
/// Such a one is recorded by its name, after this long.
const READING: Duration = Duration::from_millis(250);

impl Runtime {
    /// Only an exit that leaves something pays for this. It cannot be put off, since TERM follows at once.
    pub(super) fn note_left_behind(&mut self, id: RunId) {
        let unnoted = self.runs.tree.live(id).filter(|record| record.left_behind.is_empty());
        let Some((main, group)) = unnoted.map(|record| record.main).zip(self.runs.group(id)) else {
            return;
        };
        let pids = group.own_pids().inspect_err(|error| tracing::warn!(run = %id, %error, "cannot list its leftovers"));
        let mut pids = pids.unwrap_or_default();
        pids.sort_unstable();
        // In a stop, most are dying of the signal that ended the main process.
        let others = pids.into_iter().filter(|pid| main.is_none_or(|main| main.pid != *pid)).take(4 * LEFT_BEHIND);
        let left = describe(others.filter(|pid| !process::is_dying(*pid)).take(LEFT_BEHIND).collect());
        if !left.is_empty() {
            self.runs.tree.edit(id, |record| record.left_behind = left);
            self.commits.save(id);
        }
    }
}

fn describe(pids: Vec<u32>) -> Vec<LeftBehind> {
    if pids.is_empty() {
        return Vec::new();
    }
    let ((sender, commands), deadline, to_read) = (mpsc::channel(), Instant::now() + READING, pids.clone());
    // Without a thread the channel is closed, and the names serve.
    let _ = std::thread::Builder::new().spawn(move || {
        to_read.into_iter().try_for_each(|pid| sender.send((pid, process::arguments(pid, LEFT_BEHIND_COMMAND_BYTES))))
    });
    let one = |pid| {
        let read = commands.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        let arguments = read.and_then(|(of, arguments)| arguments.filter(|_| of == pid));
        let name = || Some(vec![process::stat(pid).ok()??.comm.into()]).filter(|_| !process::is_dying(pid));
        let command = arguments.or_else(name)?;
        Some(LeftBehind { pid, command: command.into_iter().map(Text).collect() })
    };
    pids.into_iter().filter_map(one).collect()
}
