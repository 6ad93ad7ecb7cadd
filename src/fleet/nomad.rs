//! Nomad's HTTP API, through the system's `nomad`, which knows the cluster's tokens and certificates.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::api::{Code, Error, Result};
use crate::linux::child;

/// How long Nomad may take to answer, on top of any time that it was asked to wait.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long Nomad holds a request for a change.
const HOLD: Duration = Duration::from_secs(60);
const PLAIN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');

/// `text` as a segment of a path, or as a value in a query.
pub fn encoded(text: &str) -> String {
    utf8_percent_encode(text, PLAIN).to_string()
}

/// A way to one cluster.
#[derive(Clone, Debug)]
pub struct Nomad {
    /// The `nomad` command.
    pub program: OsString,
    /// Laid over this process's own `NOMAD_*` variables.
    pub variables: Vec<(&'static str, OsString)>,
}

/// What Nomad answered.
#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    /// The HTTP status.
    pub status: u16,
    /// Where a request for the next change begins.
    pub index: u64,
    /// The body.
    pub body: Vec<u8>,
}

fn unreachable(why: impl std::fmt::Display) -> Error {
    Code::DaemonUnreachable.error(format!("cannot reach Nomad: {why}"))
}

impl Answer {
    /// `trace` is what `-verbose` wrote. The request's lines in it hold the token, and never go into a message.
    fn read(trace: &str, body: Vec<u8>) -> Result<Self> {
        let mut head = trace.lines().filter_map(|line| line.split_once("< ")?.1.split_once(' '));
        let status = head.find(|(word, _)| word.starts_with("HTTP/")).and_then(|(_, rest)| rest.get(..3)?.parse().ok());
        let index = head.find(|(name, _)| *name == "X-Nomad-Index:").and_then(|(_, index)| index.parse().ok());
        match (status, trace.lines().find(|line| line.starts_with("Error"))) {
            (Some(status), None) => Ok(Self { status, index: index.unwrap_or(0), body }),
            (_, why) => Err(unreachable(why.unwrap_or("`nomad operator api` gave no answer"))),
        }
    }

    /// The body as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).trim().to_owned()
    }

    /// Fails unless the request succeeded. `what` says what it was meant to do.
    pub fn check(self, what: &str) -> Result<Self> {
        let (code, advice) = match self.status {
            200..300 => return Ok(self),
            401 | 403 => (Code::Forbidden, "; check the token and its policy"),
            400..500 => (Code::Invalid, ""),
            _ => (Code::DaemonUnreachable, ""),
        };
        Err(code.error(format!("Nomad would not {what}: {}{advice}", self.text())))
    }

    /// The body as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body)
            .map_err(|error| Code::Unsupported.error(format!("cannot read Nomad's answer: {error}")))
    }
}

impl Nomad {
    /// The command, with no arguments yet.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.envs(self.variables.iter().cloned()).env("NOMAD_CLI_NO_COLOR", "1").env_remove("NOMAD_CLI_FORCE_COLOR");
        child::end_with_parent(command.as_std_mut());
        command.kill_on_drop(true);
        command
    }

    /// Makes one request. Any status is an answer.
    pub async fn call(&self, method: &str, target: &str, body: Option<&Value>) -> Result<Answer> {
        self.call_within(PATIENCE, method, target, body).await
    }

    async fn call_within(&self, time: Duration, method: &str, target: &str, body: Option<&Value>) -> Result<Answer> {
        let mut command = self.command();
        command.args(["operator", "api", "-verbose", "-X", method, target]);
        command.stdin(if body.is_some() { Stdio::piped() } else { Stdio::null() });
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|error| {
            unreachable(format_args!("cannot run {}: {error}; install Nomad's command", self.program.display()))
        })?;
        let exchange = async {
            if let Some((mut input, body)) = child.stdin.take().zip(body) {
                // A command that has failed early says why.
                input.write_all(body.to_string().as_bytes()).await.ok();
            }
            child.wait_with_output().await.map_err(unreachable)
        };
        let late = |_| unreachable(format_args!("it gave no answer in {} seconds", time.as_secs()));
        let ended = tokio::time::timeout(time, exchange).await.map_err(late)??;
        Answer::read(&String::from_utf8_lossy(&ended.stderr), ended.stdout)
    }

    /// Reads one thing, or None if there is no such thing.
    pub async fn get<T: DeserializeOwned>(&self, target: &str, what: &str) -> Result<Option<T>> {
        let answer = self.call("GET", target, None).await?;
        (answer.status != 404).then(|| answer.check(&format!("show {what}"))?.json()).transpose()
    }

    /// Reads a list once it has changed since `index`, or after a while, and gives the next index. 0 reads it at once.
    pub async fn list_after<T: DeserializeOwned>(&self, target: &str, what: &str, index: u64) -> Result<(Vec<T>, u64)> {
        let joint = if target.contains('?') { '&' } else { '?' };
        let target = format!("{target}{joint}index={index}&wait={}s", HOLD.as_secs());
        let time = if index == 0 { PATIENCE } else { PATIENCE + HOLD };
        let answer = self.call_within(time, "GET", &target, None).await?.check(&format!("list {what}"))?;
        Ok((answer.json::<Option<_>>()?.unwrap_or_default(), answer.index.max(1)))
    }

    /// Reads a list.
    pub async fn list<T: DeserializeOwned>(&self, target: &str, what: &str) -> Result<Vec<T>> {
        Ok(self.list_after(target, what, 0).await?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: &str = "> GET /v1/jobs HTTP/1.1\n> X-Nomad-Token: secret\n>\n* Sending request\n";

    #[test]
    fn the_status_and_the_index_are_read_from_the_trace() {
        let trace = format!("{REQUEST}< HTTP/1.1 409 Conflict\n< Vary: Origin\n< X-Nomad-Index: 17\n");
        assert_eq!(Answer::read(&trace, b"{}".into()), Ok(Answer { status: 409, index: 17, body: b"{}".into() }));
    }

    #[test]
    fn a_failure_never_shows_the_token() {
        let cut = "< HTTP/1.1 200 OK\nError reading response after 3 bytes: EOF\n";
        for ending in ["", "Error performing request: refused\n", cut] {
            let error = Answer::read(&format!("{REQUEST}{ending}"), Vec::new()).unwrap_err();
            assert!(error.code == Code::DaemonUnreachable && !error.message.contains("secret"), "{error}");
        }
    }
}
