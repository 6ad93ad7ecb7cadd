//! Mirroring the Agent Client Protocol as items.
