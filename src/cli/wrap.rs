//! `vigil wrap`.

use std::io::Write;
use std::time::Duration;

use super::run::options;
use super::{Context, Outcome, context};
use crate::adapters::takeover::Protocol;
use crate::api::{Code, Launch, Result, Run, Span};
use crate::foreground;
use crate::lifecycle::check_name;
use crate::linux::{caller, signals};

/// How long a kept agent waits for its next host, unless `--keep-for` says.
const KEEP_FOR: Span = Span(Duration::from_secs(600));

/// Stand in for an agent's command, in the settings of a program that launches agents
///
/// To that program, the host, it is the command: it has the same streams, passes signals on to the command's
/// process group, and ends with the same status or signal. If it is killed, the whole run is. If the host dies,
/// the run is stopped, or with --keep waits for the restarted host. No environment is stored.
#[derive(Debug, clap::Args)]
#[command(mut_args(hide_if_detached_only))]
#[command(after_help = "Examples:
  vigil wrap --label-from task=PAPERCLIP_RUN_ID -- claude
  vigil wrap --keep --name-from PASEO_AGENT_ID -- codex app-server")]
pub struct Args {
    /// Take the agent's name from this variable, if it is set
    #[arg(long, value_name = "VAR")]
    name_from: Option<String>,
    /// Take a label's value from a variable, if it is set; may be repeated
    #[arg(long, value_name = "KEY=VAR", value_parser = label_source)]
    label_from: Vec<(String, String)>,
    /// Let the agent outlive its host; the next `wrap --keep` of its name takes it back
    #[arg(long, conflicts_with = "tty", help_heading = "Keeping")]
    keep: bool,
    /// Stop a kept agent that has had no host for this long [default: 10m]
    #[arg(long, value_name = "DURATION", requires = "keep", help_heading = "Keeping")]
    keep_for: Option<Span>,
    /// What the agent and its host speak; codex and acp are also mirrored as items
    #[arg(long, value_enum, default_value_t, conflicts_with_all = ["acp", "tty"], help_heading = "Keeping")]
    protocol: Spoken,
    /// Write one line of JSON to this descriptor, with the run and whether it was taken over
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(3..), help_heading = "Keeping")]
    report_fd: Option<i32>,
    #[command(flatten)]
    common: options::Common,
    #[command(flatten)]
    launched: options::Launched,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Spoken {
    /// With --keep, tell it from the host's first line
    #[default]
    Auto,
    /// Claude Code's stream-json
    Claude,
    /// Codex's app-server
    Codex,
    /// The Agent Client Protocol
    Acp,
    /// Anything else, which is passed on unread
    Bytes,
}

impl Spoken {
    fn protocol(self) -> Option<Protocol> {
        match self {
            Self::Auto => None,
            Self::Claude => Some(Protocol::Claude),
            Self::Codex => Some(Protocol::Codex),
            Self::Acp => Some(Protocol::Acp),
            Self::Bytes => Some(Protocol::Bytes),
        }
    }
}

fn hide_if_detached_only(option: clap::Arg) -> clap::Arg {
    let needs_detach = matches!(option.get_id().as_str(), "interactive" | "hibernate_after")
        || option.get_help_heading().is_some_and(|it| it.contains("-d"));
    option.hide(needs_detach)
}

fn label_source(text: &str) -> Result<(String, String), &'static str> {
    let (key, name) =
        text.split_once('=').filter(|(key, name)| !key.is_empty() && !name.is_empty()).ok_or("write it as KEY=VAR")?;
    Ok((key.to_owned(), name.to_owned()))
}

/// A host often runs the same command without its variables, to ask for its version, so one may be missing.
fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let inherited =
        |fd| caller::take_inherited(fd).ok_or_else(|| Code::Invalid.error(format!("--report-fd {fd} is not open")));
    let report_to = args.report_fd.map(inherited).transpose()?;
    let report = |run: &Run, taken_over: bool| {
        if let (Some(fd), Ok(line)) =
            (report_to, context::to_json(&serde_json::json!({ "taken_over": taken_over, "run": run })))
        {
            let _ = std::fs::File::from(fd).write_all((line + "\n").as_bytes());
        }
    };

    let mut launch = Launch { wrap: true, ..super::run::sized(args.launched.launch(&args.common)?) };
    if let Some((from, name)) = args.name_from.as_deref().and_then(|from| Some((from, variable(from)?))) {
        check_name(&name).map_err(|why| Code::Invalid.error(format!("{from} cannot name the agent: {why}")))?;
        launch.name = Some(name);
    }
    launch.labels.extend(args.label_from.into_iter().filter_map(|(key, from)| Some((key, variable(&from)?))));
    if args.keep && launch.name.is_none() && args.name_from.is_none() {
        return Err(Code::Invalid.error("--keep needs --name or --name-from, by which the next host finds the agent"));
    }
    let protocol = args.protocol.protocol().or(std::mem::take(&mut launch.acp).then_some(Protocol::Acp));

    let (client, remove) = (cx.client()?, launch.remove);
    // Nobody could come back for an agent with no name.
    let ended = if args.keep && launch.name.is_some() {
        launch.keep = Some(args.keep_for.unwrap_or(KEEP_FOR));
        let mut id = None;
        let note = |run: &Run, taken_over| {
            id = Some(run.id);
            report(run, taken_over);
        };
        let ended = foreground::kept::run(&client, launch, protocol, note).await;
        foreground::run::remove(&client, id.filter(|_| remove)).await;
        ended
    } else {
        foreground::run::run(&client, launch, protocol, |run| report(run, false)).await
    };
    if let Some(signal) = ended.as_ref().ok().and_then(|ended| ended.fatal_signal()) {
        signals::die_of(signal.0);
    }
    super::run::status_of(ended, &client, cx).await
}
