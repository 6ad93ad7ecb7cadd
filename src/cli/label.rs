//! `vigil label`.

use super::each::Target;
use super::{Context, Outcome, text};
use crate::api::LabelChanges;

/// Change an agent's labels, without touching its processes
///
/// Its later runs keep them. With no change, this prints the labels that it has.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil label fixer team=web reviewed=yes
  vigil label fixer --unset reviewed")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Labels to add, or to give a new value
    #[arg(value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Remove this label; may be repeated
    #[arg(long, value_name = "KEY", value_parser = key)]
    unset: Vec<String>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, or --unset KEY to remove one")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn key(text: &str) -> Result<String, &'static str> {
    if text.contains('=') { Err("give the key alone") } else { Ok(text.to_owned()) }
}

pub async fn run(Args { target, set, unset }: Args, cx: &Context) -> Outcome {
    let (client, changes) = (cx.client()?, LabelChanges { set: set.into_iter().collect(), unset });
    let run = match changes == LabelChanges::default() {
        true => client.inspect(&target.reference).await?,
        false => client.relabel(&target.reference, &changes).await?,
    };
    cx.print(&run, || {
        run.labels.iter().map(|(key, value)| text::escape(&format!("{key}={value}"))).collect::<Vec<_>>().join("\n")
    })
}
