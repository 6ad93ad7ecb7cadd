//! Tasks: launches that wait for a slot, for other agents and for room.

mod order;
#[cfg(test)]
mod properties;
mod record;
mod schedule;

pub use order::in_order;
pub use record::{Membership, Outcome, Settings, Standing, TaskRecord, Wait};
pub use schedule::{Schedule, Update};
