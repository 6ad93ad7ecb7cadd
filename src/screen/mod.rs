//! Terminals in memory.
//!
//! | File | Job |
//! |---|---|
//! | [`scan`] | Cuts output into text and whole sequences |
//! | [`emulator`] | Gives each of those to [`query`], or to [`cells`], [`modes`] and [`forward`] |
//! | [`paint`], [`history`], [`redraw`], [`reflow`] | Turn cells back into text: for scrollback, viewers and resizes |
//! | [`live`], [`steps`], [`stored`] | A live run's screen, drawn a little at a time, and its checkpoints |
//! | [`plain`] | A log as text, for `logs` |
//! | [`attach`] | An attached client's connection |

pub mod attach;
mod cells;
mod emulator;
mod forward;
mod history;
mod live;
mod modes;
mod paint;
pub mod plain;
mod query;
mod redraw;
mod reflow;
mod scan;
pub mod steps;
mod stored;
#[cfg(test)]
mod tests;

pub use emulator::Emulator;
pub use history::SCROLLBACK;
pub use live::{Done, Screen, View};
pub use modes::Restorer;
pub use stored::{Place, last_screen, sizes};
