//! Finding the node that has an agent, a run or an item.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use serde_json::Value;

use super::nomad::encoded;
use super::placement::{self, Absence, Allocation, Job, Progress, Standing, Unseen};
use super::{Fleet, Member, ask_each, job, locked};
use crate::api::{Code, Error, Result, Run};
use crate::lifecycle::check_name;

/// Most jobs are placed within this, so only then is Nomad asked why one is not.
const PLACING: Duration = Duration::from_millis(500);

pub(crate) enum Place {
    At(Member, Box<Run>),
    /// It is not on any node that answers.
    Unseen(Unseen),
}

impl Unseen {
    /// The failure of a request about it.
    pub fn error(&self) -> Error {
        let Self { name, reason, .. } = self;
        match self.state {
            Absence::Pending => Code::NotRunning.error(format!("{name} is pending: {reason}")),
            Absence::Cancelled => Code::NotRunning.error(format!("{name} was stopped before its launch")),
            Absence::Error => Code::LaunchFailed.error(format!("cannot launch {name}: {reason}")),
            Absence::Unknown => Code::DaemonUnreachable.error(format!("the state of {name} is unknown: {reason}")),
        }
    }
}

fn of_job(job: &Job, part: &str) -> String {
    format!("/v1/job/{}/{part}", encoded(&job.id))
}

fn is_from(run: &Run, allocation: &Allocation) -> bool {
    run.labels.get(job::TASK_LABEL).is_some_and(|task| task.starts_with(&allocation.id))
}

/// What a search that found nothing says. A silent node may have it.
fn not_found(what: &str, failure: Option<Error>) -> Error {
    match failure {
        Some(error) => Error { message: format!("no node that answers has {what}; {}", error.message), ..error },
        None => Code::NotFound.error(format!("no node of the fleet has {what}")),
    }
}

impl Fleet {
    /// The node that has the run.
    pub async fn node_of_run(&self, reference: &str) -> Result<Member> {
        if let Some(member) = locked(&self.places).get(reference) {
            return Ok(member.clone());
        }
        let waits = self.waits_for_launch.load(Ordering::Relaxed);
        match self.locate(reference, waits).await? {
            Place::At(member, _) => Ok(member),
            Place::Unseen(unseen) => Err(unseen.error()),
        }
    }

    pub async fn node_of_item(&self, id: &str) -> Result<Member> {
        if let Some(member) = locked(&self.places).get(id) {
            return Ok(member.clone());
        }
        let (mut answers, mut failure) =
            (pin!(ask_each(self.members().await?, |node| async move { node.item(id).await })), None);
        while let Some((member, answer)) = answers.next().await {
            match answer {
                Ok(_) => {
                    self.remember(id, &member);
                    return Ok(member);
                }
                Err(error) => failure = failure.or((error.code != Code::NotFound).then_some(error)),
            }
        }
        Err(not_found(&format!("the item {id:?}"), failure))
    }

    /// An agent that has a job is looked for only where Nomad put it, so no other node can hold it up.
    pub async fn locate(&self, reference: &str, waits: bool) -> Result<Place> {
        let job =
            async { if check_name(reference).is_ok() { self.job(&job::id_of(reference)).await } else { Ok(None) } };
        match tokio::try_join!(job, self.gateways())? {
            (Some(job), _) if waits => self.await_launch(reference, job, |_| true).await,
            (Some(job), gateways) => {
                let allocations = self.nomad.list(&of_job(&job, "allocations"), "the job's allocations").await?;
                self.place_of(reference, &job, &allocations, &gateways).await
            }
            (None, gateways) => self.search(reference, self.members_among(&gateways)?).await,
        }
    }

    /// Asks every node. Several can have had an agent of one name, and then a live one counts, or the latest.
    async fn search(&self, reference: &str, members: Vec<Member>) -> Result<Place> {
        let mut answers = pin!(ask_each(members, |node| async move { node.inspect(reference).await }));
        let (mut latest, mut failure) = (None::<(Member, Run)>, None);
        while let Some((member, answer)) = answers.next().await {
            match answer {
                Ok(run) if run.state.is_live() || run.name != reference => {
                    return Ok(self.found(reference, member, run));
                }
                Ok(run) if latest.as_ref().is_none_or(|(_, other)| other.started_at < run.started_at) => {
                    latest = Some((member, run));
                }
                Err(error) if error.code != Code::NotFound => failure = Some(error),
                _ => {}
            }
        }
        let found = latest.map(|(member, run)| self.found(reference, member, run));
        found.ok_or_else(|| not_found(&format!("an agent or run {reference:?}"), failure))
    }

