//! The emulator, its checkpoints and its viewers.
