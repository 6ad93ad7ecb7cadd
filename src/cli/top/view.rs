//! Drawing `top`.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, Wrap};
use unicode_width::UnicodeWidthStr;

use super::board::{self, Board};
use super::pane;
use super::state::Top;
use crate::api::{Health, Item, ItemKind, Run, State, Time, TtySize};
use crate::cli::{describe, text};

const KEYS: [(&str, &str); 6] =
    [("↑↓", "select"), ("a", "attach"), ("s", "stop"), ("y/n", "allow/deny"), ("tab", "next approval"), ("q", "quit")];
/// The most rows that an approval's question takes from the pane.
const QUESTION_ROWS: u16 = 4;

/// Draws everything, and says how much room the pane has.
pub fn draw(frame: &mut Frame<'_>, top: &mut Top, now: Time) -> TtySize {
    let list_rows = frame.area().height.saturating_sub(2) * 11 / 20;
    let [summary, list, below, footer] =
        Layout::vertical([Length(1), Length(list_rows), Fill(1), Length(1)]).areas(frame.area());
    top.settle(list.height.saturating_sub(1).into());
    frame.render_widget(summarise(top), summary);
    frame.render_widget(position(top), summary);
    if top.board.rows().is_empty() {
        frame.render_widget("No agents yet. `vigil run -d -- COMMAND` starts one.".dim(), list);
    } else {
        frame.render_widget(table(top, list.width, now), list);
    }
    frame.render_widget(prompt(top), footer);

    let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title(top));
    let room = block.inner(below);
    frame.render_widget(block, below);
    top.offered = draw_selected(frame, top, room);
    TtySize { rows: room.height, cols: room.width }
}

fn summarise(top: &Top) -> Line<'static> {
    let count = |wanted: fn(State) -> bool| top.board.runs().filter(|run| wanted(run.state)).count() as u64;
    let (live, failed) = (count(State::is_live), count(|state| colour(state) == Color::Red));
    let waiting = top.board.runs().map(|run| top.board.approvals(run.id).count() as u64).sum();
    let mut parts = vec!["vigil".bold(), format!("  {}, {live} live", text::count(count(|_| true), "run")).into()];
    parts.extend((failed > 0).then(|| [", ".into(), format!("{failed} failed").red()]).into_iter().flatten());
    let approvals = || [", ".into(), format!("{} waiting", text::count(waiting, "approval")).yellow().bold()];
    parts.extend((waiting > 0).then(approvals).into_iter().flatten());
    parts.into()
}

fn position(top: &Top) -> Line<'static> {
    let count = top.board.rows().len();
    let shown = match top.unreachable {
        true => " no answer from the daemon".red().bold(),
        false if count > top.window.len() => format!("{} of {count}", top.place + 1).dim(),
        false => Span::default(),
    };
    shown.into_right_aligned_line()
}

fn colour(state: State) -> Color {
    match state {
        State::Running => Color::Green,
        State::Starting | State::Paused | State::Lingering | State::Stopping => Color::Yellow,
        State::Crashed | State::Error | State::Lost => Color::Red,
        State::Exited | State::Stopped => Color::Reset,
    }
}

fn table(top: &Top, width: u16, now: Time) -> Table<'static> {
    let shown = top.board.rows()[top.window.clone()].iter().zip(top.window.clone());
    let shown: Vec<_> = shown.filter_map(|(row, place)| Some((row, top.board.run(row.run)?, place))).collect();
    let longest = shown.iter().map(|(row, run, _)| row.branch.width() + run.name.len()).max().unwrap_or(0);
    let name_width = longest.min(usize::from(width) / 4).max(4);
    let rows = shown.iter().map(|&(row, run, place)| {
        let line = Row::new(cells(&top.board, row, run, name_width, now));
        if place == top.place { line.reversed() } else { line }
    });
    let figures = ["AGE", "CPU", "MEM", "ITEMS", "ASK"].map(|heading| Line::from(heading).right_aligned());
    let headings = ["NAME", "STATE"].map(Line::from).into_iter().chain(figures).chain([" NOW".into()]);
    let widths = [name_width as u16, 9, 6, 5, 9, 5, 3].map(Length).into_iter().chain([Fill(1)]);
    Table::new(rows, widths).header(Row::new(headings).bold())
}

