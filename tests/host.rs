//! Finding a cgroup root, and the commands that look after the host. What needs systemd is in `tests/vm/`.

pub mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;

/// A host without systemd whose only cgroup mount shows the test's own subtree, as a container's may.
struct Container {
    vigil: Vigil,
    mount: PathBuf,
}

impl Container {
    /// Call it in a mount namespace.
    fn new() -> Self {
        let vigil = Vigil::new().with_env("VIGIL_CGROUP_ROOT", "");
        let mount = vigil.path("my cgroups");
        for dir in [&mount, &vigil.root.join("one/deep"), &vigil.root.join("two")] {
            fs::create_dir_all(dir).unwrap();
        }
        Self { vigil, mount }
    }

    /// Runs `script` in a shell whose cgroup is `caller`.
    fn shell(&self, caller: &str, script: &str) -> Output {
        let (root, mount, host) = (quoted(&self.vigil.root), quoted(&self.mount), quoted(cgroup::mount().unwrap()));
        let enter = format!(
            "set -e; echo $$ >{root}/{caller}/cgroup.procs; mount --bind {root} {mount}; mount -t tmpfs none {host}
             [ ! -d /run/systemd ] || mount -t tmpfs none /run/systemd; {script}"
        );
        self.vigil.program("unshare").args(["--mount", "sh", "-c", &enter]).finish()
    }
}

fn root_of(status: &Value) -> PathBuf {
    status.text("cgroup_root").into()
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].list().iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn a_home_finds_the_same_root_from_any_cgroup_and_another_home_its_own() {
    in_mount_namespace(|| {
        let container = Container::new();
        let run = container.shell("one/deep", "vigil --json run -d --name a -- sleep 3600").ok().json();
        let root = root_of(&container.vigil.status());
        assert_eq!(root.parent(), Some(&*container.mount));

        container.vigil.kill_both();
        let again = container.shell("two", "vigil --json inspect a").ok().json();
        assert_fields(&again, json!({"state": "running", "pid": run["pid"]}));
        assert_eq!(root_of(&container.vigil.status()), root);

        let other =
            "export VIGIL_HOME=other; vigil daemon start >&2; vigil --json daemon status; vigil daemon stop --all >&2";
        assert_ne!(root_of(&container.shell("two", other).ok().json()), root);
        container.shell("two", "vigil daemon stop --all").ok();
        assert_eq!(cgroup::children(&container.vigil.root).len(), 2, "only the callers' cgroups are left");
    });
}

#[test]
fn without_a_cgroup_mount_the_refusal_gives_the_command() {
    in_mount_namespace(|| {
        let container = Container::new();
        let output = container.shell("two", "umount 'my cgroups'; vigil --json run -d -- true");
        assert!(output.refused("unsupported").contains("mount -t cgroup2"));
    });
}

#[test]
fn a_home_with_agents_keeps_its_root_and_refuses_another() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    vigil.kill_both();
    let elsewhere = Vigil::new();
    let refusal =
        vigil.command(&["--json", "ps"]).env("VIGIL_CGROUP_ROOT", &elsewhere.root).finish().refused("invalid");
    assert!(refusal.contains(vigil.root.to_str().unwrap()), "{refusal}");

    vigil.command(&["daemon", "start"]).env_remove("VIGIL_CGROUP_ROOT").finish().ok();
    assert_eq!(root_of(&vigil.status()), vigil.root);
    assert_fields(&vigil.inspect(run.id()), json!({"state": "running"}));
}

#[test]
fn a_root_is_one_homes_by_any_name_and_refused_to_another() {
    let vigil = Vigil::started();
    let start = |home: &str| vigil.command(&["--json", "daemon", "start"]).env("VIGIL_HOME", vigil.path(home)).finish();
    assert!(start("other").refused("invalid").contains(vigil.home.to_str().unwrap()));

    vigil.kill_both();
    std::os::unix::fs::symlink(&vigil.home, vigil.path("link")).unwrap();
    start("link").ok();
}

#[test]
fn a_root_inside_one_of_the_homes_own_runs_is_refused() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    vigil.kill_both();
    run.process().kill();
    until("the run's cgroup to empty", || !cgroup::populated(run.cgroup()));
    let inside = vigil.command(&["--json", "ps"]).env("VIGIL_CGROUP_ROOT", run.cgroup().join("inner")).finish();
    assert!(inside.refused("invalid").contains("own runs"));
}

#[test]
fn a_sandboxed_agent_may_ask_for_a_daemon_but_starts_no_keeper() {
    let vigil = Vigil::without_revival();
    let (go, report) = (vigil.gate(), vigil.gate());
    let attempt = format!("{}; setpriv --no-new-privs vigil daemon start; {}", go.hold(), report.say("$?"));
    vigil.detach(&[], &format!("{attempt}; {attempt}"));

    vigil.kill_daemon();
    go.open();
    assert_eq!(report.hear(), "0");
    assert_eq!(cgroup::of(vigil.daemon().pid), Some(vigil.root.join("daemon")));
    assert_eq!(vigil.daemon().status("NoNewPrivs"), vigil.keeper().status("NoNewPrivs"));

    vigil.kill_both();
    go.open();
    assert_eq!(report.hear(), "1");
    assert!(cgroup::pids(vigil.root.join("keeper")).is_empty());
}

