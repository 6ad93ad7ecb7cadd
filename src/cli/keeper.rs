//! `vigil keeper`.

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_args: Args) -> super::Outcome {
    Err(crate::api::Code::Unsupported.error("UNBUILT"))
}
