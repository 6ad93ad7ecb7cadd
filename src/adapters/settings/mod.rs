//! vigil's hooks in an agent's own settings: what they are, and putting them in and taking them out.

mod document;

use std::path::Path;

use serde_json::{Map, Value, json};

pub use self::document::Document;
use self::document::Place::{Index, Key};
use super::agents::Agent;
use super::hook::decide;
use crate::api::{Code, Result};
use crate::home;

/// Gemini CLI takes the status of a missing program for a veto.
const NEVER_FAILS: [&str; 2] = ["||", "true"];

/// How a hook's command begins. The path is absolute, since an agent may give its hooks another `PATH`.
/// A link on the `PATH` is preferred, because it goes on working when an upgrade moves its target.
pub fn program() -> Result<String> {
    let binary = std::env::current_exe().ok();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut links = std::env::split_paths(&path).filter(|dir| dir.is_absolute()).map(|dir| dir.join("vigil"));
    let binary = links.find(|link| binary.is_some() && link.canonicalize().ok() == binary).or(binary);
    let quoted = binary.as_deref().and_then(|path| home::command(path.to_str()?));
    quoted.ok_or_else(|| Code::Unsupported.error("the path of vigil or of its home is unreadable or not UTF-8"))
}

/// The handler that each event needs.
pub fn handlers(agent: Agent, program: &str, approvals: bool) -> Vec<(&'static str, Value)> {
    let handler = |event: &str| {
        let decisions = agent.habits().decisions.as_ref().filter(|decisions| approvals && decisions.event == event);
        let option = if decisions.is_some() { " --approvals" } else { "" };
        let command = format!("{program} hook {agent}{option} {}", NEVER_FAILS.join(" "));
        let mut handler = json!({ "type": "command", "command": command });
        if let Some(decisions) = decisions {
            handler["timeout"] = decide::TIMEOUT.as_secs().into();
            decisions.instead_of_prompt.inspect(|&text| handler["statusMessage"] = (*text).into());
        }
        handler
    };
    agent.habits().events.iter().map(|(event, _)| (*event, handler(event))).collect()
}

/// Settings that hold these handlers and nothing else.
pub fn alone(handlers: &[(&str, Value)]) -> Value {
    let hooks = handlers.iter().map(|(event, handler)| (event.to_string(), json!([{ "hooks": [handler] }])));
    json!({ "hooks": hooks.collect::<Map<_, _>>() })
}

/// A command that runs `vigil hook` and does nothing else.
#[derive(Debug, PartialEq)]
pub struct HookCommand {
    pub program: String,
    pub agent: Agent,
    pub approvals: bool,
    pub never_fails: bool,
    /// Whether the user has given it a time-out of their own.
    is_tuned: bool,
}

impl HookCommand {
    pub fn parse(command: &str) -> Option<Self> {
        let all = shlex::split(command)?;
        let all: Vec<_> = all.iter().map(String::as_str).collect();
        let words = all.strip_suffix(&NEVER_FAILS).unwrap_or(&all);
        let variables = words.iter().take_while(|word| word.starts_with("VIGIL_HOOK_TIMEOUT=")).count();
        let ([program, "--home", _, "hook", agent, options @ ..] | [program, "hook", agent, options @ ..]) =
            &words[variables..]
        else {
            return None;
        };
        let is_this_binary = || std::env::current_exe().is_ok_and(|binary| binary == Path::new(program));
        let is_vigil = Path::new(program).file_name()?.to_str()?.starts_with("vigil") || is_this_binary();
        let others: Vec<_> = options.iter().copied().filter(|option| *option != "--approvals").collect();
        let is_plain = match others[..] {
            [] | ["--timeout", _] => true,
            [option] => option.starts_with("--timeout="),
            _ => false,
        };
        (is_vigil && is_plain).then_some(Self {
            program: (*program).to_owned(),
            agent: agent.parse().ok()?,
            approvals: others.len() < options.len(),
            is_tuned: variables + others.len() > 0,
            never_fails: words.len() < all.len(),
        })
    }
}

/// One of vigil's handlers in the settings.
pub struct Found {
    pub event: String,
    pub command: HookCommand,
    handler: Value,
    /// Its group among the event's, and its own place in that.
    place: (usize, usize),
    /// Whether its group has a matcher, so that it misses some events.
    is_narrowed: bool,
}

pub fn found(settings: &Value, agent: Agent) -> Vec<Found> {
    let mut all = Vec::new();
    for (event, groups) in settings["hooks"].as_object().into_iter().flatten() {
        for (group_at, group) in groups.as_array().into_iter().flatten().enumerate() {
            let is_narrowed = !matches!(group["matcher"].as_str(), None | Some("" | "*"));
            for (at, handler) in group["hooks"].as_array().into_iter().flatten().enumerate() {
                let command = handler["command"].as_str().and_then(HookCommand::parse);
                all.extend(command.filter(|command| command.agent == agent).map(|command| Found {
                    event: event.clone(),
                    command,
                    handler: handler.clone(),
                    place: (group_at, at),
                    is_narrowed,
                }));
            }
        }
    }
    all
}

/// Says where the settings are not of the shape that hooks can be added to.
fn check_shape(settings: &Value, wanted: &[(&str, Value)]) -> Result<(), String> {
    let hooks = settings.as_object().ok_or("it is not a JSON object")?.get("hooks");
    let hooks = hooks.map(|hooks| hooks.as_object().ok_or("its \"hooks\" is not an object")).transpose()?;
    match wanted.iter().find(|(event, _)| hooks.and_then(|hooks| hooks.get(*event)).is_some_and(|it| !it.is_array())) {
        Some((event, _)) => Err(format!("its \"hooks.{event}\" is not an array")),
        None => Ok(()),
    }
}

