//! One vigil, with a home and a cgroup root of its own.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;
use std::{env, fs, thread};

use serde_json::Value;
use tempfile::TempDir;

use super::{
    Events, Fields, Gate, Job, Output, Process, Pty, Request, Response, Run, Signal, binary, cgroup, eventually,
    janitor, patience, try_eventually,
};

/// Dropping it ends its commands and all below its cgroup root, and removes everything, with no help from vigil.
/// If the test is killed first, the [`janitor`] does that.
pub struct Vigil {
    /// `VIGIL_HOME`. It does not exist until something makes it.
    pub home: PathBuf,
    /// `VIGIL_CGROUP_ROOT`. The same holds.
    pub root: PathBuf,
    scratch: TempDir,
    variables: Vec<(OsString, OsString)>,
    gates: AtomicU32,
}

impl Default for Vigil {
    fn default() -> Self {
        Self::new()
    }
}

/// Setting up.
impl Vigil {
    /// Nothing runs yet. The first command starts the daemon.
    pub fn new() -> Self {
        Self::within(&env::temp_dir())
    }

    /// The same, with its scratch directory in `parent`.
    pub fn within(parent: &Path) -> Self {
        let scratch = janitor::scratch_in(parent);
        let (home, root) = (scratch.path().join("home"), cgroup::base().join(scratch.path().file_name().unwrap()));
        Self { home, root, scratch, variables: Vec::new(), gates: AtomicU32::new(0) }
    }

    /// The daemon runs, and whichever process is killed comes back.
    #[track_caller]
    pub fn started() -> Self {
        let vigil = Self::new();
        vigil.start();
        vigil
    }

    /// The daemon runs, and once killed stays dead until [`Vigil::start`].
    #[track_caller]
    pub fn without_revival() -> Self {
        let vigil = Self::new().with_env("VIGIL_NO_AUTOSTART", "1");
        vigil.start();
        vigil
    }

    /// Sets a variable for every later command.
    pub fn with_env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Writes `config.toml`, which the next daemon reads.
    pub fn with_config(self, toml: &str) -> Self {
        fs::create_dir_all(&self.home).unwrap();
        fs::write(self.home.join("config.toml"), toml).unwrap();
        self
    }

    /// A scratch directory, which is every command's working directory and `HOME`.
    pub fn dir(&self) -> &Path {
        self.scratch.path()
    }

    /// A path in the scratch directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub fn gate(&self) -> Gate {
        Gate::at(self.path(&format!("gate-{}", self.gates.fetch_add(1, Ordering::Relaxed))))
    }
}

/// Commands.
impl Vigil {
    /// Any program, with a small environment in which `vigil` is on the `PATH` and means this one.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let (binary, inherited) = (binary(), env::var_os("PATH").unwrap_or_default());
        let path = env::join_paths(binary.parent().map(PathBuf::from).into_iter().chain(env::split_paths(&inherited)));
        let mut command = Command::new(program);
        command.env_clear().current_dir(self.dir()).env("PATH", path.unwrap()).env("HOME", self.dir());
        command.env("VIGIL_HOME", &self.home).env("VIGIL_CGROUP_ROOT", &self.root).envs(self.variables.clone());
        command
    }

    /// `sh -c script`, in that environment.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.program("sh");
        command.args(["-c", script]);
        command
    }

    /// `vigil args`, not started yet.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(binary());
        command.args(args);
        command
    }

    #[track_caller]
    pub fn spawn(&self, args: &[&str]) -> Job {
        self.command(args).job()
    }

    /// `vigil args` on a terminal of 24 by 80.
    pub fn pty(&self, args: &[&str]) -> Pty {
        Pty::start(&self.command(args), 24, 80)
    }

    /// Runs `vigil args` to its end, whatever its status.
    #[track_caller]
    pub fn cli(&self, args: &[&str]) -> Output {
        self.spawn(args).finish()
    }

    /// The stdout of `vigil args`, which must succeed.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        self.cli(args).ok().out()
    }

    /// The document that `vigil --json args` prints. It must succeed.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        self.cli(&[&["--json"], args].concat()).ok().json()
    }

    /// Asserts that `vigil --json args` fails with the error `code`, and returns the message.
    #[track_caller]
    pub fn refused(&self, args: &[&str], code: &str) -> String {
        self.cli(&[&["--json"], args].concat()).refused(code)
    }

    /// The run that `vigil run -d options -- sh -c script` makes.
    #[track_caller]
    pub fn detach(&self, options: &[&str], script: &str) -> Value {
        self.json(&[&["run", "-d"], options, &["--", "sh", "-c", script]].concat())
    }

    /// A detached run of one process that sleeps until it is ended.
    #[track_caller]
    pub fn sleeper(&self, options: &[&str]) -> Value {
        self.json(&[&["run", "-d"], options, &["--", "sleep", "3600"]].concat())
    }

    #[track_caller]
    pub fn inspect(&self, run: &str) -> Value {
        self.json(&["inspect", run])
    }

    /// The run that `vigil wait` prints, whatever its status.
    #[track_caller]
    pub fn wait(&self, run: &str) -> Value {
        self.cli(&["--json", "wait", run]).json()
    }

    /// The run's stdout.
    #[track_caller]
    pub fn logs(&self, run: &str) -> String {
        self.ok(&["logs", run])
    }
}

