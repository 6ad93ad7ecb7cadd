//! `daemon run --init` as a container's first process, reached with `--host cmd:`.

use std::fs;

use crate::common::*;

/// A pid namespace in a cgroup of its own.
struct Container {
    vigil: Vigil,
    /// `unshare`, which has the first process's status.
    runtime: Job,
    first: Process,
}

impl Container {
    fn start(vigil: Vigil) -> Self {
        fs::create_dir_all(&vigil.root).unwrap();
        // The outer shell stays outside the cgroup, as a container's runtime does.
        let enter = format!("echo 0 >{}/cgroup.procs && exec vigil daemon run --init", quoted(&vigil.root));
        let mut unshare = vigil.program("unshare");
        unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        let runtime = unshare.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", &enter]).job();
        runtime.expect_stderr("ready");
        let first = Process::open(cgroup::pids(vigil.root.join("init"))[0]);
        Self { vigil, runtime, first }
    }

    fn new() -> Self {
        Self::start(Vigil::new().with_env("VIGIL_CGROUP_ROOT", ""))
    }

    /// `vigil`, from outside and with no home of its own.
    fn outside(&self, args: &[&str]) -> Job {
        let user = if rustix::process::geteuid().is_root() { "" } else { "--user --preserve-credentials" };
        let (pid, home) = (self.first.pid, quoted(&self.vigil.home));
        let host = format!("cmd:nsenter --target {pid} {user} --pid --mount env VIGIL_HOME={home}");
        self.vigil.command(args).env("VIGIL_HOME", self.vigil.path("elsewhere")).env("VIGIL_HOST", host).job()
    }

    fn json(&self, args: &[&str]) -> Value {
        self.outside(&[&["--json"], args].concat()).finish().ok().json()
    }

    fn own(&self, role: &str) -> Process {
        Process::open(cgroup::pids(self.vigil.root.join("vigil").join(role))[0])
    }
}

#[test]
fn commands_reach_a_container_with_their_words_and_streams_whole() {
    let container = Container::new();
    let mut run =
        container.outside(&["run", "--name=echo", "--", "sh", "-c", "cat; echo \"$0\" >&2; exit 3", "a; $b 'c'"]);
    run.write("input\n");
    drop(run.stdin());
    let output = run.finish().exits(3);
    assert_eq!((output.out(), output.err()), ("input\n".into(), "a; $b 'c'\n".into()));
    assert_eq!(container.outside(&["logs", "echo"]).finish().ok().out(), "input\n");
    assert_eq!(container.json(&["daemon", "status"])["cgroup_root"], json!(container.vigil.root.join("vigil")));
    assert!(fs::read_to_string(container.vigil.root.join("cgroup.procs")).unwrap().is_empty());
    assert!(!container.vigil.path("elsewhere").exists());
    container.outside(&["daemon", "stop", "--all"]).finish().ok();
    container.runtime.finish().ok();
}

#[test]
fn term_gives_agents_their_grace_and_the_next_container_restarts_those_with_a_policy() {
    let container = Container::new();
    let (said, go) = (container.vigil.gate(), container.vigil.gate());
    let script =
        format!("trap \"{}; {}; exit 0\" TERM; {}; sleep 3600 & wait", said.say("term"), go.hold(), said.say("up"));
    let run = container.json(&["run", "-d", "--name=a", "--grace=1h", "--restart=always", "--", "sh", "-c", &script]);
    assert_eq!(said.hear(), "up");
    container.first.signal(Signal::TERM);
    assert_eq!(said.hear(), "term");
    go.open();
    let Container { vigil, runtime, .. } = container;
    runtime.finish().ok();

    assert!(cgroup::destroy(&vigil.root));
    let next = Container::start(vigil);
    assert_eq!(said.hear(), "up");
    let ended = next.json(&["inspect", run.id()]);
    assert_eq!(
        (&ended["state"], &ended["cause"], &ended["exit_code"]),
        (&json!("stopped"), &json!("shutdown"), &json!(0))
    );
}

#[test]
fn the_first_process_reaps_orphans_and_brings_vigil_back_when_both_its_processes_die() {
    let container = Container::new();
    container.json(&["run", "-d", "--name=a", "--", "sleep", "3600"]);
    let (agent, both) = (container.own("agents"), [container.own("daemon"), container.own("keeper")]);
    both.iter().for_each(Process::suspend);
    both.iter().for_each(Process::kill);
    until("the two to be reaped", || both.iter().all(Process::is_reaped));
    until("a new daemon", || cgroup::populated(container.vigil.root.join("vigil/daemon")));
    assert_eq!(container.json(&["inspect", "a"])["state"], "running");
    agent.kill();
    until("the orphan to be reaped", || agent.is_reaped());
}

#[test]
fn a_process_that_is_not_the_first_is_refused_and_a_command_that_fails_is_named() {
    let vigil = Vigil::new();
    assert!(vigil.refused(&["daemon", "run", "--init"], "invalid").contains("first process"));
    for (host, why) in [("cmd:no-such-program -i", "no-such-program"), ("cmd:sh -c 'echo no box >&2'", "no box")] {
        for verb in [&["ps"][..], &["daemon", "status"]] {
            assert!(vigil.refused(&[&["--host", host], verb].concat(), "daemon_unreachable").contains(why));
        }
    }
}
