//! When a program on a terminal takes input, and when it has taken in a paste.
//!
//! Agents' interfaces drop or misread what comes too early, and how early that is depends on the load. So these rules
//! count only the time in which the program was seen asleep: one that waits for a core has not had its chance.

use std::time::Duration;

use crate::lifecycle::Mono;
use crate::linux::pty::Reading;

/// How often a program is looked at while something waits for it. The kernel announces none of this.
pub const LOOK: Duration = Duration::from_millis(10);

/// How long an interface must be quiet to count as drawn: one that asked for pastes, and any other.
const DRAWN: Duration = Duration::from_millis(400);
const DRAWN_WITHOUT_PASTES: Duration = Duration::from_secs(1);
/// One that is animated counts as drawn after sleeping this many times as long.
const ANIMATED: u32 = 4;
/// A program that has slept this long since its launch, with its terminal still editing lines, is no interface.
const NO_INTERFACE: Duration = Duration::from_secs(3);
/// After this, no program counts as starting.
pub const STARTING: Duration = Duration::from_secs(30);

/// How long a program must sleep between a paste and Enter. Gemini CLI takes an Enter within 40 ms for a newline.
const BEFORE_ENTER: Duration = Duration::from_millis(100);
/// For this long after its first answer to a paste, more output starts that wait again.
const ANSWERING: Duration = Duration::from_millis(500);
/// How long an answer is waited for: from a program that asked for pastes, and from any other.
const SILENT: Duration = Duration::from_secs(2);
const SILENT_WITHOUT_PASTES: Duration = Duration::from_millis(100);
/// Enter goes after this, whatever the program does.
const ENTER_LATEST: Duration = Duration::from_secs(10);

/// One look at a program.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    pub at: Mono,
    pub reading: Reading,
    pub takes_pastes: bool,
    /// When it last printed, or else when it was launched.
    pub last_output: Mono,
}

/// Adds up the time between looks that both found the program asleep.
#[derive(Clone, Copy, Debug, Default)]
struct Sleep {
    total: Duration,
    seen: Option<Mono>,
}

impl Sleep {
    fn add(&mut self, at: Mono, asleep: bool) -> Duration {
        let before = std::mem::replace(&mut self.seen, asleep.then_some(at));
        self.total += before.filter(|_| asleep).map_or(Duration::ZERO, |before| at.since(before));
        self.total
    }
}

/// A wait for a program to take input.
#[derive(Clone, Copy, Debug, Default)]
pub struct Startup {
    last_busy: Mono,
    /// Whether it edited lines and took pastes at the last look, and its sleep since that changed.
    phase: (bool, bool),
    slept: Sleep,
}

impl Startup {
    pub fn is_ready(&mut self, look: &Look) -> bool {
        let Reading { edits_lines, asleep, reads, polls, .. } = look.reading;
        if std::mem::replace(&mut self.phase, (edits_lines, look.takes_pastes)) != self.phase {
            self.slept = Sleep::default();
        }
        if !asleep {
            self.last_busy = look.at;
        }
        let quiet = look.at.since(look.last_output.max(self.last_busy));
        // A program that prints while its terminal edits lines is at work, and not starting up.
        let slept = self.slept.add(look.at, asleep || edits_lines && look.at.since(look.last_output) < DRAWN);
        let drawn = if look.takes_pastes { DRAWN } else { DRAWN_WITHOUT_PASTES };
        match edits_lines {
            true => reads || polls && quiet >= DRAWN_WITHOUT_PASTES,
            false if reads && !look.takes_pastes => quiet >= BEFORE_ENTER,
            false => quiet >= drawn || asleep && slept >= drawn * ANIMATED,
        }
    }

    /// Whether a program that is not ready is unlikely to become so. `age` is how old it was when the wait began.
    pub fn is_in_vain(&self, age: Duration) -> bool {
        self.phase.0 && self.slept.total >= NO_INTERFACE.saturating_sub(age).max(DRAWN)
    }
}

