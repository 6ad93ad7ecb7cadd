use super::*;

fn command(line: &str) -> Vec<Text> {
    shlex::split(line).unwrap().into_iter().map(Text::from).collect()
}

fn session(agent: &str) -> Session {
    Session { directory: Some("/tree".into()), ..Session::new(agent, "ID") }
}

fn launch(line: &str) -> Launch {
    Launch { command: command(line), ..Launch::default() }
}

#[test]
fn a_resumed_command_keeps_its_options_and_loses_its_first_prompt_and_its_earlier_conversation() {
    for (agent, given, wanted) in [
        ("claude", "claude", "claude --resume ID"),
        ("claude", "claude --model opus 'fix it' --verbose", "claude --resume ID --model opus --verbose"),
        ("claude", "claude -c --dangerously-skip-permissions go", "claude --resume ID --dangerously-skip-permissions"),
        ("claude", "claude --resume OLD --add-dir a b -- go", "claude --resume ID --add-dir a b"),
        ("claude", "claude --session-id=OLD --model=opus go", "claude --resume ID --model=opus"),
        ("claude", "claude -p 'fix it'", "claude --resume ID -p 'fix it'"),
        (
            "claude",
            "env A=claude npx -y @anthropic-ai/claude-code@2 go",
            "env A=claude npx -y @anthropic-ai/claude-code@2 --resume ID",
        ),
        (
            "claude",
            "node /n/node_modules/@a/claude-code/cli.cjs",
            "node /n/node_modules/@a/claude-code/cli.cjs --resume ID",
        ),
        ("claude", "sh -c \"A='b c' claude 'fix it' -n 'x y'\"", "sh -c \"A='b c' claude --resume ID -n 'x y'\""),
        ("claude", "env A=1 bash -eo pipefail -ic claude", "env A=1 bash -eo pipefail -ic 'claude --resume ID'"),
        ("claude", "sh /bin/claude -c go", "sh /bin/claude --resume ID"),
        ("claude", "flock claude.lock claude go", "flock claude.lock claude --resume ID"),
        ("codex", "codex -m o9 --search 'fix it'", "codex resume ID -m o9 --search"),
        ("codex", "codex resume --last -c a=b", "codex resume ID -c a=b"),
        ("codex", "/bin/codex.js fork OLD go", "/bin/codex.js resume ID"),
        ("codex", "codex exec --json go -s read-only", "codex exec --json -s read-only resume ID go"),
        ("codex", "codex exec resume OLD go", "codex exec resume ID go"),
        ("gemini", "gemini -y -i go -r latest -m pro", "gemini --resume ID -y -m pro"),
        ("gemini", "gemini -p go", "gemini --resume ID -p go"),
    ] {
        let wanted = Resumed { command: command(wanted), directory: None };
        assert_eq!(resumed(&command(given), &session(agent)), Ok(wanted), "{given}");
    }
}

#[test]
fn an_agent_that_made_a_worktree_goes_on_in_it_and_an_empty_conversation_begins_anew() {
    let found = resumed(&command("claude -w fix go"), &Session { empty: true, ..session("claude") });
    assert_eq!(found, Ok(Resumed { command: command("claude"), directory: Some("/tree".into()) }));
}

#[test]
fn a_command_that_might_not_pass_the_conversation_on_is_refused() {
    for (agent, given) in [
        ("claude", "./agent.sh"),
        ("claude", "sh -c 'cd a && claude'"),
        ("claude", "sh -c 'claude \"$PROMPT\"'"),
        ("claude", "sh -c claude name"),
        ("codex", "codex app-server"),
        ("gemini", "gemini --acp"),
        ("cursor", "cursor"),
    ] {
        assert_eq!(resumed(&command(given), &session(agent)).unwrap_err().code, Code::Unsupported, "{given}");
    }
}

#[test]
fn only_a_codex_that_would_use_the_shared_server_gets_the_variable() {
    for line in ["codex", "codex -m o9 'fix it'", "npx @openai/codex resume", "bash -e -ic 'cd a && codex'"] {
        assert!(variable(&launch(line)).is_some() && warnings(&launch(line)).is_empty(), "{line}");
    }
    for line in ["codex --no-daemon", "codex exec go", "codex app-server", "claude 'ask codex'", "codexes", "sh -c ls"]
    {
        assert!(variable(&launch(line)).is_none() && warnings(&launch(line)).is_empty(), "{line}");
    }
}

#[test]
fn work_that_would_leave_the_run_is_warned_of_with_its_fix() {
    for (line, fix) in [
        ("claude --bg go", "without --bg"),
        ("codex --remote unix://", "--no-daemon"),
        ("codex agents", "--no-daemon"),
        ("/usr/bin/tmux new-session -d claude", "-L NAME"),
    ] {
        assert!(matches!(&warnings(&launch(line))[..], [warning] if warning.contains(fix)), "{line}");
    }
    let napping = |line| Launch { hibernate_after: "1m".parse().ok(), ..launch(line) };
    assert_eq!([warnings(&napping("sh -c 'cd a && claude'")).len(), warnings(&napping("claude")).len()], [1, 0]);
    assert!(warnings(&launch("tmux -L own new claude")).is_empty() && warnings(&launch("tmux ls")).is_empty());
}

#[test]
fn a_command_of_claude_code_is_told_from_its_helpers_and_shown_as_written() {
    let wrapped =
        r#"source s.sh || true && { 'eval' 'x' || :; } && eval 'a && eval '"'"'b'"'" < /dev/null && pwd -P >| /t"#;
    for has_project_dir in [false, true] {
        assert_eq!(prefixed_string(wrapped, has_project_dir), PrefixedString::Command("a && eval 'b'".into()));
    }
    assert_eq!(prefixed_string("status-line.sh", true), PrefixedString::Helper);
    assert_eq!(prefixed_string("make", false), PrefixedString::Other);
}
