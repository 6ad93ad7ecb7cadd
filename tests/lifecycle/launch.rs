//! What a new agent is given, and what is recorded when it cannot be executed.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use crate::common::*;

#[test]
fn the_first_command_prints_hi_returns_3_and_leaves_a_crashed_run() {
    let vigil = Vigil::new();
    let output = vigil.cli(&["run", "--", "sh", "-c", "echo hi; exit 3"]).exits(3);
    assert_eq!((output.out().as_str(), output.err().as_str()), ("hi\n", ""));

    let listed = vigil.json(&["ps"]);
    assert_eq!(listed.list().len(), 1);
    assert_fields(&listed[0], json!({"state": "crashed", "cause": "exit_code", "exit_code": 3, "signal": null}));
    assert!(vigil.ok(&["ps"]).contains("crashed"));
}

#[test]
fn a_detached_run_is_running_in_its_own_cgroup_when_the_command_returns() {
    let vigil = Vigil::new();
    let id = vigil.ok(&["run", "-d", "--name", "fixer", "--label", "team=a", "--", "sleep", "3600"]);
    let run = vigil.inspect(id.trim());
    assert_fields(
        &run,
        json!({
            "name": "fixer", "attempt": 1, "parent": null, "background": false, "state": "running", "cause": null,
            "exit_code": null, "signal": null, "error": null, "command": ["sleep", "3600"], "labels": {"team": "a"},
            "ended_at": null, "next_restart_at": null, "archived": false,
        }),
    );
    let main = run.process();
    assert!(run.cgroup().starts_with(vigil.root.join("agents")));
    assert_eq!(cgroup::pids(run.cgroup()), [main.pid]);
    assert_eq!(main.status("Name").unwrap(), "sleep");
}

#[test]
fn an_agents_first_instruction_is_already_in_its_cgroup() {
    let vigil = Vigil::new();
    let run = vigil.json(&["run", "-d", "--", "cat", "/proc/self/cgroup"]);
    vigil.wait(run.id());
    assert!(vigil.logs(run.id()).contains(&format!("/{}/main\n", run.id())));
}

#[test]
fn a_launch_that_fails_is_an_error_with_its_step_and_is_never_running() {
    let vigil = Vigil::new();
    let script = |name: &str, text: &str, mode| {
        fs::write(vigil.path(name), text).unwrap();
        fs::set_permissions(vigil.path(name), fs::Permissions::from_mode(mode)).unwrap();
    };
    script("plain", "#!/bin/sh\n", 0o644);
    script("orphan", "#!/no/such/interpreter\n", 0o755);
    let cases: [(&[&str], &str, &str, i32); 6] = [
        (&["--", "no-such-program"], "exec", "No such file or directory", 127),
        (&["--", "/no/such/program"], "exec", "No such file or directory", 127),
        (&["--", "./orphan"], "exec", "No such file or directory", 127),
        (&["--", "./plain"], "exec", "Permission denied", 126),
        (&["--", "/"], "exec", "Permission denied", 126),
        (&["--cwd", "/no/such/dir", "--", "true"], "cwd", "No such file or directory", 126),
    ];
    for (args, step, text, status) in cases {
        let message = vigil.refused(&[&["run", "-d", "--name", "broken"], args].concat(), "launch_failed");
        assert!(message.contains(text), "{message}");

        let run = vigil.inspect("broken");
        let wanted =
            json!({"state": "error", "cause": "launch", "error_step": step, "exit_code": null, "signal": null});
        assert_fields(&run, wanted);
        assert!(run.text("error").contains(text), "{run}");
        assert_eq!(vigil.run_events(run.id()), ["run.starting", "run.error"]);
        vigil.cli(&["wait", "broken"]).exits(status);
        vigil.cli(&[&["run"], args].concat()).exits(status);
    }
    vigil.await_no_run_cgroups();
}

