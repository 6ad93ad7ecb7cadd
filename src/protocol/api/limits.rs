//! The largest input that the API takes. Anything past these is refused with `too_large`.

/// Bytes in a JSON request body.
pub const REQUEST_BYTES: usize = 16 << 20;
/// Bytes in a command's arguments and environment together.
pub const COMMAND_BYTES: usize = 4 << 20;
/// Labels on one run.
pub const LABELS: usize = 64;
/// Bytes in a label's key, an item's key or session, or an idempotency key.
pub const KEY_BYTES: usize = 256;
/// Bytes in a label's value, an item's title or a stop's reason.
pub const TITLE_BYTES: usize = 4096;
/// Bytes of JSON in an item's `data` or `result`.
pub const DATA_BYTES: usize = 1 << 20;
/// Open items in one run.
pub const OPEN_ITEMS: usize = 20_000;
/// Bytes of `data` in one run's open items together.
pub const OPEN_DATA_BYTES: usize = 32 << 20;
/// Processes in a run's `left_behind`. More are not refused, but left out.
pub const LEFT_BEHIND: usize = 32;
/// Bytes of each one's arguments that are kept.
pub const LEFT_BEHIND_COMMAND_BYTES: usize = 512;
/// Levels of subagents below a top-level run, and of items below a top-level item.
pub const DEPTH: usize = 32;
/// Bytes in all the request bodies that the daemon holds at one time. Past it the refusal is `at_capacity`.
pub const BODIES_BYTES: usize = 64 << 20;
/// Connections to the daemon at one time.
pub const CONNECTIONS: usize = 4096;
/// Tasks that may wait in one queue, until it is given another limit.
pub const QUEUED: u32 = 200_000;
/// The highest such limit.
pub const QUEUED_AT_MOST: u32 = 1_000_000;
/// Dependencies of one task.
pub const DEPENDENCIES: usize = 2000;
