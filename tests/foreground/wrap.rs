//! `vigil wrap`, and `--keep` with an agent of no known protocol. `tests/agents/run wrap` compares it with the bare
//! command, and `tests/mirror/kept.rs` has the protocols.

use std::os::unix::process::ExitStatusExt;

use super::common::*;

/// Longer than any test waits, so whatever ends did not need its grace to run out.
const NEVER: &str = "--grace=1h";

fn wrap(v: &Vigil, options: &[&str], script: &str) -> Job {
    v.spawn(&[&["wrap", "--name=a"], options, &["--", "sh", "-c", script]].concat())
}

/// A host that hands its streams down to `vigil wrap`, and that can be killed alone.
fn host(v: &Vigil, options: &str, script: &str) -> Job {
    v.shell(&format!("vigil wrap --name=a {options} -- sh -c \"$0\"; exit $?")).arg(script).job()
}

const BOTH: [&[&str]; 2] = [&[NEVER], &[NEVER, "--keep"]];

#[test]
fn it_ends_as_its_command_did() {
    let v = Vigil::started();
    for options in BOTH {
        let output = wrap(&v, options, "echo hi; echo oh >&2; exit 139").finish();
        assert_eq!((output.status.code(), output.out(), output.err()), (Some(139), "hi\n".into(), "oh\n".into()));
        for signal in [libc::SIGSEGV, libc::SIGKILL, libc::SIGPIPE, libc::SIGRTMIN() + 1] {
            let status = wrap(&v, options, &format!("ulimit -c 0; kill -{signal} $$")).finish().status;
            assert_eq!((status.signal(), status.core_dumped()), (Some(signal), false));
            assert_eq!(v.inspect("a")["state"], "crashed");
        }
        assert_eq!(wrap(&v, &[options, &["--timeout=20ms"]].concat(), "sleep 3600").finish().status.code(), Some(124));
        v.cli(&[&["wrap", "--name=a"], options, &["--", "no-such-program"]].concat()).exits(127);
    }
}

#[test]
fn a_cancel_reaches_the_group_and_is_a_stop_which_the_command_is_free_to_outlive() {
    let v = Vigil::started();
    for options in BOTH {
        let script =
            "trap : TERM; sh -c 'trap \"echo child; exit\" TERM; echo up; while :; do sleep 1; done'; read _; exit 3";
        let mut job = wrap(&v, options, script);
        job.expect("up");
        job.process.signal(Signal::TERM);
        job.expect("child");
        assert_eq!(v.inspect("a")["state"], "running");
        job.write("\n");
        assert_eq!(job.status().code(), Some(3));
        assert_fields(&v.inspect("a"), json!({"state": "stopped", "cause": "requested", "exit_code": 3}));
    }
}

#[test]
fn killing_it_kills_the_tree_with_no_grace() {
    let (v, script) = (Vigil::started(), "trap '' TERM; setsid sleep 3600 & echo $!; wait");
    for options in BOTH {
        let job = wrap(&v, options, script);
        let descendant = Process::open(job.expect("\n").trim().parse().unwrap());
        job.process.kill();
        descendant.wait();
        assert_fields(&v.wait("a"), json!({"state": "stopped", "signal": "SIGKILL"}));
    }
}

#[test]
fn a_host_that_ends_its_kept_agent_and_at_once_launches_another_gets_another() {
    let v = Vigil::started();
    for signal in [Signal::KILL, Signal::TERM] {
        let job = wrap(&v, &["--keep", "--grace=50ms"], "trap 'echo no' TERM; echo up; while :; do read _; done");
        job.expect("up");
        job.process.signal(signal);
        if signal == Signal::KILL {
            job.process.wait()
        } else {
            drop(job.expect("no"))
        }
        assert_eq!(wrap(&v, &["--keep"], "echo new").finish().ok().out(), "new\n");
    }
}

