//! Sharing the keeper's time between terminals and everything else.
//!
//! A terminal draws for one short turn between two looks at the descriptors. The one that has used the least goes
//! first, so an echo never waits for a flood. While the keeper has other work, floods also rest between their turns.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::lifecycle::{Mono, RunId};

pub const TURN: Duration = Duration::from_micros(250);
/// Terminals that together take less than one part in this many of the time never rest.
const SHARE: u32 = 10;
/// How far a terminal can be ahead of that share, and how far behind it.
const CREDIT: Duration = Duration::from_millis(20);
const DEBT: Duration = Duration::from_secs(1);
/// A rest is this many times as long as the turn before it.
const REST: u32 = 5;
/// For how long after other work more of it is expected.
const ALERT: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub struct Turns {
    /// Each with the time at which its earlier turns are paid for.
    waiting: BTreeSet<(Mono, RunId)>,
    /// Whether the keeper has had other work since the last look.
    pub contended: bool,
    alert_until: Mono,
    rest_until: Mono,
}

impl Turns {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn add(&mut self, run: RunId, paid: Mono) {
        self.waiting.insert((paid, run));
    }

    /// When the next turn may begin.
    pub fn due(&mut self, now: Mono) -> Option<Mono> {
        if std::mem::take(&mut self.contended) {
            self.alert_until = now + ALERT;
        }
        self.waiting.first().map(|(paid, _)| self.rest_until.min(self.alert_until).min(*paid))
    }

    pub fn take(&mut self, now: Mono) -> Option<RunId> {
        self.due(now).filter(|due| *due <= now)?;
        self.waiting.pop_first().map(|(_, run)| run)
    }

    /// Charges a terminal for a turn, and gives the time at which it has paid.
    pub fn charge(&mut self, paid: Mono, spent: Duration, now: Mono) -> Mono {
        let sharing = self.waiting.len() as u32 + 1;
        self.rest_until = self.rest_until.max(now + spent * REST);
        let floor = Mono(now.0.saturating_sub(CREDIT.as_nanos() as u64));
        (paid.max(floor) + spent * SHARE * sharing).min(now + DEBT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Mono = Mono(5_000_000_000);

    /// Runs `floods` terminals whose turns take `cost`, and gives the part of ten seconds that they took.
    fn taken(turns: &mut Turns, floods: u64, cost: Duration, contended: bool) -> (f64, Mono) {
        let (mut now, mut spent, mut paid) = (START, Duration::ZERO, vec![Mono::default(); floods as usize]);
        (0..floods).for_each(|run| turns.add(RunId(run), Mono::default()));
        while now.since(START) < Duration::from_secs(10) {
            turns.contended = contended;
            now = now.max(turns.due(now).unwrap());
            let run = turns.take(now).unwrap();
            let own = &mut paid[run.0 as usize];
            *own = turns.charge(*own, cost, now + cost);
            turns.add(run, *own);
            (now, spent) = (now + cost, spent + cost);
        }
        (spent.as_secs_f64() / 10.0, now)
    }

    #[test]
    fn floods_leave_most_of_the_time_to_other_work_and_take_what_nobody_wants() {
        for (floods, cost) in [(1, TURN), (1, TURN * 20), (30, TURN), (300, TURN)] {
            assert!(taken(&mut Turns::default(), floods, cost, true).0 < 0.25, "{floods} of {cost:?}");
            assert!(taken(&mut Turns::default(), floods, cost, false).0 > 0.99);
        }
    }

    #[test]
    fn a_quiet_terminal_goes_first_and_does_not_rest() {
        let mut turns = Turns::default();
        let (_, now) = taken(&mut turns, 30, TURN, true);
        turns.add(RunId(99), START);
        assert_eq!(turns.take(now), Some(RunId(99)));
    }
}
