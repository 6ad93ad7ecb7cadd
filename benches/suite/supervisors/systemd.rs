//! systemd, as a user manager with a transient service for each job.
//!
//! It runs in namespaces of its own, where it sees only the site's cgroup, an empty `/run` and no unit of the host's.
//! The harness reads the manager's private socket, so no bus daemon adds to the time.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::{Status, Supervisor};
use crate::common::{self, Process, cgroup};
use crate::rig::{self, Feed, Site};

const NAMESPACES: [&str; 6] = ["--mount", "--cgroup", "--pid", "--net", "--uts", "--ipc"];

/// The namespaces' first process. It outlives a manager that is killed, and has the kernel reap its orphans.
const INIT: &str = "umount --recursive --lazy /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup \
    && mount -t tmpfs tmpfs /run && mkdir -p /run/systemd/system && exec env --ignore-signal=CHLD sleep infinity";

/// Below the site's directory, as is the next.
const SOCKET: &str = "run/systemd/private";
const TRANSIENT: &str = "run/systemd/transient";

struct Systemd {
    init: u32,
    server: u32,
    /// Connects a socket from inside the pid namespace. The manager refuses a peer whose pid it cannot see.
    connector: Command,
    /// Dropped before launches, so that their signals never stand in front of an exit's.
    bus: Option<Feed>,
}

pub fn boot(site: &Site, _: usize) -> Result<Box<dyn Supervisor>> {
    let init = find_init(site).map_or_else(|| make_namespaces(site), Ok)?;
    fs::create_dir_all(site.dir.join("run"))?;
    fs::create_dir_all(site.dir.join("units"))?;
    // Every service requires this target. The host's would start the sockets and timers of a login.
    fs::write(site.dir.join("units/basic.target"), "[Unit]\nDefaultDependencies=no\n")?;
    let mut manager = enter(site.confined("nsenter"), site, init);
    manager.args(["/lib/systemd/systemd", "--user", "--unit=basic.target", "--log-target=console"]);
    manager.env("SYSTEMD_UNIT_PATH", env::join_paths(["units", TRANSIENT].map(|dir| site.dir.join(dir)))?);
    for generators in ["SYSTEMD_GENERATOR_PATH", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH"] {
        manager.env(generators, site.dir.join("none"));
    }
    site.serve(&mut manager)?;
    common::until("systemd", || rig::output(client(site, init, "systemctl").args(["start", "basic.target"])).is_ok());

    let server = find(cgroup::pids(site.cgroup.join("init.scope")), |it| is_named(it, "systemd"));
    let mut connector = enter(site.command("nsenter"), site, init);
    connector.arg(env::current_exe()?).args(["--inside", "connect"]);
    Ok(Box::new(Systemd { init, server: server.context("the manager is gone")?.pid, connector, bus: None }))
}

/// Returns the pid of their first process, once the mounts are in place.
fn make_namespaces(site: &Site) -> Result<u32> {
    let mut unshare = site.confined("unshare");
    unshare.args(NAMESPACES).args(["--propagation=private", "--mount-proc", "--kill-child", "sh", "-c", INIT]);
    let unshare = site.serve(&mut unshare)?;
    common::until("the namespaces", || find_init(site).is_some() || !unshare.is_alive());
    let log = fs::read_to_string(site.dir.join("server.log"))?;
    find_init(site).with_context(|| format!("cannot make its namespaces: {log}"))
}

fn find_init(site: &Site) -> Option<u32> {
    Some(find(cgroup::pids(&site.cgroup), |it| inner_pid(it) == Some(1) && is_named(it, "sleep"))?.pid)
}

fn find(pids: Vec<u32>, wanted: impl Fn(&Process) -> bool) -> Option<Process> {
    pids.into_iter().filter_map(Process::try_open).find(wanted)
}

fn is_named(process: &Process, name: &str) -> bool {
    process.status("Name").is_some_and(|found| found == name)
}

/// The pid that a process has in its own namespace.
fn inner_pid(process: &Process) -> Option<u32> {
    process.status("NSpid")?.split_whitespace().last()?.parse().ok()
}

/// Has `nsenter` run what is added to it in the namespaces of `init`.
fn enter(mut nsenter: Command, site: &Site, init: u32) -> Command {
    nsenter.args(["--target", &init.to_string()]).args(NAMESPACES).env("XDG_RUNTIME_DIR", site.dir.join("run"));
    nsenter
}

