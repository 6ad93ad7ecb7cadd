//! Gemini CLI, as version 0.72.0 behaves.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use serde_json::Value;

use super::command::{Grammar, Rewritten};
use super::{Habits, Title, directory_in};
use crate::adapters::hook::events;
use crate::adapters::mirror::{Call, Fields, ItemEnd, Sign, Step, Which, brief};
use crate::api::ItemState::{Completed, Denied, Failed, Interrupted};
use crate::api::Text;

pub const HABITS: Habits = Habits {
    product: "Gemini CLI",
    settings: || Some(directory_in("GEMINI_CLI_HOME").or_else(std::env::home_dir)?.join(".gemini/settings.json")),
    settings_have_comments: true,
    hooks_off: &[("/hooksConfig/enabled", false)],
    after_setup: "",
    trusts_hooks: |_| true,
    events: &[
        ("SessionStart", |_| Vec::new()),
        ("SessionEnd", |_| vec![Step::SessionEnded]),
        ("BeforeAgent", events::prompt),
        ("BeforeTool", events::before_tool),
        ("Notification", notification),
        ("AfterTool", events::after_tool),
        ("AfterAgent", |hook| {
            events::end_turn(hook, ItemEnd::with(Completed, "message", hook.value("prompt_response")))
        }),
    ],
    conversation: |hook| id_in_transcript(hook).or_else(|| hook.text("session_id")),
    is_unsaved,
    // Its Notification hook only looks on, and a BeforeTool hook cannot spare the user the prompt.
    decisions: None,
    transcript,
    title: Some(title),
    is_shared_server: |_| false,
    resume,
};

/// The `session_id` of its hooks can change in mid-conversation, to one that `--resume` does not know. The first line
/// of the transcript keeps the right one.
fn id_in_transcript(hook: &Fields) -> Option<String> {
    let mut first = String::new();
    BufReader::new(File::open(hook.text("transcript_path")?).ok()?.take(64 << 10)).read_line(&mut first).ok()?;
    serde_json::from_str::<Fields>(&first).ok()?.text("sessionId")
}

/// At its start it deletes the project's transcripts that have no prompt yet, even those of live sessions. Such a
/// session then writes on without that first line, and `--resume` does not know it.
fn is_unsaved(hook: &Fields) -> bool {
    // Versions that write one JSON document have no such line.
    hook.text("transcript_path").is_some_and(|path| path.ends_with(".jsonl")) && id_in_transcript(hook).is_none()
}

fn notification(hook: &Fields) -> Vec<Step> {
    if !hook.is("notification_type", "ToolPermission") {
        return Vec::new();
    }
    let details = brief(hook.value("details"));
    // Its message is the same for every command.
    let subject = ["command", "filePath", "toolName"].iter().find_map(|field| details[field].as_str());
    let title = match subject.zip(details["title"].as_str()) {
        Some((subject, title)) if !title.contains(subject) => format!("{title}: {subject}"),
        _ => hook.text("message").unwrap_or_default(),
    };
    vec![Step::Asked { id: None, call: Call { title, ..Call::default() }, data: details }]
}

/// Esc and a refusal fire no hook. Its hooks give no ids, so a line is matched to an item by its time.
fn transcript(line: &Fields) -> Vec<Sign> {
    let (kind, content) = (line.text("type").unwrap_or_default(), line.text("content").unwrap_or_default());
    let ended = |end: ItemEnd| Some(Sign::TurnEnded(Which::OpenAt(line.get("timestamp")?), end.state, end.result));
    match (kind.as_str(), content.as_str()) {
        ("info", "Request cancelled." | "User cancelled the request.") => Vec::from_iter(ended(Interrupted.into())),
        ("error", error) if error.starts_with("[API Error") => {
            Vec::from_iter(ended(ItemEnd::with(Failed, "error", error.into())))
        }
        ("gemini", _) => line.objects("toolCalls").iter().filter_map(refusal).collect(),
        _ => Vec::new(),
    }
}

fn refusal(call: &Fields) -> Option<Sign> {
    let result = call.is("status", "cancelled").then(|| call.get::<Value>("result"))??;
    let denied = result[0]["functionResponse"]["response"]["error"].as_str()?.contains("User denied");
    Some(Sign::Answered(Which::OpenAt(call.get("timestamp").filter(|_| denied)?), Denied))
}

/// Nothing but its title says that an approved command has begun.
fn title(title: &str) -> Title {
    match title.chars().next() {
        Some('✋') => Title::Asking,
        Some('✦' | '⏲') => Title::Working,
        _ => Title::Other,
    }
}

const GRAMMAR: Grammar = Grammar {
    switches: &[
        "--accept-raw-output-risk",
        "--acp",
        "--debug",
        "--experimental-acp",
        "--raw-output",
        "--sandbox",
        "--screen-reader",
        "--skip-trust",
        "--yolo",
        "-d",
        "-s",
        "-y",
    ],
    // Its lists take one value for each mention.
    lists: &[],
};

fn resume(arguments: &[Text], id: Option<&str>) -> Option<Rewritten> {
    const FOR_THE_FIRST_START: &[&str] =
        &["-i", "--prompt-interactive", "-r", "--resume", "--session-id", "--session-file"];
    let given = GRAMMAR.split(arguments);
    let first = id.map_or(Vec::new(), |id| vec!["--resume", id]);
    (!given.iter().any(|argument| argument.is_one_of(&["--acp", "--experimental-acp"]))).then(|| {
        Rewritten::new(&first, &given, &["-w", "--worktree"], |argument| {
            argument.option.is_some() && !argument.is_one_of(FOR_THE_FIRST_START)
        })
    })
}
