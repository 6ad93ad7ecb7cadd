//! `vigil daemon`.

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _cx: &super::Context) -> super::Outcome {
    Err(crate::api::Code::Unsupported.error("UNBUILT"))
}
