//! What every verb is given: the options that all of them have, and the ways to answer.

use std::cell::OnceCell;
use std::fmt::Display;

use serde::Serialize;

use super::{Outcome, output, status, text};
use crate::api::{Code, Error, ErrorBody, Result};
use crate::client::{Client, Host, Starter};

#[derive(Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Context {
    /// Print JSON, and report a failure as JSON
    #[arg(long, global = true, display_order = 900)]
    pub json: bool,
    #[arg(long, global = true, env = "VIGIL_HOST", hide_env_values = true, value_name = "URL", value_parser = machine)]
    #[arg(display_order = 901, help = "Act elsewhere: ssh://[user@]host[:port], nomad://ADDR or cmd:COMMAND")]
    host: Option<Machine>,
    #[arg(skip)]
    client: OnceCell<Client>,
}

/// None is this machine, which an empty value names so that `--host=` can override `VIGIL_HOST`.
#[derive(Clone, Debug)]
struct Machine(Option<Host>);

fn machine(text: &str) -> Result<Machine, String> {
    (!text.is_empty()).then(|| text.parse()).transpose().map(Machine)
}

impl Context {
    /// The other machine that the command is for.
    pub fn host(&self) -> Option<&Host> {
        self.host.as_ref()?.0.as_ref()
    }

    /// Makes the command act on this machine.
    pub(super) fn stay_local(&mut self) {
        self.host = None;
    }

    /// The way to the daemon. Nothing is connected or started before its first request.
    pub fn client(&self) -> Result<Client> {
        if let Some(client) = self.client.get() {
            return Ok(client.clone());
        }
        let client = match self.host() {
            Some(host) => Client::on_host(host.clone()),
            None => Client::on_this_machine(Starter::Itself)?,
        };
        Ok(self.client.get_or_init(|| client).clone())
    }

    /// Prints the command's answer and succeeds: `value` under `--json`, and otherwise the lines of `human`, if any.
    pub fn print<H: Display>(&self, value: &impl Serialize, human: impl FnOnce() -> H) -> Outcome {
        let answer = if self.json { to_json(value)? } else { human().to_string() };
        if !answer.is_empty() {
            output::print(format!("{}\n", answer.trim_end_matches('\n')))?;
        }
        Ok(status::SUCCESS)
    }

    /// Reports a failure on standard error.
    pub fn report(&self, error: &Error) {
        let line = match to_json(&ErrorBody { error: error.clone() }) {
            Ok(json) if self.json => json,
            _ => format!("vigil: {}", text::escape_lines(&error.message)),
        };
        output::complain(line + "\n");
    }

    /// Passes on a launch's warnings, on standard error. Under `--json` they are part of the answer.
    pub fn warn<'a>(&self, warnings: impl IntoIterator<Item = &'a String>) {
        if !self.json {
            output::warn(warnings);
        }
    }

    /// For a verb whose exit status is a run's own: reports vigil's own failure, and makes its status 125.
    pub fn or_125(&self, outcome: Outcome) -> Outcome {
        outcome.or_else(|error| {
            self.report(&error);
            Ok(status::VIGIL_FAILED)
        })
    }
}

/// `value` on one line.
pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Code::Internal.error(format!("cannot write JSON: {error}")))
}
