//! The system's `ssh`, as a way to run a command on another machine.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::str::FromStr;

use tokio::process::Command;

use super::variable;
use crate::api::{Code, Result};

/// `ssh://[user@]host[:port]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Login {
    user: Option<String>,
    name: String,
    port: Option<u16>,
}

impl FromStr for Login {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("{text:?} is not a host; write ssh://[user@]host[:port], nomad://ADDR or cmd:COMMAND");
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

impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        let (open, close) = if self.name.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "ssh://{user}{open}{}{close}{port}", self.name)
    }
}

impl Login {
    /// The `ssh` that runs `line` there.
    pub(super) fn command(&self, options: &[&str], line: &[OsString]) -> Result<Command> {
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

        let line = line.iter().map(|word| word.as_bytes());
        let line = shlex::bytes::try_join(line).map_err(|error| Code::Invalid.error(error.to_string()))?;
        ssh.arg("--").arg(&self.name).arg(OsString::from_vec(line));
        Ok(ssh)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_reads_back_as_it_was_written() {
        for text in ["ssh://build", "ssh://ci@build.example:2222", "ssh://[::1]:22", "ssh://a@corp@10.0.0.7"] {
            assert_eq!(text.parse::<Login>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn what_ssh_could_take_for_an_option_or_a_command_is_no_host() {
        for text in ["build", "tcp://a", "ssh://", "ssh://-oX=y", "ssh://-l@a", "ssh://a b", "ssh://$(x)", "ssh://a/b"]
        {
            assert!(text.parse::<Login>().is_err(), "{text}");
        }
        for text in ["ssh://a:0", "ssh://a:", "ssh://a:65536", "ssh://[::1", "ssh://[::1]x", "ssh://@a", "ssh://u:p@a"]
        {
            assert!(text.parse::<Login>().is_err(), "{text}");
        }
    }
}
