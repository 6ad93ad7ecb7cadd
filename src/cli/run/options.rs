//! The options of `run` and `exec`, and the launch that they describe.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{env, io};

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};

use crate::api::{Code, Launch, Leftovers, Restart, Result, Size, Span, Text};
use crate::linux::{caller, process};

/// What `run` and `exec` share.
#[derive(Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Common {
    /// The agent's name [default: generated]
    #[arg(long)]
    name: Option<String>,
    /// Tag the run; may be repeated
    #[arg(long, value_name = "K=V", value_parser = label)]
    label: Vec<(String, String)>,
    /// Run in this directory
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Set a variable; may be repeated
    #[arg(short, long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, OsString)>,
    /// Remove a variable; may be repeated
    #[arg(long, value_name = "K")]
    unset_env: Vec<OsString>,
    /// Pass on no variable but those of --env
    #[arg(long)]
    clear_env: bool,
    /// The time between TERM and KILL [default: 10s]
    #[arg(long, value_name = "DURATION", help_heading = "Ending")]
    grace: Option<Span>,
    /// Stop the run after this long
    #[arg(long, value_name = "DURATION", help_heading = "Ending")]
    timeout: Option<Span>,
    /// Stop the run after this long without a `vigil heartbeat`
    #[arg(long, value_name = "DURATION", help_heading = "Ending")]
    heartbeat: Option<Span>,
    /// What happens to descendants when the main process ends [default: stop]
    #[arg(long, value_name = "WHAT", help_heading = "Ending")]
    #[arg(value_parser = PossibleValuesParser::new(["stop", "keep"]).try_map(|word| word.parse::<Leftovers>()))]
    leftovers: Option<Leftovers>,
    /// Let this subagent outlive its parent's own end
    #[arg(long, help_heading = "Ending")]
    background: bool,
    /// The memory limit of the run and its subagents, such as 4G
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    memory: Option<Size>,
    /// Their CPU limit, such as 0.5
    #[arg(long, value_name = "CORES", help_heading = "Limits", value_parser = cores)]
    cpus: Option<f64>,
    /// Their limit on processes and threads
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pids: Option<u32>,
    /// Deny the run any signal to a process outside itself; unless you are root, sudo then fails in it
    #[arg(long, help_heading = "Limits")]
    isolate_signals: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// What only a run that vigil itself starts can have.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Launched {
    /// With -d, keep stdin open for `vigil send`
    #[arg(short, long)]
    interactive: bool,
    /// Give the run a terminal that vigil holds, for `attach`, `send` and `capture`
    #[arg(short, long)]
    tty: bool,
    /// The lines of scrollback that the terminal keeps [default: 10000]
    #[arg(long, value_name = "LINES", requires = "tty")]
    scrollback: Option<u32>,
    /// Launch as a subagent of this run [default: the run that the caller is in]
    #[arg(long, value_name = "REF")]
    parent: Option<String>,
    /// Launch a top-level run from inside another
    #[arg(long, conflicts_with = "parent")]
    no_parent: bool,
    /// Mirror Agent Client Protocol prompts, tool calls and permission requests as items
    #[arg(long, conflicts_with = "tty")]
    acp: bool,
    /// Delete the run, its log and its stored environment once it has ended
    #[arg(long, help_heading = "Ending")]
    rm: bool,
    /// Stop the run after this long without output
    #[arg(long, value_name = "DURATION", help_heading = "Ending")]
    idle_timeout: Option<Span>,
    /// Stop the run after this long without a report from its agent; time in a tool call or an approval does not count
    #[arg(long, value_name = "DURATION", help_heading = "Ending")]
    activity_timeout: Option<Span>,
    /// Hibernate the agent once it has been idle and silent for this long
    #[arg(long, value_name = "DURATION", help_heading = "Ending", conflicts_with = "rm")]
    hibernate_after: Option<Span>,
    /// Stop the run when this process dies
    #[arg(long, value_name = "PID", help_heading = "Ending")]
    owner: Option<u32>,
    /// The most output that is kept of each stream
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    log_max: Option<Size>,
    /// At the log cap, hold the writer until a reader has taken the bytes
    #[arg(long, help_heading = "Limits")]
    lossless: bool,
    /// When to replace the run after it ends [default: never]
    #[arg(long, value_name = "WHEN", help_heading = "Restarts (with -d)")]
    #[arg(value_parser = PossibleValuesParser::new(["never", "on-failure", "always"]).try_map(|word| word.parse::<Restart>()))]
    restart: Option<Restart>,
    /// The first delay, which doubles; jitter adds up to 25% [default: 1s]
    #[arg(long, value_name = "DURATION", help_heading = "Restarts (with -d)")]
    backoff: Option<Span>,
    /// The longest delay [default: 32 times the first]
    #[arg(long, value_name = "DURATION", help_heading = "Restarts (with -d)")]
    max_backoff: Option<Span>,
    /// Give up after this many restarts in a row
    #[arg(long, value_name = "N", help_heading = "Restarts (with -d)")]
    max_restarts: Option<u32>,
    /// A run that lasts this long resets the delay and the count [default: 60s]
    #[arg(long, value_name = "DURATION", help_heading = "Restarts (with -d)")]
    healthy_after: Option<Span>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

