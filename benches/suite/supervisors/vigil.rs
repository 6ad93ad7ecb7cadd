//! vigil, through its binary and its socket.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{Status, Supervisor};
use crate::common::{self, Events, Process, Request, Response, Value, json};
use crate::rig::{self, Site};

pub fn process(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    Ok(Box::new(Subscriber { vigil: Vigil::start(site, "process")?, events: None }))
}

pub fn power(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    Ok(Box::new(Subscriber { vigil: Vigil::start(site, "power")?, events: None }))
}

/// The vigil whose home is a site.
#[derive(Clone)]
pub struct Vigil {
    socket: PathBuf,
}

impl Vigil {
    pub fn at(site: &Site) -> Self {
        Self { socket: site.dir.join("home/vigil.sock") }
    }

    /// Returns once a daemon answers.
    pub fn start(site: &Site, durability: &str) -> Result<Self> {
        rig::output(Self::command(site).args(["daemon", "start"]).env("VIGIL_DURABILITY", durability))?;
        Ok(Self::at(site))
    }

    pub fn command(site: &Site) -> Command {
        Self::command_of(&common::binary(), site)
    }

    /// Nothing revives a killed daemon, so that the harness can time its start.
    pub fn command_of(binary: &Path, site: &Site) -> Command {
        let mut command = site.command(binary);
        command.env("VIGIL_HOME", site.dir.join("home")).env("VIGIL_CGROUP_ROOT", site.cgroup.join("vigil"));
        command.env("VIGIL_NO_AUTOSTART", "1");
        command
    }

    pub fn request(&self, method: &str, path: &str) -> Request {
        Request::new(self.socket.clone(), method, path)
    }

    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path).send().expect(200)
    }

    /// The events from now on.
    pub fn subscribe(&self) -> Events {
        self.request("GET", &format!("/v1/events?since={}", self.get("/v1/daemon")["seq"])).events()
    }

    pub fn connect(&self) -> Result<Connection> {
        Ok(Connection(UnixStream::connect(&self.socket)?))
    }
}

/// A connection that is kept for many requests.
pub struct Connection(UnixStream);

impl Connection {
    fn send(&mut self, line: &str, body: &str) -> Result<Response> {
        let head = format!("Host: vigil\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        self.0.write_all(format!("{line} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes())?;
        Ok(Response::read(self.0.try_clone()?)?)
    }

    /// Returns the run, once it has been executed.
    pub fn launch(&mut self, launch: &Value) -> Result<Value> {
        Ok(self.send("POST /v1/runs", &launch.to_string())?.expect(201))
    }

    pub fn enqueue(&mut self, launch: &Value) -> Result<()> {
        self.send("POST /v1/tasks", &launch.to_string())?.expect(201);
        Ok(())
    }

    pub fn open_item(&mut self, run: &Value, item: &Value) -> Result<()> {
        self.send(&format!("POST /v1/runs/{}/items", id(run)?), &item.to_string())?.expect(201);
        Ok(())
    }

    /// Returns the run, once it has ended.
    pub fn wait(&mut self, run: &Value) -> Result<Value> {
        Ok(self.send(&format!("GET /v1/runs/{}/wait", id(run)?), "")?.expect(200))
    }
}

pub fn id(run: &Value) -> Result<&str> {
    run["id"].as_str().context("the run has no id")
}

pub fn process_in(answer: &Value, field: &str) -> Result<Process> {
    Ok(Process::open(answer[field].as_u64().with_context(|| format!("no {field} in {answer}"))?.try_into()?))
}

/// The name of the agent in `slot`.
pub fn agent(slot: usize) -> String {
    format!("job-{slot}")
}

/// The next run that ends.
pub fn next_end(events: &mut Events) -> Result<Value> {
    for mut event in events {
        if event["run"]["ended_at"].is_string() {
            return Ok(event["run"].take());
        }
    }
    bail!("the events ended")
}

struct Subscriber {
    vigil: Vigil,
    /// Dropped before launches, so that their events never stand in front of an exit's.
    events: Option<Events>,
}

impl Supervisor for Subscriber {
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        self.events = None;
        let mut connection = self.vigil.connect()?;
        let leftovers = if site.keep_leftovers { "keep" } else { "stop" };
        for slot in slots {
            let command = json!([site.job(), slot.to_string()]);
            connection.launch(&json!({"name": agent(*slot), "command": command, "leftovers": leftovers}))?;
        }
        Ok(())
    }

    fn listen(&mut self, _: usize) -> Result<()> {
        self.events.get_or_insert_with(|| self.vigil.subscribe());
        Ok(())
    }

    fn told(&mut self, slot: usize, _: &Process) -> Result<()> {
        let run = next_end(self.events.as_mut().context("not subscribed")?)?;
        ensure!(run["name"] == agent(slot), "another run ended: {run}");
        Ok(())
    }

    fn status(&mut self, _: &Site, slot: usize) -> Result<Status> {
        let run = self.vigil.get(&format!("/v1/runs/{}", agent(slot)));
        Ok(if run["ended_at"].is_null() { Status::Live } else { Status::NotLive(run["exit_code"].as_i64()) })
    }

    fn server(&self) -> Result<Process> {
        process_in(&self.vigil.get("/v1/daemon"), "daemon_pid")
    }
}
