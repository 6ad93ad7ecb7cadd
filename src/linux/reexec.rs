//! reexec