fn cells(board: &Board, row: &board::Row, run: &Run, name_width: usize, now: Time) -> Vec<Line<'static>> {
    let figure = |figure: Option<String>| figure.map_or("-".dim(), Span::from).into_right_aligned_line();
    let count = |count: usize| figure((count > 0).then(|| count.to_string()));
    let (load, waiting) = (board.load(run), board.approvals(run.id).count());
    let age = describe::lifetime(run.started_at, run.ended_at, now);
    vec![
        vec![row.branch.clone().dim(), shorten(&run.name, name_width.saturating_sub(row.branch.width())).into()].into(),
        run.state.to_string().fg(colour(run.state)).into(),
        figure(Some(age)),
        figure(load.and_then(|load| load.cpu_percent).map(|percent| format!("{percent:.0}%"))),
        figure(load.and_then(|load| load.usage.memory_bytes).map(memory)),
        count(board.items(run.id).len()),
        if waiting > 0 { count(waiting).yellow().bold() } else { count(0) },
        vec![" ".into(), activity(board, run, now)].into(),
    ]
}

/// Replicas differ at the end of their names, so it is the middle that goes. A name is ASCII.
fn shorten(name: &str, width: usize) -> String {
    let kept = width.saturating_sub(1);
    match name.get(..kept / 2).zip(name.get(name.len().saturating_sub(kept - kept / 2)..)) {
        Some((head, tail)) if name.len() > width => format!("{head}…{tail}"),
        _ => name.to_owned(),
    }
}

/// In at most nine columns.
fn memory(bytes: u64) -> String {
    let written = text::bytes(bytes);
    match written.split_once('.') {
        Some((whole, rest)) if whole.len() > 2 => format!("{whole}{}", &rest[1..]),
        _ => written,
    }
}

/// The most telling thing about a run.
fn activity(board: &Board, run: &Run, now: Time) -> Span<'static> {
    if let Some(due) = run.next_restart_at {
        return format!("{}, restart {}", describe::result(run), text::due(due, now)).into();
    }
    match (board.approvals(run.id).next(), board.items(run.id).last()) {
        _ if !run.state.is_live() || run.suspended == Some(true) => describe::result(run).into(),
        _ if run.health == Some(Health::Unhealthy) => "unhealthy".red(),
        (Some(approval), _) => label(approval).yellow(),
        (None, Some(item)) => label(item).into(),
        (None, None) => text::command(&run.command).dim(),
    }
}

fn label(item: &Item) -> String {
    let title = item.title.as_deref().or(item.key.as_deref()).map(text::escape);
    match title {
        Some(title) if item.kind == ItemKind::Approval => title,
        Some(title) => format!("{}: {title}", item.kind),
        None => item.kind.to_string(),
    }
}

fn title(top: &Top) -> Line<'static> {
    let Some(run) = top.selected() else { return Line::default() };
    let pid = run.pid.filter(|_| run.state.is_live()).map(|pid| format!("pid {pid}"));
    let facts = [Some(run.id.to_string()), pid, run.health.map(|health| health.to_string())];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join("  ");
    vec!["─ ".into(), run.name.clone().bold().not_dim(), format!("  {facts} ").into()].into()
}

/// Draws the selected run's oldest approval and its output, and says which approval that was.
fn draw_selected(frame: &mut Frame<'_>, top: &Top, area: Rect) -> Option<String> {
    let run = top.selected().filter(|_| !area.is_empty())?;
    let approval = top.board.approvals(run.id).next();
    let question = approval.map(question).unwrap_or_default();
    let rows = question.width().div_ceil(area.width.into()).min(QUESTION_ROWS.into());
    let [output, asked] = Layout::vertical([Fill(1), Length(rows as u16)]).areas(area);
    frame.render_widget(Paragraph::new(question).wrap(Wrap { trim: true }), asked);

    let lines = match (&run.error, &top.pane) {
        (Some(error), _) => pane::remark(error),
        (None, Some((shown, lines))) if *shown == run.id && lines.is_empty() => pane::remark("No output."),
        (None, Some((shown, lines))) if *shown == run.id => lines.clone(),
        (None, _) => Vec::new(),
    };
    let hidden = (lines.len() as u16).saturating_sub(output.height);
    frame.render_widget(Paragraph::new(lines).scroll((hidden, 0)), output);
    approval.filter(|approval| !approval.mirrored).map(|approval| approval.id.clone())
}

fn question(approval: &Item) -> Line<'static> {
    let lead = if approval.mirrored { "Asked in the agent itself: " } else { "Allow (y/n)? " };
    let data = approval.data.as_ref().map(|data| format!(" {}", text::escape(data.get()))).unwrap_or_default();
    vec![lead.yellow().bold(), label(approval).yellow(), data.dim()].into()
}

fn prompt(top: &Top) -> Line<'static> {
    match (top.stopping.and_then(|run| top.board.run(run)), &top.message) {
        (Some(run), _) => format!("Stop {} and its subagents (y/n)?", run.name).yellow().bold().into(),
        (None, Some(message)) => text::escape(message).bold().into(),
        (None, None) => KEYS.iter().flat_map(|(key, does)| [key.bold(), format!(" {does}  ").dim()]).collect(),
    }
}
