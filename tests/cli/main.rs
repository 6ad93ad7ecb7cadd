//! The command line as people and scripts meet it, and the library's client.

#[path = "../common/mod.rs"]
pub mod common;

mod afterwards;
mod answers;
mod capacity;
mod connections;
mod container;
mod fleet;
mod items;
mod labels;
mod library;
mod notify;
mod tables;
mod usage;
