//! Turning what coding agents say about their own work into items.
//!
//! [`hook`] and [`acp`] each read one dialect into steps, and [`mirror`] records those steps.

pub mod acp;
pub mod hook;
mod mirror;
