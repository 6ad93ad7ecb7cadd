//! One node's vigil, reached by an exec in its gateway task.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::job::GATEWAY;
use super::nomad::Nomad;
use super::placement::Allocation;
use crate::api::{Error, Result, Span};
use crate::backoff::Backoff;
use crate::client::tunnel::{self, Tunnel};
use crate::client::{Approach, Retry};

#[derive(Debug)]
pub(crate) struct Node {
    pub id: String,
    pub name: String,
    pub(super) nomad: Nomad,
    /// How long it has to answer.
    pub(super) deadline: Duration,
    /// Its gateway as last listed. It is taken at a failure, so that the next try lists it again.
    pub(super) gateway: Mutex<Option<Gateway>>,
}

/// What Nomad says of a node's gateway.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Gateway {
    Running(String),
    Starting,
    Down(&'static str),
}

impl Gateway {
    pub fn target() -> String {
        format!("/v1/job/{GATEWAY}/allocations")
    }

    pub fn on(node: &str, allocations: &[Allocation]) -> Self {
        let own = allocations.iter().filter(|allocation| allocation.job == GATEWAY && allocation.node_id == node);
        let best = own.max_by_key(|allocation| (allocation.client_status == "running", allocation.create_index));
        match best.map(|allocation| (allocation.client_status.as_str(), &allocation.id)) {
            Some(("running", id)) => Self::Running(id.clone()),
            Some(("pending", _)) => Self::Starting,
            Some(("unknown" | "lost", _)) => Self::Down("Nomad has lost touch with it"),
            _ => Self::Down("it has no running task of the job vigil-gateway"),
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the node {}", self.name)
    }
}

impl Node {
    pub(super) fn set_gateway(&self, gateway: Option<Gateway>) -> Option<Gateway> {
        std::mem::replace(&mut self.gateway.lock().unwrap_or_else(PoisonError::into_inner), gateway)
    }

    pub(super) fn silence(&self, why: &str) -> Error {
        tunnel::unreachable(self, None, why)
    }

    /// A node that is cut off closes no connection, so only the time tells.
    pub async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| self.silence(&format!("it gave no answer in {}", Span(self.deadline)));
        tokio::time::timeout(self.deadline, request).await.map_err(late)?
    }

    pub async fn reach(&self, approach: Approach, retry: Retry) -> Result<Tunnel> {
        tunnel::persist(approach, retry, || async { self.in_time(self.dial()).await.map(Ok) }).await
    }

    /// Waits a little for a gateway that is starting, or a daemon that is being replaced.
    async fn dial(&self) -> Result<Tunnel> {
        let (since, mut backoff) = (tokio::time::Instant::now(), Backoff::between(self.deadline / 50, self.deadline));
        loop {
            let gateway = match self.set_gateway(None) {
                Some(gateway) => gateway,
                None => Gateway::on(&self.id, &self.nomad.list(&Gateway::target(), "the gateways").await?),
            };
            let failure = match &gateway {
                Gateway::Down(why) => return Err(self.silence(why)),
                Gateway::Starting => self.silence("its gateway is still starting"),
                Gateway::Running(allocation) => {
                    let mut exec = self.nomad.command();
                    exec.args(["alloc", "exec", "-i", "-t=false", "-e", "none", "-task", "gateway", allocation]);
                    exec.args(["vigil", "dial-stdio"]);
                    match tunnel::open(self, exec).await? {
                        Ok(tunnel) => {
                            self.set_gateway(Some(gateway));
                            return Ok(tunnel);
                        }
                        Err(absent) => absent,
                    }
                }
            };
            if since.elapsed() > self.deadline / 2 {
                return Err(failure);
            }
            backoff.pause().await;
        }
    }
}
