//! Requests about agents and their runs.

use super::exchange::decode;
use super::{Client, Request, Retry, fresh_key, run_path};
use crate::api::{
    Activities, Code, Cursor, EnvChanges, Kill, LabelChanges, Launch, Page, Prune, Pruned, Relaunch, Result, Run,
    RunFilter, RunId, Stop, Track, Until, Wait, header,
};

impl Client {
    /// Launches a run, and returns it once its command is executed. A broken connection never makes two.
    pub async fn launch(&self, launch: &Launch) -> Result<Run> {
        self.launch_once(launch, &fresh_key()).await
    }

    /// As [`Self::launch`], with the caller's own idempotency key: a repeated `key` returns the first run.
    pub async fn launch_once(&self, launch: &Launch, key: &str) -> Result<Run> {
        self.call(Request::launch(launch, key)?).await
    }

    /// Launches a new run of an ended agent.
    pub async fn start(&self, reference: &str) -> Result<Run> {
        self.start_with(reference, &EnvChanges::default()).await
    }

    /// As [`Self::start`], with changes to the agent's environment.
    pub async fn start_with(&self, reference: &str, changes: &EnvChanges) -> Result<Run> {
        let request = Request::post(run_path(reference, "/start")).header(header::IDEMPOTENCY_KEY, &fresh_key())?;
        // An older daemon reads no body here, and would drop the changes in silence. Its `restart` refuses them.
        if *changes != EnvChanges::default() {
            self.require_env_changes().await?;
        }
        self.call(request.json(changes)?.retry(Retry::Safe).launches(true)).await
    }

    /// The body is read before the name is looked up, and no agent has this one.
    async fn require_env_changes(&self) -> Result<()> {
        let body = serde_json::json!({ "env": {} });
        match self.fetch(&Request::post(run_path("@none", "/restart")).json(&body)?.retry(Retry::Safe)).await {
            Err(error) if error.code == Code::Invalid => {
                Err(Code::Unsupported.error("the daemon is too old to change variables; run `vigil daemon upgrade`"))
            }
            _ => Ok(()),
        }
    }

    /// Stops an agent's run, and returns the one that replaces it.
    pub async fn restart(&self, reference: &str, stop: &Stop) -> Result<Run> {
        self.restart_with(reference, &Relaunch::new(stop.clone(), EnvChanges::default())).await
    }

    /// As [`Self::restart`], with changes to the agent's environment.
    pub async fn restart_with(&self, reference: &str, relaunch: &Relaunch) -> Result<Run> {
        self.call(Request::post(run_path(reference, "/restart")).json(relaunch)?.launches(true)).await
    }

    /// Records a process that vigil did not launch.
    pub async fn track(&self, track: &Track) -> Result<Run> {
        self.call(Request::post("/v1/tracked").json(track)?.retry(Retry::Safe)).await
    }

    /// Each agent's latest run, oldest first.
    pub async fn runs(&self, filter: &RunFilter) -> Result<Vec<Run>> {
        Ok(self.snapshot(filter).await?.0)
    }

    /// As [`Self::runs`], with the cursor from which [`Self::follow`] gives every later change.
    pub async fn snapshot(&self, filter: &RunFilter) -> Result<(Vec<Run>, Cursor)> {
        self.runs_page(filter, &Page::default()).await
    }

    /// As [`Self::snapshot`], for one page of the list.
    pub async fn runs_page(&self, filter: &RunFilter, page: &Page) -> Result<(Vec<Run>, Cursor)> {
        let answer = self.fetch(&Request::runs(filter)?.query(page)?).await?;
        let runs = decode(answer.headers(), answer.body())?;
        let text = |name| answer.headers().get(name)?.to_str().ok();
        let seq = text(header::SEQ).and_then(|seq| seq.parse().ok());
        let seq = seq.ok_or_else(|| Code::Internal.error("the daemon's answer has no Vigil-Seq"))?;
        Ok((runs, Cursor { epoch: text(header::EPOCH).map(str::to_owned), seq }))
    }

    /// One run, with its open items and its processes.
    pub async fn inspect(&self, reference: &str) -> Result<Run> {
        self.call(Request::get(run_path(reference, ""))).await
    }

