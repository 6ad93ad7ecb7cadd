//! Giving Nomad an agent's job, and taking back one that is not launched yet.

use serde::Deserialize;
use serde_json::json;

use super::job::{self, Order};
use super::nomad::encoded;
use super::placement::{Allocation, Job, Progress, Unseen};
use super::{Fleet, Place, deadline, locked};
use crate::api::{Code, Launch, Result, RunId};
use crate::client::fresh_key;
use crate::rules::{admission, validate};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedNode {
    #[serde(rename = "ID")]
    id: String,
    name: String,
    node_pool: String,
    status: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registered {
    job_modify_index: u64,
}

/// A job that Nomad has taken.
pub(crate) struct Submitted {
    pub name: String,
    job: Job,
}

fn environment_of(token: &str) -> String {
    format!("/v1/var/{}{token}", job::ENVIRONMENTS)
}

impl Fleet {
    /// Registers the job of an agent, which is launched at most once.
    pub async fn submit(&self, mut launch: Launch, node: Option<&str>) -> Result<Submitted> {
        let program = launch.command.first().map(|program| program.0.clone()).unwrap_or_default();
        let name =
            launch.name.get_or_insert_with(|| admission::name_for(program.as_ref(), RunId(crate::random::bits())));
        let name = name.clone();
        validate::identity(Some(&name), &launch.labels)?;
        let variables = std::mem::take(&mut launch.env);
        let environment = (!variables.is_empty()).then(|| job::environment(&name, &variables)).transpose()?;
        job::check(&launch)?;
        let node = match node {
            Some(node) => Some(self.named_node(node).await?),
            None => None,
        };
        let order = Order { launch, name, token: fresh_key(), node, has_environment: environment.is_some() };
        if let Some(environment) = &environment {
            let stored = self.nomad.call("PUT", &environment_of(&order.token), Some(environment)).await?;
            stored.check("store the variables of --env")?;
        }
        let job = match self.register(&order).await {
            Err(error) if error.code != Code::DaemonUnreachable => {
                self.forget_environment(&order.token, order.has_environment).await;
                return Err(error);
            }
            registered => registered?,
        };
        Ok(Submitted { name: order.name, job })
    }

    /// Waits for its launch. `goes_on` hears why no node takes it, and says whether to wait for one.
    pub async fn await_submitted(
        &self,
        Submitted { name, job }: Submitted,
        goes_on: impl FnMut(&Unseen) -> bool,
    ) -> Result<Place> {
        let mut placed = self.await_launch(&name, job, goes_on).await;
        if let Err(error) = &mut placed {
            error.message += &format!("; {name} may be launched all the same, and `vigil ps` will show it");
        }
        placed
    }

    /// If this fails, the driver's pruning deletes it.
    async fn forget_environment(&self, token: &str, is_stored: bool) {
        if is_stored {
            self.nomad.call("DELETE", &environment_of(token), None).await.ok();
        }
    }

    /// A node's id and pool.
    async fn named_node(&self, name: &str) -> Result<(String, String)> {
        let nodes: Vec<ListedNode> = self.nomad.list("/v1/nodes", "the nodes").await?;
        let named = nodes.into_iter().filter(|node| node.name == name || node.id == name);
        let node = named.max_by_key(|node| node.status == "ready").map(|node| (node.id, node.node_pool));
        node.ok_or_else(|| Code::NotFound.error(format!("Nomad has no node {name:?}; `nomad node status` lists them")))
    }

    /// Nomad compares the job's index, so of two launches under one name only one is registered.
    async fn register(&self, order: &Order) -> Result<Job> {
        let (id, spec, mut replaces) = (job::id_of(&order.name), order.job()?, 0);
        loop {
            let body = json!({ "Job": spec, "EnforceIndex": true, "JobModifyIndex": replaces });
            let failure = match self.nomad.call("PUT", "/v1/jobs", Some(&body)).await {
                Ok(answer) if answer.text().contains("Enforcing job modify index") => None,
                answer => match answer.and_then(|answer| answer.check("take the job")?.json()) {
                    Ok(Registered { job_modify_index }) => return Ok(Job { id, job_modify_index, ..Job::default() }),
                    Err(error) if error.code != Code::DaemonUnreachable => return Err(error),
                    Err(error) => Some(error),
                },
            };
            // Only the answer may have been lost.
            match (self.job(&id).await, failure) {
                (Ok(Some(job)), _) if job.meta.get(job::TOKEN) == Some(&order.token) => return Ok(job),
                (_, Some(error)) | (Err(error), None) => return Err(error),
                (Ok(None), None) => replaces = 0,
                (Ok(Some(job)), None) => {
                    self.require_over(&order.name).await?;
                    replaces = job.job_modify_index;
                }
            }
        }
    }

    /// A name is free once its node says that its agent has ended. Nomad's word is not enough.
    async fn require_over(&self, name: &str) -> Result<()> {
        let holder = match self.locate(name, false).await {
            Ok(Place::At(member, run)) if run.state.is_live() || run.next_restart_at.is_some() => {
                Some(format!("{name} is {} on {}; stop it first", run.state, member.node.name))
            }
            Ok(Place::Unseen(unseen)) if unseen.state.may_live() => Some(unseen.error().message),
            Err(error) if error.code != Code::NotFound => return Err(error),
            _ => None,
        };
        locked(&self.places).remove(name);
        holder.map_or(Ok(()), |why| Err(Code::AgentBusy.error(format!("{why}, or choose another name"))))
    }

    /// Stops the job of a pending agent. Its node may launch it meanwhile, so this says where it is afterwards.
    pub async fn withdraw(&self, name: &str) -> Result<Place> {
        let target = format!("/v1/job/{}", encoded(&job::id_of(name)));
        self.nomad.call("DELETE", &target, None).await?.check("stop the job")?;
        let settled = async {
            let (allocations, mut index) = (format!("{target}/allocations"), 0);
            loop {
                let own: Vec<Allocation>;
                (own, index) = self.nomad.list_after(&allocations, "the job's allocations", index).await?;
                if own.iter().all(|allocation| allocation.progress() != Progress::Starting) {
                    return Ok::<_, crate::api::Error>(());
                }
            }
        };
        tokio::time::timeout(deadline()?, settled).await.unwrap_or(Ok(()))?;
        if let Some(token) = self.job(&job::id_of(name)).await?.and_then(|mut job| job.meta.remove(job::TOKEN)) {
            self.forget_environment(&token, true).await;
        }
        self.locate(name, false).await
    }
}
