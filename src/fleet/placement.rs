//! What Nomad's records say about where agents are. It does no I/O.
//!
//! They only ever say where to ask. Whether an agent lives is for its node to say.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::job;
use crate::api::RunId;

/// Go writes an empty map or list as null.
fn or_empty<'de, T: Default + Deserialize<'de>, D: serde::Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// A job, alone or in a list.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Job {
    /// Its id.
    #[serde(rename = "ID")]
    pub id: String,
    /// `pending`, `running` or `dead`.
    pub status: String,
    /// Whether somebody has stopped it.
    pub stop: bool,
    /// When it was last registered or stopped.
    pub job_modify_index: u64,
    /// Its own tags.
    #[serde(deserialize_with = "or_empty")]
    pub meta: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "JobID")]
    pub job: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub node_name: String,
    pub job_version: u64,
    pub client_status: String,
    pub create_index: u64,
    #[serde(deserialize_with = "or_empty")]
    task_states: BTreeMap<String, TaskState>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct TaskState {
    #[serde(deserialize_with = "or_empty")]
    events: Vec<TaskEvent>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct TaskEvent {
    r#type: String,
    display_message: String,
    fails_task: bool,
    #[serde(deserialize_with = "or_empty")]
    details: BTreeMap<String, String>,
}

/// How far an allocation has come, as far as Nomad has heard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Starting,
    Launched,
    /// Its start failed, for this reason.
    Refused(String),
    /// It was stopped before its start had an answer.
    Withdrawn,
}

impl Allocation {
    fn events(&self) -> impl DoubleEndedIterator<Item = &TaskEvent> {
        self.task_states.values().flat_map(|state| &state.events)
    }

    fn detail(&self, key: &str) -> Option<&String> {
        self.events().rev().find_map(|event| event.details.get(key))
    }

    pub fn run(&self) -> Option<RunId> {
        self.detail(job::RUN)?.parse().ok()
    }

    /// None for the allocation of some other driver.
    pub fn agent(&self) -> Option<String> {
        job::name_in(&self.job).or_else(|| self.detail(job::AGENT).cloned())
    }

    pub fn progress(&self) -> Progress {
        let is_failure = |event: &&TaskEvent| event.r#type == "Driver Failure" || event.fails_task;
        if self.events().any(|event| event.r#type == "Started" || event.r#type == "Terminated") {
            Progress::Launched
        } else if let Some(failure) = self.events().find(is_failure) {
            let message = &failure.display_message;
            Progress::Refused(message.split_once("desc = ").map_or(message.as_str(), |(_, own)| own).to_owned())
        } else if self.client_status == "complete" {
            Progress::Withdrawn
        } else {
            Progress::Starting
        }
    }

    /// Its agent's state and the reason, once its node has answered that it has no such run. None if it had one.
    pub fn absence(&self, job: Option<&Job>) -> Option<(Absence, String)> {
        match self.progress() {
            Progress::Starting => Some((Absence::Pending, format!("{} is starting it", self.node_name))),
            Progress::Launched => None,
            Progress::Refused(why) => Some((Absence::Error, why)),
            // After a drain, Nomad looks for another place for a task that had not begun.
            Progress::Withdrawn if job.is_some_and(|job| !job.stop && job.status != "dead") => {
                Some((Absence::Pending, format!("Nomad took it back from {} before its launch", self.node_name)))
            }
            Progress::Withdrawn => Some((Absence::Cancelled, "Nomad stopped it before its launch".to_owned())),
        }
    }
}

/// The allocations of a job's latest launch. There are several only where Nomad has tried to run it again.
pub(crate) fn current<'a>(job: Option<&Job>, own: &[&'a Allocation]) -> Vec<&'a Allocation> {
    let newest = own.iter().map(|allocation| allocation.job_version).max();
    let is_current = |allocation: &&Allocation| match job {
        Some(job) if !job.stop => allocation.create_index > job.job_modify_index,
        _ => Some(allocation.job_version) == newest,
    };
    let mut current: Vec<_> = own.iter().copied().filter(is_current).collect();
    current.sort_by_key(|allocation| allocation.create_index);
    current
}

/// Where one launch stands.
#[derive(Clone, Debug)]
pub(crate) enum Standing<'a> {
    Unplaced,
    /// It is, or may be, on these nodes. The claim lets only one of them have it.
    ///
    /// A start that failed or was stopped counts too. If Nomad's client or the driver dies inside a start, Nomad does
    /// not hear of the launch.
    On(Vec<&'a Allocation>),
    /// It was stopped before it had a node.
    Withdrawn,
}

pub(crate) fn standing<'a>(job: Option<&Job>, own: &[&'a Allocation]) -> Standing<'a> {
    let mut current = current(job, own);
    // A refusal says more than a stop.
    current.sort_by_key(|allocation| allocation.progress() == Progress::Withdrawn);
    let with =
        |progress: Progress| -> Vec<_> { current.iter().copied().filter(|it| it.progress() == progress).collect() };
    match [with(Progress::Launched), with(Progress::Starting), current].into_iter().find(|found| !found.is_empty()) {
        Some(found) => Standing::On(found),
        None if job.is_some_and(|job| !job.stop) => Standing::Unplaced,
        None => Standing::Withdrawn,
    }
}

/// The states that only a fleet has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Absence {
    /// No node has launched it yet.
    Pending,
    /// Its node does not answer.
    Unknown,
    /// Its node refused to launch it.
    Error,
    /// It was stopped before it was launched.
    Cancelled,
}

impl Absence {
    pub fn may_live(self) -> bool {
        matches!(self, Self::Pending | Self::Unknown)
    }
}

