//! Subagents, turns, commands and approvals: everything open closes with what holds it.

#[path = "../common/mod.rs"]
pub mod common;

mod activity;
mod approvals;
mod cascade;
mod isolation;
mod items;
mod random;
mod reports;
mod scale;
mod subagents;
