//! `vigil wrap --keep`: standing in for an agent that outlives this process and its host.
//!
//! The run is a detached, lossless one, so the keeper holds its streams. This process carries them to and from the
//! host through an [`Exchange`], of which it keeps [`notes`] for its successor.

mod notes;
mod relay;
mod streams;

use std::path::Path;

use super::host::{self, Host};
use super::job::CommandExit;
use super::run::{queue_signals, setup_failed};
use super::signals::Signals;
use crate::adapters::takeover::{Event, Exchange, Protocol};
use crate::api::{Code, Error, Exit, Launch, Result, Run, Signal, Span, State, Stop, WrapReport};
use crate::client::Client;
use crate::home::Home;
use crate::linux::{caller, clock, outlet};

/// How often to look again, when other processes keep taking and ending runs of the same name.
const TRIES: u32 = 8;

/// Takes back the agent that `launch` names, or else launches it. `found` is told which, before any output.
pub async fn run(
    client: &Client,
    mut launch: Launch,
    protocol: Option<Protocol>,
    found: impl FnOnce(&Run, bool),
) -> Result<CommandExit> {
    let home = client.home().ok_or_else(|| {
        Code::Unsupported.error("--keep stores a conversation in vigil's home, so it needs --home and not VIGIL_SOCKET")
    })?;
    let (signals, host) = (Signals::catch().map_err(setup_failed)?, Host::find().map_err(setup_failed)?);
    // The host may have died before it could be found. Its closed pipes must not then be taken for its wish.
    if caller::streams()[1].is_some_and(outlet::has_no_reader) {
        return Ok(CommandExit::of(Exit::Signal(Signal(libc::SIGPIPE))));
    }
    (launch.interactive, launch.lossless) = (true, true);
    launch.no_parent = launch.parent.is_none();

    let mut early = Vec::new();
    let (run, earlier) = tokio::select! {
        taken = take_or_launch(client, home, &launch, protocol) => taken?,
        caught = queue_signals(&signals, &mut early) => return Ok(CommandExit::of(Exit::Signal(caught.signal))),
    };
    let client = &client.waiting_for_room(true);
    let (is_taken_over, mut exchange) = (earlier.is_some(), earlier.unwrap_or_else(|| Exchange::new(protocol)));
    let claim = client.claim(&run.id.to_string()).await?;
    exchange.apply(&Event::InputIsAt(claim.input_bytes));
    if is_taken_over {
        exchange.apply(&Event::NewHost);
    }
    let dir = home.logs(run.id);
    let notes = notes::Notes::begin(&dir, &exchange).map_err(unusable(&dir))?;
    found(&run, is_taken_over);
    relay::Relay::new(client, &run, &host, claim.writer, exchange, notes)?.run(&signals, early).await
}

fn unusable(dir: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Code::Internal.error(format!("cannot use the conversation in {}: {error}", dir.display()))
}

/// The run, and its conversation so far if it had another host.
async fn take_or_launch(
    client: &Client,
    home: &Home,
    launch: &Launch,
    protocol: Option<Protocol>,
) -> Result<(Run, Option<Exchange>)> {
    let mut tries = 1;
    loop {
        match client.inspect(launch.name.as_deref().unwrap_or_default()).await {
            Ok(last) => {
                if let Some(exchange) = take_back(client, &home.logs(last.id), &last, launch.keep, protocol).await? {
                    return Ok((last, Some(exchange)));
                }
            }
            Err(error) if error.code == Code::NotFound => {}
            Err(error) => return Err(error),
        }
        match client.launch(launch).await {
            Err(error) if error.code == Code::AgentBusy && tries < TRIES => tries += 1,
            launched => return Ok((launched?, None)),
        }
    }
}

/// None if `last` is over, so that a new run is due.
async fn take_back(
    client: &Client,
    dir: &Path,
    last: &Run,
    keep: Option<Span>,
    protocol: Option<Protocol>,
) -> Result<Option<Exchange>> {
    let load = || notes::load(dir).map_err(unusable(dir));
    if !last.state.is_live() {
        return Ok(load().ok().flatten().filter(|exchange| has_result_to_collect(last, exchange, keep)));
    }
    match host::report(client, last.id, WrapReport::Took).await {
        Ok(_) => {
            let exchange = load()?.unwrap_or_else(|| Exchange::new(protocol));
            if !is_closed(&exchange) {
                return Ok(Some(exchange));
            }
        }
        Err(error) if error.code == Code::NotRunning => {}
        Err(error) => return Err(error),
    }
    // Its last host closed or cancelled it, and a new host must not be handed an agent that is on its way out.
    match client.stop(&last.id.to_string(), &Stop::default()).await {
        Ok(ended) => Ok(load().ok().flatten().filter(|exchange| has_result_to_collect(&ended, exchange, keep))),
        Err(error) if error.code == Code::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether a conversation can take no more prompts.
fn is_closed(exchange: &Exchange) -> bool {
    exchange.input_ended && exchange.is_interactive()
}

/// A command that finished while it had no host must not be run again: the next host gets its output and status.
/// An interactive agent is launched anew, since a host has its own way to resume one and no use for a dead one.
fn has_result_to_collect(run: &Run, exchange: &Exchange, keep: Option<Span>) -> bool {
    let is_recent = run.ended_at.zip(keep).is_some_and(|(ended, keep)| clock::wall() <= ended + keep.0);
    matches!(run.state, State::Exited | State::Crashed) && is_recent && !exchange.is_interactive()
}
