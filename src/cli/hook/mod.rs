//! `vigil hook`: records one of a coding agent's hook events.
//!
//! An agent reads a hook's stdout as a decision and its status 2 as a veto, and waits for it. So this prints nothing
//! there, returns 0 whatever became of the event, and gives up at a deadline.

mod caller;
mod events;

use std::io::{self, Read, Write};
use std::time::Duration;

use serde_json::{Map, Value, json};

use self::events::Agent;
use super::mirror::{self, Fields};
use super::{Context, Outcome};
use crate::api::{Code, Result, Span};

/// The largest payload that is mirrored.
const PAYLOAD_BYTES: u64 = 64 << 20;
/// The label of a run whose items `--acp` mirrors already.
const ACP_LABEL: &str = "vigil.acp";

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
        let _ = writeln!(io::stdout(), "{:#}", settings(agent)?);
        return Ok(0);
    }
    let timeout: Span = args.timeout.parse().map_err(|error| Code::Invalid.error(format!("--timeout: {error}")))?;
    leave_after(timeout.0);
    if let Err(error) = record(agent, cx).await {
        warn(&error.message);
    }
    Ok(0)
}

/// A thread, because reading stdin and starting the daemon block this one.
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

async fn record(agent: Agent, cx: &Context) -> Result<()> {
    let payload = read_payload()?;
    let hook: Fields = serde_json::from_str(&payload)
        .map_err(|error| Code::Invalid.error(format!("stdin is not a JSON object: {error}")))?;
    let Some(steps) = agent.read(&hook) else {
        return Ok(());
    };
    let client = cx.client()?;
    let run = caller::run(&client, agent).await?;
    if run.labels.contains_key(ACP_LABEL) {
        return Ok(());
    }
    let session = hook.text("session_id").filter(|session| !session.is_empty());
    for step in &steps {
        mirror::record(&client, &run.id, session.as_deref(), step).await?;
    }
    Ok(())
}

/// Reads all of stdin, also past the limit, so that the agent's write does not fail.
fn read_payload() -> Result<String> {
    let mut payload = Vec::new();
    let read = io::stdin().take(PAYLOAD_BYTES).read_to_end(&mut payload);
    match read.and_then(|_| io::copy(&mut io::stdin(), &mut io::sink())) {
        Ok(0) => Ok(String::from_utf8_lossy(&payload).into_owned()),
        Ok(_) => Err(Code::TooLarge.error(format!("its JSON is over {} MiB", PAYLOAD_BYTES >> 20))),
        Err(error) => Err(Code::Invalid.error(format!("cannot read stdin: {error}"))),
    }
}

/// The three agents share this shape. The path is absolute, since an agent may give its hooks another `PATH`.
fn settings(agent: Agent) -> Result<Value> {
    let binary = std::env::current_exe().ok();
    let quoted = binary.as_deref().and_then(|path| shlex::try_quote(path.to_str()?).ok());
    let quoted = quoted.ok_or_else(|| Code::Unsupported.error("vigil's own path is unreadable or not UTF-8"))?;
    let entry = json!([{ "hooks": [{ "type": "command", "command": format!("{quoted} hook {agent}") }] }]);
    let hooks: Map<_, _> = agent.events().map(|(event, _)| (event.to_string(), entry.clone())).collect();
    Ok(json!({ "hooks": hooks }))
}
