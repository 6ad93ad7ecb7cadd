//! `vigil attach`.

use super::{Context, Outcome, hibernate, output};
use crate::api::Code;
use crate::foreground::attach::viewer::told_to_end;
use crate::foreground::attach::{self, DetachKey, SessionEnd};

/// Join a run's terminal
///
/// The run needs -t. Its history goes into this terminal's scrollback, and its screen is redrawn at
/// this terminal's size. Several clients can be attached at once, and the size follows the one that
/// typed last. Ctrl-] detaches and leaves the run going. A hibernated agent is woken, unless you only watch.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil run -d -t --name pair -- claude\n  vigil attach pair\n  \
                        vigil attach pair --read-only")]
pub struct Args {
    /// An agent's name or a run's id
    #[arg(value_name = "REF")]
    reference: String,
    #[command(flatten)]
    options: Options,
}

/// How to attach.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Only watch: pass on neither keys nor this terminal's size. Ctrl-C detaches too
    #[arg(short, long)]
    pub read_only: bool,
    /// The key that detaches and leaves the run going
    #[arg(long, value_name = "KEY", env = "VIGIL_DETACH_KEY", default_value_t)]
    detach_key: DetachKey,
    /// Put at most N lines into this terminal's scrollback [default: all that are kept]
    #[arg(long, value_name = "N")]
    history: Option<u32>,
}

impl From<Options> for attach::Options {
    fn from(Options { read_only, detach_key, history }: Options) -> Self {
        Self { read_only, detach_key, history }
    }
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let run = match args.options.read_only {
        true => client.inspect(&args.reference).await?,
        false => hibernate::awake(&client, &args.reference).await?.0,
    };
    let told_to_end = told_to_end()?;
    let left = tokio::select! {
        left = attach::session(&client, run.id, args.options.into()) => left?,
        () = told_to_end => SessionEnd::Detached,
    };
    let name = &run.name;
    if left == SessionEnd::TooLate {
        return Err(Code::NotRunning.error(format!("{name} has ended; `vigil capture {name}` prints its last screen")));
    }
    if cx.json {
        return cx.print(&client.inspect(&run.id.to_string()).await?, String::new);
    }
    output::note(if left == SessionEnd::Ended { format!("{name} has ended") } else { format!("detached from {name}") });
    Ok(super::status::SUCCESS)
}
