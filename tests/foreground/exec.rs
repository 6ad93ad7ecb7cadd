//! `vigil exec` and `vigil-shell`.

use super::{bash, common::*, script};

/// Runs `text` as the script of the agent `host`.
fn inside(v: &Vigil, text: &str) -> Job {
    script(v, "host", text);
    v.spawn(&["run", "--name", "host", "--", "bash", "host"])
}

fn subagents(v: &Vigil) -> Vec<Value> {
    v.json(&["ps", "--all"]).list().iter().filter(|run| !run["parent"].is_null()).cloned().collect()
}

#[test]
fn exec_keeps_the_callers_descriptors_and_signals_and_gets_its_own_cgroup() {
    let v = Vigil::started();
    let show = "sh -c 'ls /proc/$$/fd; grep SigIgn /proc/$$/status; cat <&7' 7<<< seven <&-";
    let text = format!(
        "trap '' USR2; {show} > want; vigil exec -- {show} > got; cmp want got &&
         vigil exec --name sub -- sh -c 'grep ^0:: /proc/self/cgroup; exit 5'"
    );
    let output = inside(&v, &text).finish().exits(5);
    let (host, sub) = (v.inspect("host"), v.inspect("sub"));
    assert_fields(&sub, json!({"state": "crashed", "exit_code": 5, "parent": host["id"]}));
    assert!(output.out().ends_with(&format!("/{}/{}/main\n", host.id(), sub.id())), "{output:?}");
}

#[test]
fn exec_has_the_statuses_of_run() {
    let v = Vigil::started();
    let text = "vigil exec --name gone -- no-such-program; echo $?; vigil exec -- /dev/null; echo $?
        vigil exec -- sh -c 'kill -KILL $$'; echo $?; vigil exec --timeout 50ms -- sleep 3600; echo $?";
    assert_eq!(inside(&v, text).finish().out(), "127\n126\n137\n124\n");
    assert_fields(&v.inspect("gone"), json!({"state": "error", "error_step": "exec"}));
    let outside = v.cli(&["exec", "--", "touch", "ran"]).exits(125);
    assert!(outside.err().contains("run") && !v.path("ran").exists(), "{outside:?}");
}

#[test]
fn exec_passes_signals_on_and_its_own_death_loses_no_status() {
    let v = Vigil::started();
    let (said, gate) = (v.gate(), v.gate());
    let sub = format!(
        "trap \"{}\" USR1; {}; sleep 3600 & wait; {}; exit 8",
        said.say("usr1"),
        said.say("$PPID"),
        gate.hold()
    );
    script(&v, "sub", &sub);
    let _job = inside(&v, "vigil exec --name sub -- sh sub; sleep 3600");
    let exec = said.hear_process();
    v.await_state("sub", "running");
    until("the script to wait", || cgroup::pids(v.inspect("sub").cgroup()).len() == 2);
    exec.signal(Signal::USR1);
    assert_eq!(said.hear(), "usr1");
    exec.kill();
    gate.open();
    assert_fields(&v.wait("sub"), json!({"state": "crashed", "exit_code": 8}));
}

#[test]
fn both_work_with_an_emptied_environment_and_in_a_sandbox() {
    let mount = cgroup::mount().unwrap();
    let hidden = format!("unshare -rm sh -c 'mount -t tmpfs none {} && exec \"$@\"' sh", mount.display());
    for sandbox in ["env -i", "env -i unshare -rpf --mount-proc", "unshare -rC", &hidden] {
        let v = Vigil::started();
        let text = format!(
            "{sandbox} $(command -v vigil) exec -- sh -c 'echo one; exit 3'; echo $?
             {sandbox} $(command -v vigil-shell) 'echo two; exit 4'; echo $?"
        );
        let output = inside(&v, &text).finish();
        assert_eq!(output.out(), "one\n3\ntwo\n4\n", "{sandbox}: {output:?}");
        let codes: Vec<_> = subagents(&v).iter().map(|run| run["exit_code"].clone()).collect();
        assert_eq!(codes, [3, 4], "{sandbox}");
    }
}

#[test]
fn a_shell_strings_server_stays_visible_until_the_agent_ends() {
    let v = Vigil::started();
    let (said, gate) = (v.gate(), v.gate());
    let string = format!("[[ bash ]] && {{ sleep 3600 & {}; }}", said.say("$!"));
    let job = inside(&v, &format!("vigil-shell \"{}\"; echo returned:$?; {}", string.replace('$', "\\$"), gate.hold()));
    let server = said.hear_process();
    job.expect("returned:0");
    let run = v.await_state(subagents(&v)[0].id(), "lingering");
    assert_eq!(run["labels"]["vigil.shell"], "1");
    assert!(server.is_alive());
    gate.open();
    job.finish().ok();
    assert!(!server.is_alive());
}

const COUNTED: &str = "vigil-shell 'echo ran >> count; cat count; exit 4'";

#[test]
fn outside_a_run_a_shell_string_runs_and_starts_no_daemon() {
    let v = Vigil::new();
    let output = bash(&v, COUNTED).exits(4);
    assert_eq!((output.out(), output.err()), ("ran\n".into(), String::new()));
    assert_eq!(bash(&v, "vigil-shell -c 'yes | head -1; echo ${PIPESTATUS[0]} $1' name arg").out(), "y\n141 arg\n");
    assert!(!v.home.exists());
}

#[test]
fn a_shell_string_runs_once_when_the_daemon_refuses_is_dead_or_hangs() {
    let nothing: fn(&Vigil) = |_| {};
    for (config, upset) in [("capacity.runs = 1", nothing), ("", Vigil::kill_daemon), ("", |v| v.daemon().suspend())] {
        let v = Vigil::new().with_env("VIGIL_NO_AUTOSTART", "1").with_config(config);
        v.start();
        let gate = v.gate();
        let job = inside(&v, &format!("echo up; {}; {COUNTED} 2>&1; echo status:$?", gate.hold()));
        job.expect("up");
        upset(&v);
        gate.open();
        assert_eq!(job.expect("status:4\n"), "up\nran\nstatus:4\n");
    }
}

#[test]
fn a_shell_string_that_outlives_the_daemon_returns_and_is_recorded_later() {
    let v = Vigil::without_revival();
    let (gate, end) = (v.gate(), v.gate());
    let job = inside(&v, &format!("vigil-shell \"echo up; {}; exit 4\"; echo status:$?; {}", gate.hold(), end.hold()));
    job.expect("up");
    let run = v.await_state(subagents(&v)[0].id(), "running");
    v.kill_daemon();
    gate.open();
    job.expect("status:4");
    v.start();
    assert_fields(&v.wait(run.id()), json!({"state": "crashed", "exit_code": 4}));
}