#[test]
fn an_agent_gets_its_callers_environment_directory_umask_and_descriptor_limit() {
    let vigil = Vigil::started();
    fs::create_dir(vigil.path("work")).unwrap();
    let report = "echo $KEPT ${DROPPED-unset} $ADDED; pwd; umask; ulimit -Sn";
    let launch = format!("vigil run -d --name a --env ADDED=b=c --unset-env DROPPED -- sh -c '{report}'");
    vigil.shell(&format!("cd work; umask 027; ulimit -Sn 321; KEPT=a DROPPED=x {launch}")).finish().ok();
    vigil.wait("a");
    assert_eq!(vigil.logs("a"), format!("a unset b=c\n{}\n0027\n321\n", vigil.path("work").display()));
}

#[test]
fn an_agent_inherits_nothing_from_whoever_started_the_daemon() {
    let vigil = Vigil::new();
    let spoiled = format!("env --ignore-signal --block-signal PATH= {} daemon start", quoted(binary()));
    vigil.shell(&format!("exec 7</dev/null 8>extra; umask 077; FIRST=secret {spoiled}")).finish().ok();

    let main = vigil.sleeper(&[]).process();
    for mask in ["SigIgn", "SigBlk"] {
        assert_eq!(main.status(mask).unwrap(), "0000000000000000", "{mask}");
    }
    // The loader has a library open for a moment.
    let held = eventually("only its own descriptors", || Some(main.descriptors()).filter(|held| held.len() == 5));
    let (numbers, files): (Vec<_>, Vec<_>) = held.into_iter().unzip();
    assert_eq!((&numbers[..3], &files[3..]), (&[0, 1, 2][..], &files[1..3]));
    let environment = fs::read_to_string(format!("/proc/{}/environ", main.pid)).unwrap();
    assert!(!environment.contains("FIRST="), "{environment}");
    assert!(environment.contains(&format!("PATH={}:", binary().parent().unwrap().display())), "{environment}");

    let over_http = vigil.launch(json!({"command": ["sh", "-c", "sleep 0 && umask"]}));
    assert_eq!(vigil.wait(over_http.id())["state"], "exited");
    assert_eq!(vigil.logs(over_http.id()), "0022\n");
}

