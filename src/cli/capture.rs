//! `vigil capture`.

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_args: Args, _cx: &super::Context) -> super::Outcome {
    Err(crate::api::Code::Unsupported.error("UNBUILT"))
}
