//! A connection to a far daemon, through the standard streams of a command that ends in `vigil dial-stdio`.

use std::fmt::Display;
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};

use super::local::PATIENCE;
use super::{Approach, Retry};
use crate::api::{Code, Error, Result};
use crate::backoff::Backoff;

/// Starts the line with which `dial-stdio` answers. JSON follows: null once it is connected, or a failure.
/// Whatever a login script printed before it is skipped.
pub const GREETING: &str = "vigil-dial-stdio ";
/// The most that is read of a login's noise, or of the command's complaints.
const NOISE_MAX: u64 = 1 << 16;
/// How long a stream waits for a machine that is out of reach.
const STREAM_PATIENCE: Duration = Duration::from_secs(300);

/// The daemon's socket, as `dial-stdio` relays it.
pub(crate) type Tunnel = (BufReader<ChildStdout>, ChildStdin);

/// The failure of a command that ended with `status` before vigil answered at `place`, having said `complaint`.
pub(crate) fn unreachable(place: &dyn Display, status: Option<i32>, complaint: &str) -> Error {
    let why = complaint.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or("the connection ended");
    let advice = match status {
        Some(126 | 127) => "; install vigil there, or set VIGIL_REMOTE_BINARY to its path",
        _ => "",
    };
    Code::DaemonUnreachable.error(format!("cannot reach {place}: {why}{advice}"))
}

/// The failure to start `command` at all.
pub(crate) fn not_run(place: &dyn Display, command: &Command, error: &std::io::Error) -> Error {
    unreachable(place, None, &format!("cannot run {}: {error}", command.as_std().get_program().display()))
}

/// Repeats `attempt` for a caller that has been there before. Its outer failure is the one that may pass.
pub(crate) async fn persist<F: Future<Output = Result<Result<Tunnel>>>>(
    approach: Approach,
    retry: Retry,
    attempt: impl Fn() -> F,
) -> Result<Tunnel> {
    let patience = if retry == Retry::Follow { STREAM_PATIENCE } else { PATIENCE };
    let (since, mut backoff) = (Instant::now(), Backoff::between(Duration::from_millis(100), PATIENCE / 4));
    loop {
        match attempt().await {
            Ok(answer) => return answer,
            Err(error) if approach == Approach::First || since.elapsed() > patience => return Err(error),
            Err(_) => backoff.pause().await,
        }
    }
}

/// The outer failure is that of the command, and the inner one that of vigil at the far end.
/// The command is killed if this is dropped before it has answered.
pub(crate) async fn open(place: &(dyn Display + Sync), mut command: Command) -> Result<Result<Tunnel>> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| not_run(place, &command, &error))?;
    let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three were piped");
    };
    let (mut output, complaint) = (BufReader::new(output), tokio::spawn(complaint(errors)));
    match greeting(&mut output).await {
        Some(None) => {
            tokio::spawn(async move { child.wait().await });
            Ok(Ok((output, input)))
        }
        Some(Some(error)) => Ok(Err(Error { message: format!("on {place}: {}", error.message), ..error })),
        None => {
            drop((input, output));
            let (status, complaint) = tokio::join!(child.wait(), complaint);
            Err(unreachable(place, status.ok().and_then(|status| status.code()), &complaint.unwrap_or_default()))
        }
    }
}

async fn complaint(errors: impl AsyncRead + Unpin) -> String {
    let mut said = Vec::new();
    errors.take(NOISE_MAX).read_to_end(&mut said).await.ok();
    String::from_utf8_lossy(&said).into_owned()
}

async fn greeting(output: &mut BufReader<ChildStdout>) -> Option<Option<Error>> {
    let mut lines = output.take(NOISE_MAX).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        if let Some((_, json)) = String::from_utf8_lossy(&line).split_once(GREETING) {
            return serde_json::from_str(json).ok();
        }
    }
    None
}