#[test]
fn a_program_is_looked_up_in_the_runs_own_path() {
    let vigil = Vigil::started();
    fs::create_dir(vigil.path("bin")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", vigil.path("bin/only-here")).unwrap();
    let path = format!("PATH={}", vigil.path("bin").display());
    vigil.cli(&["run", "--env", &path, "--", "only-here", "-c", "exit 9"]).exits(9);
    vigil.cli(&["run", "--", "only-here"]).exits(127);
}

#[test]
fn arguments_environment_and_directory_need_not_be_utf8() {
    let vigil = Vigil::new();
    let odd = OsStr::from_bytes(b"\xff\xfe");
    fs::create_dir(vigil.dir().join(odd)).unwrap();
    let mut command = vigil.command(&["run", "-d", "--name", "odd", "--", "sh", "-c", r#"echo "$0 $ODD ${PWD##*/}""#]);
    command.arg(odd).env("ODD", odd).current_dir(vigil.dir().join(odd)).finish().ok();

    assert_eq!(vigil.wait("odd")["command"][3], json!({"base64": "//4="}));
    assert_eq!(vigil.cli(&["logs", "odd"]).stdout, b"\xff\xfe \xff\xfe \xff\xfe\n");
    vigil.crash_and_recover();
    vigil.ok(&["start", "odd"]);
    vigil.wait("odd");
    assert_eq!(vigil.cli(&["logs", "odd"]).stdout, b"\xff\xfe \xff\xfe \xff\xfe\n");
}

#[test]
fn a_detached_cat_sees_the_end_of_its_input_at_once() {
    let vigil = Vigil::new();
    for command in [&["cat"][..], &["cat", "/dev/stdin"]] {
        let run = vigil.json(&[&["run", "-d", "--"], command].concat());
        assert_eq!(vigil.wait(run.id())["state"], "exited");
    }
    assert_eq!(vigil.shell("echo x | vigil run -- cat").finish().ok().out(), "x\n");
}

#[test]
fn writing_to_dev_stdout_by_name_truncates_nothing() {
    let vigil = Vigil::new();
    let run = vigil.detach(&[], "echo one; echo two > /dev/stdout; echo three > /dev/stderr");
    vigil.wait(run.id());
    let logs = vigil.cli(&["logs", run.id()]).ok();
    assert_eq!((logs.out().as_str(), logs.err().as_str()), ("one\ntwo\n", "three\n"));
}

#[test]
fn the_environment_appears_in_no_output_and_goes_with_its_agent() {
    const SECRET: &str = "hunter2-0f9e8d7c";
    let vigil = Vigil::started();
    let run = vigil.sleeper(&["--name", "keyed", "--env", &format!("API_KEY={SECRET}")]);
    let commands: [&[&str]; 5] =
        [&["ps", "--all"], &["inspect", "keyed"], &["history", "keyed"], &["events"], &["daemon", "status"]];
    for args in commands {
        assert!(!vigil.ok(args).contains(SECRET), "{args:?}");
        assert!(!vigil.ok(&[&["--json"], args].concat()).contains(SECRET), "{args:?}");
    }
    // Every user of the host can read a cgroup's attributes.
    let mut label = vec![0; 64 << 10];
    let length = rustix::fs::getxattr(run.cgroup(), "user.vigil.run", &mut label[..]).unwrap();
    assert!(!String::from_utf8_lossy(&label[..length]).contains(SECRET));

    vigil.ok(&["kill", "keyed"]);
    vigil.ok(&["rm", "keyed"]);
    vigil.ok(&["daemon", "stop", "--all"]);
    let found = vigil.shell(&format!("grep -rl -D skip {SECRET} home")).finish();
    assert_eq!(found.exits(1).out(), "");
}

#[test]
fn launches_go_on_after_a_new_binary_is_renamed_over_the_running_one() {
    let vigil = Vigil::new();
    let install = format!("cp {} next && mv next installed", quoted(binary()));
    vigil.shell(&format!("{install} && ./installed daemon start && {install}")).finish().ok();
    vigil.cli(&["run", "--", "sh", "-c", "exit 4"]).exits(4);

    vigil.kill_daemon();
    vigil.status();
    vigil.kill_keeper();
    vigil.status();
    vigil.cli(&["run", "--", "sh", "-c", "exit 5"]).exits(5);
}

#[test]
fn a_launch_that_hangs_before_its_exec_holds_up_nobody_and_can_be_stopped() {
    let vigil = Vigil::started();
    let other = vigil.sleeper(&[]);
    fs::write(vigil.root.join("agents/cgroup.freeze"), "1").unwrap();
    let caller = vigil.spawn(&["run", "-d", "--name", "a", "--", "touch", "ran"]);
    let run = vigil.await_state("a", "starting");
    until("its process", || cgroup::populated(run.cgroup()));
    vigil.crash_and_recover();
    vigil.ok(&["kill", other.id()]);
    assert_eq!(vigil.inspect("a")["state"], "starting");

    vigil.ok(&["stop", "--grace", "10ms", "a"]);
    caller.finish();
    assert!(!vigil.path("ran").exists() && !cgroup::populated(run.cgroup()));
    assert!(!vigil.run_events(run.id()).contains(&"run.running".into()));
}

#[test]
fn at_its_descriptor_limit_vigil_refuses_launches_and_still_looks_after_what_runs() {
    let vigil = Vigil::new();
    vigil.shell("ulimit -n 200; vigil daemon start").finish().ok();
    let daemon = vigil.daemon();
    let body = json!({"command": ["sleep", "3600"], "interactive": true, "open_files": {"soft": 64, "hard": 64}});
    let (mut runs, mut refusals) = (Vec::new(), 0);
    while refusals < 3 {
        match vigil.post("/v1/runs", body.clone()) {
            answer if answer.status == 201 => runs.push(answer.json()),
            answer => {
                assert!(
                    answer.text().contains("open files") || answer.text().contains("descriptor"),
                    "{}",
                    answer.text()
                );
                refusals += 1;
            }
        }
    }
    assert!(runs.len() > 10 && daemon.is_alive());
    vigil.crash_and_recover();
    vigil.kill_keeper();
    vigil.status();
    assert_eq!(vigil.json(&["ps", "--live"]).list().len(), runs.len());
    runs.iter().for_each(|run| drop(vigil.post(&format!("/v1/runs/{}/stop", run.id()), json!({})).expect(200)));
    vigil.launch(body);
}
