//! A deadline that activity pushes back, on a clock that can be halted.

use serde::{Deserialize, Serialize};

use super::{Mono, Span};

/// Runs out after `limit` of unhalted time without being fed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watchdog {
    limit: Span,
    fed: Mono,
    /// Past halts are kept apart, not summed, because output is learnt of late and may lie between them.
    halts: Vec<(Mono, Mono)>,
    halted: Option<Mono>,
}

impl Watchdog {
    pub fn new(limit: Span, now: Mono) -> Self {
        Self { limit, fed: now, halts: Vec::new(), halted: None }
    }

    pub fn feed(&mut self, at: Mono) {
        self.fed = self.fed.max(at);
        self.halts.retain(|(_, end)| *end > self.fed);
    }

    pub fn set_halted(&mut self, halted: bool, now: Mono) {
        if halted {
            self.halted.get_or_insert(now);
        } else if let Some(start) = self.halted.take() {
            self.halts.push((start, now));
        }
    }

    pub fn deadline(&self) -> Option<Mono> {
        let halted = self.halts.iter().map(|(start, end)| end.since(self.fed.max(*start))).sum();
        self.halted.is_none().then(|| self.fed + self.limit.0 + halted)
    }

    pub fn has_run_out(&self, now: Mono) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_halts_after_the_last_feed_push_the_deadline_back() {
        let mut dog = Watchdog::new(Span(Duration::from_nanos(100)), Mono(0));
        for (start, end) in [(10, 30), (50, 90)] {
            dog.set_halted(true, Mono(start));
            assert_eq!(dog.deadline(), None);
            dog.set_halted(false, Mono(end));
        }
        assert_eq!(dog.deadline(), Some(Mono(160)));
        dog.feed(Mono(40));
        assert_eq!(dog.deadline(), Some(Mono(180)));
        dog.feed(Mono(60));
        assert_eq!(dog.deadline(), Some(Mono(190)));
    }
}
