//! Giving terminals their [turns](super::turns) in the keeper's loop, and giving their memory back.

use std::time::Duration;

use super::Terminal;
use super::turns::{TURN, Turns};
use crate::api::Stream;
use crate::keeper::Keeper;
use crate::keeper::peers::Peers;
use crate::keeper::poller::Wake;
use crate::lifecycle::{Mono, RunId};
use crate::linux::{clock, process};

/// How long after a terminal's end its memory is given back. One pass then serves many.
const TRIM_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct Schedule {
    turns: Turns,
    /// When the keeper is woken for the next turn.
    alarm: Mono,
    trim_due: bool,
}

impl Keeper {
    fn terminal(&mut self, id: RunId) -> Option<&mut Terminal> {
        self.terminal_with_peers(id).map(|(terminal, _)| terminal)
    }

    pub(in crate::keeper) fn queue_screen(&mut self, id: RunId) {
        if let Some(paid) = self.terminal(id).map(|terminal| terminal.paid) {
            self.schedule.turns.add(id, paid);
        }
    }

    /// Notes whether `wake` is work that floods must make room for.
    pub(in crate::keeper) fn note_contention(&mut self, wake: Wake) {
        self.schedule.turns.contended = self.schedule.turns.contended
            || match wake {
                Wake::Screen(_) | Wake::Turn | Wake::Viewers(_) => false,
                Wake::Output(id, Stream::Stdout) => self.terminal(id).is_none(),
                _ => true,
            };
    }

    /// Gives one terminal a turn, if one is due.
    pub(in crate::keeper) fn draw_screens(&mut self) {
        if self.schedule.turns.is_empty() {
            return;
        }
        let began = clock::mono();
        if let Some(id) = self.schedule.turns.take(began)
            && let Some((terminal, peers)) = self.terminal_with_peers(id)
        {
            // Time in which another process had the core is not the terminal's.
            let used_before = clock::used();
            let (answers, paid) = (terminal.draw(began + TURN, peers), terminal.paid);
            self.with_run(id, |run, peers| run.after_drawing(answers, peers));
            let paid = self.schedule.turns.charge(paid, clock::used().saturating_sub(used_before), clock::mono());
            self.terminal(id).into_iter().for_each(|terminal| terminal.paid = paid);
            self.part(id);
        }
        let now = clock::mono();
        self.poller.cancel(self.schedule.alarm, Wake::Turn);
        if let Some(due) = self.schedule.turns.due(now) {
            self.schedule.alarm = self.poller.wake_in(due.since(now), Wake::Turn);
        }
    }

    fn terminal_with_peers(&mut self, id: RunId) -> Option<(&mut Terminal, &mut Peers)> {
        let parting = self.parting.get_mut(&id).map(|(terminal, _)| &mut **terminal);
        parting.or_else(|| self.runs.get_mut(&id)?.terminal()).zip(Some(&mut self.peers))
    }

    /// A terminal has been dropped.
    pub(in crate::keeper) fn trim_soon(&mut self) {
        if !std::mem::replace(&mut self.schedule.trim_due, true) {
            self.poller.wake_in(TRIM_DELAY, Wake::Trim);
        }
    }

    pub(in crate::keeper) fn trim(&mut self) {
        self.schedule.trim_due = false;
        process::give_back_memory();
    }
}
