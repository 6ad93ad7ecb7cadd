//! Verbs that take several agents or runs.

use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::{Context, Outcome, status};
use crate::api::Result;

/// The most requests at one time: half of the usual limit on descriptors.
const TOGETHER: usize = 512;
/// By default sshd begins to refuse at ten logins in progress.
const TOGETHER_OVER_SSH: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Targets {
    /// An agent's name, which means its latest run, or a run's id
    #[arg(value_name = "REF", required = true, value_parser = reference)]
    references: Vec<String>,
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

    async fn gather<T>(&self, width: usize, act: impl AsyncFn(&str) -> Result<T>) -> Vec<Result<T>> {
        stream::iter(&self.references).map(|reference| act(reference)).buffered(width).collect().await
    }

    /// As JSON, one reference gives its answer and several give an array of those that succeeded.
    fn print<T: Serialize>(&self, cx: &Context, results: Vec<Result<T>>, line: impl Fn(&T) -> String) -> Outcome {
        let done: Vec<T> = results.into_iter().filter_map(|result| result.map_err(|e| cx.report(&e)).ok()).collect();
        let lines = || done.iter().map(&line).collect::<Vec<_>>().join("\n");
        if self.references.len() > 1 {
            cx.print(&done, lines)?;
        } else if let Some(only) = done.first() {
            cx.print(only, lines)?;
        }
        Ok(if done.len() == self.references.len() { status::SUCCESS } else { status::FAILURE })
    }
}
