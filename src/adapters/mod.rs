//! Turning what coding agents say about their own work into items.
//!
//! [`hook`], [`acp`] and [`codex`] each read one dialect into steps, and [`mirror`] records those steps. [`tap`] feeds
//! them from a relay. [`takeover`] keeps a conversation whole when its host is replaced. [`agents`] has the habits
//! of each agent, and [`settings`] puts the hooks into its files.

pub mod acp;
pub mod agents;
mod codex;
pub mod hook;
pub mod mirror;
pub mod settings;
pub mod takeover;
pub mod tap;
