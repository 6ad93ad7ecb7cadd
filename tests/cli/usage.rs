//! Help, wrong usage and completions. None of them needs a daemon.

use crate::common::*;

/// The first words of the indented lines in the help's lists of commands.
fn commands(help: &str) -> Vec<String> {
    let lists = help.split("\n\n").filter(|part| {
        let title = part.lines().next().unwrap_or_default();
        title.ends_with(':') && !["Options:", "Arguments:", "Examples:", "Example:"].contains(&title)
    });
    let lines = lists.flat_map(|list| list.lines().skip(1)).filter(|line| !line.starts_with("   "));
    lines.filter_map(|line| line.split_whitespace().next()).filter(|word| *word != "help").map(str::to_owned).collect()
}

/// Each command's words and its help, the nested commands too.
fn pages(v: &Vigil) -> Vec<(String, String)> {
    let mut pages = Vec::new();
    for verb in commands(&v.ok(&["--help"])) {
        let help = v.ok(&["help", &verb]);
        let actions = help.split_once("\nCommands:").map(|(_, rest)| rest.split("\n\n").next().unwrap());
        for action in commands(&format!("Commands:{}", actions.unwrap_or_default())) {
            pages.push((format!("{verb} {action}"), v.ok(&["help", &verb, &action])));
        }
        pages.push((verb, help));
    }
    assert!(pages.len() > 40, "{pages:?}");
    pages
}

#[test]
fn every_command_has_an_example_and_the_reference_names_each_of_its_options() {
    let v = Vigil::new();
    let reference = std::fs::read_to_string(source("docs/commands.md")).unwrap();
    let mut missing = Vec::new();
    for (command, help) in pages(&v) {
        let shown = if command.starts_with("service ") { v.ok(&["help", "service"]) } else { help.clone() };
        missing.extend((!shown.contains("\nExample")).then(|| format!("{command}: an example in its help")));
        let heads = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
        let options = heads.filter_map(|line| line.split([' ', '[', '=', '.']).find(|word| word.starts_with("--")));
        let names = options.map(str::to_owned).chain([format!("vigil {command}")]);
        missing.extend(names.filter(|name| !reference.contains(name)).map(|name| format!("{command}: {name}")));
    }
    assert_eq!(missing, [""; 0], "docs/commands.md or the help lacks these");
    assert!(!v.home.exists());
}

#[test]
fn wrong_usage_exits_2_and_names_the_cause_as_text_or_as_json() {
    let v = Vigil::new();
    for (args, cause) in [
        (&["stop"][..], "<REF>"),
        (&["stop", ""], "empty"),
        (&["stop", "a", "--grace", "soon"], "not a duration"),
        (&["kill", "a", "--signal", "NOPE"], "not a signal"),
        (&["events", "--since", "x"], "not a cursor"),
        (&["item", "start", "a", "--kind", "job"], "turn"),
        (&["track", "--pid", "0"], "--pid"),
        (&["ps", "--host", "tcp://a"], "ssh://"),
        (&["sotp"], "sotp"),
    ] {
        let text = v.cli(args).exits(2);
        assert!(text.stdout.is_empty() && text.err().contains(cause), "{args:?}: {}", text.err());
        let message = v.cli(&[&["--json"], args].concat()).exits(2).refused("invalid");
        assert!(message.contains(cause), "{args:?}: {message}");
    }
    assert!(!v.home.exists());
}

#[test]
fn bash_completes_verbs_and_options_and_offers_no_hidden_verb() {
    let v = Vigil::new();
    let complete = |words: &str| {
        let script = format!(
            r#"source <(vigil completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _vigil vigil "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        v.program("bash").args(["-c", &script]).finish().ok().out()
    };
    assert_eq!(complete("vigil k"), "kill\n");
    assert_eq!(complete("vigil stop --gr"), "--grace\n");
    assert_eq!(complete("vigil approval deny --js"), "--json\n");
    for shell in ["zsh", "fish"] {
        assert!(v.ok(&["completions", shell]).contains("main-first"));
    }
}

#[test]
fn a_command_about_its_caller_refuses_another_host() {
    let v = Vigil::new();
    assert!(v.refused(&["--host", "ssh://127.0.0.1:1", "heartbeat"], "invalid").contains("--host"));
}