pub fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let bytes = text.as_bytes();
    let at = bytes.iter().position(|byte| *byte == b'=').filter(|at| *at > 0).ok_or("write it as NAME=VALUE")?;
    Ok((Text::from(bytes[..at].to_vec()).0, Text::from(bytes[at + 1..].to_vec()).0))
}

/// JSON has no NaN or infinity, which would arrive as no limit at all.
fn cores(text: &str) -> Result<f64, &'static str> {
    let cores = text.parse().ok().filter(|cores: &f64| cores.is_finite() && *cores > 0.0);
    cores.ok_or("write a number of cores above 0, such as 0.5")
}

/// The current directory by the name that the shell has for it, unless that no longer leads there.
fn shells_directory() -> io::Result<PathBuf> {
    let identity = |dir: &Path| dir.metadata().ok().map(|found| (found.dev(), found.ino()));
    let leads_here =
        |dir: &PathBuf| dir.is_absolute() && identity(dir).is_some_and(|it| identity(".".as_ref()) == Some(it));
    let real = env::current_dir()?;
    Ok(env::var_os("PWD").map(PathBuf::from).filter(|dir| *dir != real && leads_here(dir)).unwrap_or(real))
}

/// `NAME=VALUE`.
pub fn entry(mut name: OsString, value: OsString) -> OsString {
    name.push("=");
    name.push(value);
    name
}

impl Common {
    /// The launch, without its directory and environment.
    pub fn launch(&self) -> Launch {
        Launch {
            command: self.command.iter().cloned().map(Text).collect(),
            name: self.name.clone(),
            labels: self.label.iter().cloned().collect(),
            grace: self.grace,
            timeout: self.timeout,
            heartbeat: self.heartbeat,
            leftovers: self.leftovers.unwrap_or_default(),
            background: self.background,
            memory: self.memory,
            cpus: self.cpus,
            pids: self.pids,
            isolate_signals: self.isolate_signals,
            ..Launch::default()
        }
    }

    /// The caller's environment with the changes asked for.
    pub fn environment(&self) -> BTreeMap<OsString, OsString> {
        let moved = self.cwd.as_ref().and_then(|_| self.directory().ok()).map(|dir| ("PWD".into(), dir.0));
        let inherited =
            env::vars_os().chain(moved).filter(|(name, _)| !self.clear_env && !self.unset_env.contains(name));
        inherited.chain(self.env.iter().cloned()).collect()
    }

    /// The directory with its symbolic links kept, so that a restart follows a link that has moved.
    pub fn directory(&self) -> Result<Text> {
        let found = match &self.cwd {
            Some(dir) if dir.is_absolute() => Ok(dir.clone()),
            Some(dir) => shells_directory().map(|current| current.join(dir)),
            None => shells_directory(),
        };
        // `PWD` may hold no `..`, which after a link does not lead to the part before it.
        let found = found.map(|dir| match dir.components().any(|part| part == Component::ParentDir) {
            true => dir.canonicalize().unwrap_or(dir),
            false => dir.components().collect(),
        });
        found.map(Text::from).map_err(|error| {
            Code::Invalid.error(format!("cannot find the current directory: {error}; give an absolute --cwd"))
        })
    }
}

impl Launched {
    /// The launch, without its directory and environment.
    fn options(self, common: &Common) -> Launch {
        Launch {
            interactive: self.interactive,
            tty: self.tty,
            scrollback: self.scrollback,
            parent: self.parent,
            no_parent: self.no_parent,
            acp: self.acp,
            remove: self.rm,
            idle_timeout: self.idle_timeout,
            activity_timeout: self.activity_timeout,
            hibernate_after: self.hibernate_after,
            owner: self.owner,
            log_max: self.log_max,
            lossless: self.lossless,
            restart: self.restart.unwrap_or_default(),
            backoff: self.backoff,
            max_backoff: self.max_backoff,
            max_restarts: self.max_restarts,
            healthy_after: self.healthy_after,
            ..common.launch()
        }
    }

    /// The launch for a machine that shares nothing with the caller.
    pub fn launch_elsewhere(self, common: &Common) -> Result<Launch> {
        if common.cwd.as_ref().is_some_and(|dir| dir.is_relative()) {
            return Err(Code::Invalid.error("--cwd is a directory of the node, so it must be absolute"));
        }
        let variable = |(name, value): &(OsString, OsString)| match name.to_str() {
            Some(name) => Ok((name.to_owned(), value.clone().into())),
            None => Err(Code::Invalid.error(format!("on a fleet, the name {name:?} of --env must be UTF-8"))),
        };
        Ok(Launch {
            cwd: common.cwd.clone().map(Text::from),
            env: common.env.iter().map(variable).collect::<Result<_>>()?,
            unset_env: common.unset_env.iter().cloned().map(Text).collect(),
            clear_env: common.clear_env,
            ..self.options(common)
        })
    }

    /// The whole launch, with the caller's environment, directory, umask and descriptor limit.
    pub fn launch(self, common: &Common) -> Result<Launch> {
        let mut launch = Launch {
            cwd: Some(common.directory()?),
            clear_env: true,
            umask: Some(caller::umask()),
            open_files: process::open_files(std::process::id()).map(Into::into),
            ..self.options(common)
        };
        for (name, value) in common.environment() {
            match name.into_string() {
                Ok(name) => drop(launch.env.insert(name, value.into())),
                Err(name) => launch.env_entries.push(entry(name, value).into()),
            }
        }
        Ok(launch)
    }
}
