//! Tables and lists of fields, coloured and fitted to the width of a terminal.

use std::fmt;

use comfy_table::{Attribute, Cell, Color, presets};
use unicode_width::UnicodeWidthStr;

use super::{output, text};
use crate::api::{Activity, Health, ItemState, RunId, State};

const GAP: u16 = 2;
/// No column is cut below this, even if lines must wrap for it.
const COLUMN_MIN: usize = 12;
/// The last column holds prose, and this much of that is worth more than the long forms of the others.
const LAST_COLUMN_WANTED: usize = 32;
/// The characters that are shown of one cell off a terminal. A command can hold megabytes of prompt, and every
/// row is padded to the widest.
const CELL_MAX: usize = 500;
/// The same for a field, which is there to be read whole. The table's widths are 16 bits.
const FIELD_MAX: usize = 30_000;

/// One cell's text, already escaped, and its colour.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Field {
    text: String,
    colour: Option<Color>,
    brief: Option<String>,
}

impl From<RunId> for Field {
    fn from(id: RunId) -> Self {
        let id = id.to_string();
        Self::from(id.as_str()).or_just(text::short_id(&id))
    }
}

impl From<String> for Field {
    fn from(content: String) -> Self {
        content.as_str().into()
    }
}

impl From<&str> for Field {
    fn from(content: &str) -> Self {
        Self::coloured(text::escape(content), None)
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
        Self::coloured(state, colour)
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
        Self::coloured(state, colour)
    }
}

impl From<Health> for Field {
    fn from(health: Health) -> Self {
        let colour = match health {
            Health::Healthy => Some(Color::DarkGreen),
            Health::Unhealthy => Some(Color::DarkRed),
            Health::Unknown => None,
        };
        Self::coloured(health, colour)
    }
}

impl Field {
    fn coloured(content: impl ToString, colour: Option<Color>) -> Self {
        Self { text: content.to_string(), colour, brief: None }
    }

    /// Gives it a shorter form, for a terminal that lacks the room.
    pub fn or_just(self, brief: impl AsRef<str>) -> Self {
        Self { brief: Some(text::escape(brief.as_ref())), ..self }
    }

    pub fn coloured_for(self, activity: Option<Activity>) -> Self {
        let colour = activity.and_then(|activity| match activity {
            Activity::Waiting => Some(Color::Yellow),
            Activity::Working => Some(Color::DarkGreen),
            Activity::Idle => None,
        });
        Self { colour, ..self }
    }

    /// The first `most` characters.
    fn cell(&self, most: usize) -> Cell {
        let cell = match self.text.char_indices().nth(most) {
            Some((end, _)) => Cell::new(format!("{}…", &self.text[..end])),
            None => Cell::new(if self.text.is_empty() { "-" } else { &self.text }),
        };
        match self.colour {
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
        f.write_str(&self.sparing(&[]))
    }
}

impl<const N: usize> Table<N> {
    /// The table as text. A terminal that is too narrow loses the `spare` columns, in that order.
    pub fn sparing(&self, spare: &[&str]) -> String {
        self.within(output::columns().map(usize::from), spare)
    }

    fn within(&self, width: Option<usize>, spare: &[&str]) -> String {
        let column = |(index, heading): (usize, &&'static str)| Column {
            heading,
            fields: self.rows.iter().map(|row| row[index].clone()).collect(),
        };
        let mut columns: Vec<_> = self.headings.iter().enumerate().map(column).filter(Column::is_used).collect();
        width.inspect(|width| fit(&mut columns, *width, spare));
        let mut table = borderless();
        table.set_header(columns.iter().map(|column| Cell::new(column.heading).add_attribute(Attribute::Bold)));
        for row in 0..self.rows.len() {
            table.add_row(columns.iter().map(|column| column.fields[row].cell(CELL_MAX.max(width.unwrap_or(0)))));
        }
        render(table)
    }
}

struct Column {
    heading: &'static str,
    fields: Vec<Field>,
}

impl Column {
    fn is_used(&self) -> bool {
        self.fields.is_empty() || self.fields.iter().any(|field| !field.text.is_empty())
    }

    fn width(&self) -> usize {
        self.fields.iter().map(|field| field.text.width()).fold(self.heading.len(), usize::max)
    }

