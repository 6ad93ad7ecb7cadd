//! Reading the clocks.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::lifecycle::{Moment, Mono, Time};

fn nanos(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub fn mono() -> Mono {
    Mono(nanos(ClockId::Monotonic))
}

pub fn wall() -> Time {
    Time::from_micros(jiff::Timestamp::now().as_microsecond())
}

pub fn now() -> Moment {
    Moment { wall: wall(), mono: mono() }
}

/// Nanoseconds since boot, on the clock that a process's start time is measured by.
pub fn since_boot() -> u64 {
    nanos(ClockId::Boottime)
}

/// The processor time that this thread has used.
pub fn used() -> Duration {
    Duration::from_nanos(nanos(ClockId::ThreadCPUTime))
}
