//! Reading what a run wrote.

use std::fs;
use std::io::Read;

use crate::common::{Fields, Process, Run, Signal, Value, Vigil, in_mount_namespace, json, until};
use crate::{UPHEAVALS, numbers};

/// The bytes in a run's stdout segments.
pub fn kept(vigil: &Vigil, run: &Value) -> u64 {
    let files = fs::read_dir(vigil.home.join("logs").join(run.id())).into_iter().flatten().flatten();
    let is_segment = |name: &str| name.starts_with("stdout.") && !name.ends_with(".times");
    let segments = files.filter(|file| is_segment(file.file_name().to_str().unwrap()));
    segments.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}

fn peak_kib(process: &Process) -> u64 {
    process.status("VmHWM").unwrap().trim_end_matches(" kB").parse().unwrap()
}

#[test]
fn each_stream_comes_back_on_its_own_descriptor() {
    let vigil = Vigil::started();
    let run = vigil.detach(&[], r"printf 'out\0\377'; printf 'err\r' >&2");
    vigil.wait(run.id());
    let logs = vigil.cli(&["logs", run.id()]).ok();
    assert_eq!((&logs.stdout[..], &logs.stderr[..]), (&b"out\0\xff"[..], &b"err\r"[..]));
    let records = vigil.json(&["logs", run.id()]);
    let data = |stream: &str| records.list().iter().find(|record| record["stream"] == stream).unwrap()["data"].clone();
    assert_eq!([data("stdout"), data("stderr")], [json!({"base64": "b3V0AP8="}), json!("err\r")]);

    let answer = vigil.get(&format!("/v1/runs/{}/output?stream=stderr&offset=1", run.id()));
    assert_eq!((answer.header("vigil-offset"), answer.text().as_str()), (Some("1"), "rr\r"));
    vigil.get(&format!("/v1/runs/{}/output?offset=6", run.id())).refused("invalid");
    vigil.get(&format!("/v1/runs/{}/output?stream=stdin", run.id())).refused("invalid");
    vigil.refused(&["logs", "nobody"], "not_found");
}

#[test]
fn runs_that_wrote_nothing_have_empty_logs() {
    let vigil = Vigil::started();
    vigil.refused(&["run", "-d", "--name", "missing", "--", "/no/such/program"], "launch_failed");
    assert_eq!(vigil.ok(&["logs", "-f", "missing"]), "");
    assert_eq!(vigil.json(&["logs", vigil.sleeper(&[]).id()]), json!([]));
}

#[test]
fn an_exit_is_no_hang_up_of_the_outputs_which_would_wake_the_keeper_before_the_daemon() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    let flags = rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
    let outputs = [1, 2].map(|fd| rustix::fs::open(format!("/proc/{}/fd/{fd}", run["pid"]), flags, 0.into()).unwrap());
    let keeper = vigil.keeper();
    keeper.suspend();
    run.process().kill();
    // With no writer left, a read would give the end.
    outputs.iter().for_each(|output| assert_eq!(rustix::io::read(output, &mut [0]), Err(rustix::io::Errno::AGAIN)));
    keeper.signal(Signal::CONT);
    assert_eq!(vigil.wait(run.id())["state"], "crashed");
}

#[test]
fn thirty_two_mebibytes_with_no_newline_pass_in_bounded_memory() {
    let vigil = Vigil::started();
    let before = [vigil.daemon(), vigil.keeper()].map(|process| (peak_kib(&process), process));
    let run = vigil.detach(&["--log-max", "64M"], r"head -c 33554432 /dev/zero | tr '\0' x; printf '\377\376'");
    let logs = vigil.cli(&["logs", "-f", run.id()]).ok();
    assert!(logs.stdout == [&vec![b'x'; 32 << 20][..], b"\xff\xfe"].concat(), "{logs:?}");
    for (before, process) in before {
        assert!(peak_kib(&process) < before + (16 << 10), "{before} KiB grew to {}", peak_kib(&process));
    }
}

