//! A script with an agent's name, which fires the hooks that `vigil setup` gave it.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use crate::common::*;

/// It repeats the lines on its terminal, and does as the test says.
pub struct StandIn {
    pub vigil: Vigil,
    dialect: &'static str,
    orders: Gate,
    done: Gate,
    settings: Value,
}

impl StandIn {
    /// Launches it on a terminal as the agent `a`, with the prompt `first`, and begins the session `s`.
    pub fn launch(dialect: &'static str, setup: &[&str], options: &[&str]) -> Self {
        let vigil = Vigil::started().with_env("VIGIL_HOOK_TIMEOUT", "60s");
        let file = vigil.json(&[&["setup", dialect], setup].concat())["file"].clone();
        let settings = serde_json::from_slice(&fs::read(file.as_str().unwrap()).unwrap()).unwrap();
        let (orders, done, program) = (vigil.gate(), vigil.gate(), vigil.path(dialect));
        let obey = format!("while read -r order < {}; do eval \"$order\"; done", quoted(orders.path()));
        let script = format!(
            "cd {}\nexec 3<&0\n{obey} <&3 &\nwhile read -r line; do echo \"heard $line\"; done",
            quoted(vigil.dir())
        );
        fs::write(&program, script).unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        let command = ["--", "sh", program.to_str().unwrap(), "--model", "m", "first"];
        vigil.ok(&[&["run", "-d", "-t", "--name", "a"], options, &command].concat());
        let agent = Self { vigil, dialect, orders, done, settings };
        agent.fire("SessionStart", json!({"source": "startup"}));
        agent
    }

    /// Has it run a shell command, and does not wait for that.
    fn order(&self, command: &str) {
        let mut orders = fs::File::options().write(true).open(self.orders.path()).unwrap();
        orders.write_all(format!("{command}; {}\n", self.done.say("done")).as_bytes()).unwrap();
    }

    pub fn run(&self, command: &str) {
        self.order(command);
        self.done.hear();
    }

    /// Starts a hook as the agents do. Its output goes to a file named after the event.
    fn hook(&self, event: &str, mut fields: Value) -> String {
        let common = json!({"hook_event_name": event, "session_id": "s", "cwd": self.vigil.dir(),
            "transcript_path": self.vigil.path("not/yet/there.jsonl")});
        common.as_object().unwrap().iter().for_each(|(name, value)| fields[name] = value.clone());
        fs::write(self.vigil.path(event), fields.to_string()).unwrap();
        let command = self.settings["hooks"][event][0]["hooks"][0].text("command");
        format!("sh -c {} > {event}.out 2>&1", quoted(format!("< {event} {command}")))
    }

    /// Fires a hook, which must print nothing.
    pub fn fire(&self, event: &str, fields: Value) {
        self.run(&self.hook(event, fields));
        assert_eq!(fs::read_to_string(self.vigil.path(&format!("{event}.out"))).unwrap(), "");
    }

    pub fn prompt(&self, id: &str) {
        self.fire(if self.dialect == "gemini" { "BeforeAgent" } else { "UserPromptSubmit" }, json!({"turn_id": id}));
    }

    /// One whole turn.
    pub fn converse(&self) {
        self.prompt("whole");
        self.fire(if self.dialect == "gemini" { "AfterAgent" } else { "Stop" }, json!({}));
    }

    /// Announces the call `id`, asks about it, and gives the approval. [`Self::decision`] must follow.
    pub fn ask(&self, id: &str) -> Value {
        let call = json!({"tool_name": "Bash", "tool_input": {"command": id}});
        let mut named = call.clone();
        let (before, event, question) = match self.dialect {
            "gemini" => ("BeforeTool", "Notification", json!({"notification_type": "ToolPermission"})),
            _ => {
                named["tool_use_id"] = id.into();
                ("PreToolUse", "PermissionRequest", call)
            }
        };
        self.fire(before, named);
        let mut events = self.vigil.follow(self.vigil.status().number("seq"));
        self.order(&format!("{}; mv {event}.out decision", self.hook(event, question)));
        events.find(|event| event["kind"] == "item.pending").unwrap()["item"].clone()
    }

    /// What the hook that asked has printed by its end.
    pub fn decision(&self) -> Value {
        self.done.hear();
        let printed = fs::read_to_string(self.vigil.path("decision")).unwrap();
        if printed.is_empty() { Value::Null } else { serde_json::from_str(&printed).expect(&printed) }
    }

    /// Adds a line to its transcript, in two writes.
    pub fn note(&self, line: Value) {
        fs::create_dir_all(self.vigil.path("not/yet")).unwrap();
        let mut file =
            fs::File::options().create(true).append(true).open(self.vigil.path("not/yet/there.jsonl")).unwrap();
        let line = format!("{line}\n");
        [&line[..5], &line[5..]].iter().for_each(|part| file.write_all(part.as_bytes()).unwrap());
    }

    pub fn becomes(&self, activity: &str) -> Value {
        self.vigil.json(&["wait", "a", "--activity", activity])
    }

    pub fn outline(&self) -> Vec<String> {
        crate::outline(&self.vigil, "a")
    }
}
