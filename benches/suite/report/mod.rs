//! Writing results out: JSON, charts, and Markdown tables.

mod charts;
mod tables;
mod targets;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::common;
use crate::results::Results;

const BEGIN: &str = "<!-- `cargo bench -- --docs` writes everything from here to the closing comment. -->\n";
const END: &str = "<!-- End of the results. -->\n";
/// The directory, beside the Markdown, that holds the JSON and the charts.
const ASSETS: &str = "performance";

/// Prints the tables, and stores everything in the target directory and, if asked, in the docs.
pub fn write(results: &Results, docs: bool) -> Result<()> {
    let text = tables::markdown(results);
    println!("{text}");
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench");
    write_assets(results, &scratch)?;
    fs::write(scratch.join("results.md"), &text)?;
    eprintln!("The tables, charts and JSON are in {}", scratch.display());
    if docs {
        anyhow::ensure!(!results.brief, "a brief run measures nothing worth publishing");
        let page = common::source("docs/performance.md");
        let old = fs::read_to_string(&page)?;
        let parts = old.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        let (before, after) = parts.context("docs/performance.md has lost the comments around its results")?;
        write_assets(results, &common::source("docs"))?;
        fs::write(page, format!("{before}{BEGIN}\n{text}{END}{after}"))?;
    }
    Ok(())
}

fn write_assets(results: &Results, parent: &Path) -> Result<()> {
    let dir = parent.join(ASSETS);
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    fs::create_dir_all(&dir)?;
    fs::write(dir.join("results.json"), serde_json::to_string_pretty(results)? + "\n")?;
    charts::all(results).iter().try_for_each(|chart| chart.draw(&dir))
}

/// Microseconds, to three digits.
fn time(micros: f64) -> String {
    match micros {
        ..999.5 => format!("{micros:.0} µs"),
        ..9_995.0 => format!("{:.2} ms", micros / 1e3),
        ..99_950.0 => format!("{:.1} ms", micros / 1e3),
        ..999_500.0 => format!("{:.0} ms", micros / 1e3),
        _ => format!("{:.2} s", micros / 1e6),
    }
}

/// A count with its thousands marked.
pub fn count(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", count(number / 1000), number % 1000) }
}
