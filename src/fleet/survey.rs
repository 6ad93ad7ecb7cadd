//! Every node's runs in one list, with the agents that no node shows.

use std::collections::{BTreeMap, HashMap};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::placement::{self, Absence, Allocation, Job, Standing, Unseen};
use super::{Fleet, Member, TOGETHER, ask_each, job};
use crate::api::{Error, Item, ItemFilter, Result, Run, RunFilter, labels};
use crate::client::Client;

/// Nomad's side of a survey.
#[derive(Debug)]
pub(crate) struct Records {
    jobs: Vec<Job>,
    allocations: Vec<Allocation>,
    /// Why each job that has no place has none.
    reasons: HashMap<String, String>,
    /// From where the next change of an allocation can be waited for.
    pub(super) index: u64,
}

#[derive(Default)]
pub(crate) struct Survey {
    pub runs: Vec<Run>,
    pub unseen: Vec<Unseen>,
    /// Why each node that did not answer did not, by its id.
    pub silent: BTreeMap<String, Error>,
}

impl Records {
    /// Whether the node of this name has a gateway or an agent, and is not in `silent`.
    pub fn vouches_for(&self, node: &str, silent: &BTreeMap<String, Error>) -> bool {
        let is_ours = |allocation: &&Allocation| allocation.job == job::GATEWAY || allocation.agent().is_some();
        let mut there =
            self.allocations.iter().filter(|allocation| allocation.node_name == node).filter(is_ours).peekable();
        there.peek().is_some() && there.all(|allocation| !silent.contains_key(&allocation.node_id))
    }

    /// Each agent's job, if vigil made it, and its allocations.
    fn agents(&self) -> BTreeMap<String, (Option<&Job>, Vec<&Allocation>)> {
        let named = self.jobs.iter().filter_map(|job| Some((job::name_in(&job.id)?, (Some(job), Vec::new()))));
        let mut agents: BTreeMap<_, _> = named.collect();
        for allocation in &self.allocations {
            allocation.agent().into_iter().for_each(|name| agents.entry(name).or_default().1.push(allocation));
        }
        agents
    }

    /// The agents that are not launched, or are on a node in `silent`. `shown` says whether a node shows a task's run.
    pub fn unseen(&self, silent: &BTreeMap<String, Error>, shown: impl Fn(&str) -> bool) -> Vec<Unseen> {
        let unseen = |(name, (job, own)): (String, (Option<&Job>, Vec<&Allocation>))| {
            let (on, (state, reason)) = match placement::standing(job, &own) {
                Standing::Unplaced => (None, (Absence::Pending, self.reasons.get(&job?.id)?.clone())),
                Standing::Withdrawn => return None,
                Standing::On(on) if on.iter().any(|on| shown(&on.id)) => return None,
                Standing::On(on) => match on.iter().find_map(|on| Some((*on, silent.get(&on.node_id)?))) {
                    Some((on, error)) => (Some(on), (Absence::Unknown, error.message.clone())),
                    None => (Some(on[0]), on[0].absence(job)?),
                },
            };
            // Whoever stops a job knows that it is cancelled.
            let is_news = state != Absence::Cancelled || job.is_some_and(|job| !job.stop);
            is_news.then(|| Unseen::new(&name, job, on, state, reason))
        };
        self.agents().into_iter().filter_map(unseen).collect()
    }
}

impl Run {
    /// The Nomad allocation that it was launched for.
    pub(crate) fn allocation(&self) -> Option<&str> {
        self.labels.get(job::TASK_LABEL)?.split('/').next()
    }
}

