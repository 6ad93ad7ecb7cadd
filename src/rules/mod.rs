//! Every decision that spans more than one run's life. Nothing here does I/O or reads a clock.

pub mod access;
pub mod activity;
pub mod admission;
pub mod cursor;
pub mod environment;
pub mod hibernation;
pub mod inheritance;
pub mod items;
pub mod labels;
pub mod manifest;
pub mod notify;
pub mod owners;
pub mod prefix;
mod record;
pub mod replay;
pub mod restart;
pub mod tasks;
#[cfg(test)]
mod tests;
pub mod tree;
pub mod turn;
pub mod validate;

pub use record::{Declared, Origin, Record};