    /// An agent's runs, oldest first.
    pub async fn history(&self, reference: &str) -> Result<Vec<Run>> {
        self.call(Request::get(run_path(reference, "/history"))).await
    }

    /// Waits for the run that `reference` means now, even if its agent has a later one by then.
    /// Only [`Until::Final`] goes on to those.
    pub async fn wait(&self, reference: &str, until: Until) -> Result<Run> {
        self.wait_with(reference, &Wait { until, activity: None }).await
    }

    /// Waits until that run has one of these activities, or has ended.
    pub async fn wait_for_activity(&self, reference: &str, wanted: &Activities) -> Result<Run> {
        self.wait_with(reference, &Wait { until: Until::End, activity: Some(wanted.clone()) }).await
    }

    async fn wait_with(&self, reference: &str, wait: &Wait) -> Result<Run> {
        // The run may have been deleted by the time that the request is sent again, while its agent goes on.
        let by_name = wait.until == Until::Final;
        let pinned = match reference.parse::<RunId>() {
            Ok(id) if !by_name => id.to_string(),
            _ => match self.inspect(reference).await {
                Ok(run) if by_name => run.name,
                Ok(run) => run.id.to_string(),
                // The daemon then waits for its start too.
                Err(error) if error.code == Code::Queued => self.task(reference).await?.id.to_string(),
                Err(error) => return Err(error),
            },
        };
        self.call(Request::get(run_path(&pinned, "/wait")).query(wait)?.retry(Retry::Wait)).await
    }

    /// Ends a run and its subagents, and returns once no process is left.
    pub async fn stop(&self, reference: &str, stop: &Stop) -> Result<Run> {
        self.call(Request::post(run_path(reference, "/stop")).json(stop)?.retry(Retry::Safe)).await
    }

    /// Sends a signal to a run's main process, or stops the run with no grace.
    pub async fn kill(&self, reference: &str, kill: &Kill) -> Result<Run> {
        let retry = if kill.signal.is_some() { Retry::Never } else { Retry::Safe };
        self.call(Request::post(run_path(reference, "/kill")).json(kill)?.retry(retry)).await
    }

    /// Freezes a run and its subagents.
    pub async fn pause(&self, reference: &str) -> Result<Run> {
        self.set(reference, "/pause").await
    }

    /// Thaws a paused run.
    pub async fn resume(&self, reference: &str) -> Result<Run> {
        self.set(reference, "/resume").await
    }

    /// Changes the labels of a run, live or ended. If it is its agent's latest, later runs keep them.
    pub async fn relabel(&self, reference: &str, changes: &LabelChanges) -> Result<Run> {
        self.call(Request::post(run_path(reference, "/labels")).json(changes)?.retry(Retry::Safe)).await
    }

    /// Hides an ended agent from the list.
    pub async fn archive(&self, reference: &str) -> Result<Run> {
        self.set(reference, "/archive").await
    }

    /// Reports a run as healthy.
    pub async fn heartbeat(&self, reference: &str) -> Result<Run> {
        self.set(reference, "/heartbeat").await
    }

    /// Deletes an ended agent or run, with its items and logs.
    pub async fn remove(&self, reference: &str) -> Result<Pruned> {
        self.call(Request::delete(run_path(reference, ""))).await
    }

    /// Deletes old runs and events.
    pub async fn prune(&self, prune: &Prune) -> Result<Pruned> {
        self.call(Request::post("/v1/prune").json(prune)?).await
    }

    /// Asks for a condition, which is the same when it is asked for twice.
    async fn set(&self, reference: &str, route: &str) -> Result<Run> {
        self.call(Request::post(run_path(reference, route)).retry(Retry::Safe)).await
    }
}

impl Request<'_> {
    /// `POST /v1/runs`, which `key` makes safe to repeat.
    pub fn launch(launch: &Launch, key: &str) -> Result<Self> {
        if launch.is_task() {
            return Err(Code::Invalid.error("a launch with queue, after or priority makes no run yet; use `enqueue`"));
        }
        Ok(Self::post("/v1/runs")
            .header(header::IDEMPOTENCY_KEY, key)?
            .json(launch)?
            .retry(Retry::Safe)
            .launches(!launch.in_place))
    }
}