impl Fleet {
    /// Reads Nomad's records once an allocation has changed since `index`, or at once for 0.
    pub(super) async fn records(&self, index: u64) -> Result<Records> {
        let (mut allocations, index) =
            self.nomad.list_after::<Allocation>("/v1/allocations", "allocations", index).await?;
        if !allocations.iter().any(|allocation| allocation.job == job::GATEWAY) {
            allocations.extend(self.gateways().await?);
        }
        let jobs = self.nomad.list(&format!("/v1/jobs?meta=true&prefix={}", job::PREFIX), "jobs").await?;
        let records = Records { jobs, allocations, reasons: HashMap::new(), index };
        let is_unplaced =
            |(job, own): &(Option<&Job>, Vec<_>)| matches!(placement::standing(*job, own), Standing::Unplaced);
        let unplaced: Vec<_> =
            records.agents().into_values().filter(is_unplaced).filter_map(|(job, _)| job.cloned()).collect();
        let reason = |job: Job| async move { self.why_unplaced(&job).await.map(|reason| (job.id, reason)) };
        let reasons = stream::iter(unplaced).map(reason).buffer_unordered(TOGETHER / 4).try_collect().await?;
        Ok(Records { reasons, ..records })
    }

    /// The nodes with a gateway, and those with an agent.
    pub(super) fn members_in(&self, records: &Records) -> Result<Vec<Member>> {
        let mut members = self.members_among(&records.allocations)?;
        for allocation in records.allocations.iter().filter(|allocation| allocation.agent().is_some()) {
            if !members.iter().any(|member| member.node.id == allocation.node_id) {
                members.push(self.member(allocation, &records.allocations)?);
            }
        }
        Ok(members)
    }

    pub async fn survey(&self, filter: &RunFilter) -> Result<Survey> {
        let (records, mut survey) = (self.records(0).await?, Survey::default());
        let answers = ask_each(self.members_in(&records)?, |node| async move { node.runs(filter).await });
        for (member, answer) in answers.collect::<Vec<_>>().await {
            match answer {
                Ok(runs) => {
                    runs.iter().for_each(|run| self.remember(&run.id.to_string(), &member));
                    survey.runs.extend(runs);
                }
                Err(error) => drop(survey.silent.insert(member.node.id.clone(), error)),
            }
        }
        survey.runs.sort_by_key(|run| run.started_at);
        let shown: std::collections::HashSet<_> = survey.runs.iter().filter_map(Run::allocation).collect();
        survey.unseen = records.unseen(&survey.silent, |allocation| shown.contains(allocation));
        survey.unseen.retain(|it| labels::include(&it.labels, &filter.label) && (!filter.live || it.state.may_live()));
        if !filter.all {
            hide_replaced(&mut survey);
        }
        Ok(survey)
    }

    /// The items of every node that answers, those nodes' runs, and why the others did not answer.
    pub async fn items(&self, filter: &ItemFilter) -> Result<(Vec<Item>, Vec<Run>, Vec<Error>)> {
        let all = &RunFilter { all: true, ..RunFilter::default() };
        let ask = |node: Client| async move { Ok((node.items(filter).await?, node.runs(all).await?)) };
        let (mut items, mut runs, mut silent) = (Vec::new(), Vec::new(), Vec::new());
        for (_, answer) in ask_each(self.members().await?, ask).collect::<Vec<_>>().await {
            let (its_items, its_runs) = answer.map_err(|error| silent.push(error)).unwrap_or_default();
            items.extend(its_items);
            runs.extend(its_runs);
        }
        items.sort_by_key(|item| item.started_at);
        Ok((items, runs, silent))
    }
}

/// Leaves out the ended run of an agent that has been launched again, on another node or on none yet.
fn hide_replaced(Survey { runs, unseen, .. }: &mut Survey) {
    let of_jobs = runs.iter().filter(|run| run.allocation().is_some());
    let mut latest: HashMap<_, _> = of_jobs.map(|run| (run.name.clone(), Some(run.id))).collect();
    latest.extend(unseen.iter().map(|unseen| (unseen.name.clone(), None)));
    runs.retain(|run| run.state.is_live() || run.allocation().is_none() || latest[&run.name] == Some(run.id));
}
