//! What the sweep says: each failed point as it is found, and a table at the end. All of it goes to stderr.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic;
use std::sync::Mutex;
use std::time::Instant;

use super::Point;
use super::trial::{Failed, Passed};
use crate::world::Role;

/// How many points pass between two lines of progress.
const PROGRESS: usize = 500;
/// How many of vigil's last warnings and errors are shown with a failure.
const LOG_LINES: usize = 6;
const LINE_MAX: usize = 900;

thread_local! {
    /// What this thread's last panic said.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, Default)]
struct Row {
    points: u32,
    covered: u32,
    unreached: u32,
    failed: u32,
    died: u32,
    both_died: u32,
}

#[derive(Default)]
struct Tally {
    rows: BTreeMap<(&'static str, Role), Row>,
    failed: Vec<String>,
    chosen: usize,
    tried: usize,
}

pub struct Report {
    tally: Mutex<Tally>,
    began: Instant,
}

impl Tally {
    fn row(&mut self, point: &Point) -> &mut Row {
        self.rows.entry((point.scenario.name, point.aim.site.role)).or_default()
    }
}

impl Report {
    pub fn new() -> Self {
        Self { tally: Mutex::default(), began: Instant::now() }
    }

    pub fn exists(&self, point: &Point) {
        self.tally.lock().unwrap().row(point).points += 1;
    }

    /// From now on a panic is kept for [`Self::add`], which prints it with its point.
    pub fn begin(&self, chosen: usize) {
        eprintln!("sweeping {chosen} points");
        self.tally.lock().unwrap().chosen = chosen;
        panic::set_hook(Box::new(|panic| PANIC.set(Some(panic.to_string().replace('\n', " ")))));
    }

    pub fn add(&self, point: &Point, outcome: Result<Passed, Failed>) {
        let mut tally = self.tally.lock().unwrap();
        let row = tally.row(point);
        match outcome {
            Ok(passed) if passed.seen.failed_calls == 0 => row.unreached += 1,
            Ok(passed) => {
                row.covered += 1;
                row.died += u32::from(passed.died);
                row.both_died += u32::from(passed.both_died);
            }
            Err(Failed { log }) => {
                row.covered += 1;
                row.failed += 1;
                eprintln!("FAILED {point}");
                let logged: Vec<_> = log.lines().filter(|line| !line.contains(" INFO ")).collect();
                let last = &logged[logged.len().saturating_sub(LOG_LINES)..];
                for line in PANIC.take().as_deref().iter().chain(last) {
                    eprintln!("    {line:.LINE_MAX$}");
                }
                tally.failed.push(point.to_string());
            }
        }
        tally.tried += 1;
        if tally.tried.is_multiple_of(PROGRESS) {
            let (seconds, failed) = (self.began.elapsed().as_secs(), tally.failed.len());
            eprintln!("{} of {} points in {seconds} s, {failed} failed", tally.tried, tally.chosen);
        }
    }

    /// Prints the table, and fails the test if any point failed.
    pub fn conclude(self) {
        drop(panic::take_hook());
        let Tally { rows, mut failed, chosen, .. } = self.tally.into_inner().unwrap();
        let columns = |row: &Row| [row.points, row.covered, row.unreached, row.failed, row.died, row.both_died];
        let line = |name: &str, cells: [String; 6]| {
            eprintln!("{name:<24}{}", cells.map(|cell| format!("{cell:>13}")).concat());
        };
        line("", ["points", "covered", "not reached", "failed", "one died", "both died"].map(String::from));
        for ((scenario, role), row) in &rows {
            line(&format!("{scenario} {role}"), columns(row).map(|count| count.to_string()));
        }
        let total: [u32; 6] = std::array::from_fn(|index| rows.values().map(|row| columns(row)[index]).sum());
        line(&format!("all, in {} s", self.began.elapsed().as_secs()), total.map(|count| count.to_string()));
        failed.sort();
        assert!(failed.is_empty(), "these points failed; give one to VIGIL_SWEEP to repeat it:\n{}", failed.join("\n"));
        let [_, covered, ..] = total;
        assert!(covered as usize * 2 >= chosen, "most of the chosen calls were never made");
    }
}