    fn found(&self, reference: &str, member: Member, run: Run) -> Place {
        self.remember(reference, &member);
        self.remember(&run.id.to_string(), &member);
        Place::At(member, run.into())
    }

    pub(super) async fn why_unplaced(&self, job: &Job) -> Result<String> {
        let evaluations: Vec<Value> = self.nomad.list(&of_job(job, "evaluations"), "the job's evaluations").await?;
        Ok(placement::why_unplaced(&evaluations).unwrap_or_else(|| "Nomad has not placed it yet".to_owned()))
    }

    async fn place_of(&self, name: &str, job: &Job, own: &[Allocation], gateways: &[Allocation]) -> Result<Place> {
        let unseen = |on, state, reason| Ok(Place::Unseen(Unseen::new(name, Some(job), on, state, reason)));
        let candidates = match placement::standing(Some(job), &own.iter().collect::<Vec<_>>()) {
            Standing::Unplaced => return unseen(None, Absence::Pending, self.why_unplaced(job).await?),
            Standing::Withdrawn => return unseen(None, Absence::Cancelled, String::new()),
            Standing::On(candidates) => candidates,
        };
        let members = candidates.iter().map(|allocation| self.member(allocation, gateways)).collect::<Result<_>>()?;
        let (mut answers, mut silent) = (pin!(ask_each(members, |node| async move { node.inspect(name).await })), None);
        while let Some((member, answer)) = answers.next().await {
            let on = candidates.iter().copied().find(|allocation| allocation.node_id == member.node.id);
            match answer {
                // Once the job's own run is over, its name is free on that node too.
                Ok(run) if on.is_some_and(|on| is_from(&run, on) || on.progress() == Progress::Launched) => {
                    return Ok(self.found(name, member, run));
                }
                Err(error) if error.code != Code::NotFound => silent = Some((on, error)),
                _ => {}
            }
        }
        match (silent, candidates[0].absence(Some(job))) {
            (Some((on, error)), _) => unseen(on, Absence::Unknown, error.message),
            (None, Some((state, reason))) => unseen(Some(candidates[0]), state, reason),
            (None, None) => Err(not_found(&format!("an agent {name:?}"), None)),
        }
    }

    /// Waits until a node has launched a job or refused it, or Nomad has lost touch with that node.
    /// `goes_on` hears why the job cannot be placed, and says whether to wait all the same.
    pub(super) async fn await_launch(
        &self,
        name: &str,
        mut job: Job,
        mut goes_on: impl FnMut(&Unseen) -> bool,
    ) -> Result<Place> {
        let (mut own, mut own_index, mut evaluated) = (Vec::<Allocation>::new(), 0, 0);
        loop {
            let is_unplaced = match placement::standing(Some(&job), &own.iter().collect::<Vec<_>>()) {
                _ if own_index == 0 => false,
                Standing::Unplaced => true,
                Standing::On(on)
                    if on.iter().all(|it| it.progress() == Progress::Starting && it.client_status == "pending") =>
                {
                    false
                }
                standing => {
                    let is_taken_back = matches!(standing, Standing::On(on) if on[0].progress() == Progress::Withdrawn);
                    match self.place_of(name, &job, &own, &self.gateways().await?).await? {
                        Place::Unseen(unseen) if is_taken_back && unseen.state == Absence::Pending => true,
                        place => return Ok(place),
                    }
                }
            };
            let (allocations, evaluations) = (of_job(&job, "allocations"), of_job(&job, "evaluations"));
            let evaluation = async {
                tokio::time::sleep(PLACING).await;
                self.nomad.list_after::<Value>(&evaluations, "the job's evaluations", evaluated).await
            };
            let evaluations = tokio::select! {
                listed = self.nomad.list_after(&allocations, "the job's allocations", own_index) => {
                    (own, own_index) = listed?;
                    continue;
                }
                listed = evaluation, if is_unplaced => listed?,
            };
            evaluated = evaluations.1;
            job = self.job(&job.id).await?.unwrap_or(Job { stop: true, ..job });
            // An evaluation can also be one of an earlier launch under this name.
            let is_ours = |evaluation: &&Value| evaluation["CreateIndex"].as_u64() >= Some(job.job_modify_index);
            let ours: Vec<_> = evaluations.0.iter().filter(is_ours).cloned().collect();
            if let Some(reason) = placement::why_unplaced(&ours).filter(|_| job.status == "pending" && !job.stop) {
                let pending = Unseen::new(name, Some(&job), None, Absence::Pending, reason);
                if !goes_on(&pending) {
                    return Ok(Place::Unseen(pending));
                }
            }
        }
    }
}
