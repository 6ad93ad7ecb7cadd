//! Where the user is in `top`, and what each key does there.

use std::ops::Range;

use ratatui::text::Line;

use super::board::Board;
use super::keys::Key;
use crate::api::{Run, RunId};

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
}

impl Top {
    pub fn selected(&self) -> Option<&Run> {
        self.board.by_name(self.agent.as_deref()?)
    }

    /// Finds the selection again after the board has changed, and scrolls to it in a list of `height` rows.
    pub fn settle(&mut self, height: usize) {
        self.board.arrange();
        let selected = self.selected().map(|run| run.id);
        self.select(self.board.rows().iter().position(|row| Some(row.run) == selected).unwrap_or(self.place));
        let count = self.board.rows().len();
        let first = self.window.start.min(self.place).max((self.place + 1).saturating_sub(height));
        let first = first.min(count.saturating_sub(height));
        self.window = first..count.min(first + height);
    }

    fn select(&mut self, place: usize) {
        let rows = self.board.rows();
        self.place = place.min(rows.len().saturating_sub(1));
        self.agent = rows.get(self.place).and_then(|row| self.board.run(row.run)).map(|run| run.name.clone());
    }

    /// The live runs on the screen.
    pub fn to_sample(&self) -> Vec<RunId> {
        let shown = self.board.rows()[self.window.clone()].iter().filter_map(|row| self.board.run(row.run));
        shown.filter(|run| run.state.is_live()).map(|run| run.id).collect()
    }

    pub fn press(&mut self, key: Key) -> Option<Command> {
        self.message = None;
        if let Some(run) = self.stopping.take() {
            return (key == Key::Yes).then_some(Command::Stop(run));
        }
        let (offered, page) = (self.offered.take(), self.window.len());
        match key {
            Key::Up => self.select(self.place.saturating_sub(1)),
            Key::Down => self.select(self.place + 1),
            Key::PageUp => self.select(self.place.saturating_sub(page)),
            Key::PageDown => self.select(self.place + page),
            Key::First => self.select(0),
            Key::Last => self.select(usize::MAX),
            Key::NextApproval => self.select_next_approval(),
            Key::Attach => return self.attach(),
            Key::Stop => self.stopping = self.selected().map(|run| run.id),
            Key::Yes | Key::No => return Some(Command::Answer { approval: offered?, allow: key == Key::Yes }),
            Key::Quit => return Some(Command::Quit),
            Key::Other => {}
        }
        None
    }

    fn select_next_approval(&mut self) {
        let rows = self.board.rows();
        let mut ahead = (1..=rows.len()).map(|step| (self.place + step) % rows.len());
        match ahead.find(|&place| self.board.approvals(rows[place].run).next().is_some()) {
            Some(place) => self.select(place),
            None => self.message = Some("No approval is waiting.".into()),
        }
    }

    fn attach(&mut self) -> Option<Command> {
        let run = self.selected()?;
        self.message = Some(match (run.state.is_live(), run.tty) {
            (true, true) => return Some(Command::Attach(run.id)),
            (true, false) => format!("{} has no terminal; `vigil run -t` gives a run one.", run.name),
            (false, _) => format!("{} has ended.", run.name),
        });
        None
    }
}
