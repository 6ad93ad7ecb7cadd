//! Turning what coding agents say about their own work into items.
//!
//! [`hook`], [`acp`] and [`codex`] each read one dialect into steps, and [`mirror`] records those steps. [`tap`] feeds
//! them from a relay. [`takeover`] keeps a conversation whole when its host is replaced.

pub mod acp;
mod codex;
pub mod hook;
mod mirror;
pub mod takeover;
pub mod tap;
