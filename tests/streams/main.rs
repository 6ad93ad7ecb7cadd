//! Runs' output, input and terminals, and `top`.

#[path = "../common/mod.rs"]
pub mod common;

mod floods;
mod history;
mod input;
mod logs;
mod lossless;
mod send;
mod terminal;
mod top;

use common::Vigil;

/// What `seq first last` prints.
fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

/// Each way in which vigil's processes are replaced while a run goes on.
const UPHEAVALS: [fn(&Vigil); 3] = [
    Vigil::crash_and_recover,
    |vigil| {
        vigil.kill_keeper();
        vigil.keeper();
    },
    |vigil| drop(vigil.ok(&["daemon", "upgrade"])),
];
