//! Launching at most once in the whole fleet.
//!
//! Nomad runs a job again when it cannot tell what became of it. So a task first makes a Nomad variable that is named
//! after its token, and only the task that made it may launch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use vigil::api::{Code, Result, RunId, Text};
use vigil::fleet::job;
use vigil::fleet::nomad::{Nomad, encoded};

use crate::messages::TaskConfig;

/// A Nomad variable.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Variable<T> {
    pub modify_index: u64,
    pub items: T,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Claim {
    job: String,
    node: String,
    task: String,
    /// Set after the launch. vigil forgets an idempotency key along with its run, and this does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    run: Option<RunId>,
}

#[derive(Deserialize)]
struct Environment {
    variables: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Allocation {
    desired_status: String,
}

pub fn target(namespace: &str, path: &str) -> String {
    format!("/v1/var/{path}?namespace={}", encoded(namespace))
}

/// One task's dealings with Nomad about one token.
pub struct Claimant<'a> {
    pub nomad: Nomad,
    pub task: &'a TaskConfig,
    pub token: &'a str,
}

impl Claimant<'_> {
    fn target(&self, kind: &str) -> String {
        target(&self.task.namespace, &format!("{kind}{}", self.token))
    }

    fn claim(&self, run: Option<RunId>) -> Claim {
        Claim { job: self.task.job.clone(), node: self.task.node.clone(), task: self.task.key(), run }
    }

    /// Succeeds only if this task may launch now. It may be repeated until the launch is [recorded](Self::record).
    pub async fn take(&self) -> Result<()> {
        let (target, own) = (self.target(job::CLAIMS), self.claim(None));
        let answer = self.nomad.call("PUT", &format!("{target}&cas=0"), Some(&json!({ "Items": own }))).await?;
        if answer.status == 409 {
            let Variable::<Claim> { items: held, .. } = answer.json()?;
            if held != own {
                let what = held.run.map_or("was begun".to_owned(), |run| format!("ran as {run}"));
                let message = format!("this launch {what} on the node {}, and is not made twice", held.node);
                return Err(Code::AgentBusy.error(message));
            }
        } else {
            answer.check("store the claim")?;
        }
        // The claims of a job that is gone are pruned, and a node that was cut off may not know yet that it is.
        let allocation = format!("/v1/allocation/{}", encoded(&self.task.allocation));
        match self.nomad.get::<Allocation>(&allocation, "the allocation").await? {
            Some(allocation) if allocation.desired_status == "run" => Ok(()),
            _ => Err(Code::NotRunning.error("Nomad stopped the task before its launch")),
        }
    }

    pub async fn environment(&self) -> Result<BTreeMap<String, Text>> {
        let stored =
            self.nomad.get::<Variable<Environment>>(&self.target(job::ENVIRONMENTS), "the environment").await?;
        let stored = stored.ok_or_else(|| Code::NotFound.error("the launch's environment is no longer in Nomad"))?;
        // The error would quote what it could not read.
        serde_json::from_str(&stored.items.variables)
            .map_err(|_| Code::Invalid.error("the stored environment is spoiled"))
    }

    pub async fn record(&self, run: RunId) -> Result<()> {
        let claim = json!({ "Items": self.claim(Some(run)) });
        self.nomad.call("PUT", &self.target(job::CLAIMS), Some(&claim)).await?.check("record the launch").map(drop)
    }

    pub async fn forget_environment(&self) -> Result<()> {
        let answer = self.nomad.call("DELETE", &self.target(job::ENVIRONMENTS), None).await?;
        answer.check("delete the environment").map(drop)
    }
}
