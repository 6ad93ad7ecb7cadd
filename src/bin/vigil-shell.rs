//! Runs one shell string as a subagent.

fn main() {}
