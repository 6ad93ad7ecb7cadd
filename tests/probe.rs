//! `identify` and `probe`: alive, exited or unknown, and never a guess.
//!
//! Each test is a shell script in user, pid and mount namespaces of its own, where it may choose
//! pids and cover parts of `/proc`, and which end with it.

pub mod common;

use std::process::Command;

/// `spawn` starts a process that lives until `finish` closes its input and reaps it.
const PRELUDE: &str = r#"
set -eu
mkfifo input
spawn() { cat input & pid=$!; exec 5>input; }
finish() { exec 5>&-; wait "$pid"; }
status() { local code=0; "$@" || code=$?; echo "$code"; }
other_boot() { echo 00000000-0000-4000-8000-000000000000 >boot; mount --bind boot /proc/sys/kernel/random/boot_id; }
spawn
token=$("$VIGIL" identify "$pid")
"#;

/// The lines that `script` prints. It starts with a live `$pid` and its `$token`.
fn lines(script: &str) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let output = Command::new("timeout")
        .args(["--signal=KILL", "120", "unshare", "-rpf", "--mount-proc", "--kill-child", "bash", "-c"])
        .arg(format!("{PRELUDE}{script}"))
        .env_remove("VIGIL_HOST")
        .env("VIGIL", common::binary())
        .env("VIGIL_HOME", dir.path().join("home"))
        .current_dir(&dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(!dir.path().join("home").exists(), "identify and probe need no daemon");
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

/// The answer, reason and exit status of each `status "$VIGIL" probe --json` in `script`.
fn probes(script: &str) -> Vec<String> {
    let summary = |pair: &[String]| {
        let found: serde_json::Value = serde_json::from_str(&pair[0]).unwrap();
        format!("{} {} {}", found["state"].as_str().unwrap(), found["reason"].as_str().unwrap(), pair[1])
    };
    lines(script).chunks(2).map(summary).collect()
}

#[test]
fn a_process_is_alive_until_it_is_reaped_and_then_exited() {
    let script = r#"status "$VIGIL" probe "$token"; finish; status "$VIGIL" probe "$token""#;
    assert_eq!(lines(script), ["alive", "0", "exited", "3"]);
}

#[test]
fn a_process_always_gets_the_same_token() {
    let found = lines(r#"echo "$token"; "$VIGIL" identify --json "$pid"; echo "$pid""#);
    let again: serde_json::Value = serde_json::from_str(&found[1]).unwrap();
    assert_eq!(again["token"], found[0]);
    assert_eq!(again["pid"].to_string(), found[2]);
}

#[test]
fn a_zombie_has_exited() {
    // The parent becomes a `sleep`, which never reaps. The child may end only after that.
    let script = r#"
        mkfifo child go
        bash -c 'cat go & echo $! >child; exec sleep 999' &
        parent=$!
        zombie=$(cat child)
        token=$("$VIGIL" identify "$zombie")
        until grep -q sleep "/proc/$parent/comm"; do :; done
        : >go
        until grep -q zombie "/proc/$zombie/status"; do :; done
        status "$VIGIL" probe --json "$token"
        status "$VIGIL" probe --json "$("$VIGIL" identify "$zombie")"
    "#;
    assert_eq!(probes(script), ["exited ended 3"; 2]);
}

#[test]
fn a_pid_that_is_reused_at_once_has_exited() {
    let script = r#"
        for _ in 1 2 3 4 5; do
            finish; spawn
            first=$pid
            token=$("$VIGIL" identify "$pid")
            finish
            echo $((first - 1)) >/proc/sys/kernel/ns_last_pid
            spawn
            test "$pid" = "$first"
            status "$VIGIL" probe --json "$token"
        done
    "#;
    assert_eq!(probes(script), ["exited pid_reused 3"; 5]);
}

#[test]
fn an_exit_in_the_middle_of_the_check_is_an_exit_whatever_was_read() {
    // A FIFO in place of `stat` holds the probe inside its read while the process ends.
    for read in [r#"echo "$before""#, "echo garbage", ":"] {
        let script = format!(
            r#"
            before=$(cat "/proc/$pid/stat")
            mkfifo stat
            mount --bind stat "/proc/$pid/stat"
            (exec 5>&-; status "$VIGIL" probe --json "$token") &
            exec 6>stat
            finish
            {read} >&6
            exec 6>&-
            wait
            "#
        );
        assert_eq!(probes(&script), ["exited ended 3"], "{read}");
    }
}

#[test]
fn a_hidden_process_is_unknown_until_it_exits() {
    // A process in an inner user namespace may not trace one in the outer.
    let script = r#"
        mount -t proc -o hidepid=ptraceable proc /proc
        unshare -U test ! -e "/proc/$pid"
        status unshare -U "$VIGIL" probe --json "$token"
        finish
        status unshare -U "$VIGIL" probe --json "$token"
    "#;
    assert_eq!(probes(script), ["unknown unreadable 4", "exited gone 3"]);
}

#[test]
fn a_denied_permission_is_no_proof_of_exit() {
    let script = r#"
        install -m 0 /dev/null denied
        mount --bind denied "/proc/$pid/stat"
        status unshare -U "$VIGIL" probe "$token"
        status unshare -U "$VIGIL" identify --json "$pid" 2>&1
    "#;
    let found = lines(script);
    assert_eq!([&found[0], &found[1], &found[3]], ["unknown", "4", "1"]);
    assert!(found[2].contains(r#""forbidden""#), "{found:?}");
}

#[test]
fn without_proc_nothing_is_known() {
    let script = r#"mount -t tmpfs none /proc; status "$VIGIL" probe --json "$token""#;
    assert_eq!(probes(script), ["unknown unreadable 4"]);
}

#[test]
fn another_host_or_boot_is_unknown_unless_the_caller_vouches_for_the_host() {
    let script = r#"
        status "$VIGIL" probe --json --same-host "$token"
        other_boot
        status "$VIGIL" probe --json "$token"
        status "$VIGIL" probe --json --same-host "$token"
    "#;
    assert_eq!(probes(script), ["alive running 0", "unknown other_boot 4", "exited rebooted 3"]);
}

#[test]
fn another_pid_namespace_is_unknown_from_inside_and_from_outside() {
    let script = r#"
        status unshare -pf --mount-proc "$VIGIL" probe --json "$token"
        status "$VIGIL" probe --json "$(unshare -pf --mount-proc "$VIGIL" identify 1)"
    "#;
    assert_eq!(probes(script), ["unknown other_pid_namespace 4"; 2]);
}

#[test]
fn the_proc_of_an_outer_pid_namespace_is_not_mistaken_for_ones_own() {
    let script = r#"
        unshare -mpf bash -c 'token=$("$VIGIL" identify 1); mount -t proc proc /proc; "$VIGIL" probe "$token"'
    "#;
    assert_eq!(lines(script), ["alive"]);
}

#[test]
fn a_time_namespace_changes_neither_token_nor_answer() {
    // The second offset puts the process's start before the clock's zero.
    let script = r#"
        echo "$token"
        unshare -Tf --boottime 86400 "$VIGIL" identify "$pid"
        unshare -Tf --boottime 86400 "$VIGIL" probe "$token"
        sleep 1
        unshare -Tf --boottime "-$(cut -d. -f1 /proc/uptime)" "$VIGIL" probe "$token"
    "#;
    let found = lines(script);
    assert_eq!(found[1..], [&found[0], "alive", "alive"]);
}

#[test]
fn bad_input_is_an_error_and_never_an_answer() {
    let cases = [
        (r#"probe "$pid""#, "invalid"),
        (r#"probe "${token%?}""#, "invalid"),
        (r#"probe "$token:1""#, "invalid"),
        (r#"probe "${token/:$pid:/:0:}""#, "invalid"),
        (r#"probe "${token/:$pid:/:4294967295:}""#, "invalid"),
        (r#"probe "${token/v1/v2}""#, "unsupported"),
        ("identify 99999", "not_found"),
    ];
    for (arguments, code) in cases {
        let found = lines(&format!(r#"status "$VIGIL" --json {arguments} 2>&1"#));
        let failure: serde_json::Value = serde_json::from_str(&found[0]).unwrap();
        assert_eq!((failure["error"]["code"].as_str(), &*found[1]), (Some(code), "1"), "{arguments}");
    }
}
