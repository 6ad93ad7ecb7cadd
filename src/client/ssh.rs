//! Reaching another machine's daemon through the system's `ssh` and `vigil dial-stdio` at the far end.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Stdio;
use std::str::FromStr;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};

use super::local::PATIENCE;
use super::{Approach, Retry, variable};
use crate::api::{Code, Error, Result};
use crate::backoff::Backoff;

/// Starts the line with which `dial-stdio` answers. JSON follows: null once it is connected, or a failure.
/// Whatever a login script printed before it is skipped.
pub(crate) const GREETING: &str = "vigil-dial-stdio ";
/// The most that is read of a login's noise, or of ssh's complaints.
const NOISE_MAX: u64 = 1 << 16;
/// How long a stream waits for a machine that is out of reach.
const STREAM_PATIENCE: Duration = Duration::from_secs(300);

/// Another machine: `ssh://[user@]host[:port]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    user: Option<String>,
    name: String,
    port: Option<u16>,
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("{text:?} is not a host; write ssh://[user@]host[:port]");
        let rest = text.strip_prefix("ssh://").ok_or_else(bad)?.trim_end_matches('/');
        let (user, rest) = rest.rsplit_once('@').map_or((None, rest), |(user, rest)| (Some(user), rest));
        let (name, port) = match rest.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']').ok_or_else(bad)?,
            None => rest.split_at(rest.find(':').unwrap_or(rest.len())),
        };
        let port = match port.strip_prefix(':') {
            Some(port) => Some(port.parse().ok().filter(|port| *port > 0).ok_or_else(bad)?),
            None if port.is_empty() => None,
            None => return Err(bad()),
        };
        // ssh puts both into the shell commands of its configuration, and takes a leading dash for an option.
        let plain = |word: &str, extra: &str| {
            !word.is_empty()
                && !word.starts_with('-')
                && word.chars().all(|c| c.is_alphanumeric() || "._-".contains(c) || extra.contains(c))
        };
        if !plain(name, ":%") || !user.is_none_or(|user| plain(user, "@+")) {
            return Err(bad());
        }
        Ok(Self { user: user.map(str::to_owned), name: name.to_owned(), port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        let (open, close) = if self.name.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "ssh://{user}{open}{}{close}{port}", self.name)
    }
}

/// The daemon's socket, as `dial-stdio` relays it.
type Tunnel = (BufReader<ChildStdout>, ChildStdin);

impl Host {
    /// The `ssh` that runs `vigil ARGUMENTS` there, on a terminal or not.
    pub(crate) fn command<A: AsRef<OsStr>>(&self, terminal: bool, arguments: &[A]) -> Result<Command> {
        self.command_with(&[if terminal { "-t" } else { "-T" }], arguments)
    }

    fn command_with<A: AsRef<OsStr>>(&self, options: &[&str], arguments: &[A]) -> Result<Command> {
        let words = variable("VIGIL_SSH").unwrap_or_else(|| "ssh".into());
        let mut words = shlex::bytes::split(words.as_bytes()).unwrap_or_default().into_iter().map(OsString::from_vec);
        let program = words.next().ok_or_else(|| Code::Invalid.error("VIGIL_SSH is no command; check its quotes"))?;
        let mut ssh = Command::new(program);
        // ssh keeps an option's first value, so those of VIGIL_SSH win.
        ssh.args(words).args(["-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=10", "-o", "LogLevel=ERROR"]);
        // These two are meant for a person's login. One makes ssh refuse a command, and the other prints among its output.
        ssh.args(["-o", "RemoteCommand=none", "-o", "PermitLocalCommand=no", "-e", "none"]).args(options);
        ssh.args(self.user.iter().flat_map(|user| ["-l", user]));
        ssh.args(self.port.iter().flat_map(|port| ["-p".to_owned(), port.to_string()]));

        let binary = variable("VIGIL_REMOTE_BINARY").unwrap_or_else(|| "vigil".into());
        let line = std::iter::once(&*binary).chain(arguments.iter().map(AsRef::as_ref)).map(OsStr::as_bytes);
        let line = shlex::bytes::try_join(line).map_err(|error| Code::Invalid.error(error.to_string()))?;
        ssh.arg("--").arg(&self.name).arg(OsString::from_vec(line));
        Ok(ssh)
    }

    /// The failure of an `ssh` that ended with `status` before vigil answered there, having said `complaint`.
    pub(crate) fn unreachable(&self, status: Option<i32>, complaint: &str) -> Error {
        let why = complaint.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or("the connection ended");
        let advice = match status {
            Some(126 | 127) => "; install vigil there, or set VIGIL_REMOTE_BINARY to its path",
            _ => "",
        };
        Code::DaemonUnreachable.error(format!("cannot reach {self}: {why}{advice}"))
    }

    pub(super) async fn reach(&self, approach: Approach, autostart: bool, retry: Retry) -> Result<Tunnel> {
        let patience = if retry == Retry::Follow { STREAM_PATIENCE } else { PATIENCE };
        let (since, mut backoff) = (Instant::now(), Backoff::between(Duration::from_millis(100), PATIENCE / 4));
        let mut arguments: Vec<OsString> = vec!["dial-stdio".into(), format!("--approach={approach}").into()];
        arguments.extend((!autostart).then(|| "--no-autostart".into()));
        arguments.extend(crate::home::chosen().map(|dir| OsString::from_iter(["--home=".as_ref(), dir.as_os_str()])));
        loop {
            // Several of these can be open at once, and only the first could bind a forwarded port.
            match self.log_in(self.command_with(&["-T", "-o", "ClearAllForwardings=yes"], &arguments)?).await {
                Ok(answer) => return answer,
                Err(error) if approach == Approach::First || since.elapsed() > patience => return Err(error),
                Err(_) => backoff.pause().await,
            }
        }
    }

    /// The outer failure is that of ssh, and the inner one that of vigil at the far end.
    async fn log_in(&self, mut ssh: Command) -> Result<Result<Tunnel>> {
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = ssh.spawn().map_err(|error| self.unreachable(None, &format!("cannot run ssh: {error}")))?;
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let ending = tokio::spawn(async move { tokio::join!(child.wait(), complaint(errors)) });
        let mut output = BufReader::new(output);
        match greeting(&mut output).await {
            Some(None) => Ok(Ok((output, input))),
            Some(Some(error)) => Ok(Err(Error { message: format!("on {self}: {}", error.message), ..error })),
            None => {
                drop((input, output));
                Err(match ending.await {
                    Ok((Ok(status), complaint)) => self.unreachable(status.code(), &complaint),
                    _ => self.unreachable(None, ""),
                })
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_reads_back_as_it_was_written() {
        for text in ["ssh://build", "ssh://ci@build.example:2222", "ssh://[::1]:22", "ssh://a@corp@10.0.0.7"] {
            assert_eq!(text.parse::<Host>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn what_ssh_could_take_for_an_option_or_a_command_is_no_host() {
        for text in ["build", "tcp://a", "ssh://", "ssh://-oX=y", "ssh://-l@a", "ssh://a b", "ssh://$(x)", "ssh://a/b"]
        {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
        for text in ["ssh://a:0", "ssh://a:", "ssh://a:65536", "ssh://[::1", "ssh://[::1]x", "ssh://@a", "ssh://u:p@a"]
        {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }
}