/// The wait between a paste and its Enter.
#[derive(Clone, Copy, Debug)]
pub struct Submission {
    pasted: Mono,
    /// When the program was first seen to have read the paste and printed something.
    answered: Option<Mono>,
    last_output: Mono,
    slept: Sleep,
}

impl Submission {
    pub fn new(pasted: Mono) -> Self {
        Self { pasted, answered: None, last_output: pasted, slept: Sleep::default() }
    }

    pub fn may_enter(&mut self, look: &Look) -> bool {
        let Reading { edits_lines, unread, asleep, .. } = look.reading;
        if edits_lines || look.at.since(self.pasted) >= ENTER_LATEST {
            return true;
        }
        if !unread && look.last_output > self.last_output {
            self.last_output = look.last_output;
            if look.at.since(*self.answered.get_or_insert(look.at)) < ANSWERING {
                self.slept = Sleep::default();
            }
        }
        let needed = match (self.answered, look.takes_pastes) {
            (Some(_), _) => BEFORE_ENTER,
            (None, true) => SILENT,
            (None, false) => SILENT_WITHOUT_PASTES,
        };
        // An interface may not be listening yet. Any other program that sleeps on its input is not about to read it.
        let counts = asleep && !(unread && look.takes_pastes);
        self.slept.add(look.at, counts) >= needed && counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Reading = Reading { edits_lines: false, unread: false, asleep: true, reads: false, polls: false };

    fn at(millis: u64) -> Mono {
        Mono(millis * 1_000_000)
    }

    /// The first millisecond at which `rule` holds for a program that `acts` as it says: how it reads, and when it
    /// last printed.
    fn first(acts: impl Fn(u64) -> (Reading, u64), mut rule: impl FnMut(&Look) -> bool) -> Option<u64> {
        (10..20_000).step_by(10).find(|&now| {
            let (reading, printed) = acts(now);
            rule(&Look { at: at(now), reading, takes_pastes: !reading.edits_lines, last_output: at(printed) })
        })
    }

    fn enter(acts: impl Fn(u64) -> (Reading, u64)) -> Option<u64> {
        let mut submission = Submission::new(at(0));
        first(acts, |look| submission.may_enter(look))
    }

    fn ready(acts: impl Fn(u64) -> (Reading, u64)) -> Option<u64> {
        let mut startup = Startup::default();
        first(acts, |look| startup.is_ready(look))
    }

    #[test]
    fn enter_waits_until_the_paste_is_read_and_answered_and_the_program_has_slept() {
        assert_eq!(enter(|_| (IDLE, 1)), Some(110));
        let starved = |now: u64| (Reading { unread: now < 3000, asleep: now >= 5000, ..IDLE }, now.min(3500));
        assert_eq!(enter(starved), Some(5100));
        assert_eq!(enter(|now| (IDLE, if now < 700 { 0 } else { 700 })), Some(800));
    }

    #[test]
    fn enter_comes_in_the_end_whatever_the_program_does() {
        assert_eq!(enter(|_| (Reading { edits_lines: true, ..IDLE }, 0)), Some(10));
        assert_eq!(enter(|now| (IDLE, now)), Some(600), "it is animated");
        assert_eq!(enter(|_| (IDLE, 0)), Some(2010), "it is silent");
        assert_eq!(enter(|_| (Reading { asleep: false, ..IDLE }, 0)), Some(10_000));
    }

    #[test]
    fn a_program_is_ready_when_it_reads_lines_or_has_drawn_its_interface() {
        let lines = Reading { edits_lines: true, ..IDLE };
        assert_eq!(ready(|now| (Reading { reads: now >= 50, ..lines }, 0)), Some(50));
        assert_eq!(ready(|_| (lines, 0)), None);
        let starting = |now: u64| (Reading { edits_lines: now < 4000, asleep: now > 9000, ..IDLE }, now.min(5000));
        assert_eq!(ready(starting), Some(9400));
        assert_eq!(ready(|now| (IDLE, now)), Some(1610), "it is animated");
    }
}
