//! What `--host` names, and running vigil there.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tokio::process::Command;

use super::ssh::Login;
use super::tunnel::{self, Tunnel};
use super::{Approach, Retry, variable};
use crate::api::{Code, Error, Result};
use crate::fleet::Address;

/// How long the command of `cmd:` may take to reach vigil. ssh has limits of its own, and may ask for a password.
const COMMAND_PATIENCE: Duration = Duration::from_secs(60);

/// Where vigil is: `ssh://[user@]host[:port]`, `cmd:COMMAND` or `nomad://ADDR`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(Way);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Way {
    Ssh(Login),
    /// A program and its first arguments, as they were written and as words.
    Command(String, Vec<String>),
    Nomad(Address),
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(command) = text.strip_prefix("cmd:") {
            let words = shlex::split(command).filter(|words| !words.is_empty());
            let bad = || format!("{text:?} has no command, or an open quote; write 'cmd:docker exec -i box'");
            words.map(|words| Way::Command(command.to_owned(), words)).ok_or_else(bad)
        } else if text.starts_with(Address::SCHEME) {
            text.parse().map(Way::Nomad)
        } else {
            text.parse().map(Way::Ssh)
        }
        .map(Self)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Way::Ssh(login) => login.fmt(f),
            Way::Command(written, _) => write!(f, "cmd:{written}"),
            Way::Nomad(address) => address.fmt(f),
        }
    }
}

impl Host {
    pub(crate) fn fleet(&self) -> Option<&Address> {
        if let Way::Nomad(address) = &self.0 { Some(address) } else { None }
    }

    /// Whether a command can be given a terminal there.
    pub(crate) fn has_terminals(&self) -> bool {
        matches!(self.0, Way::Ssh(_))
    }

    /// The command that runs `vigil ARGUMENTS` there, on a terminal or not.
    pub(crate) fn command<A: AsRef<OsStr>>(&self, terminal: bool, arguments: &[A]) -> Result<Command> {
        self.command_with(&[if terminal { "-t" } else { "-T" }], arguments)
    }

    fn command_with<A: AsRef<OsStr>>(&self, ssh_options: &[&str], arguments: &[A]) -> Result<Command> {
        let binary = variable("VIGIL_REMOTE_BINARY").unwrap_or_else(|| "vigil".into());
        let line: Vec<_> = std::iter::once(binary).chain(arguments.iter().map(OsString::from)).collect();
        match &self.0 {
            Way::Ssh(login) => login.command(ssh_options, &line),
            Way::Command(_, words) => {
                let mut command = Command::new(&words[0]);
                command.args(&words[1..]).args(line);
                Ok(command)
            }
            Way::Nomad(_) => Err(Code::Unsupported.error("this command is about one machine, and a fleet is many")),
        }
    }

    /// The failure of a command that ended with `status` before vigil answered there, having said `complaint`.
    pub(crate) fn unreachable(&self, status: Option<i32>, complaint: &str) -> Error {
        tunnel::unreachable(self, status, complaint)
    }

    pub(super) async fn reach(&self, approach: Approach, autostart: bool, retry: Retry) -> Result<Tunnel> {
        let mut arguments: Vec<OsString> = vec!["dial-stdio".into(), format!("--approach={approach}").into()];
        arguments.extend((!autostart).then(|| "--no-autostart".into()));
        arguments.extend(crate::home::chosen().map(|dir| OsString::from_iter(["--home=".as_ref(), dir.as_os_str()])));
        // Several of these can be open at once, and only the first could bind a forwarded port.
        let command = || self.command_with(&["-T", "-o", "ClearAllForwardings=yes"], &arguments);
        command()?;
        let is_timed = !self.has_terminals() && approach != Approach::Resume;
        let attempt = || async {
            tokio::select! {
                opened = tunnel::open(self, command()?) => opened,
                () = tokio::time::sleep(COMMAND_PATIENCE), if is_timed => Err(self.unreachable(None, "it gave no answer")),
            }
        };
        tunnel::persist(approach, retry, attempt).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_split_as_a_shell_would_and_nothing_in_it_is_expanded() {
        let host: Host = r#"cmd:kubectl exec -i "my box" $HOME --"#.parse().unwrap();
        let command = host.command(false, &["run", "a b; c"]).unwrap();
        let words: Vec<_> = command.as_std().get_args().collect();
        assert_eq!(words, ["exec", "-i", "my box", "$HOME", "--", "vigil", "run", "a b; c"]);
        for text in ["cmd:", "cmd:  ", "cmd:docker 'exec"] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }
}
