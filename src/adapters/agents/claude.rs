//! Claude Code, as version 2.1.358 behaves.

use serde_json::Value;

use super::command::{self, Grammar, Invocation, Rewritten};
use super::{Agent, Decisions, Habits, directory_in};
use crate::adapters::hook::events::{self, call, end_turn, ran};
use crate::adapters::mirror::{Fields, ItemEnd, Sign, Step, Which};
use crate::api::ItemState::{Allowed, Cancelled, Denied, Failed, Interrupted};
use crate::api::{Launch, Leftovers, Text};

pub const HABITS: Habits = Habits {
    product: "Claude Code",
    settings: || {
        let dir = directory_in("CLAUDE_CONFIG_DIR").or_else(|| Some(std::env::home_dir()?.join(".claude")))?;
        Some(dir.join("settings.json"))
    },
    settings_have_comments: false,
    hooks_off: &[("/disableAllHooks", true)],
    after_setup: "",
    trusts_hooks: |_| true,
    events: &[
        ("SessionStart", |_| Vec::new()),
        ("SessionEnd", |_| vec![Step::SessionEnded]),
        ("UserPromptSubmit", events::prompt),
        ("PreToolUse", events::before_tool),
        ("PermissionRequest", events::permission_request),
        ("PostToolUse", after_tool),
        ("PostToolUseFailure", tool_failure),
        ("PermissionDenied", |hook| vec![refused(hook)]),
        // A call that its user refused has no hook of its own. It is the one still open when its batch ends.
        ("PostToolBatch", |hook| {
            hook.objects("tool_calls").iter().filter(|call| call.has("tool_use_id")).map(refused).collect()
        }),
        ("SubagentStart", events::subagent_start),
        ("SubagentStop", events::subagent_stop),
        ("Stop", stop),
        ("StopFailure", |hook| end_turn(hook, ItemEnd::with(Failed, "error", hook.value("error")))),
        ("Interrupt", interrupt),
    ],
    conversation: |hook| hook.text("session_id"),
    is_unsaved: |_| false,
    decisions: Some(Decisions {
        event: "PermissionRequest",
        // These two ask for a choice, which a bare "allow" would not make.
        suffice: |hook, _| !hook.is("tool_name", "AskUserQuestion") && !hook.is("tool_name", "ExitPlanMode"),
        instead_of_prompt: None,
    }),
    transcript,
    title: None,
    is_shared_server: |_| false,
    resume,
};

fn after_tool(hook: &Fields) -> Vec<Step> {
    let response = hook.object("tool_response");
    let launched = response.text("agentId").filter(|_| response.is("status", "async_launched")).map(|id| {
        let title = hook.object("tool_input").text("subagent_type").unwrap_or_default();
        Step::SubagentBegan { id, title, background: true }
    });
    launched.into_iter().chain(events::after_tool(hook)).collect()
}

fn tool_failure(hook: &Fields) -> Vec<Step> {
    let state = if hook.get("is_interrupt") == Some(true) { Interrupted } else { Failed };
    vec![ran(hook, ItemEnd::with(state, "error", hook.value("error")))]
}

fn refused(hook: &Fields) -> Step {
    let end = ItemEnd::with(Cancelled, "reason", hook.value("reason"));
    Step::ToolEnded { call: call(hook), end, verdict: Some(Denied) }
}

fn stop(hook: &Fields) -> Vec<Step> {
    let mut steps = events::stop(hook);
    // A subagent that was killed fires no SubagentStop. It only goes missing from this list.
    if let Some(tasks) = hook.get::<Vec<Fields>>("background_tasks") {
        steps.push(Step::StillWorking(tasks.iter().filter_map(|task| task.text("id")).collect()));
    }
    steps
}

/// "No" in its own prompt, with no advice on what to do instead, ends the turn.
fn interrupt(hook: &Fields) -> Vec<Step> {
    let refusal = hook.is("reason", "permission_denied").then_some(Step::Refused);
    refusal.into_iter().chain(end_turn(hook, Interrupted.into())).collect()
}

