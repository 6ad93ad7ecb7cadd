//! How a hook finds its agent, and that it never harms it.

use serde_json::{Value, json};

use crate::common::*;
use crate::outline;

const PROMPT: &str = r#"{"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": "go"}"#;

fn patient() -> Vigil {
    let vigil = Vigil::new().with_env("VIGIL_HOOK_TIMEOUT", "60s");
    std::fs::write(vigil.path("prompt"), PROMPT).unwrap();
    vigil
}

fn fire(vigil: &Vigil, args: &[&str], payload: &str) -> Output {
    let mut job = vigil.spawn(&[&["hook"], args].concat());
    job.write(payload);
    job.finish()
}

#[test]
fn an_agent_outside_vigil_is_tracked_once_and_its_death_closes_its_turn() {
    let vigil = patient();
    let hook = "sh -c 'vigil hook claude' < prompt";
    let mut agent = vigil.shell(&format!("{hook}; {hook}; echo \"$$ fired\"; read _")).job();
    let pid: u32 = agent.expect(" fired").split(' ').next().unwrap().parse().unwrap();

    let (name, runs) = (format!("claude-{pid}"), vigil.json(&["ps"]));
    assert_eq!(runs.each("name"), [&name]);
    assert_fields(&runs[0], json!({"pid": pid, "tracked": true, "state": "running", "cwd": vigil.dir()}));
    Process::open(pid).kill();
    assert_eq!(outline(&vigil, &name), ["turn interrupted", "turn interrupted"]);
    agent.status();
}

#[test]
fn a_hook_under_vigil_shell_reports_to_the_agent_and_not_to_its_own_run() {
    let vigil = patient();
    let fired = vigil.gate();
    // The first is known as a hook, and gets no run.
    let hooks = [
        "vigil-shell 'vigil hook claude'",
        "vigil-shell 'nice vigil hook claude'",
        "vigil shell 'timeout 60 vigil hook claude'",
    ];
    for (number, hook) in hooks.into_iter().enumerate() {
        let name = format!("agent-{number}");
        vigil.detach(&["--name", &name], &format!("{hook} < prompt; {}; sleep 3600", fired.say("fired")));
        fired.hear();
        assert_eq!(outline(&vigil, &name), ["turn running"], "{hook}");
    }
    let runs = vigil.json(&["ps", "--all"]);
    assert_eq!(runs.list().iter().filter(|run| run["labels"]["vigil.shell"] == "1").count(), 2);
}

#[test]
fn an_agent_that_is_itself_a_shell_command_keeps_its_own_items() {
    let vigil = patient();
    let inner = "vigil hook codex < prompt; vigil inspect @self --json";
    let inner: Value = vigil.json(&["run", "--name", "outer", "--", "vigil-shell", inner]);
    assert_eq!(outline(&vigil, inner.id()), ["turn interrupted"]);
    assert!(outline(&vigil, "outer").is_empty());
}

/// `vigil-shell` reports its command a moment after starting it. Here the test launches the run, and never reports.
#[test]
fn a_hook_that_is_ahead_of_vigil_shells_report_finds_the_same_agent() {
    let vigil = patient();
    vigil.sleeper(&["--name", "outer"]);
    let fire_in = |name: &str, command: &str| {
        let launch = json!({"name": name, "command": ["bash"], "parent": "outer", "in_place": true, "labels": {"vigil.shell": "1"}});
        let procs = format!("{}/main/cgroup.procs", vigil.launch(launch).text("cgroup"));
        let wrapper = format!("(echo 0 > {}; exec bash -c {} < prompt); true", quoted(&procs), quoted(command));
        let fired = vigil.program("bash").args(["-c", r#"exec -a vigil-shell bash -c "$0""#, &wrapper]).finish().ok();
        assert_eq!(fired.err(), "");
        assert_fields(&vigil.inspect(name), json!({"state": "starting", "pid": null}));
    };

    fire_in("agent", "vigil hook codex; vigil heartbeat > /dev/null");
    assert_eq!(outline(&vigil, "agent"), ["turn running"]);
    assert_eq!(vigil.inspect("agent")["session"]["id"], "s");
    assert!(outline(&vigil, "outer").is_empty());

    fire_in("hook", "vigil hook codex");
    assert!(outline(&vigil, "hook").is_empty());
    assert_eq!(outline(&vigil, "outer"), ["turn running"]);
}

#[test]
fn bad_input_or_a_missing_daemon_is_a_note_on_stderr_and_a_success() {
    let vigil = patient().with_env("VIGIL_NO_AUTOSTART", "1");
    let huge = format!("{PROMPT}{}", " ".repeat(64 << 20));
    for (payload, cause) in [("", "JSON"), ("[1]", "JSON"), ("{\"a", "JSON"), (&huge, "64 MiB"), (PROMPT, "no daemon")]
    {
        let output = fire(&vigil, &["claude"], payload).ok();
        assert!(output.out().is_empty() && output.err().contains(cause), "{}", output.err());
    }
}

#[test]
fn neither_a_stuck_daemon_nor_an_endless_stdin_holds_the_agent() {
    let vigil = Vigil::started();
    vigil.daemon().suspend();
    assert!(fire(&vigil, &["claude", "--timeout", "200ms"], PROMPT).ok().err().contains("too long"));

    let mut job = vigil.spawn(&["hook", "claude", "--timeout", "200ms"]);
    let _open = job.stdin();
    assert!(job.status().success());
}

#[test]
fn wrong_usage_is_never_the_status_that_vetoes() {
    let vigil = Vigil::new();
    for args in [&["hook"][..], &["hook", "cursor"], &["hook", "claude", "--novel"], &["hook", "claude", "--timeout=x"]]
    {
        assert_eq!(vigil.cli(args).exits(1).out(), "");
    }
}

#[test]
fn the_printed_settings_cover_every_recorded_event_and_quote_the_path() {
    let vigil = Vigil::new();
    let copy = vigil.path("it's a dir");
    let script = format!("mkdir {0} && cp {1} {0}/vigil", quoted(&copy), quoted(binary()));
    vigil.shell(&script).finish().ok();
    for dialect in ["claude", "codex", "gemini"] {
        let settings = vigil.program(copy.join("vigil")).args(["hook", dialect, "--print-config"]).finish().ok().json();
        for payload in crate::recording(&format!("{dialect}-turn")) {
            let command = settings["hooks"][payload.text("hook_event_name")][0]["hooks"][0].text("command");
            assert_eq!(shlex::split(command).unwrap()[..3], [copy.join("vigil").to_str().unwrap(), "hook", dialect]);
        }
    }
}
