//! One agent, with what the test itself knows to be true of it, and the checks of vigil's word against that.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Resource, getrlimit};

use crate::common::*;
use crate::world::{Fate, Role, World};

/// Long enough that no stop comes to KILL unless a test asks for that.
const GRACE: &str = "1h";

/// An agent that may not have been launched yet.
pub struct Script<'a> {
    pub world: &'a World,
    pub name: String,
    dir: PathBuf,
    orders: File,
    keeper_mark: u64,
    disk_mark: u64,
}

/// An agent that has started, and waits for orders.
pub struct Agent<'a> {
    pub script: Script<'a>,
    pub id: String,
    pub process: Arc<Process>,
    orders_given: u32,
    printed: u32,
    line_end: &'static str,
}

/// How an agent really ended.
pub struct Truth {
    pub state: &'static str,
    pub cause: &'static str,
    pub code: Option<u8>,
    pub signal: Option<&'static str>,
}

impl Truth {
    pub fn exit(code: u8) -> Self {
        Self { state: if code == 0 { "exited" } else { "crashed" }, cause: "exit_code", code: Some(code), signal: None }
    }

    pub fn signal(state: &'static str, cause: &'static str, signal: &'static str) -> Self {
        Self { state, cause, code: None, signal: Some(signal) }
    }
}

impl<'a> Script<'a> {
    pub fn new(world: &'a World) -> Self {
        let name = world.new_name();
        let dir = world.vigil.path(&name);
        fs::create_dir(&dir).unwrap();
        mkfifoat(CWD, dir.join("orders"), Mode::RUSR | Mode::WUSR).unwrap();
        let orders = File::options().read(true).write(true).open(dir.join("orders")).unwrap();
        Self { world, name, dir, orders, keeper_mark: world.keeper_mark(), disk_mark: world.full_disks.mark() }
    }

    /// For the scratch directory, where every command starts.
    pub fn command(&self) -> [&str; 3] {
        ["sh", "agent.sh", &self.name]
    }

    /// The arguments that follow `vigil run` or `vigil exec`.
    pub fn arguments(&self) -> Vec<&str> {
        [&["--name", &self.name, "--grace", GRACE, "--"][..], &self.command()].concat()
    }

    /// The request for the launch, with `options` laid over the usual ones.
    fn launching(&self, options: &Value) -> Request {
        let mut body =
            json!({"name": self.name, "command": self.command(), "cwd": self.world.vigil.dir(), "grace": GRACE});
        // Otherwise it could inherit the limit of a process whose descriptors were being squeezed.
        body["open_files"] = json!({"soft": 1024, "hard": getrlimit(Resource::Nofile).maximum});
        body.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        self.world.vigil.request("POST", "/v1/runs").header("Idempotency-Key", &self.name).json(&body)
    }

    /// Asks for the launch until that is answered.
    pub fn request(&self, options: Value) -> Response {
        self.world.call(&self.launching(&options))
    }

    /// After a refusal, another agent takes this one's place.
    pub fn launch(self, options: Value) -> Agent<'a> {
        let (world, mut first) = (self.world, Some(self));
        let mut script = || first.take().unwrap_or_else(|| Self::new(world));
        world.eventually("a launch that is not refused", || script().try_launch(options.clone()))
    }

    /// None means that vigil refused, as it may when it is pressed. The agent must then never run.
    pub fn try_launch(self, options: Value) -> Option<Agent<'a>> {
        let world = self.world;
        let response = if world.is_pressed() { self.request_or_refusal(&options) } else { self.request(options) };
        if world.is_pressed() && (world.is_refusal(&response) || error_code(&response) == "launch_failed") {
            world.fates.lock().unwrap().insert(self.name, Fate::Refused);
            world.refused.fetch_add(1, SeqCst);
            return None;
        }
        assert!(matches!(response.status, 200 | 201), "{}: {}", self.name, response.text());
        let agent = self.started();
        assert_eq!(response.json().id(), agent.id, "{}: the launch gave another run", agent.script.name);
        Some(agent)
    }

    /// A refusal speaks only for its own request, so after one that got no answer this asks until it has the run.
    fn request_or_refusal(&self, options: &Value) -> Response {
        let request = self.launching(options);
        let answer = request.try_send().ok().filter(|response| error_code(response) != "daemon_unreachable");
        answer.unwrap_or_else(|| self.world.call(&request))
    }

    /// Waits until the agent has begun, or else until whoever was to launch it `is_gone`.
    pub fn starts_unless(&self, is_gone: impl Fn() -> bool) -> bool {
        self.world.eventually("the launch", || (is_gone() || !self.journal().is_empty()).then_some(()));
        !self.journal().is_empty()
    }

    /// Waits for the agent's own word that it runs.
    pub fn started(self) -> Agent<'a> {
        let process = self.watch("started");
        let path = format!("/v1/runs/{}", self.name);
        let run = self
            .world
            .eventually("the launch", || Some(self.world.get(&path)).filter(|run| run["state"] != "starting"));
        let agent = Agent { script: self, id: run.id().into(), process, orders_given: 0, printed: 0, line_end: "\n" };
        agent.check_alive();
        agent
    }

    pub fn journal(&self) -> String {
        fs::read_to_string(self.dir.join("journal")).unwrap_or_default()
    }

    /// What the journal says after `word`, once it does.
    pub fn noted(&self, word: &str) -> String {
        self.world.eventually(&format!("{} to note {word}", self.name), || {
            let journal = self.journal();
            journal
                .split_inclusive('\n')
                .find_map(|line| Some(line.strip_prefix(word)?.strip_prefix(' ')?.strip_suffix('\n')?.to_owned()))
        })
    }

    /// Opens the process whose pid follows `word` in the journal. The run cannot end before it does.
    pub fn watch(&self, word: &str) -> Arc<Process> {
        let process = Arc::new(Process::open(self.noted(word).parse().unwrap()));
        self.world.processes.lock().unwrap().entry(self.name.clone()).or_default().push(process.clone());
        process
    }

    pub fn keeper_died(&self) -> bool {
        self.world.keeper_died_since(self.keeper_mark)
    }

    /// Whether there may have been a moment at which neither of vigil's processes held the agent's streams.
    pub fn may_have_lost_both(&self) -> bool {
        self.keeper_died() && (!self.world.daemon_stays || self.world.first_died(Role::Daemon))
    }
}

