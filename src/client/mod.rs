//! An async client of the daemon's HTTP API. It needs a tokio runtime with I/O and time enabled.
//!
//! ```no_run
//! use vigil::api::{Launch, Until};
//! use vigil::client::Client;
//!
//! # async fn example() -> vigil::api::Result<()> {
//! let client = Client::from_env()?;
//! let run = client.launch(&Launch { command: vec!["make".into(), "test".into()], ..Launch::default() }).await?;
//! let ended = client.wait(&run.id.to_string(), Until::End).await?;
//! println!("{} {:?}", ended.state, ended.exit_code);
//! # Ok(())
//! # }
//! ```
//!
//! A `reference` is an agent's name, a run's id, or [`SELF_REF`](crate::api::SELF_REF).
//!
//! When a connection breaks, a request that is safe to repeat is sent again. Waits and [`Events`] go on
//! across the daemon's deaths, restarts and upgrades. Any other request fails with `daemon_unreachable`,
//! and may or may not have been carried out. `at_capacity` fails only a first try: a request or a stream that is
//! being resumed waits for room.

mod apply;
mod daemon;
mod events;
mod exchange;
mod history;
mod host;
mod items;
mod local;
mod queues;
mod renewal;
mod request;
mod routing;
mod runs;
mod sessions;
mod ssh;
mod streams;
mod transport;
pub(crate) mod tunnel;

use std::env;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use events::Events;
pub(crate) use exchange::{Response, next_chunk};
pub use host::Host;
pub(crate) use local::{Approach, Starter};
pub(crate) use request::{Request, Retry, fresh_key, item_path, path_of, run_path};
pub use streams::Logs;

use self::local::Local;
use crate::api::{Code, Result};
use crate::fleet::{Fleet, Node};
use crate::home::Home;

/// A way to one daemon. Making one connects to nothing, and clones are cheap.
#[derive(Clone, Debug)]
pub struct Client {
    destination: Destination,
    /// Whether a missing daemon may be started.
    autostart: bool,
    /// Whether a request that is refused with `at_capacity` is sent again until there is room.
    waits_for_room: bool,
    shared: Arc<Shared>,
}

#[derive(Clone, Debug)]
enum Destination {
    Local(Local),
    Remote(Host),
    Fleet(Arc<Fleet>),
    Node(Arc<Node>),
}

#[derive(Debug, Default)]
struct Shared {
    /// Once a daemon was there, a missing one is expected back.
    reached: AtomicBool,
    /// Whether the daemon that was dialled last is in this pid namespace.
    shares_pids: AtomicBool,
    /// Connections to another machine, each of which cost a login.
    kept: Mutex<Vec<transport::Sender>>,
}

/// A variable's value, where an empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// `VIGIL_SOCKET`, unless `--home` overrides it.
pub(crate) fn named_socket() -> Option<std::ffi::OsString> {
    variable("VIGIL_SOCKET").filter(|_| crate::home::chosen().is_none())
}

pub(crate) fn may_autostart() -> bool {
    variable("VIGIL_NO_AUTOSTART").is_none_or(|value| value != "1")
}

impl Client {
    fn new(destination: Destination) -> Self {
        Self { destination, autostart: may_autostart(), waits_for_room: false, shared: Arc::default() }
    }

    /// The daemon that the `vigil` command would use: by `VIGIL_HOST`, `VIGIL_SOCKET`, `VIGIL_HOME`, the run
    /// that this process is in, or the user's own home.
    pub fn from_env() -> Result<Self> {
        match variable("VIGIL_HOST") {
            Some(host) => {
                host.to_string_lossy().parse().map(Self::on_host).map_err(|why: String| Code::Invalid.error(why))
            }
            None => Self::on_this_machine(Starter::Command),
        }
    }

    /// The daemon of the home `dir`. A missing one is started with the `vigil` that is on `PATH`.
    pub fn in_home(dir: impl Into<PathBuf>) -> Self {
        Self::new(Destination::Local(Local::Home(Home::at(dir), Starter::Command)))
    }

    /// The daemon that listens on `socket`. A missing one is never started.
    pub fn at_socket(socket: impl Into<PathBuf>) -> Self {
        Self::new(Destination::Local(Local::Socket(socket.into())))
    }

    /// The daemon of another machine, through the system's `ssh`.
    pub fn over_ssh(host: Host) -> Self {
        Self::on_host(host)
    }

    /// The daemon of any [`Host`]. On a fleet, only the requests about one run or item work.
    pub fn on_host(host: Host) -> Self {
        Self::new(match host.fleet() {
            Some(address) => Destination::Fleet(Arc::new(Fleet::new(address))),
            None => Destination::Remote(host),
        })
    }

    /// The same client, which fails with `daemon_unreachable` instead of starting a daemon, as every
    /// client does under `VIGIL_NO_AUTOSTART=1`.
    #[must_use]
    pub fn without_autostart(self) -> Self {
        Self { autostart: false, ..self }
    }

    /// Set this once work is under way that a busy daemon must not cut short, such as a stream or a launched command.
    pub(crate) fn waiting_for_room(&self, waits_for_room: bool) -> Self {
        Self { waits_for_room, ..self.clone() }
    }

    /// The home whose daemon this is, unless it was named by its socket or its machine.
    pub(crate) fn home(&self) -> Option<&Home> {
        match &self.destination {
            Destination::Local(Local::Home(home, _)) => Some(home),
            _ => None,
        }
    }

    pub(crate) fn on_this_machine(starter: Starter) -> Result<Self> {
        let local = match named_socket() {
            Some(socket) => Local::Socket(socket.into()),
            None => Local::Home(Home::find()?, starter),
        };
        Ok(Self::new(Destination::Local(local)))
    }
}