/// Leaves exactly the `wanted` handlers of vigil's in the settings. One that is right already stays where it is,
/// since Codex trusts a hook by its place.
pub fn merge(document: &mut Document, agent: Agent, wanted: &[(&str, Value)]) -> Result<(), String> {
    check_shape(&document.value(), wanted)?;
    let lost = || "its structure could not be followed".to_owned();
    loop {
        let settings = document.value();
        let all = found(&settings, agent);
        let is_right = |one: &Found| {
            let tuned = |handler: &Value| {
                Some(HookCommand { is_tuned: true, ..HookCommand::parse(handler["command"].as_str()?)? })
            };
            let fits = |handler: &Value| *handler == one.handler || tuned(handler).as_ref() == Some(&one.command);
            !one.is_narrowed && wanted.iter().any(|(event, handler)| *event == one.event && fits(handler))
        };
        let repeats = |at: usize| all[..at].iter().any(|earlier| earlier.event == all[at].event);
        let Some(Found { event, place: (group, at), .. }) =
            (0..all.len()).find(|at| !is_right(&all[*at]) || repeats(*at)).map(|at| &all[at])
        else {
            break;
        };
        // What holds nothing but this handler, not even a comment, goes with it.
        let groups = &settings["hooks"][event];
        let sizes = [groups[group]["hooks"].as_array().map(Vec::len), groups.as_array().map(Vec::len)];
        let depth = match (sizes, settings["hooks"].as_object().map(Map::len)) {
            ([Some(1), Some(1)], Some(1)) => 1,
            ([Some(1), Some(1)], _) => 2,
            ([Some(1), _], _) => 3,
            _ => 5,
        };
        let path = [Key("hooks"), Key(event), Index(*group), Key("hooks"), Index(*at)];
        let depth = (depth..4).find(|depth| !document.has_comment(&path[..*depth])).unwrap_or(5);
        document.remove(&path[..depth]).ok_or_else(lost)?;
    }
    for (event, handler) in wanted {
        let (settings, group) = (document.value(), json!({ "hooks": [handler] }));
        if found(&settings, agent).iter().any(|one| one.event == *event) {
            continue;
        }
        let added = match settings.get("hooks").map(|hooks| hooks.get(event)) {
            None => document.append(&[], Some("hooks"), &json!({ *event: [group] })),
            Some(None) => document.append(&[Key("hooks")], Some(event), &[group]),
            Some(Some(_)) => document.append(&[Key("hooks"), Key(event)], None, &group),
        };
        added.ok_or_else(lost)?;
    }
    document.value().is_object().then_some(()).ok_or_else(lost)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(text: &str, wanted: &[(&str, Value)]) -> String {
        let mut document = Document::parse(text.to_owned(), true).unwrap();
        merge(&mut document, Agent::Gemini, wanted).unwrap();
        document.text().to_owned()
    }

    #[test]
    fn setting_up_twice_changes_nothing_and_removing_gives_back_every_byte() {
        let wanted = handlers(Agent::Gemini, "'/a b/vigil'", false);
        for text in [
            "{}",
            "{\"z\":1.0,\"a\":12345678901234567890123}",
            "\u{feff}{\r\n\t\"z\": \"é \\\" // no comment\"\r\n}\r\n",
            "// mine\n{\n    \"z\": [1, 2] // why\n    /* more, */\n}\n",
            "{\n  // nothing yet\n}",
            r#"{"hooks": {"BeforeTool": [{"matcher": "x", "hooks": [{"command": "vigil hook gemini; more"}]}]}, "a": 1}"#,
        ] {
            let once = merged(text, &wanted);
            let settings = Document::parse(once.clone(), true).unwrap().value();
            assert_eq!(found(&settings, Agent::Gemini).len(), wanted.len(), "{once}");
            assert_eq!(once.contains("\r\n"), once.lines().count() == once.matches("\r\n").count(), "{once}");
            assert_eq!(merged(&once, &wanted), once);
            assert_eq!(merged(&once, &[]), text);
        }
    }

    #[test]
    fn a_users_time_out_and_comment_are_kept() {
        let wanted = [("AfterAgent", json!({"command": "vigil hook gemini"}))];
        for command in ["VIGIL_HOOK_TIMEOUT=5s vigil hook gemini", "vigil hook gemini --timeout 10s"] {
            let text = json!({"hooks": {"AfterAgent": [{"hooks": [{"command": command}]}]}}).to_string();
            assert_eq!([merged(&text, &wanted), merged(&text, &[])], [text.as_str(), "{}"]);
        }
        let undone = merged(&merged("{\"hooks\": { // later\n}}", &wanted), &[]);
        assert!(undone.contains("// later") && !undone.contains("vigil"), "{undone}");
    }

    #[test]
    fn older_and_repeated_handlers_are_replaced_and_their_neighbours_stay() {
        let (old, own) = (json!({"command": "/old/vigil hook gemini"}), json!({"command": "notify-send"}));
        let text =
            json!({"hooks": {"AfterAgent": [{"hooks": [old, own, old]}], "Gone": [{"hooks": [old]}]}}).to_string();
        let wanted = [("AfterAgent", json!({"command": "/new/vigil hook gemini || true"}))];
        let settings: Value = serde_json::from_str(&merged(&text, &wanted)).unwrap();
        assert_eq!(settings, json!({"hooks": {"AfterAgent": [{"hooks": [own]}, {"hooks": [wanted[0].1]}]}}));
    }
}