fn client(site: &Site, init: u32, program: &str) -> Command {
    let mut command = enter(site.command("nsenter"), site, init);
    command.args([program, "--user"]);
    command
}

fn unit(slot: usize) -> String {
    format!("job{slot}.service")
}

/// The connector's part.
pub fn connect_stdin() -> Result<()> {
    let path = env::home_dir().context("HOME is not set")?.join(SOCKET);
    Ok(net::connect(io::stdin(), &SocketAddrUnix::new(path)?)?)
}

/// A connection on which the manager sends all its signals: on the private socket, it needs no subscription.
fn subscribe(connector: &mut Command) -> Result<Feed> {
    let socket: OwnedFd = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    let connected = connector.stdin(socket.try_clone()?).status()?;
    // The command would keep its copy of the socket open.
    connector.stdin(std::process::Stdio::null());
    ensure!(connected.success(), "cannot connect to the manager");
    let mut socket = UnixStream::from(socket);
    // 30 is the uid "0", in hexadecimal.
    socket.write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n")?;
    let mut bus = Feed::new(socket);
    let answer = bus.line()?;
    ensure!(answer.starts_with("OK "), "the manager answered {answer:?}");
    Ok(bus)
}

/// The header fields and body of the next D-Bus message. Its first 16 bytes hold their lengths.
fn message(bus: &mut Feed) -> Result<Vec<u8>> {
    let head = bus.bytes(16)?;
    let length = |at: usize| head[at..at + 4].try_into().map(|bytes| u32::from_ne_bytes(bytes) as usize);
    bus.bytes(length(12)?.next_multiple_of(8) + length(4)?)
}

fn contains(message: &[u8], part: &[u8]) -> bool {
    message.windows(part.len()).any(|window| window == part)
}

impl Supervisor for Systemd {
    /// A transient unit that failed is still there, and is started again by name.
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()> {
        self.bus = None;
        let (known, new): (Vec<_>, Vec<_>) =
            slots.iter().partition(|slot| site.dir.join(TRANSIENT).join(unit(**slot)).exists());
        if !known.is_empty() {
            rig::output(client(site, self.init, "systemctl").arg("start").args(known.into_iter().map(unit)))?;
        }
        for slot in new {
            let mut run = client(site, self.init, "systemd-run");
            rig::output(run.args(["--unit", &unit(slot)]).arg(site.job()).arg(slot.to_string()))?;
        }
        Ok(())
    }

    fn reported(&self, site: &Site, slot: usize, pid: u32) -> Result<Process> {
        let pids = cgroup::pids(site.cgroup.join("app.slice").join(unit(slot)));
        find(pids, |it| inner_pid(it) == Some(pid)).with_context(|| format!("{} has no process {pid}", unit(slot)))
    }

    fn listen(&mut self, _: usize) -> Result<()> {
        let mut bus = self.bus.take().map_or_else(|| subscribe(&mut self.connector), Ok)?;
        while bus.is_ready()? {
            message(&mut bus)?;
        }
        self.bus = Some(bus);
        Ok(())
    }

    /// Waits for the first `PropertiesChanged` of the unit which says that its main process was killed.
    fn told(&mut self, slot: usize, _: &Process) -> Result<()> {
        let path = format!("/unit/{}\0", unit(slot).replace('.', "_2e"));
        // The property's name, its type and its value, with no padding between them.
        let killed = [&b"ExecMainCode\0\x01i\0"[..], &libc::CLD_KILLED.to_ne_bytes()].concat();
        loop {
            let message = message(self.bus.as_mut().context("not subscribed")?)?;
            if contains(&message, path.as_bytes()) && contains(&message, &killed) {
                return Ok(());
            }
        }
    }

    fn status(&mut self, site: &Site, slot: usize) -> Result<Status> {
        let mut show = client(site, self.init, "systemctl");
        let shown =
            rig::output(show.args(["show", "--property=ActiveState,ExecMainCode,ExecMainStatus", &unit(slot)]))?;
        let property = |name: &str| shown.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        let exited = property("ExecMainCode") == Some(&libc::CLD_EXITED.to_string());
        Ok(match property("ActiveState").context("the unit has no state")? {
            "inactive" | "failed" => {
                Status::NotLive(property("ExecMainStatus").filter(|_| exited).and_then(|code| code.parse().ok()))
            }
            _ => Status::Live,
        })
    }

    fn server(&self) -> Result<Process> {
        Ok(Process::open(self.server))
    }
}