#[test]
fn a_first_start_that_fails_says_why_and_leaves_no_process() {
    let vigil = Vigil::new().with_config("[total]\nmemroy = '1G'");
    assert!(vigil.cli(&["daemon", "start"]).exits(1).err().contains("did you mean `memory`"));
    until("the keeper to leave", || !cgroup::populated(&vigil.root));
}

#[test]
fn a_process_that_stays_in_vigils_cgroup_is_spared_and_the_last_stop_says_so() {
    let vigil = Vigil::started();
    let stayer = Job::start(Command::new("sleep").arg("infinity"));
    fs::write(vigil.root.join("keeper/cgroup.procs"), stayer.process.pid.to_string()).unwrap();
    assert!(vigil.cli(&["daemon", "stop", "--all"]).exits(1).err().contains("cannot remove the cgroup"));
    assert!(stayer.process.is_alive());

    stayer.process.kill();
    vigil.cli(&["daemon", "stop", "--all"]).exits(0);
    assert!(!vigil.root.exists());
}

#[test]
fn a_keeper_that_hears_of_the_last_stop_late_revives_no_daemon() {
    let vigil = Vigil::started();
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    keeper.suspend();
    vigil.post("/v1/daemon/stop", json!({"all": true})).expect(200);
    daemon.wait();
    keeper.signal(Signal::CONT);
    keeper.wait();
    assert!(cgroup::pids(vigil.root.join("daemon")).is_empty());
}

#[test]
fn vigil_logs_to_a_file_in_the_home_at_the_level_asked_for() {
    let logged = |level: &str| {
        let vigil = Vigil::new().with_env("VIGIL_LOG", level);
        vigil.start();
        fs::read_to_string(vigil.home.join("vigil.log")).unwrap_or_default()
    };
    assert!(logged("").contains(" INFO "));
    assert!(!logged("error").contains(" INFO "));
    assert!(logged("loud").contains("ignoring VIGIL_LOG"));
}

#[test]
fn doctor_starts_nothing_and_agrees_with_what_a_launch_finds() {
    let vigil = Vigil::new();
    let before = vigil.json(&["doctor"]);
    assert!(!vigil.home.exists() && !vigil.root.exists());
    assert!(before["checks"].list().iter().all(|check| (check["status"] == "ok") == check["fix"].is_null()));

    let options =
        [("memory", "--memory=1G"), ("cpu", "--cpus=1"), ("pids", "--pids=99"), ("landlock", "--isolate-signals")];
    for (name, option) in options {
        let launched = vigil.cli(&["run", "-d", option, "--", "true"]);
        assert_eq!(launched.status.success(), check(&before, name)["status"] == "ok", "{launched:?} after {before}");
        assert_eq!(check(&vigil.json(&["doctor"]), name), check(&before, name));
    }
}

#[test]
fn doctor_fails_on_a_bad_database_config_or_root_and_gives_each_a_fix() {
    let vigil = Vigil::new().with_config("durabilty = 'power'").with_env("VIGIL_CGROUP_ROOT", "/proc/none");
    fs::write(vigil.home.join("vigil.db"), [b'x'; 8192]).unwrap();
    let report = vigil.cli(&["--json", "doctor"]).exits(1).json();
    for (name, fix) in [("database", "backup"), ("config", "durability"), ("delegation", "findmnt")] {
        assert_eq!(check(&report, name)["status"], "fail", "{report}");
        assert!(check(&report, name).text("fix").contains(fix), "{report}");
    }
    assert_eq!(fs::read(vigil.home.join("vigil.db")).unwrap(), [b'x'; 8192]);
}

#[test]
fn doctor_warns_of_a_low_descriptor_limit() {
    let report = Vigil::new().shell("ulimit -n 256; vigil --json doctor").finish().ok().json();
    assert_eq!(check(&report, "descriptors")["status"], "warn");
}

#[test]
fn without_systemd_no_service_is_installed() {
    in_mount_namespace(|| {
        if Path::new("/run/systemd").exists() {
            Command::new("mount").args(["-t", "tmpfs", "none", "/run/systemd"]).finish().ok();
        }
        assert!(Vigil::new().refused(&["service", "install"], "unsupported").contains("systemd does not run"));
    });
}

#[test]
fn the_manual_has_a_page_for_each_command_that_users_see() {
    let vigil = Vigil::new();
    vigil.ok(&["manual", "man"]);
    assert!(fs::read_to_string(vigil.path("man/vigil-run.1")).unwrap().contains("\\-\\-memory"));
    assert!(vigil.path("man/vigil-service-install.1").exists());
    assert!(!vigil.path("man/vigil-keeper.1").exists() && !vigil.path("man/vigil-service-shutdown.1").exists());
}
