//! The coding agents that vigil knows. All that is particular to one is in its own file, as its [`Habits`].

mod claude;
mod codex;
mod command;
mod gemini;

use std::path::{Path, PathBuf};

use strum::IntoEnumIterator;

pub use self::claude::{PrefixedString, prefixed_string};
use self::command::{Invocation, Rewritten};
use super::hook::Event;
use super::mirror::{Fields, Sign, Step};
use crate::api::{Code, Launch, Result, Session, Text};

/// A coding agent that has hooks.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
    strum::IntoStaticStr,
    clap::ValueEnum,
)]
#[strum(serialize_all = "lowercase")]
pub enum Agent {
    Claude,
    Codex,
    Gemini,
}

/// What vigil has to know of one agent.
pub struct Habits {
    /// Its name for people.
    pub product: &'static str,
    /// The file that holds its hooks, for the user that this process is of.
    pub settings: fn() -> Option<PathBuf>,
    /// Whether it reads that file with comments in it.
    pub settings_have_comments: bool,
    /// The switches in that file that turn all hooks off, each as a JSON pointer with its value.
    pub hooks_off: &'static [(&'static str, bool)],
    /// What its user still has to do once the hooks are there.
    pub after_setup: &'static str,
    /// Whether it will run the hooks in this file, as far as its other files show.
    pub trusts_hooks: fn(&Path) -> bool,
    /// The hook events that vigil listens to.
    pub events: &'static [Event],
    /// The id of the conversation that a hook is of.
    pub conversation: fn(&Fields) -> Option<String>,
    /// Whether it could not load that conversation again from its transcript.
    pub is_unsaved: fn(&Fields) -> bool,
    /// None if no hook of its can answer an approval.
    pub decisions: Option<Decisions>,
    /// What a line of its transcript says that no hook does.
    pub transcript: fn(&Fields) -> Vec<Sign>,
    /// What the title of its terminal says, if vigil has to go by that.
    pub title: Option<fn(&str) -> Title>,
    /// Whether a process with these arguments is a server that hosts the sessions of other processes.
    pub is_shared_server: fn(&[&str]) -> bool,
    /// Rewrites its arguments to continue the conversation with this id, or to begin an empty one.
    resume: fn(&[Text], Option<&str>) -> Option<Rewritten>,
}

/// How an agent's hook answers an approval.
pub struct Decisions {
    /// The hook that may.
    pub event: &'static str,
    /// Whether allowing or refusing is a whole answer to this request, from an agent with these arguments.
    pub suffice: fn(&Fields, &[&str]) -> bool,
    /// Set if the agent holds its own prompt back while the hook runs. It shows this text meanwhile.
    pub instead_of_prompt: Option<&'static str>,
}

/// What an agent's terminal title shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Title {
    Asking,
    Working,
    Other,
}

impl Agent {
    pub fn habits(self) -> &'static Habits {
        match self {
            Self::Claude => &claude::HABITS,
            Self::Codex => &codex::HABITS,
            Self::Gemini => &gemini::HABITS,
        }
    }

    /// What a hook's payload says, or None if vigil does not listen to its event.
    pub fn read(self, hook: &Fields) -> Option<Vec<Step>> {
        let name = hook.text("hook_event_name")?;
        self.habits().events.iter().find(|(event, _)| *event == name).map(|(_, steps)| steps(hook))
    }
}

/// A directory that `variable` names, if it is set and not empty.
fn directory_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// How to launch an agent so that it continues a conversation.
#[derive(Debug, PartialEq)]
pub struct Resumed {
    pub command: Vec<Text>,
    /// Set if the agent had made a worktree for itself, where it has to go on.
    pub directory: Option<Text>,
}

/// `command`, rewritten to continue `session` and not to send its first prompt again.
pub fn resumed(command: &[Text], session: &Session) -> Result<Resumed> {
    let cannot = |why: String| Code::Unsupported.error(format!("vigil cannot resume this conversation: {why}"));
    let agent: Agent = session.agent.parse().map_err(|_| cannot(format!("it does not know {:?}", session.agent)))?;
    let unnamed = "launch the agent itself, or a script with its name that passes its arguments on";
    let invocation = Invocation::of(command, agent)
        .ok_or_else(|| cannot(format!("the command does not plainly run {agent}; {unnamed}")))?;
    let Rewritten { arguments, left_worktree } =
        (agent.habits().resume)(&invocation.arguments, (!session.empty).then_some(&session.id))
            .ok_or_else(|| cannot(format!("{agent} takes no conversation in the mode that it was launched in")))?;
    Ok(Resumed { command: invocation.with(arguments), directory: session.directory.clone().filter(|_| left_worktree) })
}

/// A variable that keeps the work of this launch's agent in its own run. It is set unless the launch names it.
pub fn variable(launch: &Launch) -> Option<(&'static str, &'static str)> {
    codex::variable(&launch.command)
}

/// How the work of this launch would leave its run, or could not be resumed, each with the fix.
pub fn warnings(launch: &Launch) -> Vec<String> {
    [claude::warning(launch), codex::warning(launch), tmux_warning(launch), hibernation_warning(launch)]
        .into_iter()
        .flatten()
        .map(Into::into)
        .collect()
}

fn hibernation_warning(launch: &Launch) -> Option<&'static str> {
    let is_unnamed = |agent| Invocation::of(&launch.command, agent).is_none();
    (launch.hibernate_after.is_some() && Agent::iter().all(is_unnamed)).then_some(
        "--hibernate-after has no effect, since vigil could not resume this command; \
         launch the agent itself, with --cwd for its directory",
    )
}

fn tmux_warning(launch: &Launch) -> Option<&'static str> {
    let (program, arguments) = launch.command.split_first()?;
    let words = command::words(arguments);
    let has_own_server = words
        .iter()
        .take_while(|word| **word != "--")
        .any(|word| word.starts_with("-L") || word.starts_with("-S") || *word == "-D");
    let makes_session = words.is_empty() || words.iter().any(|word| matches!(*word, "new" | "new-session"));
    (Path::new(&program.0).ends_with("tmux") && makes_session && !has_own_server).then_some(
        "tmux runs its sessions in one shared server, which is either outside this run or ends with it; \
         use `vigil run -d -t` in place of tmux, or add `-L NAME` to tmux and `--leftovers keep` to the run",
    )
}

#[cfg(test)]
mod tests;
