//! Following a whole fleet, whose nodes come, go and fall silent.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::survey::Records;
use super::{Fleet, Member};
use crate::api::{Error, Result};

/// However busy the cluster is, Nomad's records are read at most this often. A silent node is tried as often.
const PAUSE: Duration = Duration::from_secs(1);

/// Why each node that does not answer does not, by its id.
pub(crate) type Silent = BTreeMap<String, Error>;

/// Completes when a node fails to answer in time. A cut connection shows no other way.
async fn fall_silent(member: &Member) -> Error {
    loop {
        sleep(member.node.deadline).await;
        if let Err(error) = member.node.in_time(member.client.status()).await {
            return error;
        }
    }
}

/// Keeps `work` going for as long as the node answers, and begins it again when it is back.
async fn attend<F: Future<Output = Result<()>>>(
    member: Member,
    work: impl Fn(Member) -> F,
    silent: watch::Sender<Silent>,
) {
    loop {
        let attended = async {
            // Its connections may be to nowhere, and a first try fails at once.
            member.client.drop_connections();
            member.node.in_time(member.client.status()).await?;
            silent.send_if_modified(|silent| silent.remove(&member.node.id).is_some());
            tokio::select! {
                ended = work(member.clone()) => ended,
                error = fall_silent(&member) => Err(error),
            }
        };
        if let Err(error) = attended.await {
            silent.send_if_modified(|silent| silent.insert(member.node.id.clone(), error).is_none());
        }
        sleep(PAUSE).await;
    }
}

impl Fleet {
    /// Runs `work` for each node that answers, for ever. `told` hears Nomad's records and the silent nodes whenever
    /// either changes. It fails only if Nomad does not answer at first.
    pub async fn watch<F: Future<Output = Result<()>> + Send + 'static>(
        self: Arc<Self>,
        work: impl Fn(Member) -> F + Clone + Send + Sync + 'static,
        mut told: impl FnMut(&Arc<Records>, &Silent),
    ) -> Result<()> {
        let (mut records, (silent, mut silences)) = (Arc::new(self.records(0).await?), watch::channel(Silent::new()));
        let (mut tasks, mut attended) = (JoinSet::new(), HashMap::<String, AbortHandle>::new());
        loop {
            let members = self.members_in(&records)?;
            let is_member = |id: &String| members.iter().any(|member| member.node.id == *id);
            attended.extract_if(|id, _| !is_member(id)).for_each(|(_, task)| task.abort());
            silent.send_modify(|silent| silent.retain(|id, _| is_member(id)));
            for member in members {
                let entry = attended.entry(member.node.id.clone());
                entry.or_insert_with(|| tasks.spawn(attend(member, work.clone(), silent.clone())));
            }
            while tasks.try_join_next().is_some() {}
            let mut next = std::pin::pin!(self.next_records(records.index));
            records = loop {
                let silent = silences.borrow_and_update().clone();
                told(&records, &silent);
                tokio::select! {
                    next = &mut next => break next.into(),
                    _ = silences.changed() => {}
                }
            };
        }
    }

    /// While Nomad is away its nodes are too, and they say so.
    async fn next_records(&self, index: u64) -> Records {
        loop {
            sleep(PAUSE).await;
            if let Ok(records) = self.records(index).await {
                return records;
            }
        }
    }
}
