//! A foreground run among pipes and files.

use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::{bash, common::*};

#[test]
fn the_first_command_prints_what_its_command_prints_and_returns_its_status() {
    let v = Vigil::new();
    let output = v.cli(&["run", "--name", "a", "--", "sh", "-c", "echo hi; echo oh >&2; exit 3"]).exits(3);
    assert_eq!((output.out(), output.err()), ("hi\n".into(), "oh\n".into()));
    assert_fields(&v.inspect("a"), json!({"state": "crashed", "exit_code": 3}));
    let logged = v.cli(&["logs", "a"]);
    assert_eq!((logged.stdout, logged.stderr), (output.stdout, output.stderr));
}

#[test]
fn each_way_to_fail_has_its_own_status() {
    let v = Vigil::started();
    for (args, status, said) in [
        (&["--", "sh", "-c", "kill -USR1 $$"][..], 138, ""),
        (&["--timeout", "50ms", "--", "sleep", "3600"], 124, ""),
        (&["--", "no-such-program"], 127, "no-such-program"),
        (&["--", "/dev/null"], 126, "Permission denied"),
        (&["--cwd", "missing", "--", "true"], 126, "missing"),
        (&["--name", "a b", "--", "true"], 125, "name"),
        (&["--restart", "always", "--", "true"], 125, "add -d"),
        (&["--cpus", "nan", "--", "true"], 2, "cores"),
        (&["--env", "A", "--", "true"], 2, "NAME=VALUE"),
    ] {
        let output = v.cli(&[&["run"], args].concat()).exits(status);
        assert!(output.err().contains(said) && output.stderr.is_empty() == said.is_empty(), "{output:?}");
    }
}

#[test]
fn the_command_has_the_callers_environment_directory_mask_and_descriptor_limit() {
    let v = Vigil::started();
    let show = "sh -c 'env | grep -v ^_= | sort; pwd; umask; ulimit -Sn; ulimit -Hn'";
    let run = |prefix: &str| {
        let script = format!("mkdir -p d; cd d; umask 027; ulimit -Sn 300; ulimit -Hn 400; {prefix} {show}");
        v.shell(&script).env("ODD", std::ffi::OsStr::from_bytes(b"\xff\n=")).env("GONE", "1").finish().ok().stdout
    };
    assert_eq!(run("vigil run --"), run(""));
    assert_eq!(run("vigil run --env A=b=c --unset-env GONE --cwd .. --"), run("env -u GONE -C .. A=b=c"));
    assert_eq!(v.ok(&["run", "--clear-env", "-e", "A=1", "--", "/usr/bin/env"]), "A=1\n");
}

#[test]
fn megabytes_that_are_no_text_pass_through_unchanged() {
    let v = Vigil::started();
    bash(&v, "head -c 8M /dev/urandom > data; cat data | vigil run -- cat | cmp - data").ok();
}

#[test]
fn input_that_the_command_does_not_read_is_left_for_the_next_one() {
    let v = Vigil::started();
    let output = bash(&v, "printf 'a\\nb\\n' | { vigil run -- sh -c 'read x; echo got $x'; cat; }");
    assert_eq!(output.ok().out(), "got a\nb\n");
}

#[test]
fn a_closed_stream_stays_closed() {
    let v = Vigil::started();
    let open = "sh -c 'for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && s=$s$n; done; exit 1$s'";
    bash(&v, &format!("vigil run -- {open} <&- >&-")).exits(12);
    bash(&v, &format!("vigil run -- {open} 2>&-")).exits(101);
}

#[test]
fn two_streams_into_one_file_keep_their_order() {
    let v = Vigil::started();
    let both = "sh -c 'for n in $(seq 500); do echo o$n; echo e$n >&2; done'";
    bash(&v, &format!("{both} > want 2>&1; vigil run -- {both} > got 2>&1; cmp want got")).ok();
    bash(&v, &format!("vigil run -- {both} 2>&1 | cmp want")).ok();
}

#[test]
fn streams_that_are_both_discarded_are_still_logged_apart() {
    let v = Vigil::started();
    bash(&v, "vigil run --name a -- sh -c 'echo out; echo err >&2' > /dev/null 2>&1").ok();
    assert_eq!(v.logs("a"), "out\n");
}

#[test]
fn a_reader_that_leaves_gives_the_command_sigpipe() {
    let v = Vigil::started();
    assert_eq!(bash(&v, "vigil run --name a -- yes | head -1").exits(141).out(), "y\n");
    assert_fields(&v.inspect("a"), json!({"state": "crashed", "signal": "SIGPIPE"}));
    bash(&v, "vigil run -- sh -c 'trap \"\" PIPE; while echo y; do :; done 2>&-; exit 9' | head -1").exits(9);
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let v = Vigil::started();
    assert!(bash(&v, "vigil run -- echo hi > /dev/full").exits(125).err().contains("No space left"));
}

#[test]
fn a_stream_that_the_command_closes_is_closed_for_its_neighbours() {
    let (v, (mut reader, writer)) = (Vigil::started(), std::io::pipe().unwrap());
    let gate = v.gate();
    let script = format!("echo last; exec <&- >&-; {}", gate.hold());
    let mut job = Job::start(v.command(&["run", "--", "sh", "-c", &script]).stdin(Stdio::piped()).stdout(writer));
    let (mut read, mut stdin) = (String::new(), job.stdin());
    reader.read_to_string(&mut read).unwrap();
    assert_eq!(read, "last\n");
    until("stdin to break", || stdin.write_all(b"x").is_err());
    gate.open();
    assert!(job.status().success());
}