    fn abridge(&mut self) {
        for field in &mut self.fields {
            field.text = field.brief.take().unwrap_or_else(|| std::mem::take(&mut field.text));
        }
    }

    fn cut(&mut self, width: usize, cut: fn(&str, usize) -> String) {
        self.fields.iter_mut().for_each(|field| field.text = cut(&field.text, width));
    }
}

/// The room that all but the last column take.
fn taken(columns: &[Column]) -> usize {
    let before_last = &columns[..columns.len().saturating_sub(1)];
    before_last.iter().filter(|column| column.is_used()).map(|column| column.width() + usize::from(GAP)).sum()
}

/// Gives up what matters least first: long forms, then spare columns, then the middles of the widest cells.
fn fit(columns: &mut Vec<Column>, width: usize, spare: &[&str]) {
    let lack = |columns: &[Column], for_last: usize| {
        (taken(columns) + columns.last().map_or(0, |last| last.width().min(for_last))).saturating_sub(width)
    };
    let excess = |columns: &[Column]| lack(columns, COLUMN_MIN);
    for index in (0..columns.len()).rev() {
        if lack(columns, LAST_COLUMN_WANTED) > 0 {
            columns[index].abridge();
        }
    }
    columns.retain(Column::is_used);
    // One long name is not to cost every row its other columns.
    if excess(columns) > 0 {
        columns
            .iter_mut()
            .rev()
            .skip(1)
            .for_each(|column| column.cut(COLUMN_MIN.max(width * 2 / 5), text::without_middle));
    }
    for heading in spare {
        if excess(columns) > 0 {
            columns.retain(|column| column.heading != *heading);
        }
    }
    for _ in 0..excess(columns) {
        let widest =
            columns.iter_mut().rev().skip(1).map(|column| (column.width(), column)).max_by_key(|found| found.0);
        if let Some((width, column)) = widest.filter(|(width, _)| *width > COLUMN_MIN) {
            column.cut(width - 1, text::without_middle);
        }
    }
    let room = width.saturating_sub(taken(columns)).max(COLUMN_MIN);
    columns.last_mut().into_iter().for_each(|last| last.cut(room, text::without_end));
}

/// A name and a value on each line. A field with no value is left out.
pub fn fields(fields: impl IntoIterator<Item = (&'static str, Field)>) -> String {
    let mut table = borderless();
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.text.is_empty()) {
        table.add_row([Cell::new(name).add_attribute(Attribute::Bold), value.cell(FIELD_MAX)]);
    }
    render(table)
}

fn borderless() -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).force_no_tty().style_text_only();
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

#[cfg(test)]
mod tests {
    use super::*;

    fn first_row(name: &str, width: usize) -> String {
        let directory = Field::from("/home/al/src/fix-login").or_just("fix-login");
        let row = [name.into(), RunId(0x3f9a_1c07_be52_d648).into(), directory, "claude --model 漢字漢字".into()];
        let table = Table { headings: ["NAME", "RUN", "DIRECTORY", "COMMAND"], rows: vec![row] };
        table.within(Some(width), &["DIRECTORY", "RUN"]).lines().nth(1).unwrap().to_owned()
    }

    #[test]
    fn a_narrow_terminal_loses_long_forms_then_spare_columns_then_the_middle_of_a_name() {
        for (name, width, expected) in [
            ("fixer", 80, "fixer  r_3f9a1c07be52d648  /home/al/src/fix-login  claude --model 漢字漢字"),
            ("fixer", 61, "fixer  r_3f9a1c07be52d648  fix-login  claude --model 漢字漢字"),
            ("fixer", 49, "fixer  r_3f9a1c07  fix-login  claude --model 漢…"),
            ("fixer", 42, "fixer  r_3f9a1c07  fix-login  claude --mo…"),
            ("fixer", 31, "fixer  r_3f9a1c07  claude --mo…"),
            ("a-reviewer-with-a-long-name-12", 42, "a-revie…-name-12  r_3f9a1c07  claude --mo…"),
        ] {
            assert_eq!(first_row(name, width), expected);
        }
        assert!((26..100).all(|width| first_row(&"n".repeat(128), width).width() <= width));
    }
}