/// An agent for which no node has shown a run.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Unseen {
    pub id: Option<RunId>,
    pub name: String,
    pub state: Absence,
    pub node: Option<String>,
    pub reason: String,
    pub labels: BTreeMap<String, String>,
}

impl Unseen {
    pub fn new(name: &str, job: Option<&Job>, on: Option<&Allocation>, state: Absence, reason: String) -> Self {
        let labels = job.and_then(|job| serde_json::from_str(job.meta.get(job::LABELS)?).ok()).unwrap_or_default();
        let (id, node) = (on.and_then(Allocation::run), on.map(|allocation| allocation.node_name.clone()));
        Self { id, name: name.to_owned(), state, node, reason, labels }
    }
}

/// Why no node took a job, from its evaluations.
pub(crate) fn why_unplaced(evaluations: &[Value]) -> Option<String> {
    let failed = evaluations.iter().filter(|evaluation| evaluation["FailedTGAllocs"].is_object());
    let newest = failed.max_by_key(|evaluation| evaluation["ModifyIndex"].as_u64())?;
    let metrics = newest["FailedTGAllocs"].as_object()?.values().next()?;
    let counted = |field: &'static str| metrics[field].as_object().into_iter().flatten();
    let nodes = |count: &Value| if *count == 1 { "1 node".to_owned() } else { format!("{count} nodes") };
    let short = counted("DimensionExhausted").map(|(what, count)| format!("not enough {what} on {}", nodes(count)));
    let unfit = counted("ConstraintFiltered").map(|(rule, count)| match rule.as_str() {
        "missing drivers" => format!("no healthy vigil driver on {}", nodes(count)),
        rule if rule.starts_with("${node.unique.id}") => format!("--node rules out {}", nodes(count)),
        rule => match rule.strip_prefix("${attr.driver.vigil.").and_then(|rest| rest.split_once('}')) {
            Some((limit, _)) => format!("{} cannot enforce a {limit} limit", nodes(count)),
            None => format!("{rule} rules out {}", nodes(count)),
        },
    });
    let reasons: Vec<_> = short.chain(unfit).collect();
    Some(if reasons.is_empty() { "no node is ready for work".to_owned() } else { reasons.join("; ") })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn allocation(node: &str, version: u64, index: u64, events: &[&str]) -> Allocation {
        let event = |kind| json!({ "Type": kind, "DisplayMessage": "rpc error: code = Unknown desc = claimed" });
        let states = json!({ "agent": { "Events": events.iter().map(event).collect::<Vec<_>>() } });
        let json = json!({ "NodeName": node, "JobVersion": version, "CreateIndex": index, "TaskStates": states });
        serde_json::from_value(json).unwrap()
    }

    fn told(stop: bool, own: &[Allocation]) -> String {
        let job = Job { stop, job_modify_index: 10, ..Job::default() };
        match standing(Some(&job), &own.iter().collect::<Vec<_>>()) {
            Standing::On(found) => found.iter().map(|allocation| allocation.node_name.as_str()).collect(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_second_allocation_never_hides_the_one_that_may_have_launched() {
        let (silent, refused) = (allocation("a", 0, 11, &[]), allocation("b", 0, 12, &["Driver Failure"]));
        assert_eq!(told(false, &[silent.clone(), refused]), "a");
        assert_eq!(told(false, &[silent.clone(), allocation("b", 0, 12, &[])]), "ab");
        assert_eq!(told(false, &[silent, allocation("b", 0, 12, &["Started"])]), "b");
    }

    #[test]
    fn the_node_is_asked_about_a_start_that_failed_or_was_stopped() {
        let refused = allocation("b", 0, 12, &["Driver Failure"]);
        let stopped = Allocation { client_status: "complete".into(), ..allocation("a", 0, 11, &["Task Setup"]) };
        assert_eq!(refused.absence(None), Some((Absence::Error, "claimed".into())));
        for (stop, status, state) in [
            (false, "pending", Absence::Pending),
            (false, "dead", Absence::Cancelled),
            (true, "pending", Absence::Cancelled),
        ] {
            let job = Job { stop, status: status.into(), ..Job::default() };
            assert_eq!(stopped.absence(Some(&job)).unwrap().0, state);
        }
        assert_eq!(told(false, &[stopped.clone(), refused]), "ba");
        assert_eq!(told(true, &[stopped]), "a");
    }

    #[test]
    fn the_allocation_of_an_earlier_launch_does_not_count() {
        assert_eq!(told(false, &[allocation("a", 0, 5, &["Started"])]), "Unplaced");
        assert_eq!(told(true, &[allocation("a", 0, 5, &["Started"]), allocation("b", 1, 8, &["Started"])]), "b");
        assert_eq!(told(true, &[]), "Withdrawn");
    }

    #[test]
    fn the_newest_failed_evaluation_says_why_a_job_waits() {
        let failed = |index, metrics| json!({ "ModifyIndex": index, "FailedTGAllocs": { "agent": metrics } });
        let unfit = json!({ "${attr.driver.vigil.memory} = true": 1 });
        let newer = failed(2, json!({ "DimensionExhausted": { "memory": 2 }, "ConstraintFiltered": unfit }));
        let evaluations = [failed(1, json!({})), newer, json!({ "ModifyIndex": 3, "FailedTGAllocs": null })];
        let reason = "not enough memory on 2 nodes; 1 node cannot enforce a memory limit";
        assert_eq!(why_unplaced(&evaluations).as_deref(), Some(reason));
        assert_eq!(why_unplaced(&evaluations[2..]), None);
    }
}
