//! The commands, one file for each verb.

mod apply;
mod approval;
mod archive;
mod attach;
mod backup;
mod capture;
mod completions;
mod context;
mod daemon;
mod describe;
mod dial_stdio;
mod doctor;
mod each;
mod events;
mod exec;
mod fleet;
mod heartbeat;
mod help;
mod hibernate;
mod history;
mod hook;
mod identify;
mod inspect;
mod item;
mod keeper;
mod kill;
mod label;
mod logs;
mod manual;
mod output;
mod pause;
mod place;
mod probe;
mod prune;
mod ps;
mod queue;
mod remote;
mod restart;
mod restore;
mod resume;
mod rm;
mod run;
mod send;
mod service;
mod setup;
mod shell;
mod start;
mod stop;
mod table;
mod text;
mod top;
mod track;
mod tree;
mod usage;
mod wait;
mod wrap;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::atomic::Ordering;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::context::Context;
use self::remote::Manner;
pub use self::shell::main as shell_main;
use crate::api::Code;
use crate::foreground::status;

/// What a verb ends with: an exit status, or a failure to report.
type Outcome = crate::api::Result<u8>;

const ABOUT: &str = "Run AI agents, each in a cgroup of its own, and know from the kernel what is alive";
const EXAMPLES: &str = "Examples:
  vigil run -- sh -c 'echo hi; exit 3'
  vigil run -d --name fixer -- claude -p 'fix the build'
  vigil logs -f fixer
  vigil stop fixer

The first command starts the daemon. `vigil help COMMAND` explains each one.";

#[derive(Debug, Parser)]
#[command(name = "vigil", version, about = ABOUT, long_about = None, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    verb: Verb,
}

// The options that every verb has.
#[derive(Debug, Args)]
struct Options {
    #[command(flatten)]
    context: Context,
    /// Use the vigil of this directory, whatever VIGIL_HOME and VIGIL_SOCKET say
    #[arg(long, global = true, value_name = "DIR", value_hint = clap::ValueHint::DirPath, display_order = 902)]
    home: Option<OsString>,
}

#[derive(Debug, Subcommand)]
enum Verb {
    Run(run::Args),
    Wrap(wrap::Args),
    Exec(exec::Args),
    Start(start::Args),
    Restart(restart::Args),
    #[command(aliases = ["ls", "list"])]
    Ps(ps::Args),
    Inspect(inspect::Args),
    History(history::Args),
    Wait(wait::Args),
    Stop(stop::Args),
    Kill(kill::Args),
    Pause(pause::Args),
    Resume(resume::Args),
    Label(label::Args),
    Hibernate(hibernate::Args),
    Archive(archive::Args),
    Rm(rm::Args),
    Prune(prune::Args),
    Logs(logs::Args),
    Events(events::Args),
    Send(send::Args),
    Attach(attach::Args),
    Capture(capture::Args),
    Item(item::Args),
    Approval(approval::Args),
    Track(track::Args),
    Identify(identify::Args),
    Probe(probe::Args),
    Setup(setup::Args),
    Hook(hook::Args),
    Apply(apply::Args),
    Queue(queue::Args),
    Heartbeat(heartbeat::Args),
    Top(top::Args),
    Daemon(daemon::Args),
    Service(service::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    #[command(hide = true)]
    Shell(shell::Args),
    #[command(hide = true)]
    Keeper(keeper::Args),
    #[command(hide = true)]
    DialStdio(dial_stdio::Args),
    #[command(hide = true)]
    Manual(manual::Args),
}

/// The whole command line, for completions and the manual.
fn command() -> clap::Command {
    Cli::command()
}

/// The command line with only one verb, if `name` is a frequent one. An agent starts this binary for every tool call, and building the
/// options of all verbs would take longer than parsing them.
fn command_for(name: OsString) -> Option<clap::Command> {
    let verb = match name.to_str()? {
        "exec" => exec::Args::augment_args(clap::Command::new("exec")),
        "hook" => hook::Args::augment_args(clap::Command::new("hook")),
        "run" => run::Args::augment_args(clap::Command::new("run")),
        "wrap" => wrap::Args::augment_args(clap::Command::new("wrap")),
        "probe" => probe::Args::augment_args(clap::Command::new("probe")),
        "daemon" => daemon::Args::augment_args(clap::Command::new("daemon")),
        "keeper" => keeper::Args::augment_args(clap::Command::new("keeper")),
        _ => return None,
    };
    Some(Options::augment_args(clap::Command::new("vigil")).subcommand(verb))
}

// Inlined, each verb would add its future to one stack frame, whose every page is touched at each start.
#[inline(never)]
fn perform<A>(verb: impl AsyncFnOnce(A, &Context) -> Outcome, args: A, cx: &Context) -> Outcome {
    block_on(verb(args, cx))
}

fn block_on(verb: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Code::Internal.error(format!("cannot make an event loop: {error}")))?;
    let outcome = runtime.block_on(verb);
    // Dropping it would wait for a thread that is reading standard input.
    runtime.shutdown_background();
    outcome
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let parser = std::env::args_os().nth(1).and_then(command_for).unwrap_or_else(command);
    let parsed = parser.try_get_matches().and_then(|given| Ok((Cli::from_arg_matches(&given)?, given)));
    let (Cli { options: Options { context: mut cx, home }, verb }, given) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return usage::report(error).into(),
    };
    let chosen = home.map_or(Ok(()), |dir| crate::home::choose(dir.as_ref()));
    ExitCode::from(chosen.and_then(|()| route(verb, &given, &mut cx)).unwrap_or_else(|error| {
        cx.report(&error);
        status::FAILURE
    }))
}

