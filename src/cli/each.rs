//! Verbs that take several agents or runs.

use std::collections::{BTreeMap, HashSet};

use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::{Context, Outcome, fleet, output, queue, status};
use crate::api::{Result, Run, RunFilter, StateFilter};

/// The most requests at one time: half of the usual limit on descriptors.
const TOGETHER: usize = 512;
/// By default sshd begins to refuse at ten logins in progress.
const TOGETHER_OVER_SSH: usize = 8;
/// A wait holds its connection for long, and loses nothing by beginning late.
const WAITS: usize = 64;

#[derive(Debug, clap::Args)]
pub struct Targets {
    /// An agent's name, which means its latest run, or a run's id
    #[arg(value_name = "REF", required = true, value_parser = reference)]
    references: Vec<String>,
    /// They were chosen by label, so their number says nothing about the form of the answer.
    #[arg(skip)]
    by_label: bool,
}

// Agents by name, or by label.
#[derive(Debug, clap::Args)]
pub struct Selection {
    /// An agent's name, which means its latest run, or a run's id
    #[arg(value_name = "REF", required_unless_present = "label", value_parser = reference)]
    references: Vec<String>,
    /// In place of REF: the agents with this label; may be repeated, and all must match
    #[arg(short, long, value_name = "KEY[=VALUE]", conflicts_with = "references", value_parser = reference)]
    label: Vec<String>,
}

impl Selection {
    /// `choose` narrows the runs that `vigil ps` lists for the labels. Tasks that have no run may follow them.
    pub async fn targets(&self, cx: &Context, with_tasks: bool, choose: impl FnOnce(&mut Vec<Run>)) -> Result<Targets> {
        if self.label.is_empty() {
            return Ok(Targets { references: self.references.clone(), by_label: false });
        }
        // Tasks first, so that one which starts meanwhile is among the runs.
        let tasks = if with_tasks { queue::without_run(&cx.client()?, &self.label).await? } else { Vec::new() };
        let filter = RunFilter { label: self.label.clone(), ..RunFilter::default() };
        let (mut runs, unseen) = fleet::runs(cx, &filter, &StateFilter::default()).await?;
        if runs.is_empty() && tasks.is_empty() && unseen.is_empty() && !cx.json {
            output::warn([&format!("no agent is labelled {}", self.label.join(" and "))]);
        }
        choose(&mut runs);
        // By name, so that an agent which is restarted meanwhile is still meant.
        let (names, mut seen) =
            (runs.into_iter().map(|run| run.name).chain(unseen.into_iter().map(|it| it.name)), HashSet::new());
        let names = names.chain(tasks.into_iter().map(|task| task.name)).filter(|name| seen.insert(name.clone()));
        Ok(Targets { references: names.collect(), by_label: true })
    }
}

#[derive(Debug, clap::Args)]
pub struct Target {
    /// An agent's name, which means its latest run, or a run's id
    #[arg(value_name = "REF", value_parser = reference)]
    pub reference: String,
}

/// An empty one, as an unset shell variable gives, would change the route that it is put into.
pub fn reference(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("it is empty") } else { Ok(text.to_owned()) }
}

impl Targets {
    pub fn of(references: Vec<String>) -> Self {
        Self { references, by_label: false }
    }

    pub fn references(&self) -> &[String] {
        &self.references
    }

    pub fn is_empty(&self) -> bool {
        self.references.is_empty()
    }

    /// Acts on each in turn. One that fails does not hold back the others.
    pub async fn in_turn<T: Serialize>(
        &self,
        cx: &Context,
        act: impl AsyncFn(&str) -> Result<T>,
        line: impl Fn(&T) -> String,
    ) -> Outcome {
        self.print(cx, self.gather(1, act).await, line)
    }

    /// Acts on all at once, so that their graces run together.
    pub async fn together<T: Serialize>(
        &self,
        cx: &Context,
        act: impl AsyncFn(&str) -> Result<T>,
        line: impl Fn(&T) -> String,
    ) -> Outcome {
        let width = if cx.host().is_some() { TOGETHER_OVER_SSH } else { TOGETHER };
        self.print(cx, self.gather(width, act).await, line)
    }

    /// Waits for all, and tells of each as it comes. The exit status is the first, in their order, that is not 0.
    pub async fn wait<T: Serialize>(
        &self,
        cx: &Context,
        wait: impl AsyncFn(&str) -> Result<T>,
        line: impl Fn(&T) -> String,
        status_of: impl Fn(&T) -> u8,
    ) -> Outcome {
        let (wait, width) = (&wait, if cx.host().is_some() { TOGETHER_OVER_SSH } else { WAITS });
        let numbered = stream::iter(self.references.iter().enumerate());
        let mut waits =
            numbered.map(|(index, reference)| async move { (index, wait(reference).await) }).buffer_unordered(width);
        let mut answers = BTreeMap::new();
        while let Some((index, answer)) = waits.next().await {
            match &answer {
                Ok(_) if cx.json => {}
                Ok(answer) => output::print(line(answer) + "\n")?,
                Err(error) => cx.report(error),
            }
            answers.insert(index, answer.ok());
        }
        let mut statuses = answers.values().map(|answer| answer.as_ref().map_or(status::VIGIL_FAILED, &status_of));
        let status = statuses.find(|status| *status != status::SUCCESS).unwrap_or(status::SUCCESS);
        self.answer(cx, &answers.into_values().flatten().collect::<Vec<_>>(), String::new).map(|()| status)
    }

    async fn gather<T>(&self, width: usize, act: impl AsyncFn(&str) -> Result<T>) -> Vec<Result<T>> {
        stream::iter(&self.references).map(|reference| act(reference)).buffered(width).collect().await
    }

    fn print<T: Serialize>(&self, cx: &Context, results: Vec<Result<T>>, line: impl Fn(&T) -> String) -> Outcome {
        let done: Vec<T> = results.into_iter().filter_map(|result| result.map_err(|e| cx.report(&e)).ok()).collect();
        self.answer(cx, &done, || done.iter().map(&line).collect::<Vec<_>>().join("\n"))?;
        Ok(if done.len() == self.references.len() { status::SUCCESS } else { status::FAILURE })
    }

    /// As JSON, one reference gives its answer and several give an array of those that succeeded.
    fn answer<T: Serialize>(&self, cx: &Context, done: &[T], lines: impl FnOnce() -> String) -> Result<()> {
        match done.first() {
            _ if self.by_label || self.references.len() > 1 => cx.print(&done, lines).map(drop),
            Some(only) => cx.print(only, lines).map(drop),
            None => Ok(()),
        }
    }
}
