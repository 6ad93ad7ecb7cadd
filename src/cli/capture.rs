//! `vigil capture`.

use super::{Context, Outcome};
use crate::api::CaptureQuery;

/// Print what a run's terminal shows
///
/// For a run that has ended, it is the last screen.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  vigil run -d -t --name monitor -- top\n  vigil capture monitor")]
pub struct Args {
    /// An agent's name or a run's id
    #[arg(value_name = "REF")]
    reference: String,
    /// Keep colours and styles, as escape sequences
    #[arg(short = 'e', long)]
    formatted: bool,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let capture = cx.client()?.capture(&args.reference, &CaptureQuery { formatted: args.formatted }).await?;
    cx.print(&capture, || &capture.text)
}
