//! Finds the run of the agent that fired a hook.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::parent_id;
use std::path::Path;

use super::SHELL_LABEL;
use crate::adapters::agents::Agent;
use crate::api::{Code, Result, Run, SELF_REF, Track};
use crate::client::Client;
use crate::linux::process::{Description, describe};

const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "fish", "ksh", "ash"];
const WRAPPERS: &[&str] = &["vigil", "vigil-shell", "env", "timeout", "nice"];

/// The agent that fired a hook.
pub struct Caller {
    pub run: Run,
    pub process: Option<Description>,
}

impl Caller {
    /// The agent's command line.
    pub fn arguments(&self) -> Vec<&str> {
        self.process.as_ref().map(arguments).unwrap_or_default()
    }
}

fn arguments(process: &Description) -> Vec<&str> {
    process.command.iter().filter_map(|word| word.to_str()).collect()
}

/// Its run is the enclosing one, or else its process as a tracked one.
pub async fn find(client: &Client, agent: Agent, session: Option<&str>) -> Result<Caller> {
    let mut between: Vec<_> =
        std::iter::successors(describe(parent_id()), |child| describe(child.parent_pid)).collect();
    let process = between.split_off(depth(&between, agent)).into_iter().next();
    let is_this_hook = |main: Option<u32>| match main {
        Some(pid) => pid == std::process::id() || between.iter().any(|process| process.pid == pid),
        // A command can get here before `vigil-shell` has reported its pid.
        None => between.iter().any(is_vigil_shell),
    };
    let run = match client.inspect(SELF_REF).await {
        // A hook that is run through `vigil-shell` may have a run of its own. The agent is its parent.
        Ok(Run { parent: Some(parent), pid, labels, .. }) if labels.contains_key(SHELL_LABEL) && is_this_hook(pid) => {
            client.inspect(&parent.to_string()).await
        }
        Err(error) if error.code == Code::NotFound => {
            let process = process.as_ref().ok_or(error)?;
            let labels = BTreeMap::from([("vigil.agent".to_owned(), agent.to_string())]);
            client.track(&Track { pid: process.pid, name: Some(name(agent, process, session)), labels }).await
        }
        enclosing => enclosing,
    };
    Ok(Caller { run: run?, process })
}

/// Each session of a shared server is tracked by itself, under the end of its id.
fn name(agent: Agent, process: &Description, session: Option<&str>) -> String {
    let own = session.filter(|_| (agent.habits().is_shared_server)(&arguments(process))).map(|session| {
        let letters: String = session.chars().filter(char::is_ascii_alphanumeric).collect();
        format!("-{}", &letters[letters.len().saturating_sub(6)..])
    });
    format!("{agent}-{}{}", process.pid, own.unwrap_or_default())
}

/// How many of `ancestors`, nearest first, exist only to run this hook.
///
/// A script may be the user's wrapper of the hook, or the agent itself. It is a wrapper if the agent is above it.
fn depth(ancestors: &[Description], agent: Agent) -> usize {
    let past_scripts =
        ancestors.iter().position(|process| !is_one_of(process, SHELLS) && !is_one_of(process, WRAPPERS));
    past_scripts
        .filter(|depth| is_named(&ancestors[*depth], agent))
        .unwrap_or_else(|| ancestors.iter().take_while(|process| runs_one_command(process)).count())
}

fn file_names(process: &Description) -> impl Iterator<Item = &str> {
    process.command.iter().map(|word| Path::new(word).file_name().and_then(|name| name.to_str()).unwrap_or(""))
}

fn is_one_of(process: &Description, programs: &[&str]) -> bool {
    file_names(process).next().is_some_and(|program| programs.contains(&program))
}

fn is_vigil_shell(process: &Description) -> bool {
    is_one_of(process, &["vigil-shell"]) || (is_one_of(process, &["vigil"]) && arguments(process).contains(&"shell"))
}

/// Whether the program, or the script that Node was given, has the agent's name.
fn is_named(process: &Description, agent: Agent) -> bool {
    let mut words = file_names(process).filter(|word| !word.starts_with('-')).take(2);
    words.any(|word| word.split(['.', '-']).next() == Some(&agent.to_string()))
}

fn runs_one_command(process: &Description) -> bool {
    let simple =
        |script: &[u8]| !script.strip_suffix(b" || true").unwrap_or(script).iter().any(|byte| b";|\n".contains(byte));
    let mut words = process.command.iter().map(|word| word.as_bytes());
    let has_script = words.any(|word| matches!(word, b"-c" | b"-lc"));
    is_one_of(process, WRAPPERS) || (is_one_of(process, SHELLS) && has_script && words.next().is_some_and(simple))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(line: &[&str]) -> Description {
        Description { pid: 2, parent_pid: 1, command: line.iter().map(|&word| word.into()).collect() }
    }

    fn depth_in(agent: Agent, lines: &[&[&str]]) -> usize {
        depth(&lines.iter().map(|line| process(line)).collect::<Vec<_>>(), agent)
    }

    #[test]
    fn the_agent_is_found_above_shells_and_wrapper_scripts() {
        let gemini: &[&str] = &["node", "--max-old-space-size=9", "/lib/gemini.js"];
        assert_eq!(depth_in(Agent::Gemini, &[gemini, gemini]), 0);
        assert_eq!(depth_in(Agent::Gemini, &[&["bash", "hook.sh"], &["/bin/sh", "-c", "a; hook.sh"], gemini]), 2);
    }

    #[test]
    fn a_renamed_agent_is_the_first_process_that_does_more_than_run_the_hook() {
        let hook: &[&str] = &["/bin/sh", "-c", "vigil hook claude || true"];
        assert_eq!(depth_in(Agent::Claude, &[hook, &["2.1.358"], &["bash"]]), 1);
        assert_eq!(depth_in(Agent::Claude, &[hook, &["bash", "agent.sh"], &["sshd"]]), 1);
    }

    #[test]
    fn vigil_shell_is_known_by_both_of_its_names() {
        assert!(is_vigil_shell(&process(&["/usr/bin/vigil-shell", "-c", "true"])));
        assert!(is_vigil_shell(&process(&["vigil", "--home", "/srv", "shell", "true"])));
        assert!(!is_vigil_shell(&process(&["vigil", "keeper"])));
        assert!(!is_vigil_shell(&process(&["env", "shell"])));
    }
}