#[test]
fn the_cap_holds_with_the_daemon_dead_and_what_it_drops_is_counted() {
    let vigil = Vigil::without_revival();
    let (go, done) = (vigil.gate(), vigil.gate());
    let script = format!("{}; yes | head -c 50000000; {}", go.hold(), done.say("done"));
    let run = vigil.detach(&["--log-max", "1M"], &script);
    vigil.kill_daemon();
    go.open();
    done.hear();
    until("the log to be within its cap", || kept(&vigil, &run) <= 1 << 20);

    vigil.start();
    vigil.wait(run.id());
    let (logs, dropped) = (vigil.cli(&["logs", run.id()]).ok(), vigil.inspect(run.id()).number("dropped_bytes"));
    assert!((7 << 17..=1 << 20).contains(&logs.stdout.len()), "{logs:?}");
    assert_eq!(dropped + logs.stdout.len() as u64, 50_000_000);
    assert!(logs.err().contains(&format!("{dropped} bytes of stdout dropped")), "{logs:?}");
    let answer = vigil.get(&format!("/v1/runs/{}/output?offset=0", run.id()));
    assert!(answer.header("vigil-offset") == Some(&dropped.to_string()) && answer.body == logs.stdout);
}

#[test]
fn a_followed_body_is_cut_off_where_the_cap_overtook_its_reader() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&["--log-max", "256K"], &format!("echo 0; {}; seq 2000000", go.hold()));
    let (answer, mut body) = vigil.request("GET", &format!("/v1/runs/{}/output?follow=true", run.id())).stream();
    let mut read = vec![0; 2];
    body.read_exact(&mut read).unwrap();
    go.open();
    vigil.wait(run.id());
    body.read_to_end(&mut read).expect_err("a gap is not the end");
    let all = numbers(0..=2_000_000);
    assert!(answer.header("vigil-offset") == Some("0") && read.len() < all.len() && all.as_bytes().starts_with(&read));

    let rest = vigil.get(&format!("/v1/runs/{}/output?follow=true&offset={}", run.id(), read.len()));
    let offset: usize = rest.header("vigil-offset").unwrap().parse().unwrap();
    assert!(offset > read.len() && rest.text() == all[offset..]);
    assert_eq!(rest.header("vigil-length"), Some(&*all.len().to_string()));
}

#[test]
fn tail_since_and_timestamps_pick_and_date_lines() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&[], &format!("seq 100000; {}; echo problem >&2; {0}; printf last", go.hold()));
    let follower = vigil.spawn(&["logs", "-f", "--tail", "100000", run.id()]);
    follower.expect("\n100000\n");
    assert_eq!(vigil.ok(&["logs", "--tail", "2", run.id()]), "99999\n100000\n");
    go.open();
    follower.expect_stderr("problem\n");
    go.open();
    follower.finish().ok();

    let both = |options: &str| vigil.shell(&format!("vigil logs {} {options} 2>&1", run.id())).finish().ok().out();
    assert_eq!([both("-n 3"), both("-n 0"), both("--since 1h -n 1")], ["100000\nproblem\nlast", "", "last"]);
    let stamped = both("-n 2 --timestamps");
    let (times, lines): (Vec<_>, Vec<_>) = stamped.lines().map(|line| line.split_once(' ').unwrap()).unzip();
    assert_eq!(lines, ["problem", "last"]);
    assert!(run.text("started_at") < times[0] && times[0] < times[1]);
    assert_eq!(both(&format!("--since {}", times[0])), "problem\nlast");
    assert_eq!(both("--since 2999-01-01"), "");
    assert!(vigil.cli(&["logs", run.id(), "--since", "soon"]).exits(2).err().contains("\"soon\""));
}