/// HTTP. None of this starts a daemon.
impl Vigil {
    pub fn socket(&self) -> PathBuf {
        self.home.join("vigil.sock")
    }

    pub fn request(&self, method: &str, path: &str) -> Request {
        Request::new(self.socket(), method, path)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.request("GET", path).send()
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Response {
        self.request("POST", path).json(&body).send()
    }

    /// The run that `POST /v1/runs` makes.
    #[track_caller]
    pub fn launch(&self, body: Value) -> Value {
        self.post("/v1/runs", body).expect(201)
    }

    /// Every event so far.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        self.request("GET", "/v1/events?follow=false").events().collect()
    }

    /// The kinds of the `run.*` events so far of the run with this id.
    #[track_caller]
    pub fn run_events(&self, id: &str) -> Vec<String> {
        let own = self.events().into_iter().filter(|event| event["run"]["id"] == id);
        own.map(|event| event.text("kind").to_owned()).filter(|kind| kind.starts_with("run.")).collect()
    }

    /// The events after `seq`, and then each new one.
    #[track_caller]
    pub fn follow(&self, seq: u64) -> Events {
        self.request("GET", &format!("/v1/events?since={seq}")).events()
    }

    /// The first event, past or future, that is `wanted`. It asks nothing else of the daemon, and outlives it.
    #[track_caller]
    pub fn await_event_where(&self, what: &str, mut wanted: impl FnMut(&Value) -> bool) -> Value {
        let deadline = Instant::now() + patience();
        eventually(what, || {
            let (_, body) = self.request("GET", "/v1/events").try_stream().ok()?;
            Events::of(body).take_while(|_| Instant::now() < deadline).find(&mut wanted)
        })
    }

    /// The first event of this kind for the run with this id or name.
    #[track_caller]
    pub fn await_event(&self, kind: &str, run: &str) -> Value {
        let wanted =
            |event: &Value| event["kind"] == kind && (event["run"]["id"] == run || event["run"]["name"] == run);
        self.await_event_where(&format!("{kind} of {run}"), wanted)
    }

    /// The run, once it exists and is in `state`. For a state that may pass, wait for its event.
    #[track_caller]
    pub fn await_state(&self, run: &str, state: &str) -> Value {
        let request = self.request("GET", &format!("/v1/runs/{}", run.replace('/', "%2F")));
        let mut last = Value::Null;
        try_eventually(|| {
            last = request.try_send().ok()?.json();
            (last["state"] == state).then_some(())
        });
        assert!(last["state"] == state, "{run} never became {state}: {last}");
        last
    }
}

/// Vigil's own processes.
impl Vigil {
    /// Returns once recovery is complete.
    #[track_caller]
    pub fn start(&self) {
        self.ok(&["daemon", "start"]);
    }

    /// `GET /v1/daemon`, once a daemon answers and has a live keeper.
    #[track_caller]
    pub fn status(&self) -> Value {
        eventually("a daemon and a keeper", || {
            let status = self.request("GET", "/v1/daemon").try_send().ok()?.json();
            let keeper = Process::try_open(status["keeper_pid"].as_u64()?.try_into().ok()?)?;
            keeper.is_alive().then_some(status)
        })
    }

    /// The daemon. After a kill, this waits for the next one.
    #[track_caller]
    pub fn daemon(&self) -> Process {
        Process::open(self.status().number("daemon_pid").try_into().unwrap())
    }

    /// The keeper. After a kill, this waits for the next one.
    #[track_caller]
    pub fn keeper(&self) -> Process {
        Process::open(self.status().number("keeper_pid").try_into().unwrap())
    }

    #[track_caller]
    pub fn kill_daemon(&self) {
        self.daemon().kill();
    }

    #[track_caller]
    pub fn kill_keeper(&self) {
        self.keeper().kill();
    }

    /// Kills both so that neither sees the other die. Nothing comes back until a command starts it.
    #[track_caller]
    pub fn kill_both(&self) {
        let both = [self.daemon(), self.keeper()];
        both.iter().for_each(Process::suspend);
        both.iter().for_each(|process| process.signal(Signal::KILL));
        both.iter().for_each(Process::wait);
    }

    /// Kills the daemon, and returns when another has recovered.
    #[track_caller]
    pub fn crash_and_recover(&self) {
        self.kill_daemon();
        self.start();
    }
}

impl Vigil {
    /// Kills and counts what is left of this test's commands. A client whose shell was dropped would
    /// otherwise start a new vigil once this one is gone.
    fn kill_callers(&self) -> usize {
        let mark = [b"HOME=", self.dir().as_os_str().as_encoded_bytes()].concat();
        let marked = janitor::processes_with(|variables| variables.split(|byte| *byte == 0).any(|found| found == mark));
        let callers = marked.filter(|process| cgroup::of(process.pid) == cgroup::of(std::process::id()));
        callers.inspect(|caller| caller.signal(Signal::KILL)).count()
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        if thread::panicking() {
            let files = fs::read_dir(&self.home).into_iter().flatten().flatten().map(|entry| entry.path());
            for log in files.filter(|file| file.extension().is_some_and(|extension| extension == "log")) {
                eprintln!("--- {}\n{}", log.display(), fs::read_to_string(&log).unwrap_or_default());
            }
        }
        try_eventually(|| (self.kill_callers() == 0).then_some(()));
        let destroyed = cgroup::destroy(&self.root);
        assert!(destroyed || thread::panicking(), "cannot remove {}", self.root.display());
    }
}
