//! The tasks that Nomad has told this process about, and its calls about them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, broadcast, watch};
use vigil::api::{self, Code, Kill, Result, Run, RunId, Span};
use vigil::fleet::job;

use crate::agent::{self, insist};
use crate::ends::{End, Ends};
use crate::grpc::Answers;
use crate::messages::{self, AboutTask, Destroy, Exit, Handle, Inspected, Recover, SetConfig, Signal, Start};
use crate::messages::{Started, Stop, TaskConfig, TaskEvent, TaskStatus, Waited};
use crate::settings::Settings;
use crate::{locked, logs, process};

const HANDLE_VERSION: i32 = 1;
/// How long Nomad's request to stop or signal a task waits for a vigil that does not answer, past any grace.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a task is. Nomad stores this as JSON in the task's handle.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Run(RunId),
    Gateway,
}

pub struct Task {
    pub config: TaskConfig,
    /// None if its handle could not be read.
    work: Mutex<Option<Work>>,
    /// A gateway has no process, and ends when this is set.
    pub stopped: watch::Sender<bool>,
}

pub struct Driver {
    settings: Mutex<Settings>,
    tasks: Mutex<HashMap<String, Arc<Task>>>,
    ends: Arc<Ends>,
    events: broadcast::Sender<TaskEvent>,
    pub configured: Notify,
    pub dismissed: Notify,
}

impl Default for Driver {
    fn default() -> Self {
        let (settings, tasks, configured, dismissed) = Default::default();
        Self { settings, tasks, ends: Ends::new(), events: broadcast::Sender::new(1024), configured, dismissed }
    }
}

fn config_in(bytes: &[u8]) -> Result<TaskConfig> {
    TaskConfig::decode(bytes).map_err(|error| Code::Invalid.error(format!("cannot read Nomad's task: {error}")))
}

async fn within<T>(time: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Code::DaemonUnreachable.error("vigil has not confirmed it");
    tokio::time::timeout(time + PATIENCE, request).await.map_err(late)?
}

impl Task {
    pub fn work(&self) -> Result<Work> {
        locked(&self.work).ok_or_else(|| Code::NotFound.error("this driver cannot read the task's handle"))
    }

    pub fn run(&self) -> Result<RunId> {
        match self.work()? {
            Work::Run(run) => Ok(run),
            Work::Gateway => Err(Code::Unsupported.error("a gateway has no process")),
        }
    }
}

impl Driver {
    pub fn settings(&self) -> Settings {
        locked(&self.settings).clone()
    }

    pub fn task(&self, id: &str) -> Result<Arc<Task>> {
        // Nomad knows this failure by its words.
        locked(&self.tasks).get(id).cloned().ok_or_else(|| Code::NotFound.error("task not found for given id"))
    }

    /// The newest run of a task.
    pub async fn latest(&self, task: &Task) -> Result<Run> {
        agent::latest(&self.settings().vigil(), task.run()?).await
    }

    fn remember(&self, config: TaskConfig, work: Option<Work>) {
        let task = Task { config, work: Mutex::new(work), stopped: watch::Sender::new(false) };
        locked(&self.tasks).entry(task.config.id.clone()).or_insert_with(|| Arc::new(task));
    }

    fn tell(&self, task: &TaskConfig, run: &Run, message: String) {
        let annotations = [(job::AGENT.to_owned(), run.name.clone()), (job::RUN.to_owned(), run.id.to_string())].into();
        let (id, allocation, task) = (task.id.clone(), task.allocation.clone(), task.name.clone());
        self.events.send(TaskEvent { id, allocation, task, time: messages::now(), message, annotations }).ok();
    }

    pub async fn dismiss(self: Arc<Self>, (): ()) -> Result<()> {
        self.dismissed.notify_one();
        Ok(())
    }

    pub async fn configure(self: Arc<Self>, given: SetConfig) -> Result<()> {
        *locked(&self.settings) = Settings::read(&given)?;
        self.configured.notify_one();
        Ok(())
    }

    pub async fn events(self: Arc<Self>, to: Answers<TaskEvent>) -> Result<()> {
        let mut events = self.events.subscribe();
        loop {
            if let Ok(event) = events.recv().await {
                to.send(event).await;
            }
        }
    }

    pub async fn start(self: Arc<Self>, Start { task: bytes }: Start) -> Result<Started> {
        let (config, settings) = (config_in(&bytes)?, self.settings());
        let work = match config.plan(&agent::inherited())? {
            None => Work::Gateway,
            Some(plan) => {
                let run = agent::launch(&settings, &config, plan).await?;
                self.tell(&config, &run, format!("vigil has it as {}, run {}", run.name, run.id));
                for warning in &run.warnings {
                    self.tell(&config, &run, warning.clone());
                }
                if let Err(error) = logs::begin(&settings, &config, run.id) {
                    self.tell(&config, &run, format!("its output is only in `vigil logs`: {error}"));
                }
                Work::Run(run.id)
            }
        };
        self.remember(config, Some(work));
        let driver_state = serde_json::json!(work).to_string().into_bytes();
        Ok(Started {
            handle: Some(Handle { version: HANDLE_VERSION, task: bytes, state: messages::RUNNING, driver_state }),
        })
    }

    /// Nomad launches a task again if this fails, so it asks vigil nothing. The wait that follows tells the truth.
    pub async fn recover(self: Arc<Self>, Recover { handle }: Recover) -> Result<()> {
        let handle = handle.unwrap_or_default();
        self.remember(config_in(&handle.task).unwrap_or_default(), serde_json::from_slice(&handle.driver_state).ok());
        Ok(())
    }