#[test]
fn a_tail_reads_only_the_tail() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["--log-max", "64M"], "yes | head -c 30000000; echo end");
    vigil.wait(run.id());
    let bytes_read = || -> u64 {
        let io = fs::read_to_string(format!("/proc/{}/io", vigil.daemon().pid)).unwrap();
        io.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
    };
    let before = bytes_read();
    assert_eq!(vigil.ok(&["logs", "--tail", "2", run.id()]), "y\nend\n");
    assert!(bytes_read() - before < 1 << 20);
}

#[test]
fn a_follower_has_no_gap_or_repeat_whatever_happens_to_vigil() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let script = format!("for n in 0 1 2 3; do seq $((n * 50000 + 1)) $((n * 50000 + 50000)); {}; done", go.hold());
    let run = vigil.detach(&[], &script);
    let follower = vigil.spawn(&["logs", "-f", run.id()]);
    follower.expect("1\n");
    for upheaval in UPHEAVALS {
        go.open();
        upheaval(&vigil);
    }
    go.open();
    let followed = follower.finish().ok();
    assert!(followed.out() == numbers(1..=200_000) && followed.stderr.is_empty(), "{followed:?}");
}

#[test]
fn a_follower_that_stops_reading_holds_up_nobody() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&[], &format!("echo 0; {}; seq 500000; exec sleep 3600", go.hold()));
    let [stalled, lively] = [(); 2].map(|()| vigil.spawn(&["logs", "-f", run.id()]));
    stalled.expect("0\n");
    stalled.process.suspend();
    go.open();
    until("all the output", || kept(&vigil, &run) == numbers(0..=500_000).len() as u64);
    assert_eq!(vigil.json(&["ps"]).each("id"), [run.id()]);
    vigil.ok(&["stop", run.id()]);
    assert!(lively.finish().ok().out() == numbers(0..=500_000));
    stalled.process.signal(Signal::CONT);
    assert!(stalled.finish().ok().out() == numbers(0..=500_000));
}

#[test]
fn a_follower_ends_quietly_with_its_reader() {
    let vigil = Vigil::started();
    let run = vigil.detach(&[], "echo only; exec sleep 3600");
    let piped = vigil.shell(&format!("vigil logs -f {} | head -n 1", run.id())).finish().ok();
    assert_eq!([piped.out(), piped.err()], ["only\n", ""]);
}

#[test]
fn a_full_disk_costs_a_counted_gap_and_holds_a_lossless_run() {
    in_mount_namespace(|| {
        let vigil = Vigil::started();
        let (logs, go, done) = (vigil.home.join("logs"), vigil.gate(), vigil.gate());
        let script =
            r#"mkdir -p "$0" && mount -t tmpfs -o size=2M tmpfs "$0" && head -c 1900K /dev/zero > "$0/ballast""#;
        vigil.shell(script).arg(&logs).finish().ok();
        let lossy = vigil.detach(&[], &format!("seq 100000; {}; {}; echo end", done.say("done"), go.hold()));
        done.hear();
        assert!(vigil.inspect(lossy.id()).number("dropped_bytes") > 0);
        let lossless = vigil.detach(&["--lossless"], "seq 100000");
        assert_eq!(vigil.inspect(lossless.id())["state"], "running");

        fs::remove_file(logs.join("ballast")).unwrap();
        go.open();
        let all = numbers(1..=100_000);
        assert!(vigil.ok(&["logs", "-f", lossless.id()]) == all);
        vigil.wait(lossy.id());
        let (read, dropped) =
            (vigil.cli(&["logs", lossy.id()]).ok(), vigil.inspect(lossy.id()).number("dropped_bytes"));
        assert!(all.starts_with(read.out().strip_suffix("end\n").unwrap()), "{read:?}");
        assert_eq!(read.stdout.len() + dropped as usize, all.len() + 4);
        assert!(read.err().contains(&format!("{dropped} bytes of stdout dropped")), "{read:?}");
        vigil.program("umount").arg("--lazy").arg(&logs).finish().ok();
    });
}