fn transcript(line: &Fields) -> Vec<Sign> {
    let is_interruption =
        |block: &Fields| block.text("text").is_some_and(|text| text.starts_with("[Request interrupted"));
    Vec::from_iter(match line.text("type").as_deref() {
        Some("call-started") => line.text("toolUseId").map(|id| Sign::Answered(Which::Named(id), Allowed)),
        Some("declined-call") => line.object("call").text("id").map(|id| Sign::Answered(Which::Named(id), Denied)),
        // Versions without the Interrupt hook say it only here. What a user types has an `origin`.
        Some("user")
            if !line.has("origin") && line.object("message").objects("content").iter().any(is_interruption) =>
        {
            line.text("promptId").map(|id| Sign::TurnEnded(Which::Named(id), Interrupted, Value::Null))
        }
        _ => None,
    })
}

const GRAMMAR: Grammar = Grammar {
    switches: &[
        "--allow-account-switch",
        "--allow-dangerously-skip-permissions",
        "--ax-screen-reader",
        "--background",
        "--bare",
        "--bg",
        "--brief",
        "--chrome",
        "--continue",
        "--dangerously-skip-permissions",
        "--disable-slash-commands",
        "--exclude-dynamic-system-prompt-sections",
        "--fork-session",
        "--forward-subagent-text",
        "--ide",
        "--include-hook-events",
        "--include-partial-messages",
        "--no-chrome",
        "--no-session-persistence",
        "--print",
        "--replay-user-messages",
        "--restricted",
        "--safe-mode",
        "--strict-mcp-config",
        "--tmux",
        "--verbose",
        "-c",
        "-p",
    ],
    lists: &[
        "--add-dir",
        "--allowed-tools",
        "--allowedTools",
        "--betas",
        "--disallowed-tools",
        "--disallowedTools",
        "--file",
        "--mcp-config",
        "--tools",
    ],
};

fn resume(arguments: &[Text], id: Option<&str>) -> Option<Rewritten> {
    const CHOOSE_CONVERSATION: &[&str] =
        &["-c", "--continue", "-r", "--resume", "--session-id", "--fork-session", "--from-pr", "--teleport", "--tmux"];
    let given = GRAMMAR.split(arguments);
    let has = |options| given.iter().any(|argument| argument.is_one_of(options));
    // With --print it cannot start without its prompt.
    let needs_prompt = has(&["-p", "--print"]);
    let first = id.map_or(Vec::new(), |id| vec!["--resume", id]);
    (!has(&["--no-session-persistence"])).then(|| {
        Rewritten::new(&first, &given, &["-w", "--worktree"], |argument| {
            !argument.is_one_of(CHOOSE_CONVERSATION) && (argument.option.is_some() || needs_prompt)
        })
    })
}

pub fn warning(launch: &Launch) -> Option<&'static str> {
    let arguments = Invocation::of(&launch.command, Agent::Claude)?.arguments;
    let in_background = command::words(&arguments).iter().any(|word| matches!(*word, "--bg" | "--background"));
    in_background.then_some(match launch.leftovers {
        Leftovers::Stop => {
            "`claude --bg` hands its session to a shared service, which is either outside this run or ends with it; \
             use `vigil run -d -t -- claude` without --bg"
        }
        Leftovers::Keep => {
            "`claude --bg` runs all its sessions in one shared service, and so in the run that started that; \
             use `vigil run -d -t -- claude` without --bg"
        }
    })
}

/// What Claude Code gives to `CLAUDE_CODE_SHELL_PREFIX`.
#[derive(Debug, PartialEq)]
pub enum PrefixedString {
    /// A command of the model's, here as it wrote it.
    Command(String),
    /// A hook, the status line or an MCP server.
    Helper,
    /// It is not from Claude Code.
    Other,
}

/// Claude Code restores the user's shell, evaluates the command, and notes the directory that this leaves.
/// Only its helpers are given `CLAUDE_PROJECT_DIR`.
pub fn prefixed_string(script: &str, has_project_dir: bool) -> PrefixedString {
    let words = shlex::split(script).unwrap_or_default();
    let notes_directory = words.windows(3).any(|words| words == ["&&", "pwd", "-P"]);
    let evaluated = words.windows(3).rfind(|words| words[..2] == ["&&", "eval"]).filter(|_| notes_directory);
    match evaluated {
        Some(words) => PrefixedString::Command(words[2].clone()),
        None if has_project_dir && !script.contains("pwd -P >|") => PrefixedString::Helper,
        None => PrefixedString::Other,
    }
}
