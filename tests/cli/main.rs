//! The command line as people and scripts meet it, and the library's client.

#[path = "../common/mod.rs"]
pub mod common;

mod answers;
mod capacity;
mod connections;
mod items;
mod library;
mod tables;
mod usage;
