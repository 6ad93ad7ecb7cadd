//! `vigil apply`, and `config.toml`.

use std::collections::BTreeMap;
use std::fs;

use super::common::*;

fn write(v: &Vigil, text: &str) {
    fs::create_dir_all(v.path("team")).unwrap();
    fs::write(v.path("team/agents.toml"), text).unwrap();
}

/// Each step as `NAME ACTION CHANGED…`.
fn steps(applied: &Value) -> Vec<String> {
    let step = |step: &Value| {
        let changed = step["changed"].list().iter().map(|key| key.as_str().unwrap());
        [step.text("name"), step.text("action")].into_iter().chain(changed).collect::<Vec<_>>().join(" ")
    };
    applied["agents"].list().iter().map(step).collect()
}

fn apply(v: &Vigil, text: &str, options: &[&str]) -> Vec<String> {
    write(v, text);
    steps(&v.json(&[&["apply", "team/agents.toml"], options].concat()))
}

/// The id of each listed agent's run.
fn listed(v: &Vigil) -> BTreeMap<String, String> {
    v.json(&["ps"]).list().iter().map(|run| (run.text("name").into(), run.id().into())).collect()
}

const TEAM: &str = r#"
[defaults]
command = ["sleep", "3600"]

[agents.lead]
env = { KEY = "secret-one" }

[agents.worker]
replicas = 2
"#;

#[test]
fn applying_again_changes_nothing_from_any_directory_or_path_or_editor() {
    let v = Vigil::started();
    assert_eq!(apply(&v, TEAM, &[]), ["lead create", "worker-1 create", "worker-2 create"]);
    let events = v.events().len();
    write(&v, &format!("\u{feff}# A comment.{}", TEAM.replace('\n', "\r\n")));
    let again = v.command(&["--json", "apply", "agents.toml"]).current_dir(v.path("team")).env("PATH", "/bin").finish();
    assert_eq!(steps(&again.ok().json()), ["lead unchanged", "worker-1 unchanged", "worker-2 unchanged"]);
    assert_eq!(v.events().len(), events);
}

#[test]
fn only_what_changed_is_replaced_and_a_dry_run_only_says_so() {
    let v = Vigil::started();
    apply(&v, TEAM, &[]);
    let before = listed(&v);
    let changed = TEAM.replace("secret-one\" }", "secret-two\" }\ngrace = '1s'").replace("= 2", "= 3");
    let plan = ["lead replace env.KEY grace", "worker-1 unchanged", "worker-2 unchanged", "worker-3 create"];
    assert_eq!(apply(&v, &changed, &["--dry-run"]), plan);
    let table = v.ok(&["apply", "team/agents.toml", "--dry-run"]);
    assert!(table.contains("changed: env.KEY, grace") && !table.contains("secret"), "{table}");
    assert_eq!(listed(&v), before);

    assert_eq!(apply(&v, &changed, &[]), plan);
    let after = listed(&v);
    assert!(after["lead"] != before["lead"] && after["worker-1"] == before["worker-1"]);
    assert_eq!(v.inspect(&before["lead"])["state"], "stopped");
}

#[test]
fn surplus_replicas_go_at_once_and_what_left_the_file_only_with_prune() {
    let v = Vigil::started();
    v.sleeper(&["--name", "bystander"]);
    apply(&v, TEAM, &[]);
    let smaller = "[agents.worker]\ncommand = ['sleep', '3600']\nreplicas = 1";
    assert_eq!(apply(&v, smaller, &[]), ["worker-1 unchanged", "lead undeclared", "worker-2 remove"]);
    assert_eq!(apply(&v, smaller, &["--prune"]), ["worker-1 unchanged", "lead remove"]);
    assert_eq!(listed(&v).into_keys().collect::<Vec<_>>(), ["bystander", "worker-1"]);
    assert_fields(&v.inspect("lead"), json!({"state": "stopped", "archived": true}));
    v.ok(&["stop", "worker-1"]);
    assert_eq!(apply(&v, TEAM, &[]), ["lead start", "worker-1 start", "worker-2 start"]);
    assert_eq!(v.json(&["ps", "--live"]).list().len(), 4);
}

