//! Standing in for a command: the caller's terminal, streams, signals and job control.
//!
//! - [`run`] is a foreground `vigil run`. The keeper is the command's parent, and this process relays its streams.
//! - [`kept`] is `vigil wrap --keep`, whose command outlives it. Without `--keep`, `wrap` is a [`run`].
//! - [`in_place`] is `vigil exec`. This process is the parent, and the command inherits its streams.
//! - [`attach`] joins this terminal to one that the keeper holds.

pub mod attach;
mod console;
mod host;
pub mod in_place;
mod job;
pub mod kept;
mod keyboard;
mod main_process;
mod redraw;
mod relay;
pub mod run;
mod shared_terminal;
mod signals;
pub mod status;
mod wiring;

pub use job::CommandExit;
