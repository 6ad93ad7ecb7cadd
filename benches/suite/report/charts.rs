//! The latency distributions and the scaling curves, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::{count, time};
use crate::results::Results;

const FONT: &str = "sans-serif";
const PLOT_WIDTH: u32 = 640;
/// Told apart with any colour vision. The floor is grey, and vigil has the first two.
const COLOURS: [RGBColor; 10] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(136, 34, 85),
    RGBColor(153, 153, 51),
    RGBColor(51, 34, 136),
    RGBColor(17, 119, 51),
];
const FLOOR: [RGBColor; 2] = [RGBColor(170, 170, 170), RGBColor(80, 80, 80)];

type Series = (String, Vec<(f64, f64)>);

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    /// Microseconds, as their logarithm.
    LogTime,
    Time,
    Percent,
    Count,
    Mib,
}

impl Unit {
    fn label(self, value: f64) -> String {
        match self {
            Self::LogTime => time(10f64.powf(value)).replace(".00", "").replace(".0 ", " "),
            Self::Time if value > 0.0 => time(value),
            Self::Percent => format!("{value}%"),
            Self::Time | Self::Count => count(value as usize),
            Self::Mib => format!("{value} MiB"),
        }
    }
}

pub struct Chart {
    pub file: &'static str,
    pub title: String,
    x: (&'static str, Unit),
    y: Unit,
    series: Vec<Series>,
}

/// The charts that the results have data for.
pub fn all(results: &Results) -> Vec<Chart> {
    let (few, history) = (results.sizes.few(), count(results.sizes.history));
    let medians = |name: String, row: &str| (name, along(row, results.timings.iter().map(|(key, it)| (key, it.p50))));
    let memory = along("memory by launches", results.figures.iter().map(|(key, mib)| (key, *mib)));
    let by_live_runs = |file, title: &str, series| Chart {
        file,
        title: title.into(),
        x: ("live runs", Unit::Count),
        y: Unit::Time,
        series,
    };
    let mut charts = vec![
        Chart {
            file: "exit",
            title: "Share of exits that the client has heard of".into(),
            x: ("time since the kill", Unit::LogTime),
            y: Unit::Percent,
            series: distributions(results),
        },
        by_live_runs(
            "exit-scaling",
            "Median exit to client, process durability",
            vec![
                medians(format!("{history} ended runs"), "vigil process with history"),
                medians(format!("control: {few} live, new home"), "vigil process beside it"),
            ],
        ),
        by_live_runs(
            "restart",
            "Median daemon restart, to the first true answer",
            vec![
                medians(format!("{history} ended runs"), "restart with history"),
                medians("new home".into(), "restart"),
            ],
        ),
        Chart {
            file: "memory",
            title: "Memory as launches add up".into(),
            x: ("launches", Unit::Count),
            y: Unit::Mib,
            series: vec![("PSS, daemon and keeper".into(), memory)],
        },
    ];
    charts.iter_mut().for_each(|chart| chart.series.retain(|(_, points)| !points.is_empty()));
    charts.retain(|chart| !chart.series.is_empty());
    charts
}

/// The points whose keys are `row/NUMBER`, from left to right.
fn along<'a>(row: &str, values: impl Iterator<Item = (&'a String, f64)>) -> Vec<(f64, f64)> {
    let point = |(key, y): (&String, f64)| Some((key.strip_prefix(row)?.strip_prefix('/')?.parse().ok()?, y));
    let mut points: Vec<(f64, f64)> = values.filter_map(point).collect();
    points.sort_by(|one, other| one.0.total_cmp(&other.0));
    points
}

/// Each exit latency's cumulative distribution, fastest first.
fn distributions(results: &Results) -> Vec<Series> {
    let mut exits: Vec<_> =
        results.timings.iter().filter_map(|(key, it)| Some((key.strip_prefix("exit/")?, it))).collect();
    exits.sort_by(|one, other| one.1.p50.total_cmp(&other.1.p50));
    let points = |curve: &[f64]| {
        let step = 100.0 / (curve.len() - 1) as f64;
        curve.iter().enumerate().map(|(index, micros)| (micros.log10(), index as f64 * step)).collect()
    };
    exits.into_iter().map(|(name, timing)| (name.to_owned(), points(&timing.curve))).collect()
}

impl Chart {
    pub fn draw(&self, dir: &Path) -> Result<()> {
        let path = dir.join(self.file).with_extension("svg");
        let distribution = self.y == Unit::Percent;
        let page = SVGBackend::new(&path, (860, if distribution { 400 } else { 280 })).into_drawing_area();
        page.fill(&WHITE)?;
        let (plot, legend) = page.split_horizontally(PLOT_WIDTH);

        let points = || self.series.iter().flat_map(|(_, points)| points);
        let (left, right) = points().fold((f64::MAX, 0f64), |(low, high), (x, _)| (low.min(*x), high.max(*x)));
        let top = points().map(|(_, y)| *y).fold(0.0, f64::max);
        let (x, y) = if distribution { (left.floor()..right + 0.1, 0.0..top) } else { (0.0..right, 0.0..top * 1.2) };
        let x_labels = if distribution { (x.end - x.start) as usize + 1 } else { 6 };
        let mut builder = ChartBuilder::on(&plot);
        builder
            .caption(&self.title, (FONT, 19))
            .margin(12)
            .margin_right(30)
            .x_label_area_size(44)
            .y_label_area_size(64);
        let mut chart = builder.build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 15))
            .x_desc(self.x.0)
            .x_labels(x_labels)
            .y_labels(6)
            .x_label_formatter(&|x| self.x.1.label(*x))
            .y_label_formatter(&|y| self.y.label(*y))
            .draw()?;

        for (row, ((name, points), style)) in (0..).zip(self.series.iter().zip(self.styles())) {
            let line = LineSeries::new(points.iter().copied(), style);
            chart.draw_series(line.point_size(if distribution { 0 } else { 3 }))?;
            let y = 56 + 24 * row;
            legend.draw(&PathElement::new([(0, y), (24, y)], style))?;
            legend.draw(&Text::new(name.as_str(), (32, y - 5), (FONT, 15)))?;
        }
        Ok(page.present()?)
    }

    fn styles(&self) -> impl Iterator<Item = ShapeStyle> {
        let ours = self.series.iter().filter(|(name, _)| name.starts_with("vigil")).count();
        let mut palettes = [&FLOOR[..], &COLOURS[..ours], &COLOURS[ours..]].map(|colours| colours.iter().cycle());
        self.series.iter().map(move |(name, _)| {
            let (palette, width) = match name.split(' ').next() {
                Some("bare") => (0, 2),
                Some("vigil") => (1, 4),
                _ => (2, 2),
            };
            palettes[palette].next().unwrap_or(&BLACK).filled().stroke_width(width)
        })
    }
}
