//! Codex, as version 0.177.3 behaves.

use super::command::{self, Argument, Grammar, Invocation, Rewritten};
use super::{Agent, Decisions, Habits, Title, directory_in};
use crate::adapters::hook::events;
use crate::adapters::mirror::{Fields, ItemEnd, Sign, Step, Which};
use crate::api::ItemState::{Completed, Denied, Failed, Interrupted};
use crate::api::{Launch, Text};

pub const HABITS: Habits = Habits {
    product: "Codex",
    settings: || {
        let dir = directory_in("CODEX_HOME").or_else(|| Some(std::env::home_dir()?.join(".codex")))?;
        Some(dir.join("hooks.json"))
    },
    settings_have_comments: false,
    hooks_off: &[],
    after_setup: "Codex runs no hook until you trust it: start `codex` once, and choose \"Trust all and continue\"",
    // It keeps a hash of each trusted hook under the file's name. What it hashes is its own affair.
    trusts_hooks: |hooks| {
        let config = std::fs::read_to_string(hooks.with_file_name("config.toml"));
        config.is_ok_and(|config| config.contains("hooks.json:") && config.contains("trusted_hash"))
    },
    events: &[
        ("SessionStart", |_| Vec::new()),
        ("SessionEnd", |_| vec![Step::SessionEnded]),
        ("UserPromptSubmit", events::prompt),
        ("PreToolUse", events::before_tool),
        ("PermissionRequest", events::permission_request),
        ("PostToolUse", events::after_tool),
        ("SubagentStart", events::subagent_start),
        ("SubagentStop", events::subagent_stop),
        ("Stop", events::stop),
        ("Interrupt", |hook| events::end_turn(hook, Interrupted.into())),
    ],
    conversation: |hook| hook.text("session_id"),
    is_unsaved: |_| false,
    decisions: Some(Decisions {
        event: "PermissionRequest",
        // A server's prompt is in another program, whose user could not get past a waiting hook.
        suffice: |_, arguments| !arguments.iter().any(|word| matches!(*word, "app-server" | "mcp-server")),
        instead_of_prompt: Some("Approval needed: answer in vigil, or press a key to answer here"),
    }),
    transcript,
    title: Some(title),
    is_shared_server: |arguments| arguments.contains(&"--managed-daemon"),
    resume,
};

/// A turn that fails fires no hook, and neither does a refusal.
fn transcript(line: &Fields) -> Vec<Sign> {
    if !line.is("type", "event_msg") {
        return Vec::new();
    }
    let event = line.object("payload");
    let ended = |end: ItemEnd| Some(Sign::TurnEnded(Which::Named(event.text("turn_id")?), end.state, end.result));
    Vec::from_iter(match (event.text("type").as_deref(), event.object("error").value("message")) {
        (Some("task_complete"), error) if !error.is_null() => ended(ItemEnd::with(Failed, "error", error)),
        (Some("task_complete"), _) => ended(ItemEnd::with(Completed, "message", event.value("last_agent_message"))),
        (Some("turn_aborted"), _) => ended(Interrupted.into()),
        (Some("item_completed"), _) if event.object("item").is("status", "declined") => {
            event.object("item").text("id").map(|id| Sign::Answered(Which::Named(id), Denied))
        }
        _ => None,
    })
}

/// Nothing but its title says that an approved command has begun. A working Codex puts a Braille spinner first.
fn title(title: &str) -> Title {
    if title.starts_with('[') && title.contains("] Action Required") {
        Title::Asking
    } else if title.starts_with(|first| ('\u{2800}'..='\u{28ff}').contains(&first)) {
        Title::Working
    } else {
        Title::Other
    }
}

const GRAMMAR: Grammar = Grammar {
    switches: &[
        "--all",
        "--approve-for-me",
        "--cloud",
        "--dangerously-bypass-approvals-and-sandbox",
        "--dangerously-bypass-hook-trust",
        "--ephemeral",
        "--full-auto",
        "--ignore-rules",
        "--ignore-user-config",
        "--include-non-interactive",
        "--json",
        "--last",
        "--no-alt-screen",
        "--no-daemon",
        "--oss",
        "--search",
        "--skip-git-repo-check",
        "--strict-config",
        "--worktree",
        "--yolo",
    ],
    lists: &["--image", "-i"],
};

