//! A foreground run with `-t`, whose terminal the keeper holds, so that others can join it.

use std::io::{self, ErrorKind, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::attach::{self, SessionEnd};
use super::job::CommandExit;
use crate::api::{Code, Exit, InputQuery, LogRecord, LogsQuery, Result, RunId, Signal, State, Stream, Taken};
use crate::client::Client;
use crate::linux::terminal;

/// With `--leftovers keep` the terminal outlives the main process. Its last output gets this long to be shown.
const LAST_LOOK: Duration = Duration::from_millis(200);

/// Whether the run's screen can take over the caller's terminal. Otherwise its bytes are relayed from the log.
pub fn can_attach() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && terminal::is_foreground(io::stdin())
}

/// Shows the run's terminal until the command exits.
pub async fn attached(
    client: &Client,
    run: RunId,
    exit: impl Future<Output = Result<CommandExit>>,
) -> Result<CommandExit> {
    let mut shown = Box::pin(async {
        loop {
            match attach::session(client, run, attach::Options::default()).await? {
                // A foreground run stops when this process exits, so the detach key only attaches again.
                SessionEnd::Detached => {}
                SessionEnd::Ended => return Ok(()),
                SessionEnd::TooLate => return print_log(client, run, std::future::ready(())).await,
            }
        }
    });
    let mut exit = pin!(exit);
    tokio::select! {
        shown = &mut shown => {
            shown?;
            exit.await
        }
        ended = &mut exit => {
            let over = client.inspect(&run.to_string()).await.is_ok_and(|run| run.state != State::Lingering);
            let patience = if over { Duration::MAX } else { LAST_LOOK };
            tokio::time::timeout(patience, shown).await.unwrap_or(Ok(())).and(ended)
        }
    }
}

/// Types stdin on the run's terminal and prints what that shows, until the command exits.
pub async fn relayed(
    client: &Client,
    run: RunId,
    exit: impl Future<Output = Result<CommandExit>>,
) -> Result<CommandExit> {
    tokio::spawn(type_input(client.clone(), run.to_string()));
    let mut ended = None;
    print_log(client, run, async { ended = Some(exit.await) }).await?;
    ended.unwrap_or(Ok(CommandExit::of(Exit::Signal(Signal(libc::SIGPIPE)))))
}

/// Follows the log until `done`, then prints the rest. It returns sooner only if its reader has left.
async fn print_log(client: &Client, run: RunId, done: impl Future<Output = ()>) -> Result<()> {
    let open = |follow, stdout_offset| {
        client.logs(&run.to_string(), LogsQuery { follow, stdout_offset, ..LogsQuery::default() })
    };
    let (mut logs, mut done, mut following) = (open(true, None), pin!(done), true);
    let mut stdout = tokio::io::stdout();
    loop {
        let record = tokio::select! {
            record = logs.next() => record?,
            () = &mut done, if following => {
                (logs, following) = (open(false, logs.offset(Stream::Stdout)), false);
                continue;
            }
        };
        let data = match record {
            Some(LogRecord::Output { data, .. }) => data,
            Some(_) => continue,
            None if following => break,
            None => return Ok(()),
        };
        match async { stdout.write_all(data.as_bytes()).await.and(stdout.flush().await) }.await {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            Err(error) => return Err(Code::Internal.error(format!("cannot write the command's output: {error}"))),
            Ok(()) => {}
        }
        if let Some(offset) = logs.offset(Stream::Stdout).filter(|_| following) {
            // This fails only for a run that has been deleted, whose log says so too.
            let _ = client.taken(&run.to_string(), &Taken { stream: Stream::Stdout, offset }).await;
        }
    }
    done.await;
    Ok(())
}

async fn type_input(client: Client, run: String) -> Result<()> {
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; 64 << 10]);
    while let Ok(length) = stdin.read(&mut buffer).await {
        // An offset makes the write safe to repeat after the daemon's death. It is read anew, since others write too.
        let offset = Some(client.inspect(&run).await?.input_bytes);
        let query = InputQuery { offset, close: length == 0, ..InputQuery::default() };
        client.input(&run, &query, buffer[..length].to_vec()).await?;
        if query.close {
            break;
        }
    }
    Ok(())
}
