//! `vigil-shell` and `vigil shell`: one shell string as a subagent, or plainly where that cannot be.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use super::run::options::entry;
use super::{Context, Outcome, output, status};
use crate::adapters::agents::{PrefixedString, prefixed_string};
use crate::adapters::hook::SHELL_LABEL;
use crate::adapters::settings::HookCommand;
use crate::api::{Launch, Leftovers, Run, Text};
use crate::client::{Request, Retry, fresh_key};
use crate::foreground::in_place::InPlaceRun;
use crate::linux::caller;
use crate::linux::cgroup::{group, mount};

/// How long a daemon that is there, and does not answer, may hold up a command.
const PATIENCE: Duration = Duration::from_secs(3);

const USAGE: &str = "Usage: vigil-shell [-c] COMMAND [NAME [ARGUMENT...]]

Runs one shell string. Inside a vigil run it is a subagent, and what it leaves in the background
lives on until the agent ends. Elsewhere, or without a daemon, it just runs.

The shell is $VIGIL_SHELL, or $SHELL if that is bash or zsh, or /bin/bash, or /bin/sh.

Example:
  CLAUDE_CODE_SHELL_PREFIX=$(command -v vigil-shell) vigil run -- claude
";

/// Run one shell string as a subagent, as vigil-shell does
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The string, then $0 and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

/// Runs the command line of `vigil-shell`.
pub fn main() -> ExitCode {
    let words: Vec<_> = env::args_os().skip(1).collect();
    let answer = |text: &str| output::print(text).map_or(status::FAILURE, |()| status::SUCCESS);
    ExitCode::from(match words.first().map(|word| word.to_str()) {
        Some(Some("--help" | "-h")) => answer(USAGE),
        Some(Some("--version" | "-V")) => answer(&format!("vigil-shell {}\n", crate::VERSION)),
        Some(_) => {
            let outcome = super::block_on(run(Args { words: words.clone() }, &Context::default()));
            outcome.unwrap_or_else(|_| run_plainly(&shell_command(words)))
        }
        None => {
            output::note(format_args!("a shell string is missing\n\n{USAGE}"));
            status::USAGE
        }
    })
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let command = shell_command(args.words);
    Ok(supervised(&command, cx).await.unwrap_or_else(|| run_plainly(&command)))
}

/// Agents write their strings for bash or zsh, whatever the user's login shell is.
fn shell() -> PathBuf {
    let named = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let fits = |path: &PathBuf| matches!(path.file_name().and_then(OsStr::to_str), Some("bash" | "zsh"));
    let mut usual = named("SHELL").filter(fits).into_iter().chain([PathBuf::from("/bin/bash")]);
    named("VIGIL_SHELL").or_else(|| usual.find(|path| path.exists())).unwrap_or_else(|| "/bin/sh".into())
}

fn shell_command(words: Vec<OsString>) -> Vec<OsString> {
    let flag = words.first().is_some_and(|word| word == "-c");
    [shell().into(), "-c".into()].into_iter().chain(words.into_iter().skip(flag.into())).collect()
}

/// A cgroup namespace shows a run's cgroup as the root, and then only the daemon can tell.
fn may_be_in_a_run() -> bool {
    mount::membership("self").map_or(true, |path| path == Path::new("/") || group::runs_in(&path).next().is_some())
}

/// The command as its run is to show it. None for an agent's hooks and other helpers, which are no work of its model's.
fn as_written(command: &[OsString]) -> Option<Vec<Text>> {
    let mut shown: Vec<_> = command.iter().cloned().map(Text).collect();
    let script = command.get(2).and_then(|script| script.to_str()).unwrap_or_default();
    match prefixed_string(script, env::var_os("CLAUDE_PROJECT_DIR").is_some()) {
        PrefixedString::Command(written) => shown[2] = written.into(),
        PrefixedString::Other if HookCommand::parse(script).is_none() => {}
        PrefixedString::Other | PrefixedString::Helper => return None,
    }
    Some(shown)
}

/// The command's status. None if, and only if, it has not been executed.
async fn supervised(command: &[OsString], cx: &Context) -> Option<u8> {
    if !may_be_in_a_run() {
        return None;
    }
    let client = cx.client().ok()?.without_autostart();
    let mut launch = Launch {
        command: as_written(command)?,
        cwd: env::current_dir().ok().map(Text::from),
        labels: [(SHELL_LABEL.to_owned(), "1".to_owned())].into(),
        leftovers: Leftovers::Keep,
        in_place: true,
        ..Launch::default()
    };
    let request = Request::launch(&launch, &fresh_key()).ok()?.retry(Retry::Never);
    let run: Run = tokio::time::timeout(PATIENCE, client.call(request)).await.ok()?.ok()?;
    launch.command = command.iter().cloned().map(Text).collect();
    let env: Vec<_> = env::vars_os().map(|(name, value)| entry(name, value)).collect();
    InPlaceRun { client: &client, launch: &launch, run: &run, patience: PATIENCE }.execute(&env, None).await.ok()
}

/// Becomes the shell. It returns only if that fails.
fn run_plainly(words: &[OsString]) -> u8 {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let error = caller::replace_with(command);
    output::note(format_args!("cannot exec {:?}: {error}", words[0]));
    if error.kind() == std::io::ErrorKind::NotFound { status::NOT_FOUND } else { status::CANNOT_LAUNCH }
}
