//! `vigil attach`.

pub(super) mod console;
mod key;
mod session;

use tokio::signal::unix::{SignalKind, signal};

pub use self::session::{Left, Options, session};
use super::{Context, Outcome, output};
use crate::api::{Code, Result};

/// Join a run's terminal
///
/// The run needs -t. Its screen is redrawn at this terminal's size. Several clients can be attached
/// at once, and the size follows the one that typed last. Ctrl-] detaches and leaves the run going.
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

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let run = client.inspect(&args.reference).await?;
    let told_to_end = told_to_end()?;
    let left = tokio::select! {
        left = session(&client, run.id, args.options) => left?,
        () = told_to_end => Left::Detached,
    };
    let name = &run.name;
    if left == Left::TooLate {
        return Err(Code::NotRunning.error(format!("{name} has ended; `vigil capture {name}` prints its last screen")));
    }
    if cx.json {
        return cx.print(&client.inspect(&run.id.to_string()).await?, String::new);
    }
    output::note(if left == Left::Ended { format!("{name} has ended") } else { format!("detached from {name}") });
    Ok(super::status::SUCCESS)
}

/// Catches the signals that would end this process with its terminal still raw, and waits for one.
pub(super) fn told_to_end() -> Result<impl Future<Output = ()>> {
    let catch = |kind| signal(kind).map_err(console::failed);
    let (mut term, mut hangup) = (catch(SignalKind::terminate())?, catch(SignalKind::hangup())?);
    let (mut interrupt, mut quit) = (catch(SignalKind::interrupt())?, catch(SignalKind::quit())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = hangup.recv() => {}
            _ = interrupt.recv() => {}
            _ = quit.recv() => {}
        }
    })
}
