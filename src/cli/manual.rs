//! `vigil manual`, which the package is built with.

use std::path::PathBuf;

use super::{Context, Outcome, status};
use crate::api::Code;

/// Write a man page for each command
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to write them
    dir: PathBuf,
}

pub async fn run(args: Args, _cx: &Context) -> Outcome {
    std::fs::create_dir_all(&args.dir)
        .and_then(|()| clap_mangen::generate_to(super::command(), &args.dir))
        .map(|()| status::SUCCESS)
        .map_err(|error| Code::Invalid.error(format!("cannot write the manual to {}: {error}", args.dir.display())))
}
