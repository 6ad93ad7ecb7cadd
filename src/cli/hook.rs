//! `vigil hook`.
//!
//! An agent waits for a hook, reads its stdout as a decision, and takes status 2 as a veto. So this prints nothing on
//! stdout but an answer that it was asked to wait for, returns 0 whatever became of the event, and gives up at a deadline.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use super::{Context, Outcome};
use crate::adapters::agents::Agent;
use crate::adapters::{hook, settings};
use crate::api::{Code, Span};

/// Mirror a coding agent's turns, tool calls and approvals, from one hook's JSON on stdin
// Every value is checked here and not by clap, whose status 2 would veto the agent's work.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil setup claude                  # puts this command into its settings
  vigil hook claude --print-config    # the same settings, to merge by hand")]
pub struct Args {
    /// claude, codex or gemini
    agent: Option<String>,
    /// Print the settings that make the agent call this command
    #[arg(long)]
    print_config: bool,
    /// At a permission prompt, wait for an answer in vigil and print it as the decision
    #[arg(long)]
    approvals: bool,
    /// Let the agent go on after this long, even if the event is not recorded yet
    #[arg(long, env = "VIGIL_HOOK_TIMEOUT", default_value = "2s", value_name = "DURATION")]
    timeout: String,
    #[arg(hide = true, allow_hyphen_values = true)]
    unknown: Vec<String>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let name = args.agent.unwrap_or_default();
    let agent: Agent = name.parse().map_err(|_| {
        Code::Invalid.error(format!("{name:?} is not an agent with hooks; give claude, codex or gemini"))
    })?;
    if let Some(word) = args.unknown.first() {
        return Err(Code::Invalid.error(format!("unexpected argument {word:?}; see `vigil hook --help`")));
    }
    if args.print_config {
        let handlers = settings::handlers(agent, &settings::program()?, args.approvals);
        let _ = writeln!(io::stdout(), "{:#}", settings::alone(&handlers));
        return Ok(0);
    }
    let timeout: Span = args.timeout.parse().map_err(|error| Code::Invalid.error(format!("--timeout: {error}")))?;
    let deadline = leave_after(timeout.0);
    let decision = match hook::record(agent, args.approvals, || cx.client()).await {
        Ok(Some(question)) => {
            drop(deadline);
            question.decision().await
        }
        recorded => recorded.map(|_| None),
    };
    match decision {
        Ok(Some(decision)) => drop(writeln!(io::stdout(), "{decision}")),
        Ok(None) => {}
        Err(error) => warn(&error.message),
    }
    Ok(0)
}

/// The deadline needs its own thread, because reading stdin and starting the daemon block the main one.
/// Dropping the sender lifts it.
fn leave_after(timeout: Duration) -> Sender<()> {
    let (sender, lifted) = mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || {
        if lifted.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            warn("it took too long; raise VIGIL_HOOK_TIMEOUT, or see `vigil doctor`");
            std::process::exit(0);
        }
    });
    sender
}

fn warn(why: &str) {
    let _ = writeln!(io::stderr(), "vigil: this hook was not recorded: {why}");
}
