//! The Agent Client Protocol, as `vigil run --acp` and `vigil wrap` mirror it.

mod messages;

pub use self::messages::{Conversation, Side};

/// The label of a run whose protocol is mirrored. Its hooks see the label, and record nothing a second time.
pub const LABEL: &str = "vigil.acp";
