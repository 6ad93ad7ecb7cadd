//! Agents on the nodes of a Nomad cluster: `--host nomad://ADDR`, and what it shares with the driver.
//!
//! Nomad places agents and carries the connections. All that is said about a run comes from its node's own vigil.

mod address;
pub mod job;
mod launch;
mod locate;
mod node;
pub mod nomad;
mod placement;
mod survey;
mod watch;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use serde_json::json;

pub(crate) use self::address::Address;
pub(crate) use self::locate::Place;
use self::node::Gateway;
pub(crate) use self::node::Node;
use self::nomad::Nomad;
use self::placement::Allocation;
pub use self::placement::Job;
pub(crate) use self::placement::{Absence, Unseen};
pub(crate) use self::survey::Records;
pub(crate) use self::watch::Silent;
use crate::api::{Code, Result, Span};
pub use crate::client::tunnel::GREETING;
use crate::client::{Client, may_autostart, variable};

const DEADLINE: Duration = Duration::from_secs(5);
/// How many nodes are asked at one time. Each takes a process.
const TOGETHER: usize = 32;

/// A node, and the client of its vigil.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub node: Arc<Node>,
    pub client: Client,
}

#[derive(Debug)]
pub(crate) struct Fleet {
    nomad: Nomad,
    /// By the node's id.
    members: Mutex<HashMap<String, Member>>,
    /// Where each run and item was found.
    places: Mutex<HashMap<String, Member>>,
    /// Whether a request about a pending agent waits for its launch.
    pub waits_for_launch: AtomicBool,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How long a node has to answer.
fn deadline() -> Result<Duration> {
    let Some(given) = variable("VIGIL_NODE_TIMEOUT") else { return Ok(DEADLINE) };
    let read = given.to_string_lossy().parse::<Span>();
    read.map(|span| span.0).map_err(|why| Code::Invalid.error(format!("VIGIL_NODE_TIMEOUT: {why}")))
}

/// Asks each member, and gives the answers as they come.
pub(crate) fn ask_each<T, F: Future<Output = Result<T>>>(
    members: Vec<Member>,
    ask: impl Fn(Client) -> F,
) -> impl Stream<Item = (Member, Result<T>)> {
    let asked = stream::iter(members).map(move |member| {
        let answer = ask(member.client.clone());
        async move {
            let answer = member.node.in_time(answer).await;
            (member, answer)
        }
    });
    asked.buffer_unordered(TOGETHER)
}

impl Fleet {
    pub fn new(address: &Address) -> Self {
        let (members, places, waits_for_launch) = Default::default();
        Self { nomad: address.nomad(), members, places, waits_for_launch }
    }

    /// The node of an allocation. `gateways` may hold other allocations too.
    fn member(&self, of: &Allocation, gateways: &[Allocation]) -> Result<Member> {
        let (mut members, deadline) = (locked(&self.members), deadline()?);
        let member = members.entry(of.node_id.clone()).or_insert_with(|| {
            let (id, name, nomad) = (of.node_id.clone(), of.node_name.clone(), self.nomad.clone());
            let node = Arc::new(Node { id, name, nomad, deadline, gateway: Mutex::default() });
            Member { client: Client::of_node(node.clone()), node }
        });
        member.node.set_gateway(Some(Gateway::on(&of.node_id, gateways)));
        Ok(member.clone())
    }

    /// The nodes that have a gateway, or had one when they fell silent.
    fn members_among(&self, allocations: &[Allocation]) -> Result<Vec<Member>> {
        let is_over = |status: &str| ["complete", "failed"].contains(&status);
        let (gateways, mut seen) = (allocations.iter().filter(|it| it.job == job::GATEWAY), BTreeSet::new());
        let each = gateways.filter(|gateway| !is_over(&gateway.client_status) && seen.insert(&gateway.node_id));
        each.map(|gateway| self.member(gateway, allocations)).collect()
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        self.members_among(&self.gateways().await?)
    }

    /// The gateways' allocations. As the first command starts a daemon, it registers their job.
    async fn gateways(&self) -> Result<Vec<Allocation>> {
        let (target, what) = (Gateway::target(), "the gateways");
        let (gateways, index) = self.nomad.list_after(&target, what, 0).await?;
        if !gateways.is_empty() || self.job(job::GATEWAY).await?.is_some() {
            return Ok(gateways);
        }
        if !may_autostart() {
            let why = format!("Nomad has no job {}, and VIGIL_NO_AUTOSTART forbids registering it", job::GATEWAY);
            return Err(Code::DaemonUnreachable.error(why));
        }
        let answer = self.nomad.call("PUT", "/v1/jobs", Some(&json!({ "Job": job::gateway() }))).await?;
        answer.check(&format!("register the job {}", job::GATEWAY))?;
        let placed = tokio::time::timeout(deadline()?, self.nomad.list_after(&target, what, index)).await;
        Ok(placed.ok().transpose()?.unwrap_or_default().0)
    }

    async fn job(&self, id: &str) -> Result<Option<Job>> {
        self.nomad.get(&format!("/v1/job/{}", nomad::encoded(id)), "the job").await
    }

    /// Notes the node of a run or an item.
    pub fn remember(&self, key: &str, member: &Member) {
        locked(&self.places).insert(key.to_owned(), member.clone());
    }
}
