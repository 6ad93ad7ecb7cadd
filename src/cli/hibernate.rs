//! `vigil hibernate`, and waking an agent for the verbs that talk to it.

use super::each::Targets;
use super::{Context, Outcome, text};
use crate::api::{Code, Hibernate, Result, Run, Span, Start, State, Until};
use crate::client::Client;

/// Free an idle agent's memory, and keep its conversation
///
/// Its processes are ended as by `vigil stop`. `vigil start --resume`, `send` and `attach` launch it again in the
/// same conversation, also after a reboot. It needs `vigil setup`, and is refused while it has work open.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil hibernate pair
  vigil hibernate $(vigil ps --quiet --activity idle)
  vigil send pair 'now add the tests'")]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    /// The time between TERM and KILL [default: the run's own, or 10s]
    #[arg(long, value_name = "DURATION")]
    grace: Option<Span>,
}

pub async fn run(Args { targets, grace }: Args, cx: &Context) -> Outcome {
    let (client, hibernate) = (cx.client()?, Hibernate { grace });
    let line = |run: &Run| text::escape(&format!("{} hibernated", run.name));
    targets.together(cx, async |reference| client.hibernate(reference, &hibernate).await, line).await
}

/// The run that `reference` means or, if that is hibernated, the one that resumes it. True means that it is new.
pub async fn awake(client: &Client, reference: &str) -> Result<(Run, bool)> {
    let mut run = client.inspect(reference).await?;
    // Only its end shows whether a stop is a hibernation, and what it is sent now would be lost.
    if run.state == State::Stopping && run.session.is_some() {
        run = client.wait(&run.id.to_string(), Until::End).await?;
    }
    if !run.hibernated || run.archived {
        return Ok((run, false));
    }
    let latest = client.inspect(&run.name).await?;
    if !latest.hibernated {
        return Ok((latest, true));
    }
    match client.start_as(&run.name, &Start { resume: true, ..Start::default() }).await {
        // Another client has just woken it.
        Err(error) if error.code == Code::AgentBusy => Ok((client.inspect(&run.name).await?, true)),
        started => Ok((started?, true)),
    }
}
