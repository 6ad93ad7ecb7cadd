//! Reading the clocks.

use rustix::time::{ClockId, clock_gettime};

use crate::lifecycle::{Moment, Mono, Time};

pub fn mono() -> Mono {
    let now = clock_gettime(ClockId::Monotonic);
    Mono(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

pub fn wall() -> Time {
    Time::from_micros(jiff::Timestamp::now().as_microsecond())
}

pub fn now() -> Moment {
    Moment { wall: wall(), mono: mono() }
}