#[test]
fn an_agent_runs_beside_its_file_with_its_variables_and_labels() {
    let v = Vigil::started().with_env("TOKEN", "passed").with_env("PRIVATE", "kept");
    fs::create_dir_all(v.path("team/repo")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", v.path("team/tool")).unwrap();
    let text = r#"
        [agents.a]
        command = ["./tool", "-c", "echo ${PWD##*/} $VIGIL_REPLICA $PORT $TOKEN ${PRIVATE-unset}"]
        cwd = "repo"
        replicas = 2
        pass_env = ["TOKEN"]
        env.PORT = 8080
        labels.team = "core"
    "#;
    apply(&v, text, &[]);
    assert_eq!(v.wait("a-2")["labels"]["team"], "core");
    assert_eq!(v.logs("a-2"), "repo 2 8080 passed unset\n");
}

#[test]
fn a_manifest_that_cannot_be_applied_changes_nothing() {
    let v = Vigil::started();
    v.sleeper(&["--name", "taken"]);
    apply(&v, TEAM, &[]);
    let events = v.events().len();
    for (last, code, said) in [
        (
            "restrat = 'always'",
            "invalid",
            "line 10: agents.worker.restrat: unknown key `restrat`; did you mean `restart`?",
        ),
        ("[agents.z]\nenv.A = \"\\u0000\"", "invalid", "NUL"),
        ("[agents.taken]", "agent_busy", "taken"),
    ] {
        write(&v, &format!("{}{last}", TEAM.replace("secret-one", "other")));
        let message = v.refused(&["apply", "team/agents.toml", "--prune"], code);
        assert!(message.contains(said), "{message}");
    }
    write(&v, "");
    assert!(v.refused(&["apply", "team/agents.toml", "--prune"], "invalid").contains("there are none"));
    v.refused(&["apply", "missing.toml"], "not_found");
    assert_eq!(v.events().len(), events);
}

#[test]
fn two_applies_at_once_launch_each_agent_once() {
    let v = Vigil::started();
    write(&v, TEAM);
    let jobs = [(); 4].map(|()| v.spawn(&["apply", "team/agents.toml"]));
    jobs.into_iter().for_each(|job| drop(job.finish().ok()));
    assert!(listed(&v).keys().all(|name| v.inspect(name)["attempt"] == 1));
}

#[test]
fn each_agent_of_a_manifest_shows_how_it_really_ended_and_a_crash_stays_visible() {
    let v = Vigil::started();
    let text = r#"
        [agents]
        clean = { command = ["true"], restart = "on-failure" }
        failing = { command = "exit 3" }
        healthy = { command = ["sleep", "3600"] }
        killed = { command = "kill -KILL $$" }
        looping = { command = "exit 1", restart = "always", backoff = "10ms", max_restarts = 3 }
        missing = { command = ["no-such-program"] }
        waiting = { command = "exit 2", restart = "on-failure", backoff = "1h" }
    "#;
    write(&v, text);
    assert!(v.refused(&["apply", "team/agents.toml"], "launch_failed").contains("no-such-program"));
    assert_fields(&v.wait("clean"), json!({"state": "exited", "next_restart_at": null}));
    assert_fields(&v.wait("failing"), json!({"state": "crashed", "exit_code": 3, "signal": null}));
    assert_fields(&v.wait("killed"), json!({"state": "crashed", "exit_code": null, "signal": "SIGKILL"}));
    assert_fields(&v.inspect("missing"), json!({"state": "error", "cause": "launch"}));
    assert_eq!(v.inspect("healthy")["state"], "running");

    let crash_of = |event: &Value| event["kind"] == "run.crashed" && event["run"]["name"] == "looping";
    v.await_event_where("the last attempt", |event| crash_of(event) && event["run"]["attempt"] == 4);
    let due: Vec<_> =
        v.events().into_iter().filter(crash_of).map(|event| !event["run"]["next_restart_at"].is_null()).collect();
    assert_eq!(due, [true, true, true, false]);

    let waiting = v.wait("waiting");
    assert!(waiting.time("next_restart_at") > waiting.time("ended_at"));
    v.crash_and_recover();
    assert!(apply(&v, text, &[]).iter().all(|step| step.ends_with(" unchanged")));
    assert_fields(&v.inspect("waiting"), json!({"id": waiting["id"], "state": "crashed"}));
    assert!(v.ok(&["ps"]).lines().any(|line| line.contains("waiting") && line.contains("crashed")));
    assert!(!v.inspect("waiting")["next_restart_at"].is_null());
    apply(&v, "[agents]", &["--prune"]);
    assert_fields(&v.inspect("waiting"), json!({"attempt": 1, "next_restart_at": null}));
}

#[test]
fn every_example_is_a_valid_manifest() {
    let v = Vigil::started().with_env("ANTHROPIC_API_KEY", "x").with_env("OPENAI_API_KEY", "x");
    let files = fs::read_dir(source("examples")).unwrap().map(|entry| entry.unwrap().path());
    let manifests: Vec<_> = files.filter(|path| path.extension().is_some_and(|end| end == "toml")).collect();
    assert!(!manifests.is_empty());
    for path in manifests {
        let output = v.cli(&["--json", "apply", "--dry-run", path.to_str().unwrap()]);
        // Limits are refused on a host that cannot enforce them.
        assert!(output.status.success() || output.refused("unsupported").contains("controller"), "{output:?}");
    }
}

#[test]
fn bad_settings_start_no_daemon_and_say_where_they_are() {
    let v = Vigil::new().with_config("[defaults]\ngarce = '5s'\n");
    let said = v.cli(&["daemon", "start"]).exits(1).err();
    assert!(said.contains("config.toml, line 2: defaults.garce: unknown key `garce`; did you mean `grace`?"), "{said}");
    let v = Vigil::new().with_env("VIGIL_DURABILITY", "fast");
    assert!(v.cli(&["daemon", "start"]).exits(1).err().contains("use power or process"));
}

#[test]
fn a_small_manifest_that_multiplies_past_the_request_limit_is_refused_in_bounded_memory() {
    let vigil = Vigil::new();
    let large = "x".repeat(900_000);
    let entries: String = (0..2000).map(|number| format!("[agents.a{number}]\n")).collect();
    let variables: String = (0..10_000).map(|number| format!("env.V{number} = 1\n")).collect();
    for manifest in [
        format!("[agents.a]\ncommand = 'true'\nreplicas = 2000\nenv.A = '{large}'"),
        format!("[agents.a]\ncommand = 'true'\nreplicas = 2000\nlabels.a = '{large}'"),
        format!("[agents.a]\ncommand = 'true'\nreplicas = 2000\n{variables}"),
        format!("[agents.a]\ncommand = '{large}'\nreplicas = 2000"),
        format!("[defaults]\ncommand = '{large}'\n{entries}"),
        format!("[agents.a]\ncommand = '{large}{large}'"),
    ] {
        std::fs::write(vigil.path("large.toml"), manifest).unwrap();
        vigil.shell("ulimit -d 200000; vigil --json apply large.toml").finish().refused("too_large");
    }
    vigil.refused(&["apply", "/dev/zero"], "too_large");
    assert!(!vigil.home.exists());
}
