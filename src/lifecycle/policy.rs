//! What a launch asked to have done about its run's end.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Leftovers, Restart, Span};

/// Fixed when a run is recorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub grace: Span,
    pub leftovers: Leftovers,
    pub timeout: Option<Span>,
    pub idle_timeout: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity_timeout: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hibernate_after: Option<Span>,
    pub heartbeat: Option<Span>,
    pub restart: Restart,
    pub backoff: Backoff,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            grace: Span(Duration::from_secs(10)),
            leftovers: Leftovers::Stop,
            timeout: None,
            idle_timeout: None,
            activity_timeout: None,
            hibernate_after: None,
            heartbeat: None,
            restart: Restart::Never,
            backoff: Backoff::default(),
        }
    }
}

/// How long a replacement waits. What is not set has its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backoff {
    pub first: Option<Span>,
    pub longest: Option<Span>,
    pub max_restarts: Option<u32>,
    pub healthy_after: Option<Span>,
    /// How many restarts in a row led to this run.
    pub streak: u32,
    /// This run's draw, in 256ths of the largest jitter. It is drawn at launch, so that the machine stays pure.
    pub jitter: u8,
}

impl Backoff {
    /// The delay after a run that lasted `lasted`, and its replacement's streak. None means that the cap is reached.
    pub fn after(&self, lasted: Duration) -> Option<(Duration, u32)> {
        let healthy = lasted >= self.healthy_after.map_or(Duration::from_secs(60), |span| span.0);
        let streak = if healthy { 0 } else { self.streak };
        if self.max_restarts.is_some_and(|most| streak >= most) {
            return None;
        }
        let first = self.first.map_or(Duration::from_secs(1), |span| span.0);
        let longest = self.longest.map_or(first * 32, |span| span.0);
        let delay = crate::backoff::doubled(first, streak, longest);
        Some((delay + delay / 4 / 256 * u32::from(self.jitter), streak.saturating_add(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_delay_doubles_up_to_32_times_the_first() {
        let delays =
            [0, 1, 2, 5, 6, 500].map(|streak| Backoff { streak, ..Backoff::default() }.after(SECOND).unwrap().0);
        assert_eq!(delays, [1, 2, 4, 32, 32, 32].map(Duration::from_secs));
    }

    #[test]
    fn jitter_adds_less_than_a_quarter() {
        let (delay, _) = Backoff { jitter: u8::MAX, ..Backoff::default() }.after(SECOND).unwrap();
        assert!(delay > SECOND * 6 / 5 && delay < SECOND * 5 / 4, "{delay:?}");
    }

    #[test]
    fn a_healthy_stretch_resets_the_delay_and_the_cap() {
        let backoff = Backoff { streak: 3, max_restarts: Some(3), ..Backoff::default() };
        assert_eq!(backoff.after(SECOND), None);
        assert_eq!(backoff.after(SECOND * 60), Some((SECOND, 1)));
    }
}
