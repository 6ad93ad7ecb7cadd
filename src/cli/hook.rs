//! `vigil hook`.
//!
//! An agent waits for a hook, reads its stdout as a decision, and takes status 2 as a veto. So this prints nothing on
//! stdout, returns 0 whatever became of the event, and gives up at a deadline.

use std::io::{self, Write};
use std::time::Duration;

use super::{Context, Outcome};
use crate::adapters::hook::{self, Agent};
use crate::api::{Code, Span};

/// Mirror a coding agent's turns, tool calls and approvals, from one hook's JSON on stdin
// Every value is checked here and not by clap, whose status 2 would veto the agent's work.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil hook claude --print-config    # merge into ~/.claude/settings.json
  vigil hook codex --print-config     # merge into ~/.codex/hooks.json
  vigil hook gemini --print-config    # merge into ~/.gemini/settings.json")]
pub struct Args {
    /// claude, codex or gemini
    agent: Option<String>,
    /// Print the settings that make the agent call this command
    #[arg(long)]
    print_config: bool,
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
        let _ = writeln!(io::stdout(), "{:#}", hook::settings(agent)?);
        return Ok(0);
    }
    let timeout: Span = args.timeout.parse().map_err(|error| Code::Invalid.error(format!("--timeout: {error}")))?;
    leave_after(timeout.0);
    if let Err(error) = hook::record(agent, || cx.client()).await {
        warn(&error.message);
    }
    Ok(0)
}

/// The deadline needs its own thread, because reading stdin and starting the daemon block the main one.
fn leave_after(timeout: Duration) {
    let _ = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(timeout);
        warn("it took too long; raise VIGIL_HOOK_TIMEOUT, or see `vigil doctor`");
        std::process::exit(0);
    });
}

fn warn(why: &str) {
    let _ = writeln!(io::stderr(), "vigil: this hook was not recorded: {why}");
}
