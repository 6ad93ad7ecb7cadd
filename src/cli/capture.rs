//! `vigil capture`.

use super::{Context, Outcome};
use crate::api::CaptureQuery;

/// Print what a run's terminal shows
///
/// For a run that has ended, it is the last screen.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil run -d -t --name monitor -- top\n  vigil capture monitor\n  \
                        vigil capture pair --history 500")]
pub struct Args {
    /// An agent's name or a run's id
    #[arg(value_name = "REF")]
    reference: String,
    /// Keep colours and styles, as escape sequences
    #[arg(short = 'e', long)]
    formatted: bool,
    /// Begin with up to N lines of scrollback
    #[arg(long, value_name = "N")]
    history: Option<u64>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let history = args.history.unwrap_or(0).try_into().unwrap_or(u32::MAX);
    let capture = cx.client()?.capture(&args.reference, &CaptureQuery { formatted: args.formatted, history }).await?;
    cx.print(&capture, || &capture.text)
}
