//! Drawing `top`.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Wrap};

use super::lens::{self, Lens, Show, Sort};
use super::state::Top;
use super::{list, nodes, pane};
use crate::api::{Activity, Item, Run, Time, TtySize};
use crate::cli::queue::{self, Waiting};
use crate::cli::text;

const KEYS: [(&str, &str); 7] = [
    ("a", "attach"),
    ("s", "stop"),
    ("tab", "next approval"),
    ("/", "search"),
    ("f", "filter"),
    ("o", "order"),
    ("q", "quit"),
];
/// The most rows that an approval's question takes from the pane.
const QUESTION_ROWS: u16 = 4;

/// Draws everything, and says how much room the pane has.
pub fn draw(frame: &mut Frame<'_>, top: &mut Top, now: Time) -> TtySize {
    let list_rows = frame.area().height.saturating_sub(2) * 11 / 20;
    let lens_rows = u16::from(!choices(&top.lens).is_empty());
    let heights = [Length(1), Length(lens_rows), Length(list_rows.saturating_sub(lens_rows)), Fill(1), Length(1)];
    let [summary, lens, list, below, footer] = Layout::vertical(heights).areas(frame.area());
    let waiting = waiting(&top.waiting, &top.lens);
    let [list, queued] = Layout::vertical([Fill(1), Length((waiting.len() as u16).min(list.height / 2))]).areas(list);
    frame.render_widget(Paragraph::new(waiting), queued);
    let unseen = nodes::band(top);
    let [band, list] = Layout::vertical([Length(unseen.len() as u16), Fill(1)]).areas(list);
    frame.render_widget(Paragraph::new(unseen), band);
    top.settle(list.height.saturating_sub(1).into());
    frame.render_widget(summarise(top), summary);
    frame.render_widget(choices(&top.lens).join("  ").cyan(), lens);
    if top.board.runs().next().is_none() {
        frame.render_widget("No agents yet. `vigil run -d -- COMMAND` starts one.".dim(), list);
    } else if top.rows.is_empty() {
        frame.render_widget("No agent matches. Esc clears the search and the filter.".dim(), list);
    } else {
        frame.render_widget(list::table(top, list.width, now), list);
    }
    if top.unreachable {
        frame.render_widget(" no answer from the daemon".red().bold().into_right_aligned_line(), summary);
    }
    frame.render_widget(prompt(top), footer);

    let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title(top));
    let block = block.title(position(top));
    let room = block.inner(below);
    frame.render_widget(block, below);
    top.offered = draw_selected(frame, top, room);
    TtySize { rows: room.height, cols: room.width }
}

/// What needs a person comes first, so that a narrow terminal cuts the rest.
fn summarise(top: &Top) -> Line<'static> {
    let count = |wanted: &dyn Fn(&Run) -> bool| top.board.runs().filter(|run| wanted(run)).count() as u64;
    let doing = |activity| count(&|run| run.activity == Some(activity));
    let waiting = top.board.runs().map(|run| top.board.approvals(run.id).count() as u64).sum();
    let (idle, working, failed) = (doing(Activity::Idle), doing(Activity::Working), count(&lens::has_failed));
    let counts = [
        (waiting, format!("{} waiting", text::count(waiting, "approval")).yellow().bold()),
        (failed, format!("{failed} failed").red()),
        (idle, format!("{idle} idle").cyan()),
        (working, format!("{working} working").green()),
    ];
    let (all, live) = (text::count(count(&|_| true), "run"), count(&|run| run.state.is_live()));
    let others = counts.into_iter().filter(|(count, _)| *count > 0).flat_map(|(_, words)| [", ".into(), words]);
    ["vigil".bold(), format!("  {all}, {live} live").into()].into_iter().chain(others).collect()
}

/// The queues in which tasks wait, and the first of those tasks.
fn waiting(Waiting { queues, tasks, .. }: &Waiting, lens: &Lens) -> Vec<Line<'static>> {
    let tasks: Vec<_> = tasks.iter().filter(|task| lens.finds(task)).collect();
    let queues: Vec<_> = queues.iter().map(queue::describe::queue).collect();
    let heading = (!tasks.is_empty()).then(|| queues.join("; ").bold().into());
    heading.into_iter().chain(tasks.iter().map(|task| queue::describe::summary(task).dim().into())).collect()
}

/// How the list differs from the usual one.
fn choices(Lens { fixed: (filter, states), search, show, sort, reversed }: &Lens) -> Vec<String> {
    let choices = [
        (!search.is_empty()).then(|| format!("search: {search}")),
        (*show != Show::All).then(|| format!("filter: {show}")),
        (*sort != Sort::Attention || *reversed)
            .then(|| format!("order: {sort}{}", if *reversed { ", reversed" } else { "" })),
        filter.live.then(|| "--live".into()),
        states.state.as_ref().map(|states| format!("--state {states}")),
        states.activity.as_ref().map(|activities| format!("--activity {activities}")),
    ];
    let labels = filter.label.iter().map(|label| format!("--label {label}"));
    choices.into_iter().flatten().chain(labels).map(|choice| text::escape(&choice)).collect()
}

fn position(top: &Top) -> Line<'static> {
    let count = top.rows.len();
    let shown =
        if count > top.window.len() { format!(" {} of {count}", top.place + 1).into() } else { Span::default() };
    shown.into_right_aligned_line()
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
    let question = approval.map(|approval| question(approval, run)).unwrap_or_default();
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

fn question(approval: &Item, run: &Run) -> Line<'static> {
    let lead = match (approval.mirrored, run.tty) {
        (false, _) => "Allow (y/n)? ",
        (true, true) => "Attach (a) to answer: ",
        (true, false) => "Asked in the agent itself: ",
    };
    let data = approval.data.as_ref().map(|data| format!(" {}", text::escape(data.get()))).unwrap_or_default();
    vec![lead.yellow().bold(), list::label(approval).yellow(), data.dim()].into()
}

fn prompt(top: &Top) -> Line<'static> {
    match (top.stopping.and_then(|run| top.board.run(run)), &top.message) {
        (Some(run), _) => format!("Stop {} and its subagents (y/n)?", run.name).yellow().bold().into(),
        (None, Some(message)) => text::escape(message).bold().into(),
        (None, None) if top.searching => {
            vec![format!("/{}", text::escape(&top.lens.search)).into(), " ".reversed(), "  enter keep  esc clear".dim()]
                .into()
        }
        (None, None) => KEYS.iter().flat_map(|(key, does)| [key.bold(), format!(" {does}  ").dim()]).collect(),
    }
}
