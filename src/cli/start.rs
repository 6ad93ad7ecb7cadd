//! `vigil start`.

use std::ffi::OsString;

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::each::Target;
use super::run::options::variable;
use super::{Context, Outcome};
use crate::api::{EnvChanges, Start, Text};

/// Launch an ended agent again
///
/// The new run has the command, environment, priorities and options of the last one, and is detached. Prints its id.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil start fixer
  vigil start fixer --resume
  vigil start fixer --env SSH_AUTH_SOCK="$SSH_AUTH_SOCK"
  vigil wait "$(vigil start fixer)""#)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Continue the conversation that the agent was in, as after `vigil hibernate`, a crash or a reboot
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    variables: Variables,
}

#[derive(Debug, clap::Args)]
pub struct Variables {
    /// Set a variable, for this run and later ones; may be repeated
    #[arg(short, long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(named))]
    env: Vec<(String, Text)>,
    /// Remove a variable, for this run and later ones; may be repeated
    #[arg(long, value_name = "K")]
    unset_env: Vec<OsString>,
}

fn named(text: OsString) -> Result<(String, Text), &'static str> {
    let (name, value) = variable(text)?;
    Ok((name.into_string().map_err(|_| "the name must be UTF-8")?, Text(value)))
}

impl From<Variables> for EnvChanges {
    fn from(Variables { env, unset_env }: Variables) -> Self {
        Self { env: env.into_iter().collect(), unset_env: unset_env.into_iter().map(Text).collect() }
    }
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let EnvChanges { env, unset_env } = args.variables.into();
    let run = cx.client()?.start_as(&args.target.reference, &Start { env, unset_env, resume: args.resume }).await?;
    cx.warn(&run.warnings);
    cx.print(&run, || run.id)
}
