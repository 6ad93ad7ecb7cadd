//! Finding an agent in a command line, and taking its arguments apart.

use std::os::unix::ffi::OsStrExt;

use super::Agent;
use crate::api::Text;

/// The words as text. One that is not UTF-8 is no option and no name, so it can stand as any other plain word.
pub fn words(command: &[Text]) -> Vec<&str> {
    command.iter().map(|word| word.0.to_str().unwrap_or("?")).collect()
}

/// Whether `word` is the agent's program, a script with its name, its npm package or that package's launcher.
fn names(word: &str, agent: Agent) -> bool {
    let name = <&str>::from(agent);
    let file = word.rsplit('/').next().unwrap_or(word);
    let stem = file.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '_', '@']));
    let is_launcher = word.contains("node_modules/@") && word.contains(&format!("/{name}")) && file.ends_with("js");
    (stem || is_launcher) && !word.starts_with('-') && !word.contains('=') && !file.contains(char::is_whitespace)
}

/// The place and the text of the string in `sh -c STRING`, whatever launcher and other options the shell has.
fn script(command: &[Text]) -> Option<(usize, &str)> {
    let words = words(command);
    let is_shell =
        |word: &&str| matches!(word.rsplit('/').next(), Some("sh" | "bash" | "dash" | "zsh" | "ksh" | "fish"));
    let (mut at, mut has_string) = (words.iter().position(is_shell)? + 1, false);
    while let Some(option) = words.get(at).filter(|word| word.starts_with(['-', '+'])) {
        let letters = if option.starts_with("--") { "" } else { option };
        has_string |= letters.contains('c');
        at += if letters.ends_with(['o', 'O']) { 2 } else { 1 };
    }
    Some((at, *words.get(at)?)).filter(|_| has_string)
}

/// Whether a shell string that is the command has the agent's name anywhere in it.
pub fn script_mentions(command: &[Text], agent: Agent) -> bool {
    let parts = |letter: char| letter.is_whitespace() || ";&|()'\"".contains(letter);
    script(command).is_some_and(|(_, script)| script.split(parts).any(|word| names(word, agent)))
}

/// A command that runs an agent, split after the agent's name.
pub struct Invocation {
    launcher: Vec<Text>,
    pub arguments: Vec<Text>,
    /// What comes before the string, if the command is a shell string.
    shell: Option<Vec<Text>>,
}

impl Invocation {
    /// A shell string counts only if it is a single command in which the shell has nothing to expand.
    pub fn of(command: &[Text], agent: Agent) -> Option<Self> {
        let (mut launcher, shell) = match script(command) {
            Some((at, _)) if at + 1 < command.len() => return None,
            Some((_, script)) if script.contains(|letter| ";&|<>()$`*?~#{[\n".contains(letter)) => return None,
            Some((at, script)) => {
                (shlex::split(script)?.into_iter().map(Text::from).collect(), Some(command[..at].to_vec()))
            }
            None => (command.to_vec(), None),
        };
        let all = words(&launcher);
        let first = all.iter().position(|word| names(word, agent))?;
        // A launcher's argument can look like the agent, as in `flock claude.lock claude`.
        let is_exact = |word: &&str| names(word, agent) && word.rsplit('/').next() == Some(agent.into());
        let at = all.iter().position(is_exact).filter(|_| first > 0).unwrap_or(first);
        Some(Self { arguments: launcher.split_off(at + 1), launcher, shell })
    }

    /// The same command with other arguments for the agent.
    pub fn with(self, arguments: Vec<Text>) -> Vec<Text> {
        let Some(shell) = self.shell else {
            return [self.launcher, arguments].concat();
        };
        let quote = |word: &[u8]| shlex::bytes::try_quote(word).unwrap_or_default().into_owned();
        // Quoting the name of a variable would make a command of its assignment.
        let assignment = |word: &Text| match word.0.to_str().and_then(|word| word.split_once('=')) {
            Some((name, value)) => [quote(name.as_bytes()), quote(value.as_bytes())].join(&b'='),
            None => quote(word.as_bytes()),
        };
        let line = self.launcher.iter().map(assignment).chain(arguments.iter().map(|word| quote(word.0.as_bytes())));
        [shell, vec![line.collect::<Vec<_>>().join(&b' ').into()]].concat()
    }
}

/// Which of an agent's options do not take exactly one value.
pub struct Grammar {
    pub switches: &'static [&'static str],
    /// These take every word up to the next option.
    pub lists: &'static [&'static str],
}

/// An option with its values, or a word by itself.
pub struct Argument<'a> {
    pub option: Option<&'a str>,
    pub words: &'a [Text],
}

impl Argument<'_> {
    pub fn is_one_of(&self, options: &[&str]) -> bool {
        self.option.is_some_and(|option| options.contains(&option))
    }

    pub fn is_word(&self, wanted: &[&str]) -> bool {
        self.option.is_none() && matches!(words(self.words)[..], [word] if wanted.contains(&word))
    }
}

impl Grammar {
    pub fn split<'a>(&self, arguments: &'a [Text]) -> Vec<Argument<'a>> {
        let (texts, mut found, mut at) = (words(arguments), Vec::new(), 0);
        while let Some(&word) = texts.get(at) {
            let option = word.split('=').next().filter(|name| name.starts_with('-') && word != "--");
            let plain = texts[at + 1..].iter().take_while(|next| !next.starts_with('-')).count();
            let values = match option {
                None if word == "--" => texts.len() - at - 1,
                None => 0,
                Some(name) if name != word || self.switches.contains(&name) => 0,
                Some(name) if self.lists.contains(&name) => plain,
                Some(_) => plain.min(1),
            };
            found.push(Argument { option, words: &arguments[at..=at + values] });
            at += 1 + values;
        }
        found
    }
}

/// The arguments of a launch that resumes.
pub struct Rewritten {
    pub arguments: Vec<Text>,
    /// Whether the option that makes a worktree was left out.
    pub left_worktree: bool,
}

impl Rewritten {
    /// `first`, and then the arguments that are `kept`. The option that makes a worktree never is.
    pub fn new(first: &[&str], given: &[Argument], worktree: &[&str], kept: impl Fn(&Argument) -> bool) -> Self {
        let rest = given.iter().filter(|argument| kept(argument) && !argument.is_one_of(worktree));
        Self {
            arguments: first.iter().copied().map(Text::from).chain(rest.flat_map(|kept| kept.words.to_vec())).collect(),
            left_worktree: given.iter().any(|argument| argument.is_one_of(worktree)),
        }
    }
}
