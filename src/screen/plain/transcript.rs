//! A terminal's output as the lines that it drew.
//!
//! A line is given when it leaves the screen, in its last form. A follower cannot wait for that, so
//! [`Transcript::settle`] gives lines that are still on the screen, and they come again only if they change.

use std::collections::{HashMap, VecDeque};

use alacritty_terminal::grid::{Dimensions, Grid};
use alacritty_terminal::term::cell::Cell;

use crate::api::{Time, TtySize};
use crate::screen::emulator::{Emulator, Fed};
use crate::screen::history::History;
use crate::screen::paint::{self, Form, Row};
use crate::screen::steps;

/// A line that is longer is given in parts.
const LINE_MAX: usize = 64 << 10;

/// Text, and when its first character was read. It ends with a newline unless more of its line may follow.
pub type Lines = VecDeque<(Time, String)>;

/// How often each line occurs.
#[derive(Debug, Default)]
struct Counts(HashMap<String, usize>);

impl Counts {
    fn add(&mut self, line: &str) {
        *self.0.entry(line.into()).or_default() += 1;
    }

    /// Says whether there was one to take.
    fn take(&mut self, line: &str) -> bool {
        self.0.get_mut(line).filter(|count| **count > 0).map(|count| *count -= 1).is_some()
    }
}

pub struct Transcript {
    emulator: Emulator,
    /// When the cursor first reached each row of the screen, and when the last output was read.
    times: VecDeque<Time>,
    latest: Time,
    /// The rows that have left the screen, of a line that goes on there.
    begun: Option<(Time, String)>,
    /// The lines that have been given and are still there, on the main screen and on the alternate one.
    given: [Counts; 2],
    /// The screen's lines at the last [`Self::settle`].
    seen: Counts,
    /// The beginning of a line that was given with no end, such as a prompt.
    open: String,
    /// How many lines have left the screen.
    pub retired: u64,
    pub lines: Lines,
}

impl Transcript {
    pub fn new(size: TtySize) -> Self {
        Self {
            emulator: Emulator::with(size, History::unbounded()),
            times: VecDeque::new(),
            latest: Time::from_micros(0),
            begun: None,
            given: Default::default(),
            seen: Counts::default(),
            open: String::new(),
            retired: 0,
            lines: Lines::new(),
        }
    }

    /// Takes the beginning of `bytes`, which were read at `time`, and says how much that was.
    pub fn step(&mut self, bytes: &[u8], time: Time) -> usize {
        let was_alternate = self.emulator.cells.alternate;
        let taken = self.emulator.step(bytes, &mut Fed::default());
        self.latest = time;
        let cells = &self.emulator.cells;
        // The screen that is left is given whole: the alternate one is gone, and the main one came before it.
        if let Some(left) = cells.hidden.as_ref().filter(|_| cells.alternate != was_alternate) {
            let lines = self.lines_of(left);
            self.give_screen(lines, was_alternate, |_| true);
            self.given[1] = Counts::default();
            self.times.clear();
        }
        self.collect();
        taken
    }

    pub fn skip(&mut self) {
        self.emulator.skip();
    }

    pub fn resize(&mut self, size: TtySize) {
        steps::finish(self.emulator.resize(size));
        self.collect();
    }

    /// Gives the lines that have left the screen.
    fn collect(&mut self) {
        let cells = &mut self.emulator.cells;
        let ((row, column), alternate) = (cells.position(), cells.alternate);
        let history = std::mem::replace(&mut cells.history, History::unbounded());
        for row in history.rows() {
            let time = self.times.pop_front().unwrap_or(self.latest);
            let (time, mut line) = self.begun.take().unwrap_or((time, String::new()));
            paint::convert(&mut line, row.drawn, Form::Plain);
            self.retired += u64::from(!row.wraps);
            match row.wraps {
                true if line.len() < LINE_MAX => self.begun = Some((time, line)),
                true => self.lines.push_back((time, line)),
                false if self.given[usize::from(alternate)].take(line.trim_end_matches(' ')) => {}
                false => self.give(time, line.trim_end_matches(' '), true),
            }
        }
        self.times.resize(row + usize::from(column > 0), self.latest);
    }

    fn give(&mut self, time: Time, line: &str, is_whole: bool) {
        let open = std::mem::replace(&mut self.open, if is_whole { String::new() } else { line.into() });
        let rest = line.strip_prefix(&open).unwrap_or_else(|| {
            self.lines.push_back((time, "\n".into()));
            line
        });
        if is_whole || !rest.is_empty() {
            self.lines.push_back((time, rest.to_owned() + if is_whole { "\n" } else { "" }));
        }
    }

    /// A screen's lines down to the last that has text, and whether the cursor is in that one.
    fn lines_of(&self, grid: &Grid<Cell>) -> (Vec<(Time, String)>, bool) {
        let is_main = std::ptr::eq(grid, self.emulator.cells.main());
        let (mut lines, mut begun, mut cursor) = (Vec::new(), self.begun.clone().filter(|_| is_main), 0);
        for index in 0..grid.screen_lines() {
            let row = Row::of(grid, index);
            let (time, mut line) =
                begun.take().unwrap_or((*self.times.get(index).unwrap_or(&self.latest), String::new()));
            row.paint(&mut line, Form::Plain);
            if grid.cursor.point.line == index {
                cursor = lines.len();
            }
            match row.wraps {
                true => begun = Some((time, line)),
                false => lines.push((time, line.trim_end_matches(' ').to_owned())),
            }
        }
        lines.truncate(lines.iter().rposition(|(_, line)| !line.is_empty()).map_or(0, |last| last + 1));
        let is_open = is_main && cursor + 1 == lines.len();
        (lines, is_open)
    }

    /// Gives a screen's new lines, up to the first that is not `steady`. Says whether that was all of them.
    fn give_screen(
        &mut self,
        (lines, is_open): (Vec<(Time, String)>, bool),
        alternate: bool,
        mut steady: impl FnMut(&str) -> bool,
    ) -> bool {
        let (mut before, mut all) = (std::mem::take(&mut self.given[usize::from(alternate)]), true);
        for (index, (time, line)) in lines.iter().enumerate() {
            let (is_steady, is_whole) = (steady(line), !is_open || index + 1 < lines.len());
            let was_given = is_whole && before.take(line);
            if !was_given && is_steady && (all || alternate) {
                self.give(*time, line, is_whole);
            } else if !was_given {
                all = false;
                continue;
            }
            if is_whole {
                self.given[usize::from(alternate)].add(line);
            }
        }
        all
    }

    /// Gives the screen's lines that have not changed since the last call. Says whether none is held back.
    pub fn settle(&mut self) -> bool {
        let (lines, mut seen) = (self.lines_of(self.emulator.grid()), std::mem::take(&mut self.seen));
        lines.0.iter().for_each(|(_, line)| self.seen.add(line));
        self.give_screen(lines, self.emulator.cells.alternate, |line| seen.take(line))
    }

    /// Gives all that is on the screen. `is_last` ends the cursor's line too.
    pub fn flush(&mut self, is_last: bool) {
        let (lines, is_open) = self.lines_of(self.emulator.grid());
        self.give_screen((lines, is_open && !is_last), self.emulator.cells.alternate, |_| true);
        if is_last && !std::mem::take(&mut self.open).is_empty() {
            self.lines.push_back((self.latest, "\n".into()));
        }
    }
}
