//! Holds back a full-screen program's redraw after Ctrl-Z.
//!
//! On Ctrl-Z such a program leaves its screen, sends itself SIGTSTP, and takes the screen again when it
//! is continued. The kernel drops that signal for a run's main process, so it does all three at once.
//! Cutting its output between the leaving and the return gives the shell a clean terminal until `fg`.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

/// The alternate screen and bracketed paste, switched off.
const LEAVING: [&[u8]; 2] = [b"\x1b[?1049l", b"\x1b[?2004l"];
/// The alternate screen, bracketed paste, cursor keys, focus and mouse reports, and xterm's key encoding, switched on.
const RETURNING: [&[u8]; 8] = [
    b"\x1b[?1049h",
    b"\x1b[?2004h",
    b"\x1b[?1h",
    b"\x1b[?1004h",
    b"\x1b[?1000h",
    b"\x1b[?1002h",
    b"\x1b[?1003h",
    b"\x1b[>4;2m",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Passing,
    /// Ctrl-Z was typed.
    Watching,
    /// The program has left its screen.
    Left,
    /// It has begun to redraw, and that output is held back.
    Holding,
}

/// Shared by the task that reads keys and the thread that shows output.
#[derive(Clone, Debug, Default)]
pub struct RedrawHold(Arc<(Mutex<Stage>, Condvar)>);

impl RedrawHold {
    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call this before the program gets Ctrl-Z, and [`Self::release`] some time after.
    pub fn watch(&self) {
        let mut stage = self.stage();
        if *stage == Stage::Passing {
            *stage = Stage::Watching;
        }
    }

    pub fn is_holding(&self) -> bool {
        *self.stage() == Stage::Holding
    }

    pub fn release(&self) {
        *self.stage() = Stage::Passing;
        self.0.1.notify_all();
    }

    /// How much of `output` may be shown now. The rest may be after [`Self::wait`].
    pub fn shown_of(&self, output: &[u8]) -> usize {
        let mut stage = self.stage();
        if *stage == Stage::Passing {
            return output.len();
        }
        for at in 0..output.len() {
            let is_one_of = |sequences: &[&[u8]]| sequences.iter().any(|sequence| output[at..].starts_with(sequence));
            if *stage == Stage::Watching && is_one_of(&LEAVING) {
                *stage = Stage::Left;
            } else if *stage == Stage::Left && is_one_of(&RETURNING) {
                *stage = Stage::Holding;
                return at;
            }
        }
        output.len()
    }

    pub fn wait(&self) {
        drop(self.0.1.wait_while(self.stage(), |stage| *stage == Stage::Holding));
    }
}
