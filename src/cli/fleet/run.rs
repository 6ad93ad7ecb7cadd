//! `vigil run` on a fleet.

use std::io::{self, IsTerminal};

use super::Entry;
use crate::api::{Code, Launch, LogRecord, LogsQuery, Result, Run, RunId, State, Stop, Stream, Until};
use crate::cli::{Context, Outcome, output, status};
use crate::client::Client;
use crate::fleet::{Absence, Fleet, Place, Unseen};
use crate::foreground::attach::viewer::told_to_end;
use crate::foreground::attach::{self, SessionEnd};

fn launch_error(run: &Run) -> Option<crate::api::Error> {
    let error = Code::LaunchFailed.error(format!("cannot launch {}: {}", run.name, run.error.as_ref()?));
    Some(crate::api::Error { run: Some(run.id), ..error })
}

pub async fn detached(fleet: &Fleet, launch: Launch, node: Option<&str>, cx: &Context) -> Outcome {
    let submitted = fleet.submit(launch, node).await?;
    match fleet.await_submitted(submitted, |_| false).await? {
        Place::At(_, run) => {
            launch_error(&run).map_or(Ok(()), Err)?;
            cx.warn(&run.warnings);
            cx.print(&run, || run.id)
        }
        Place::Unseen(pending) if pending.state == Absence::Pending => {
            cx.warn([&pending.error().message]);
            cx.print(&pending, || &pending.name)
        }
        Place::Unseen(unseen) => Err(unseen.error()),
    }
}

/// The agent is a detached one, so it outlives a broken connection. Only a signal to this command stops it.
pub async fn in_foreground(fleet: &Fleet, launch: Launch, node: Option<&str>, cx: &Context) -> Outcome {
    if launch.restart != crate::api::Restart::Never {
        return Err(Code::Invalid.error("--restart needs -d"));
    }
    if launch.lossless {
        return Err(Code::Unsupported.error("on a fleet, --lossless needs -d"));
    }
    let mut interrupted = std::pin::pin!(told_to_end()?);
    let submitted = fleet.submit(launch, node).await?;
    let (name, mut said) = (submitted.name.clone(), String::new());
    let say_why = |pending: &Unseen| {
        if std::mem::replace(&mut said, pending.reason.clone()) != pending.reason {
            output::note(pending.error());
        }
        true
    };
    let follow = async {
        match fleet.await_submitted(submitted, say_why).await? {
            Place::At(member, run) => attend(&member.client, &run, cx).await,
            Place::Unseen(unseen) => Err(unseen.error()),
        }
    };
    tokio::select! {
        outcome = follow => return outcome,
        () = &mut interrupted => {}
    }
    match super::stop(fleet, &name, &Stop::default()).await? {
        Entry::Seen(run) => Ok(status::of_run(&run)),
        Entry::Unseen(unseen) => Err(unseen.error()),
    }
}

async fn attend(client: &Client, run: &Run, cx: &Context) -> Outcome {
    launch_error(run).inspect(|error| cx.report(error));
    output::warn(&run.warnings);
    let attaches = run.tty && io::stdin().is_terminal() && io::stdout().is_terminal();
    let left = if attaches { attach::session(client, run.id, Default::default()).await? } else { SessionEnd::TooLate };
    match left {
        SessionEnd::Detached => {
            output::note(format_args!("detached from {}", run.name));
            return Ok(status::SUCCESS);
        }
        SessionEnd::TooLate if run.state != State::Error => relay(client, run.id).await?,
        SessionEnd::TooLate | SessionEnd::Ended => {}
    }
    Ok(status::of_run(&client.wait(&run.id.to_string(), Until::End).await?))
}

async fn relay(client: &Client, run: RunId) -> Result<()> {
    let mut logs = client.logs(&run.to_string(), LogsQuery { follow: true, ..LogsQuery::default() });
    while let Some(record) = logs.next().await? {
        match record {
            LogRecord::Output { stream: Stream::Stdout, data, .. } => output::stream(io::stdout(), data.as_bytes())?,
            LogRecord::Output { data, .. } => output::complain(data.as_bytes()),
            LogRecord::Dropped { stream, bytes, .. } => {
                output::note(format_args!("the log cap dropped {bytes} bytes of {stream}; see --log-max"));
            }
            _ => {}
        }
    }
    Ok(())
}
