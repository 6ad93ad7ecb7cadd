//! Under `--host`, the commands that act on a machine itself run on that machine.
//!
//! ssh exits 255 when its connection breaks, and so may a command. So `dial-stdio` runs the command there, and
//! writes a mark on standard error before it, and again before its status. Without the second, nothing is known.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::Stdio;

use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::{Context, Outcome, output};
use crate::api::{Code, Error, Result};
use crate::client::{Host, fresh_key, may_autostart, tunnel};
use crate::linux::child;

/// `probe`'s status for `unknown`.
const UNKNOWN: u8 = 4;
/// ssh's status for its own failure.
const SSH_FAILED: i32 = 255;

/// How a command is run on the other machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// It reads nothing, and what it prints counts only if it finishes.
    Answer,
    /// As `Answer`, where no answer means `unknown`.
    Probe,
    /// It has this command's streams for as long as it runs.
    Foreground,
}

/// Runs this process's own command line on `host`.
pub async fn run(host: &Host, manner: Manner, host_is_an_argument: bool, cx: &Context) -> Outcome {
    let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
    if host_is_an_argument {
        remove_host(&mut arguments);
    }
    let on_terminal = io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
    match manner {
        Manner::Answer => answer(host, arguments).await,
        Manner::Probe => answer(host, arguments).await.or_else(|error| unknown(&error, cx)),
        Manner::Foreground if on_terminal && host.has_terminals() => cx.or_125(with_terminal(host, arguments).await),
        Manner::Foreground => cx.or_125(with_pipes(host, arguments).await),
    }
}

/// Only the first is vigil's own. A later one belongs to the command that is to be run.
fn remove_host(arguments: &mut Vec<OsString>) {
    let is_host = |word: &OsString| word == "--host" || word.as_encoded_bytes().starts_with(b"--host=");
    if let Some(at) = arguments.iter().position(is_host) {
        let words = if arguments[at] == "--host" { 2 } else { 1 };
        arguments.drain(at..arguments.len().min(at + words));
    }
}

fn unknown(error: &Error, cx: &Context) -> Outcome {
    let report =
        serde_json::json!({ "state": "unknown", "reason": "unreachable", "detail": error.message, "pid": null });
    cx.print(&report, || "unknown")?;
    if !cx.json {
        cx.report(error);
    }
    Ok(UNKNOWN)
}

fn spawn(host: &Host, mut ssh: Command) -> Result<Child> {
    child::end_with_parent(ssh.as_std_mut());
    ssh.stderr(Stdio::piped()).spawn().map_err(|error| tunnel::not_run(host, &ssh, &error))
}

/// The `ssh` that has `dial-stdio` attend the command, and the reader of its standard error.
fn attended(host: &Host, arguments: Vec<OsString>) -> Result<(Command, Marked)> {
    let mark = fresh_key();
    let mut line: Vec<OsString> = vec!["dial-stdio".into(), format!("--mark={mark}").into()];
    line.extend((!may_autostart()).then(|| "--no-autostart".into()));
    line.push("--".into());
    line.extend(arguments);
    Ok((host.command(false, &line)?, Marked::new(&mark)))
}

async fn answer(host: &Host, arguments: Vec<OsString>) -> Outcome {
    let (mut ssh, mut marked) = attended(host, arguments)?;
    ssh.stdin(Stdio::null()).stdout(Stdio::piped());
    let ended = spawn(host, ssh)?.wait_with_output().await.map_err(|error| cut(host, &error.to_string()))?;
    let errors = marked.take(&ended.stderr);
    let status = marked.status(host, ended.status.code())?;
    output::print(ended.stdout)?;
    output::complain(errors);
    Ok(status)
}

async fn with_pipes(host: &Host, arguments: Vec<OsString>) -> Outcome {
    let (ssh, mut marked) = attended(host, arguments)?;
    let mut ssh = spawn(host, ssh)?;
    let mut buffer = vec![0; 1 << 16];
    while let Some(errors) = &mut ssh.stderr
        && let Ok(count @ 1..) = errors.read(&mut buffer).await
    {
        output::complain(marked.take(&buffer[..count]));
    }
    marked.status(host, ssh.wait().await.ok().and_then(|status| status.code()))
}

/// A terminal carries both of the command's outputs, so whatever comes on standard error is ssh's own.
async fn with_terminal(host: &Host, mut arguments: Vec<OsString>) -> Outcome {
    arguments.insert(0, "--host=".into());
    let ssh = spawn(host, host.command(true, &arguments)?)?;
    let ended = ssh.wait_with_output().await.map_err(|error| cut(host, &error.to_string()))?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    let status = ended.status.code().filter(|code| *code != SSH_FAILED || complaint.is_empty());
    status.and_then(|code| code.try_into().ok()).ok_or_else(|| host.unreachable(None, &complaint))
}

fn cut(host: &Host, why: &str) -> Error {
    Code::DaemonUnreachable.error(format!("lost the connection to {host}: {why}"))
}

/// ssh's standard error, in the three parts that the marks make: the login's, the command's, and its status.
struct Marked {
    mark: Vec<u8>,
    /// Bytes that may be the start of a mark.
    held: Vec<u8>,
    parts: [Vec<u8>; 3],
    marks_seen: usize,
}

impl Marked {
    fn new(mark: &str) -> Self {
        Self { mark: format!("\0{mark}").into(), held: Vec::new(), parts: Default::default(), marks_seen: 0 }
    }

    /// Takes in `bytes`, and gives those that are now known to be the command's own.
    fn take(&mut self, bytes: &[u8]) -> Vec<u8> {
        for byte in bytes {
            // A mark holds a NUL only at its start, so a failed match can begin again only at this byte.
            if self.mark[self.held.len()] != *byte {
                self.parts[self.marks_seen].append(&mut self.held);
            }
            if self.marks_seen == 2 || self.mark[self.held.len()] != *byte {
                self.parts[self.marks_seen].push(*byte);
            } else if self.held.len() + 1 == self.mark.len() {
                self.held.clear();
                self.marks_seen += 1;
            } else {
                self.held.push(*byte);
            }
        }
        std::mem::take(&mut self.parts[1])
    }

    fn status(&self, host: &Host, of_ssh: Option<i32>) -> Outcome {
        if self.marks_seen == 0 {
            return Err(host.unreachable(of_ssh, &String::from_utf8_lossy(&self.parts[0])));
        }
        let status = String::from_utf8_lossy(&self.parts[2]).split_once('\n').and_then(|(code, _)| code.parse().ok());
        status.ok_or_else(|| cut(host, "the command's result is unknown"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_marks_are_found_however_the_stream_is_split() {
        let (host, stream) = ("ssh://far".parse().unwrap(), b"motd\0key\0\0ke-own\0\0key255\n");
        for size in 1..=stream.len() {
            let mut marked = Marked::new("key");
            let own: Vec<u8> = stream.chunks(size).flat_map(|chunk| marked.take(chunk)).collect();
            assert_eq!((own.as_slice(), marked.status(&host, Some(255))), (&b"\0\0ke-own\0"[..], Ok(255)));
        }
    }

    #[test]
    fn a_stream_that_is_cut_anywhere_gives_no_status() {
        let (host, stream) = ("ssh://far".parse().unwrap(), b"\0keyown\0key137\n");
        for length in 0..stream.len() {
            let mut marked = Marked::new("key");
            marked.take(&stream[..length]);
            assert_eq!(marked.status(&host, Some(0)).unwrap_err().code, Code::DaemonUnreachable);
        }
    }
}
