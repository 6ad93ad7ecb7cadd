//! Pure types and the state machine. Nothing here does I/O or reads a clock.

mod activity;
mod attributes;
mod id;
mod item;
mod machine;
mod observation;
mod policy;
#[cfg(test)]
mod properties;
mod quiet;
mod signal;
mod state;
mod time;
mod units;
mod watchdog;

pub use activity::{Activities, Activity};
pub use attributes::{Attributes, Confinement, Groups, ResourceLimits, Space, Surroundings, UNLIMITED};
pub use id::{Identity, RunId, check_name};
pub use item::{ItemKind, ItemState};
pub use machine::Life;
pub use observation::{Action, Effect, News, Observation, Order, Rest, Status, Then};
pub use policy::{Backoff, Policy};
pub use quiet::Work;
pub use signal::Signal;
pub use state::{Cause, Exit, Health, LaunchFailure, Leftovers, Restart, State};
pub use time::{Moment, Mono, Time};
pub use units::{Size, Span};

/// Gives a type with `Display` and `FromStr` the conversions that let serde write it as a string.
macro_rules! written_as_text {
    ($type:ty) => {
        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }

        impl TryFrom<String> for $type {
            type Error = <$type as std::str::FromStr>::Err;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
    };
}
pub(crate) use written_as_text;
