//! The first page of help, with the verbs in groups.

use std::fmt::Write;

use clap::builder::StyledStr;

const GROUPS: [(&str, &[&str]); 6] = [
    ("Launch", &["run", "wrap", "exec", "start", "restart", "apply", "queue", "track"]),
    ("Watch", &["ps", "top", "inspect", "history", "logs", "events", "wait"]),
    ("Talk", &["attach", "send", "capture", "approval"]),
    ("End and tidy", &["stop", "kill", "pause", "resume", "hibernate", "label", "archive", "rm", "prune"]),
    ("Integrate", &["setup", "item", "hook", "heartbeat", "identify", "probe"]),
    ("Operate", &["daemon", "service", "doctor", "completions"]),
];

/// `command`, whose help lists the verbs by what they are for.
pub fn grouped(command: clap::Command) -> clap::Command {
    let (heading, literal) = (*command.get_styles().get_header(), *command.get_styles().get_literal());
    let mut page = StyledStr::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (title, verbs) in GROUPS {
        writeln!(page, "\n{heading}{title}:{heading:#}").ok();
        for verb in verbs.iter().filter_map(|verb| command.find_subcommand(verb)) {
            let about = verb.get_about().map(ToString::to_string).unwrap_or_default();
            writeln!(page, "  {literal}{:<12}{literal:#} {about}", verb.get_name()).ok();
        }
    }
    write!(page, "\n{heading}Options:{heading:#}\n{{options}}{{after-help}}").ok();
    command.help_template(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_public_verb_is_in_one_group() {
        let command = crate::cli::command();
        let public = command.get_subcommands().filter(|verb| !verb.is_hide_set());
        let mut verbs: Vec<_> = public.map(clap::Command::get_name).collect();
        let mut listed: Vec<_> = GROUPS.iter().flat_map(|(_, verbs)| *verbs).copied().collect();
        verbs.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, verbs);
    }

    #[test]
    fn the_options_agree_with_each_other() {
        crate::cli::command().debug_assert();
    }
}