/// Decides on which machine the verb runs. Most run here under `--host` too, and only their requests travel.
fn route(verb: Verb, given: &ArgMatches, cx: &mut Context) -> Outcome {
    let Some(host) = cx.host().cloned() else { return dispatch(verb, cx) };
    let is_argument = given.value_source("host") == Some(ValueSource::CommandLine);
    if let Some(fleet) = cx.fleet()? {
        fleet
            .waits_for_launch
            .store(matches!(verb, Verb::Wait(_) | Verb::Logs(_) | Verb::Attach(_)), Ordering::Relaxed);
    }
    let manner = match (&verb, given.subcommand()) {
        (Verb::Run(_), _) if host.fleet().is_some() => return dispatch(verb, cx),
        (Verb::Run(_), Some((_, run))) if !run.get_flag("detach") => Manner::Foreground,
        (Verb::Daemon(_), Some((_, daemon))) if daemon.subcommand_name() == Some("run") => Manner::Foreground,
        (Verb::Run(_) | Verb::Identify(_) | Verb::Daemon(_) | Verb::Service(_) | Verb::Doctor(_), _) => Manner::Answer,
        (Verb::Setup(_), _) => Manner::Answer,
        (Verb::Probe(_), _) => Manner::Probe,
        _ if !is_about_its_caller(&verb) => return dispatch(verb, cx),
        _ if is_argument => {
            return Err(Code::Invalid.error("this command is about the process that calls it, so it takes no --host"));
        }
        _ => {
            cx.stay_local();
            return dispatch(verb, cx);
        }
    };
    perform(async |manner, cx| remote::run(&host, manner, is_argument, cx).await, manner, cx)
}

fn is_about_its_caller(verb: &Verb) -> bool {
    matches!(
        verb,
        Verb::Exec(_)
            | Verb::Wrap(_)
            | Verb::Shell(_)
            | Verb::Hook(_)
            | Verb::Heartbeat(heartbeat::Args { reference: None })
            | Verb::DialStdio(_)
    )
}

fn dispatch(verb: Verb, cx: &Context) -> Outcome {
    match verb {
        Verb::Run(args) => perform(run::run, args, cx),
        Verb::Wrap(args) => cx.or_125(perform(wrap::run, args, cx)),
        Verb::Exec(args) => cx.or_125(perform(exec::run, args, cx)),
        Verb::Start(args) => perform(start::run, args, cx),
        Verb::Restart(args) => perform(restart::run, args, cx),
        Verb::Ps(args) => perform(ps::run, args, cx),
        Verb::Inspect(args) => perform(inspect::run, args, cx),
        Verb::History(args) => perform(history::run, args, cx),
        Verb::Wait(args) => cx.or_125(perform(wait::run, args, cx)),
        Verb::Stop(args) => perform(stop::run, args, cx),
        Verb::Kill(args) => perform(kill::run, args, cx),
        Verb::Pause(args) => perform(pause::run, args, cx),
        Verb::Resume(args) => perform(resume::run, args, cx),
        Verb::Label(args) => perform(label::run, args, cx),
        Verb::Hibernate(args) => perform(hibernate::run, args, cx),
        Verb::Archive(args) => perform(archive::run, args, cx),
        Verb::Rm(args) => perform(rm::run, args, cx),
        Verb::Prune(args) => perform(prune::run, args, cx),
        Verb::Logs(args) => perform(logs::run, args, cx),
        Verb::Events(args) => perform(events::run, args, cx),
        Verb::Send(args) => perform(send::run, args, cx),
        Verb::Attach(args) => perform(attach::run, args, cx),
        Verb::Capture(args) => perform(capture::run, args, cx),
        Verb::Item(args) => perform(item::run, args, cx),
        Verb::Approval(args) => perform(approval::run, args, cx),
        Verb::Track(args) => perform(track::run, args, cx),
        Verb::Identify(args) => identify::run(args, cx),
        Verb::Probe(args) => probe::run(args, cx),
        Verb::Setup(args) => setup::run(args, cx),
        Verb::Hook(args) => perform(hook::run, args, cx),
        Verb::Apply(args) => perform(apply::run, args, cx),
        Verb::Queue(args) => perform(queue::run, args, cx),
        Verb::Heartbeat(args) => perform(heartbeat::run, args, cx),
        Verb::Top(args) => perform(top::run, args, cx),
        Verb::Daemon(args) => daemon::run(args, cx),
        Verb::Service(args) => perform(service::run, args, cx),
        Verb::Doctor(args) => perform(doctor::run, args, cx),
        Verb::Completions(args) => perform(completions::run, args, cx),
        Verb::Shell(args) => cx.or_125(perform(shell::run, args, cx)),
        Verb::Keeper(args) => keeper::run(args),
        Verb::DialStdio(args) => perform(dial_stdio::run, args, cx),
        Verb::Manual(args) => perform(manual::run, args, cx),
    }
}
