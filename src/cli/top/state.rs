//! Where the user is in `top`, and what each key does there.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use ratatui::text::Line;

use super::board::Board;
use super::keys::Key;
use super::lens::{self, Lens, Row, Show};
use crate::api::{Run, RunId};
use crate::cli::place;
use crate::cli::queue::Waiting;

/// What a key asks of the daemon or the terminal.
#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Attach(RunId),
    Stop(RunId),
    Answer { approval: String, allow: bool },
    Quit,
}

#[derive(Debug, Default)]
pub struct Top {
    pub board: Board,
    pub waiting: Waiting,
    pub lens: Lens,
    /// Whether keys go to the search.
    pub searching: bool,
    /// The user's home directory, if the runs are on this machine.
    pub home: Option<PathBuf>,
    /// What the lens showed of the board when that was last settled.
    pub rows: Vec<Row>,
    /// The selected row.
    pub place: usize,
    /// Its agent, which stays selected when rows move or it is restarted.
    agent: Option<String>,
    /// The rows on the screen.
    pub window: Range<usize>,
    pub pane: Option<(RunId, Vec<Line<'static>>)>,
    /// The approval that was last drawn. No other can be answered, whatever has happened since.
    pub offered: Option<String>,
    /// The run whose stop waits for a yes.
    pub stopping: Option<RunId>,
    pub message: Option<String>,
    pub unreachable: bool,
    /// Only on a fleet.
    pub outlook: Option<super::nodes::Outlook>,
}

impl Top {
    pub fn selected(&self) -> Option<&Run> {
        self.board.by_name(self.agent.as_deref()?)
    }

    /// Finds the selection again after the board has changed, and scrolls to it in a list of `height` rows.
    pub fn settle(&mut self, height: usize) {
        self.arrange();
        let count = self.rows.len();
        let first = self.window.start.min(self.place).max((self.place + 1).saturating_sub(height));
        let first = first.min(count.saturating_sub(height));
        self.window = first..count.min(first + height);
    }

    fn arrange(&mut self) {
        self.rows = self.lens.rows(&self.board);
        let selected = self.selected().map(|run| run.id);
        self.select(self.rows.iter().position(|row| Some(row.run) == selected).unwrap_or(self.place));
    }

    fn select(&mut self, place: usize) {
        self.place = place.min(self.rows.len().saturating_sub(1));
        self.agent = self.rows.get(self.place).and_then(|row| self.board.run(row.run)).map(|run| run.name.clone());
    }

    fn on_screen(&self) -> impl Iterator<Item = &Run> {
        self.rows.iter().skip(self.window.start).take(self.window.len()).filter_map(|row| self.board.run(row.run))
    }

    /// The live runs on the screen.
    pub fn to_sample(&self) -> Vec<RunId> {
        self.on_screen().filter(|run| run.state.is_live()).map(|run| run.id).collect()
    }

    /// The directories whose branch is to be read: those on the screen, and once each of the others, for the search.
    pub fn to_look_at(&self) -> BTreeSet<PathBuf> {
        let unknown =
            self.board.runs().filter_map(place::of_live).filter(|dir| !self.board.branches.contains_key(*dir));
        self.on_screen().filter_map(place::of_live).chain(unknown).map(Into::into).collect()
    }

    pub fn press(&mut self, key: Key) -> Option<Command> {
        if matches!(key, Key::Pasted(_)) && !self.searching {
            return None;
        }
        self.message = None;
        if let Some(run) = self.stopping.take() {
            return (key == Key::Typed('y')).then_some(Command::Stop(run));
        }
        let (offered, page) = (self.offered.take(), self.window.len());
        match key {
            Key::Typed(typed) | Key::Pasted(typed) if self.searching => self.refocus(|lens| lens.search.push(typed)),
            Key::Backspace if self.searching => self.refocus(|lens| _ = lens.search.pop()),
            Key::Enter if self.searching => self.searching = false,
            Key::Typed('/') => self.searching = true,
            Key::Escape => {
                (self.searching, self.lens.search, self.lens.show) = (false, String::new(), Show::All);
                self.arrange();
            }
            Key::Typed('f') => self.refocus(|lens| lens.show = lens::next(lens.show)),
            Key::Typed('o') => self.refocus(|lens| lens.sort = lens::next(lens.sort)),
            Key::Typed('r') => self.refocus(|lens| lens.reversed ^= true),
            Key::Up | Key::Typed('k') => self.select(self.place.saturating_sub(1)),
            Key::Down | Key::Typed('j') => self.select(self.place + 1),
            Key::PageUp => self.select(self.place.saturating_sub(page)),
            Key::PageDown => self.select(self.place + page),
            Key::Home | Key::Typed('g') => self.select(0),
            Key::End | Key::Typed('G') => self.select(usize::MAX),
            Key::Tab => self.select_next_approval(),
            Key::Enter | Key::Typed('a') => return self.attach(),
            Key::Typed('s') => self.stopping = self.selected().map(|run| run.id),
            Key::Typed(answer @ ('y' | 'n')) => {
                return Some(Command::Answer { approval: offered?, allow: answer == 'y' });
            }
            Key::Interrupt | Key::Typed('q') => return Some(Command::Quit),
            Key::Typed(_) | Key::Pasted(_) | Key::Backspace | Key::Other => {}
        }
        None
    }

    /// Changes the lens, and goes to the first of what it then shows.
    fn refocus(&mut self, change: impl FnOnce(&mut Lens)) {
        change(&mut self.lens);
        (self.place, self.agent) = (0, None);
        self.arrange();
    }

    fn select_next_approval(&mut self) {
        self.arrange();
        let asks = |run: RunId| self.board.approvals(run).next().is_some();
        let mut ahead = (1..=self.rows.len()).map(|step| (self.place + step) % self.rows.len());
        match ahead.find(|&place| asks(self.rows[place].run)) {
            Some(place) => self.select(place),
            None if self.board.runs().any(|run| asks(run.id)) => {
                self.message = Some("The runs that wait are hidden by the search or a filter.".into());
            }
            None => self.message = Some("No approval is waiting.".into()),
        }
    }

    fn attach(&mut self) -> Option<Command> {
        let run = self.selected()?;
        self.message = Some(match (run.state.is_live() || run.hibernated, run.tty) {
            (true, true) => return Some(Command::Attach(run.id)),
            (true, false) => format!("{} has no terminal; `vigil run -t` gives a run one.", run.name),
            (false, _) => format!("{} has ended.", run.name),
        });
        None
    }
}
