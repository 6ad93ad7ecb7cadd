//! `vigil dial-stdio`: the far end of `--host`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::Command;

use super::context::to_json;
use super::{Context, Outcome, output, status};
use crate::api::{Code, Result};
use crate::client::Approach;
use crate::client::tunnel::GREETING;

/// Join standard input and output to the daemon's socket, or run a command for another machine's vigil
#[derive(Debug, clap::Args)]
pub struct Args {
    /// What to do about a missing daemon
    #[arg(long, default_value_t)]
    approach: Approach,
    /// Start no daemon
    #[arg(long)]
    no_autostart: bool,
    /// Run the command instead, and write this on standard error before it and before its status
    #[arg(long, requires = "command")]
    mark: Option<String>,
    /// vigil's arguments
    #[arg(last = true, requires = "mark")]
    command: Vec<OsString>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let work = async {
        match &args.mark {
            Some(mark) => attend(&args, mark).await,
            None => relay(&args, cx).await,
        }
    };
    // Without a terminal sshd sends no signal when the connection ends. It only closes the pipes.
    tokio::select! {
        outcome = work => outcome,
        () = output::abandoned(io::stderr()) => Ok(status::FAILURE),
    }
}

async fn dial(args: &Args, cx: &Context) -> Result<UnixStream> {
    let client = if args.no_autostart { cx.client()?.without_autostart() } else { cx.client()? };
    client.dial(args.approach).await
}

async fn relay(args: &Args, cx: &Context) -> Outcome {
    let mut dialled = dial(args, cx).await;
    output::print(format!("{GREETING}{}\n", to_json(&dialled.as_ref().err())?))?;
    let Ok(socket) = &mut dialled else { return Ok(status::FAILURE) };
    let (mut answers, mut requests) = socket.split();
    let upward = async {
        tokio::io::copy(&mut tokio::io::stdin(), &mut requests).await.ok();
        requests.shutdown().await.ok();
        std::future::pending().await
    };
    let downward = async {
        let mut output = tokio::io::stdout();
        let copied = tokio::io::copy(&mut answers, &mut output).await;
        // A refusal can be followed by a reset, and must still arrive.
        let flushed = output.flush().await;
        Ok(if copied.is_ok() && flushed.is_ok() { status::SUCCESS } else { status::FAILURE })
    };
    tokio::select! {
        outcome = upward => outcome,
        outcome = downward => outcome,
    }
}

/// If this is cut short the command is killed, and a foreground run is then stopped as `owner_died`.
async fn attend(args: &Args, mark: &str) -> Outcome {
    let failed = |error: io::Error| Code::Internal.error(format!("cannot run vigil: {error}"));
    let mut command = Command::new(std::env::current_exe().map_err(failed)?);
    command.args(&args.command).env_remove("VIGIL_HOST").kill_on_drop(true);
    command.envs(args.no_autostart.then_some(("VIGIL_NO_AUTOSTART", "1")));
    output::stream(io::stderr(), format!("\0{mark}"))?;
    let ended = command.status().await.map_err(failed)?;
    let code = ended.code().or(ended.signal().map(|signal| 128 + signal)).and_then(|code| code.try_into().ok());
    let code = code.unwrap_or(status::VIGIL_FAILED);
    output::stream(io::stderr(), format!("\0{mark}{code}\n"))?;
    Ok(code)
}
