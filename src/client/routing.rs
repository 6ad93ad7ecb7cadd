//! A fleet's client, which passes each request to the node that it is about.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};

use bytes::Bytes;

use super::request::About;
use super::{Client, Destination, Request};
use crate::api::{Code, Result, Run};
use crate::fleet::{Fleet, Node};

/// Nomad would not know of the run that these make, or would take their stop for the task's end.
const NOT_ON_A_FLEET: [&str; 3] = ["start", "restart", "hibernate"];

impl Client {
    pub(crate) fn of_node(node: Arc<Node>) -> Self {
        Self::new(Destination::Node(node))
    }

    pub(crate) fn fleet(&self) -> Option<&Arc<Fleet>> {
        if let Destination::Fleet(fleet) = &self.destination { Some(fleet) } else { None }
    }

    pub(super) fn node(&self) -> Option<&Node> {
        if let Destination::Node(node) = &self.destination { Some(node) } else { None }
    }

    /// Makes the next request begin as a first one does.
    pub(crate) fn drop_connections(&self) {
        self.shared.kept.lock().unwrap_or_else(PoisonError::into_inner).clear();
        self.shared.reached.store(false, Ordering::Relaxed);
    }

    /// The client that sends `request`.
    pub(super) async fn route(&self, request: &Request<'_>) -> Result<Self> {
        match self.fleet() {
            Some(fleet) => Box::pin(self.route_in(fleet, request)).await,
            None => Ok(self.clone()),
        }
    }

    async fn route_in(&self, fleet: &Fleet, request: &Request<'_>) -> Result<Self> {
        match request.about() {
            About::Run(_, verb) if NOT_ON_A_FLEET.contains(&verb) => {
                Err(Code::Unsupported.error(format!("a fleet has no `{verb}`; stop the agent, and run it again")))
            }
            About::Run(reference, _) => {
                Ok(fleet.node_of_run(&reference).await?.client.waiting_for_room(self.waits_for_room))
            }
            About::Item(id) => Ok(fleet.node_of_item(&id).await?.client),
            About::Daemon => Err(Code::Unsupported.error("this command is about one machine, and a fleet is many")),
        }
    }

    /// Puts this node's name into the runs of an answer. A daemon does not know that it is a node.
    pub(super) fn with_node(&self, request: &Request<'_>, answer: Bytes) -> Bytes {
        let Some(node) = self.node().filter(|_| request.is_about_runs()) else { return answer };
        let named = |run: Run| Run { node: Some(node.name.clone()), ..run };
        let one = || serde_json::to_vec(&named(serde_json::from_slice(&answer)?));
        let many =
            |_| serde_json::to_vec(&Vec::from_iter(serde_json::from_slice::<Vec<_>>(&answer)?.into_iter().map(named)));
        one().or_else(many).map_or(answer, Bytes::from)
    }
}
