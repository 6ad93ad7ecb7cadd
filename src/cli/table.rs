//! Tables and lists of fields, coloured and cut to width on a terminal.

use std::fmt;

use comfy_table::{Attribute, Cell, Color, ColumnConstraint, Row, Width, presets};

use super::{output, text};
use crate::api::{Health, ItemState, State};

const GAP: u16 = 2;
/// The last column is never cut below this, even if lines must wrap for it.
const LAST_COLUMN_MIN: u16 = 12;
/// The characters that are shown of one cell off a terminal. A command can hold megabytes of prompt, and every
/// row is padded to the widest.
const CELL_MAX: usize = 500;
/// The same for a field, which is there to be read whole. The table's widths are 16 bits.
const FIELD_MAX: usize = 30_000;

/// One cell's text, already escaped, and its colour.
#[derive(Debug, Default, PartialEq)]
pub struct Field(String, Option<Color>);

impl From<String> for Field {
    fn from(content: String) -> Self {
        Self(text::escape(&content), None)
    }
}

impl From<&str> for Field {
    fn from(content: &str) -> Self {
        Self(text::escape(content), None)
    }
}

impl<T: Into<Self>> From<Option<T>> for Field {
    fn from(content: Option<T>) -> Self {
        content.map(Into::into).unwrap_or_default()
    }
}

impl From<State> for Field {
    fn from(state: State) -> Self {
        let colour = match state {
            State::Running => Some(Color::DarkGreen),
            State::Starting | State::Paused | State::Lingering | State::Stopping => Some(Color::DarkYellow),
            State::Crashed | State::Error | State::Lost => Some(Color::DarkRed),
            State::Exited | State::Stopped => None,
        };
        Self(state.to_string(), colour)
    }
}

impl From<ItemState> for Field {
    fn from(state: ItemState) -> Self {
        let colour = match state {
            ItemState::Running => Some(Color::DarkGreen),
            ItemState::Pending => Some(Color::DarkYellow),
            ItemState::Failed | ItemState::Denied | ItemState::Interrupted => Some(Color::DarkRed),
            ItemState::Completed | ItemState::Cancelled | ItemState::Allowed | ItemState::Expired => None,
        };
        Self(state.to_string(), colour)
    }
}

impl From<Health> for Field {
    fn from(health: Health) -> Self {
        let colour = match health {
            Health::Healthy => Some(Color::DarkGreen),
            Health::Unhealthy => Some(Color::DarkRed),
            Health::Unknown => None,
        };
        Self(health.to_string(), colour)
    }
}

impl Field {
    /// The first `most` characters.
    fn cell(&self, most: usize) -> Cell {
        let cell = match self.0.char_indices().nth(most) {
            Some((end, _)) => Cell::new(format!("{}…", &self.0[..end])),
            None => Cell::new(if self.0.is_empty() { "-" } else { &self.0 }),
        };
        match self.1 {
            Some(colour) => cell.fg(colour),
            None => cell,
        }
    }
}

/// Rows under `N` headings. A column that is empty in every row is left out.
pub struct Table<const N: usize> {
    pub headings: [&'static str; N],
    pub rows: Vec<[Field; N]>,
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_used = |column: &usize| self.rows.is_empty() || self.rows.iter().any(|row| !row[*column].0.is_empty());
        let used: Vec<usize> = (0..N).filter(is_used).collect();
        let most = output::columns().map_or(CELL_MAX, usize::from);
        let mut table = borderless();
        table.set_header(used.iter().map(|column| Cell::new(self.headings[*column]).add_attribute(Attribute::Bold)));
        for fields in &self.rows {
            let mut row = Row::from(used.iter().map(|column| fields[*column].cell(most)));
            row.max_height(1);
            table.add_row(row);
        }
        if let Some(width) = output::columns() {
            cut_last_column(&mut table, width);
        }
        f.write_str(&render(table))
    }
}

fn cut_last_column(table: &mut comfy_table::Table, width: u16) {
    let others = table.column_max_content_widths().into_iter().rev().skip(1);
    let room = others.fold(width, |room, taken| room.saturating_sub(taken.saturating_add(GAP)));
    if let Some(last) = table.column_iter_mut().last() {
        // No text holds a NUL, so it is cut in mid-word and not at the last space that fits.
        last.set_delimiter('\0');
        last.set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(room.max(LAST_COLUMN_MIN))));
    }
}

/// A name and a value on each line. A field with no value is left out.
pub fn fields(fields: impl IntoIterator<Item = (&'static str, Field)>) -> String {
    let mut table = borderless();
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.0.is_empty()) {
        table.add_row([Cell::new(name).add_attribute(Attribute::Bold), value.cell(FIELD_MAX)]);
    }
    render(table)
}

fn borderless() -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).set_truncation_indicator("…").force_no_tty().style_text_only();
    if output::has_colour() {
        table.enforce_styling();
    }
    table
}

fn render(mut table: comfy_table::Table) -> String {
    let count = table.column_count();
    for column in table.column_iter_mut() {
        column.set_padding((0, if column.index + 1 == count { 0 } else { GAP }));
    }
    table.trim_fmt()
}