#[derive(PartialEq)]
enum Mode {
    Interactive,
    Exec,
    /// A subcommand that holds no conversation of its own.
    Other,
}

fn mode(given: &[Argument]) -> Mode {
    const OTHERS: &[&str] = &[
        "agents",
        "app-server",
        "archive",
        "completion",
        "debug",
        "delete",
        "doctor",
        "exec-server",
        "features",
        "login",
        "logout",
        "mcp",
        "mcp-server",
        "plugin",
        "queue",
        "remote-control",
        "review",
        "sandbox",
        "unarchive",
        "update",
    ];
    match given.iter().find(|argument| argument.option.is_none()) {
        Some(first) if first.is_word(&["exec", "e"]) => Mode::Exec,
        Some(first) if first.is_word(OTHERS) => Mode::Other,
        _ => Mode::Interactive,
    }
}

fn resume(arguments: &[Text], id: Option<&str>) -> Option<Rewritten> {
    const FOR_THE_FIRST_START: &[&str] = &["--last", "--all", "--include-non-interactive", "--image", "-i"];
    let given = GRAMMAR.split(arguments);
    let is_kept = |argument: &Argument| argument.option.is_some() && !argument.is_one_of(FOR_THE_FIRST_START);
    let resume = id.map_or(Vec::new(), |id| vec!["resume", id]);
    match mode(&given) {
        Mode::Interactive => Some(Rewritten::new(&resume, &given, &["--worktree"], is_kept)),
        Mode::Exec if !given.iter().any(|argument| argument.is_one_of(&["--ephemeral"])) => {
            // The options of `exec` stand before its `resume`, and it cannot start without its prompt.
            let mut rewritten = Rewritten::new(&["exec"], &given, &["--worktree"], is_kept);
            let plain: Vec<_> = given.iter().filter(|argument| argument.option.is_none()).skip(1).collect();
            let by_last = given.iter().any(|argument| argument.is_one_of(&["--last"]));
            let chosen =
                plain.first().filter(|word| word.is_word(&["resume", "fork"])).map_or(0, |_| 2 - usize::from(by_last));
            let prompt = plain.iter().skip(chosen).flat_map(|argument| argument.words.to_vec());
            rewritten.arguments.extend(resume.into_iter().map(Text::from).chain(prompt));
            Some(rewritten)
        }
        Mode::Exec | Mode::Other => None,
    }
}

/// An interactive Codex has one shared server run the commands and hooks of all its sessions, unless this variable
/// is set. When it is empty, it means nothing else.
const OWN_SERVER: (&str, &str) = ("CODEX_EXEC_SERVER_URL", "");

/// Whether a Codex with these arguments would use the shared server if it were left to itself.
fn would_share(given: &[Argument]) -> bool {
    mode(given) == Mode::Interactive && !given.iter().any(|argument| argument.is_one_of(&["--no-daemon", "--remote"]))
}

pub fn variable(command: &[Text]) -> Option<(&'static str, &'static str)> {
    let shares = match Invocation::of(command, Agent::Codex) {
        Some(invocation) => would_share(&GRAMMAR.split(&invocation.arguments)),
        None => command::script_mentions(command, Agent::Codex),
    };
    shares.then_some(OWN_SERVER)
}

pub fn warning(launch: &Launch) -> Option<&'static str> {
    let arguments = Invocation::of(&launch.command, Agent::Codex)?.arguments;
    let given = GRAMMAR.split(&arguments);
    let first = given.iter().find(|argument| argument.option.is_none());
    let is_remote = given.iter().any(|argument| argument.is_one_of(&["--remote"]));
    let is_refused = would_share(&given) && launch.unset_env.contains(&OWN_SERVER.0.into());
    (is_remote || is_refused || first.is_some_and(|first| first.is_word(&["agents"]))).then_some(
        "this Codex leaves its commands and hooks to a shared server, so they are not in this run; \
         use `codex --no-daemon`",
    )
}