/// Null for an answer that is no error.
fn error_code(response: &Response) -> Value {
    serde_json::from_slice::<Value>(&response.body).unwrap_or_default()["error"]["code"].clone()
}

impl Agent<'_> {
    pub fn path(&self, rest: &str) -> String {
        format!("/v1/runs/{}{rest}", self.id)
    }

    pub fn record(&self) -> Value {
        self.script.world.get(&self.path(""))
    }

    /// Gives an order, and does not wait for it.
    pub fn tell(&mut self, order: &str) {
        self.orders_given += 1;
        (&self.script.orders).write_all(format!("{} {order}\n", self.orders_given).as_bytes()).unwrap();
    }

    pub fn is_done(&self) -> bool {
        self.script.journal().contains(&format!("done-{} ", self.orders_given))
    }

    /// Waits until the last order is carried out, and gives its status.
    pub fn status(&self) -> String {
        self.script.noted(&format!("done-{}", self.orders_given))
    }

    pub fn order(&mut self, order: &str) {
        self.tell(order);
        assert_eq!(self.status(), "0", "{}: {order}", self.script.name);
    }

    /// The order that prints so many more lines. The log is checked against all that were asked for.
    pub fn printing(&mut self, lines: u32) -> String {
        self.printed += lines;
        format!("print {}", self.printed)
    }

    pub fn print(&mut self, lines: u32) {
        let order = self.printing(lines);
        self.order(&order);
    }

    pub fn output(&self) -> String {
        let line = |n| format!("line {n} of an agent that counts, padded to fill a pipe sooner{}", self.line_end);
        (0..self.printed).map(line).collect()
    }

    /// For an agent on a terminal: its log is to hold only what it prints, and a hang-up is not to end it.
    pub fn prepare_terminal(&mut self) {
        self.order("trap '' HUP; stty -echo");
        self.line_end = "\r\n";
    }

    /// Stops it. Once vigil has accepted the stop, that must complete without being asked for again.
    pub fn stop(&self, body: Value) {
        let world = self.script.world;
        let request = world.vigil.request("POST", &self.path("/stop")).json(&body);
        world.eventually("a stop to be accepted", || match request.try_send() {
            Ok(answer) if !world.is_refusal(&answer) => {
                let run = answer.expect(200);
                assert!(!self.process.is_alive(), "a stop was answered before the end: {run}");
                Some(())
            }
            Ok(answer) if error_code(&answer) == "storage_full" => Some(()),
            _ => Some(self.record()).filter(|run| run["state"] != "running" && run["unrecorded"] != true).map(drop),
        });
        world.eventually("an accepted stop to complete", || (!self.process.is_alive()).then_some(()));
    }

    /// Removes its records, after it has ended.
    pub fn remove(&self) {
        let world = self.script.world;
        let request = |method| world.vigil.request(method, &self.path(""));
        // An earlier request may have removed it, and got no answer.
        let answer = world.call(&request("DELETE"));
        assert!(matches!(answer.status, 200 | 404), "{}", answer.text());
        world.call(&request("GET")).refused("not_found");
        world.fates.lock().unwrap().insert(self.script.name.clone(), Fate::Removed);
    }

    pub fn check_alive(&self) {
        let record = self.record();
        assert!(self.process.is_alive(), "the agent noticed vigil dying: {record}");
        assert!(record["state"] == "running" && record["pid"] == self.process.pid, "wrong live record: {record}");
    }

    /// Waits for the kernel's word that the agent has ended, and then checks all that vigil says of it.
    pub fn check_ended(&self, truth: &Truth) -> Value {
        let world = self.script.world;
        world.eventually(&format!("{} to end", self.script.name), || (!self.process.is_alive()).then_some(()));
        let record = world.get(&self.path("/wait"));
        self.check_status(&record, truth);
        self.check_output();
        let journal = self.script.journal();
        assert_eq!(journal.matches("started").count(), 1, "duplicate launch of {record}: {journal}");
        let history = world.get(&self.path("/history"));
        let never_ran =
            |run: &Value| run["error_step"] == "interrupted" || world.is_pressed() && run["state"] == "error";
        let executed = history.list().iter().filter(|run| !never_ran(run));
        assert_eq!(executed.count(), 1, "duplicate records: {history}");
        record
    }

    fn check_status(&self, record: &Value, truth: &Truth) {
        assert_eq!(record["pid"], self.process.pid, "wrong pid: {record}");
        let said = json!([record["state"], record["cause"], record["exit_code"], record["signal"]]);
        let wanted = json!([truth.state, truth.cause, truth.code, truth.signal]);
        let unknown = said == json!(["lost", "status_unavailable", null, null])
            || said == json!(["stopped", truth.cause, null, null]);
        if unknown && (self.script.may_have_lost_both() || self.script.keeper_died() && !kernel_keeps_statuses()) {
            self.script.world.lost_statuses.fetch_add(1, SeqCst);
        } else {
            assert_eq!(said, wanted, "wrong status: {record}");
        }
    }

    /// What an agent leaves in its pipe goes with it, if it exits while nobody else has that open.
    fn check_output(&self) {
        let world = self.script.world;
        let answer = world.call(&world.vigil.request("GET", &self.path("/output?stream=stdout")));
        let logged = answer.text();
        assert_eq!(answer.status, 200, "no log for {}: {logged}", self.script.name);
        let printed = self.output();
        let may_have_gaps = logged != printed && world.full_disks.any_since(self.script.disk_mark);
        let logged = if may_have_gaps { self.log_with_gaps_filled(&printed) } else { logged };
        if may_have_gaps && self.script.keeper_died() && !printed.starts_with(&logged) {
            self.check_order_of_lines(&answer.text(), &printed);
        } else if logged != printed {
            let (name, lengths) = (&self.script.name, (logged.len(), printed.len()));
            assert!(printed.starts_with(&logged), "wrong bytes in the log of {name}: {lengths:?}");
            assert!(self.script.may_have_lost_both(), "lost bytes at the end of the log of {name}: {lengths:?}");
            world.lost_tails.fetch_add(1, SeqCst);
        }
    }

    /// Dropping output is a read and then a note of the count. A keeper that is killed between the two leaves a gap
    /// that is not counted, so the later offsets are too low. What was kept must still be in order, and there once.
    fn check_order_of_lines(&self, logged: &str, printed: &str) {
        let numbers: HashMap<_, _> = printed.lines().zip(0..).collect();
        let kept = logged.lines().filter_map(|line| numbers.get(line));
        assert!(kept.is_sorted_by(|a, b| a < b), "lines are repeated or out of order for {}", self.script.name);
        self.script.world.uncounted_gaps.fetch_add(1, SeqCst);
    }

    /// The log, with each part that vigil says it dropped taken from `printed`.
    fn log_with_gaps_filled(&self, printed: &str) -> String {
        let world = self.script.world;
        let answer = world.call(&world.vigil.request("GET", &self.path("/logs?stdout_offset=0&stderr_offset=0")));
        let records = answer.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
        let (mut log, mut dropped) = (String::new(), 0);
        for record in records.iter().filter(|record| record["stream"] == "stdout") {
            assert_eq!(record["offset"], log.len(), "uncounted gap in the log of {}: {record}", self.script.name);
            if record["kind"] == "dropped" {
                let gap = printed.get(log.len()..log.len() + record.number("bytes") as usize);
                log += gap.unwrap_or_else(|| panic!("more was dropped than was printed: {record}"));
                dropped += record.number("bytes");
            } else {
                log += record.text("data");
            }
        }
        let counted = self.record()["dropped_bytes"].as_u64().unwrap_or(0);
        assert_eq!(counted, dropped, "wrong count of the bytes that {} dropped", self.script.name);
        world.gapped_logs.fetch_add(u64::from(dropped > 0), SeqCst);
        log
    }
}