#[test]
fn the_hosts_death_stops_the_run_even_if_its_pipes_stay_open() {
    let v = Vigil::started();
    let host = host(&v, NEVER, "trap 'echo bye; exit' TERM; echo up; sleep 3600 & wait");
    host.expect("up");
    host.process.kill();
    host.expect("bye");
    assert_fields(&v.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

#[test]
fn a_leftover_does_not_hold_back_the_status() {
    let v = Vigil::started();
    wrap(&v, &[NEVER], "trap '' TERM; sleep 3600 & exit 3").finish().exits(3);
    assert_eq!(v.inspect("a")["state"], "stopping");
}

#[test]
fn the_name_and_labels_come_from_variables_and_no_environment_is_stored() {
    let v = Vigil::started();
    let args = ["wrap", "--keep", "--name-from=ID", "--label-from=task=TASK", "--label-from=no=NONE", "--", "true"];
    v.command(&args).env("ID", "agent-7").env("TASK", "a b=c").env("KEY", "very-secret").finish().ok();
    assert_eq!(v.inspect("agent-7")["labels"], json!({"task": "a b=c"}));
    v.refused(&["start", "agent-7"], "unsupported");
    v.program("grep").args(["-rqa", "-Dskip", "very-secret"]).arg(&v.home).finish().exits(1);

    v.cli(&args).ok();
    assert!(v.command(&args).env("ID", "a b").finish().exits(125).err().contains("ID cannot name the agent"));
    v.sleeper(&["--name=taken"]);
    for (options, said) in [
        (&["--keep"][..], "--name"),
        (&["--keep", "--name=taken"], "did not launch it"),
        (&["--keep", "--name=b", "--keep-for=0s"], "more than 0s"),
        (&["--keep", "--name=b", "--restart=always"], "restarted by its host"),
        (&["--report-fd=9"], "not open"),
    ] {
        let output = v.cli(&[&["wrap"], options, &["--", "true"]].concat()).exits(125);
        assert!(output.err().contains(said), "{output:?}");
    }
}

const NUMBERING: &str = "n=0; while read line; do n=$((n + 1)); echo \"$n $line\"; done; echo closed";

#[test]
fn a_kept_agent_outlives_its_hosts_and_the_daemon_until_one_closes_it() {
    let v = Vigil::started();
    let mut first = host(&v, "--keep", NUMBERING);
    first.write("one\n");
    first.expect("1 one\n");
    first.process.kill();
    first.finish();
    v.crash_and_recover();

    let mut second = host(&v, "--keep --report-fd=3 3>report", "exit 9");
    second.write("two\n");
    second.expect("2 two\n");
    let report: Value = serde_json::from_slice(&std::fs::read(v.path("report")).unwrap()).unwrap();
    assert_eq!((&report["taken_over"], report["run"].id()), (&json!(true), v.inspect("a").id()));

    let mut third = wrap(&v, &["--keep"], "exit 9");
    assert_eq!(second.status().code(), Some(137));
    third.write("three\n");
    assert!(third.finish().ok().out().ends_with("3 three\nclosed\n"));
    assert_fields(&v.inspect("a"), json!({"state": "exited", "attempt": 1}));
}

#[test]
fn a_host_that_closes_its_pipes_as_it_fails_has_died() {
    let v = Vigil::started();
    let script = "mkfifo in$1; vigil wrap --name=a --keep -- sh -c \"$0\" <in$1 & exec 3>in$1
        read -r line; echo $line >&3; read -r _; exec 3>&-; exit $1";
    for (code, said) in [("1", "1 line\n"), ("2", "2 line\n")] {
        let mut host = v.shell(script).arg(NUMBERING).arg(code).job();
        host.write("line\n");
        host.expect(said);
        host.finish();
    }
    assert_eq!(wrap(&v, &["--keep"], "exit 9").finish().ok().out(), "closed\n");
}

#[test]
fn a_kept_agent_that_nobody_comes_back_for_is_stopped_also_by_the_next_daemon() {
    let v = Vigil::started();
    let host = host(&v, "--keep --keep-for=500ms", "echo up; exec sleep 3600");
    host.expect("up");
    host.process.kill();
    host.finish();
    v.crash_and_recover();
    assert_fields(&v.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

#[test]
fn a_command_that_finished_with_no_host_is_not_run_again_and_no_byte_is_lost() {
    let (v, wanted) = (Vigil::started(), (1..=3000).map(|n| format!("{n}\n")).collect::<String>());
    let gate = v.gate();
    let script = format!("seq 3000; {}; echo late >&2; exit 3", gate.hold());
    // Its reader takes a part of a line, and lets go.
    let mut first =
        v.shell("vigil wrap --keep --name=a -- sh -c \"$0\" | dd bs=1 count=100 status=none").arg(script).job();
    assert!(first.status().success());
    gate.open();
    v.wait("a");
    let second = wrap(&v, &["--keep"], "echo again").finish().exits(3);
    assert_eq!((first.finish().out() + &second.out(), second.err()), (wanted, "late\n".into()));
    assert_eq!(wrap(&v, &["--keep"], "echo again").finish().out(), "again\n");
}

#[test]
fn much_more_than_the_log_holds_passes_both_ways() {
    let v = Vigil::started();
    let script =
        "head -c 3000000 /dev/urandom > in; cat in | vigil wrap --keep --name=a --log-max=256K -- cat | cmp - in";
    super::bash(&v, script).ok();
}
