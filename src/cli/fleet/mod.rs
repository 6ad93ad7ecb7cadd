//! What the verbs do differently under `--host nomad://`.

pub mod events;
pub mod run;

use serde::Serialize;

use super::{Context, describe, output};
use crate::api::{Error, Result, Run, RunFilter, StateFilter, Stop};
use crate::fleet::{Absence, Fleet, Place, Unseen};

/// An agent, whether or not a node shows it.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Entry {
    Seen(Box<Run>),
    Unseen(Unseen),
}

impl Entry {
    pub fn summary(&self) -> String {
        match self {
            Self::Seen(run) => describe::summary(run),
            Self::Unseen(unseen) => unseen.error().message,
        }
    }
}

/// Says which nodes are missing from an answer. Under `--json` too, since nothing in the answer may show it.
pub fn warn_of<'a>(silent: impl IntoIterator<Item = &'a Error>) {
    output::warn(silent.into_iter().map(|error| &error.message));
}

/// The runs that pass, and on a fleet the agents that no node shows. One that is `unknown` may be in any state.
pub async fn runs(cx: &Context, filter: &RunFilter, states: &StateFilter) -> Result<(Vec<Run>, Vec<Unseen>)> {
    let Some(fleet) = cx.fleet()? else { return Ok((cx.client()?.runs_in(filter, states).await?, Vec::new())) };
    let mut survey = Box::pin(fleet.survey(filter)).await?;
    warn_of(survey.silent.values());
    survey.runs.retain(|run| states.admits(run));
    survey.unseen.retain(|unseen| unseen.state == Absence::Unknown || *states == StateFilter::default());
    Ok((survey.runs, survey.unseen))
}

/// Both as one list.
pub fn entries(runs: &[Run], unseen: &[Unseen]) -> Vec<Entry> {
    let runs = runs.iter().map(|run| Entry::Seen(run.clone().into()));
    runs.chain(unseen.iter().cloned().map(Entry::Unseen)).collect()
}

/// Succeeds only if the agent's node has confirmed its end, or no node will launch it.
pub async fn stop(fleet: &Fleet, reference: &str, stop: &Stop) -> Result<Entry> {
    let place = match fleet.locate(reference, false).await? {
        Place::Unseen(unseen) if unseen.state == Absence::Pending && !stop.turn => fleet.withdraw(reference).await?,
        place => place,
    };
    match place {
        Place::At(member, _) => member.client.stop(reference, stop).await.map(|run| Entry::Seen(run.into())),
        Place::Unseen(unseen) if unseen.state.may_live() => {
            let error = unseen.error();
            Err(Error { message: format!("the stop is not confirmed; {}", error.message), ..error })
        }
        Place::Unseen(unseen) => Ok(Entry::Unseen(unseen)),
    }
}

impl Context {
    /// The fleet that the command is for, if it is for one.
    pub fn fleet(&self) -> Result<Option<std::sync::Arc<Fleet>>> {
        let is_fleet = self.host().is_some_and(|host| host.fleet().is_some());
        Ok(if is_fleet { self.client()?.fleet().cloned() } else { None })
    }
}
