//! Drawing `top`'s list of runs, with as many columns as fit.

use ratatui::layout::Constraint::{Fill, Length};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, Table};
use unicode_width::UnicodeWidthStr;

use super::board::Board;
use super::state::Top;
use crate::api::{Activity, Health, Item, ItemKind, Run, State, Time};
use crate::cli::{describe, place, text};

/// The room that the last column keeps, before any column that could be spared.
const NOW_MIN: usize = 16;
/// The columns that go when there is no room, in this order.
const SPARE: [&str; 4] = ["DIRECTORY", "ITEMS", "ASK", "BRANCH"];

struct Column {
    heading: Line<'static>,
    width: usize,
    cells: Vec<Line<'static>>,
}

impl Column {
    /// As wide as its widest cell. `least` keeps it still while a duration in it grows.
    fn of_words(heading: &'static str, least: usize, cells: impl Iterator<Item = Line<'static>>) -> Self {
        let cells: Vec<_> = cells.collect();
        Self {
            heading: heading.into(),
            width: cells.iter().map(Line::width).fold(least.max(heading.len()), usize::max),
            cells,
        }
    }

    fn of_figures(heading: &'static str, width: usize, cells: impl Iterator<Item = Option<Span<'static>>>) -> Self {
        let cells = cells.map(|figure| figure.unwrap_or("-".dim()).into_right_aligned_line()).collect();
        Self { heading: Line::from(heading).right_aligned(), width, cells }
    }

    /// None if no row has anything for it.
    fn of_places(heading: &'static str, most: usize, places: Vec<Option<String>>) -> Option<Self> {
        let cell = |place: &Option<String>| text::without_middle(place.as_deref().unwrap_or_default(), most).into();
        places.iter().any(Option::is_some).then(|| Self::of_words(heading, 0, places.iter().map(cell)))
    }
}

pub fn table(top: &Top, width: u16, now: Time) -> Table<'static> {
    let (board, width) = (&top.board, usize::from(width));
    let shown = top.rows[top.window.clone()].iter().filter_map(|row| Some((&row.branch, board.run(row.run)?)));
    let shown: Vec<_> = shown.collect();
    let runs = || shown.iter().map(|(_, run)| *run);
    let names = shown.iter().map(|&(branch, run)| {
        let name = text::without_middle(&run.name, (width / 4).saturating_sub(branch.width()));
        Line::from(vec![branch.clone().dim(), name.into()])
    });
    let state_width = if runs().any(|run| run.activity.is_some()) { "working 59m59s".len() } else { "stopping".len() };
    let count = |count: usize| (count > 0).then(|| Span::from(count.to_string()));
    let percent = |run| Some(format!("{:.0}%", board.load(run)?.cpu_percent?).into());
    let memory = |run| Some(text::short_bytes(board.load(run)?.usage.memory_bytes?).into());
    let mut columns = vec![
        Column::of_words("NAME", 0, names),
        Column::of_words("STATE", state_width, runs().map(|run| state(run, now).into())),
        Column::of_figures(
            "AGE",
            6,
            runs().map(|run| Some(describe::lifetime(run.started_at, run.ended_at, now).into())),
        ),
        Column::of_figures("CPU", 5, runs().map(percent)),
        Column::of_figures("MEM", 5, runs().map(memory)),
        Column::of_figures("ITEMS", 5, runs().map(|run| count(board.items(run.id).len()))),
        Column::of_figures("ASK", 3, runs().map(|run| Some(count(board.approvals(run.id).count())?.yellow().bold()))),
    ];
    columns.splice(
        1..1,
        Column::of_places("NODE", width / 8, runs().map(|run| run.node.as_deref().map(text::escape)).collect()),
    );
    let directory = |run: &Run| Some(place::directory(run.cwd.as_ref()?.as_ref(), top.home.as_deref()));
    columns.extend(Column::of_places(
        "BRANCH",
        width / 6,
        runs().map(|run| board.branch(run).map(str::to_owned)).collect(),
    ));
    columns.extend(Column::of_places("DIRECTORY", width / 5, runs().map(directory).collect()));
    for spare in SPARE {
        if columns.iter().map(|column| column.width + 1).sum::<usize>() + 1 + NOW_MIN > width {
            columns.retain(|column| column.heading.to_string() != spare);
        }
    }
    let rows = runs().zip(top.window.clone()).enumerate().map(|(index, (run, place))| {
        let last = Line::from(vec![" ".into(), most_telling(board, run, now)]);
        let row = Row::new(columns.iter().map(|column| column.cells[index].clone()).chain([last]));
        if place == top.place { row.reversed() } else { row }
    });
    let headings = columns.iter().map(|column| column.heading.clone()).chain([" NOW".into()]);
    let widths = columns.iter().map(|column| Length(column.width as u16)).chain([Fill(1)]);
    Table::new(rows, widths).header(Row::new(headings).bold())
}

/// An agent that reports its activity is plainly running, so that is shown instead.
fn state(run: &Run, now: Time) -> Span<'static> {
    let activity = describe::activity(run, now).filter(|_| run.state == State::Running || run.hibernated);
    let colour = match run.state {
        State::Running if run.activity == Some(Activity::Waiting) => Color::Yellow,
        State::Running if run.activity == Some(Activity::Idle) => Color::Cyan,
        State::Running => Color::Green,
        State::Starting | State::Paused | State::Lingering | State::Stopping => Color::Yellow,
        State::Crashed | State::Error | State::Lost => Color::Red,
        State::Exited | State::Stopped => Color::Reset,
    };
    activity.unwrap_or_else(|| run.state.to_string()).fg(colour)
}

fn most_telling(board: &Board, run: &Run, now: Time) -> Span<'static> {
    if !run.state.is_live() || run.suspended == Some(true) {
        let restart =
            describe::restart(run, now).map(|(word, why)| format!("restart {}", describe::because(&word, why)));
        let parts =
            [Some(describe::result(run)).filter(|result| !result.is_empty()), restart, describe::left_behind(run)];
        return text::escape(&parts.into_iter().flatten().collect::<Vec<_>>().join(", ")).into();
    }
    match (board.approvals(run.id).next(), board.items(run.id).last()) {
        _ if run.health == Some(Health::Unhealthy) => "unhealthy".red(),
        (Some(approval), _) => label(approval).yellow(),
        (None, Some(item)) => label(item).into(),
        (None, None) => text::command(&run.command).dim(),
    }
}

pub fn label(item: &Item) -> String {
    let title = item.title.as_deref().or(item.key.as_deref()).map(text::escape);
    match title {
        Some(title) if item.kind == ItemKind::Approval => title,
        Some(title) => format!("{}: {title}", item.kind),
        None => item.kind.to_string(),
    }
}