    pub async fn wait(self: Arc<Self>, AboutTask { id }: AboutTask) -> Result<Waited> {
        let task = self.task(&id)?;
        if let Ok(Work::Gateway) = task.work() {
            task.stopped.subscribe().wait_for(|stopped| *stopped).await.ok();
            return Ok(Waited { exit: Some(Exit::default()), error: String::new() });
        }
        let last = self.last_run(&task).await;
        logs::finish(&task.config).await;
        let lost = |error| Waited { exit: Some(Exit { code: -1, ..Exit::default() }), error: format!("lost: {error}") };
        Ok(last.map_or_else(lost, |run| agent::outcome(&run)))
    }

    /// Waits until the task's main process has exited. It is None at once if that process cannot be watched.
    pub async fn main_exit(&self, id: &str) -> Option<()> {
        let run = self.latest(&*self.task(id).ok()?).await.ok()?;
        process::exit(run.pid?).await.ok()
    }

    async fn last_run(&self, task: &Task) -> Result<End> {
        let (client, known) = (self.settings().vigil(), task.run()?);
        let mut run = match self.ends.of(&client, known).await {
            // Retention can delete the first run of an agent that has restarted since.
            Err(gone) => {
                let newest = insist(|| agent::of_task(&client, &task.config)).await?.ok_or(gone)?;
                *locked(&task.work) = Some(Work::Run(newest.id));
                self.ends.of(&client, newest.id).await?
            }
            Ok(run) => run,
        };
        while let Some(next) = insist(|| agent::successor(&client, &run)).await? {
            self.tell(&task.config, &next, format!("it {}, and vigil restarted it as {}", run.state, next.id));
            *locked(&task.work) = Some(Work::Run(next.id));
            run = self.ends.of(&client, next.id).await?;
        }
        Ok(run)
    }

    /// Stops the task's runs until none is live or due. vigil may restart it between a look and a stop.
    async fn end(&self, task: &Task, grace: Duration) -> Result<()> {
        let client = self.settings().vigil();
        let reason = Some("Nomad stopped its task".to_owned());
        let stop = api::Stop { grace: Some(Span(grace)), reason, ..api::Stop::default() };
        let once = || async {
            let run = self.latest(task).await?;
            let is_going = run.state.is_live() || run.next_restart_at.is_some();
            if is_going { client.stop(&run.id.to_string(), &stop).await.map(|_| true) } else { Ok(false) }
        };
        while let Ok(true) = insist(once).await {}
        Ok(())
    }

    pub async fn stop(self: Arc<Self>, Stop { id, grace, signal }: Stop) -> Result<()> {
        let (task, grace) = (self.task(&id)?, messages::duration(grace).unwrap_or_default());
        task.stopped.send_replace(true);
        let Ok(known) = task.run() else { return Ok(()) };
        if signal.is_empty() || signal.parse() == Ok(api::Signal::TERM) {
            return within(grace, self.end(&task, grace)).await;
        }
        if let Err(error) = self.clone().signal(Signal { id, signal }).await {
            crate::warn(format_args!("cannot send the kill_signal of {}: {error}", task.config.key()));
        }
        tokio::time::timeout(grace, agent::ended(&self.settings().vigil(), known)).await.ok();
        within(Duration::ZERO, self.end(&task, Duration::ZERO)).await
    }

    /// The run stays in vigil's history.
    pub async fn destroy(self: Arc<Self>, Destroy { id, force }: Destroy) -> Result<()> {
        let Ok(task) = self.task(&id) else { return Ok(()) };
        if !force && self.latest(&task).await.is_ok_and(|run| run.state.is_live()) {
            return Err(Code::AgentLive.error("the task is still running"));
        }
        task.stopped.send_replace(true);
        if task.run().is_ok() {
            within(Duration::ZERO, self.end(&task, Duration::ZERO)).await?;
        }
        locked(&self.tasks).remove(&id);
        Ok(())
    }

    pub async fn signal(self: Arc<Self>, Signal { id, signal }: Signal) -> Result<()> {
        let (task, signal) = (self.task(&id)?, signal.parse().map_err(|why: String| Code::Invalid.error(why))?);
        let send = async {
            let run = self.latest(&task).await?.id.to_string();
            self.settings().vigil().kill(&run, &Kill { signal: Some(signal) }).await.map(drop)
        };
        within(Duration::ZERO, send).await
    }

    pub async fn inspect(self: Arc<Self>, AboutTask { id }: AboutTask) -> Result<Inspected> {
        let task = self.task(&id)?;
        let mut status = TaskStatus { id, name: task.config.name.clone(), ..TaskStatus::default() };
        let has_ended = if let Work::Run(_) = task.work()? {
            let run = self.latest(&task).await?;
            let stamp = |time: api::Time| (UNIX_EPOCH + Duration::from_micros(time.as_micros().unsigned_abs())).into();
            (status.started_at, status.ended_at) = (Some(stamp(run.started_at)), run.ended_at.map(stamp));
            status.exit = run.ended_at.and(agent::outcome(&End::of(&run)).exit);
            !run.state.is_live() && run.next_restart_at.is_none()
        } else {
            *task.stopped.borrow()
        };
        status.state = if has_ended { messages::EXITED } else { messages::RUNNING };
        Ok(Inspected { status: Some(status) })
    }
}