#[test]
fn a_reader_that_stalls_loses_nothing_and_holds_up_no_signal() {
    for flags in [OFlags::empty(), OFlags::NONBLOCK] {
        let (v, (mut reader, writer)) = (Vigil::started(), std::io::pipe().unwrap());
        fcntl_setfl(&writer, flags).unwrap();
        let heard = v.gate();
        let script = format!("trap \"{}\" USR1; head -c 4M /dev/zero & wait; wait", heard.say("usr1"));
        let mut job = Job::start(v.command(&["run", "--", "sh", "-c", &script]).stdout(writer.try_clone().unwrap()));
        until("the pipe to fill", || rustix::io::ioctl_fionread(&reader).unwrap() > 0);
        job.process.signal(Signal::USR1);
        assert_eq!(heard.hear(), "usr1");
        assert_eq!(fcntl_getfl(&writer).unwrap() & OFlags::NONBLOCK, flags);
        drop(writer);
        assert_eq!(std::io::copy(&mut reader, &mut std::io::sink()).unwrap(), 4 << 20);
        assert!(job.status().success());
    }
}

#[test]
fn a_signal_reaches_the_command_and_its_death_is_a_crash() {
    let v = Vigil::started();
    let job = v.spawn(&["run", "--name", "a", "--", "sh", "-c", "echo up; exec sleep 3600"]);
    job.expect("up");
    job.process.signal(Signal::TERM);
    assert_eq!(job.finish().status.code(), Some(143));
    assert_fields(&v.inspect("a"), json!({"state": "crashed", "signal": "SIGTERM"}));
}

#[test]
fn a_signal_that_the_caller_ignores_is_not_passed_on() {
    let v = Vigil::started();
    let job = v.shell("trap '' HUP; exec vigil run -- sh -c 'echo up; exec sleep 3600'").job();
    job.expect("up");
    job.process.signal(Signal::HUP);
    job.process.signal(Signal::TERM);
    job.finish().exits(143);
}

#[test]
fn a_leftover_that_holds_the_pipe_is_ended_and_not_waited_for() {
    let v = Vigil::started();
    assert_eq!(v.ok(&["run", "--name", "a", "--", "sh", "-c", "setsid sleep 3600 & echo hi"]), "hi\n");
    assert_eq!(v.inspect("a")["state"], "exited");
}

#[test]
fn a_kept_leftover_outlives_the_caller_and_goes_on_into_the_log() {
    let v = Vigil::started();
    let gate = v.gate();
    let script = format!("({}; echo later) & echo now; exit 4", gate.hold());
    let output = v.cli(&["run", "--name", "a", "--leftovers", "keep", "--", "sh", "-c", &script]);
    assert_eq!(output.exits(4).out(), "now\n");
    v.await_state("a", "lingering");
    gate.open();
    assert_fields(&v.wait("a"), json!({"state": "crashed", "exit_code": 4}));
    assert_eq!(v.logs("a"), "now\nlater\n");
}

#[test]
fn a_kept_leftover_that_never_stops_writing_does_not_keep_the_caller() {
    let v = Vigil::started();
    bash(&v, "vigil run --leftovers keep --log-max 64K -- sh -c 'yes & exit 5' > /dev/null").exits(5);
}

#[test]
fn the_callers_death_stops_the_run() {
    let v = Vigil::started();
    let job = v.spawn(&["run", "--name", "a", "--", "sh", "-c", "echo up; sleep 3600"]);
    job.expect("up");
    job.process.kill();
    assert_fields(&v.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

#[test]
fn a_run_is_stopped_once_its_callers_parent_and_its_reader_are_both_gone() {
    let (v, (reader, writer)) = (Vigil::started(), std::io::pipe().unwrap());
    let (gate, said) = (v.gate(), v.gate());
    let server = format!("{0}; {1}; {0}; sleep 3600", said.say("alive"), gate.hold());
    let parent = Job::start(v.shell(&format!("vigil run --name a -- sh -c \"{server}\"; :")).stdout(writer));
    said.hear();
    parent.process.kill();
    gate.open();
    said.hear();
    v.await_state("a", "running");
    drop(reader);
    assert_fields(&v.wait("a"), json!({"state": "stopped", "cause": "owner_died"}));
}

#[test]
fn the_streams_carry_on_while_the_daemon_and_the_keeper_die() {
    let v = Vigil::started();
    let mut job = v.spawn(&["run", "--", "sh", "-c", "cat; exit 7"]);
    let kills: [fn(&Vigil); 3] = [Vigil::kill_daemon, Vigil::kill_keeper, Vigil::kill_both];
    for (number, kill) in kills.into_iter().enumerate() {
        job.write(format!("{number}\n"));
        job.expect(&format!("{number}\n"));
        v.start();
        kill(&v);
    }
    job.write("end\n");
    let output = job.finish();
    assert_eq!(output.out(), "0\n1\n2\nend\n");
    // Without its keeper, the command is reaped by init, and older kernels then forget its status.
    assert!(output.code() == 7 || output.code() == 125 && output.err().contains("lost"), "{output:?}");
}

#[test]
fn with_no_daemon_a_signal_still_arrives_and_the_status_is_true() {
    let v = Vigil::without_revival();
    let job =
        v.spawn(&["run", "--name", "a", "--", "sh", "-c", "trap 'echo bye; exit 7' TERM; echo up; sleep 3600 & wait"]);
    job.expect("up");
    v.kill_daemon();
    job.process.signal(Signal::TERM);
    assert_eq!(job.finish().exits(7).out(), "up\nbye\n");
    v.start();
    assert_fields(&v.wait("a"), json!({"state": "crashed", "exit_code": 7}));
    assert_eq!(v.logs("a"), "up\nbye\n");
}
