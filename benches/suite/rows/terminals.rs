//! What a flooding terminal costs other runs, and how long a key takes to come back.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{launch, output};
use crate::common::{self, Value, json};
use crate::results::{Results, Sizes};
use crate::rig::{self, Rig, Site};
use crate::supervisors::vigil::{self, Vigil};

/// A terminal that prints the same bytes without end.
pub struct Flood {
    pub name: &'static str,
    rows: u16,
    cols: u16,
    bytes: &'static str,
}

pub const QUIET: &str = "nothing";
/// The costliest sequences that were found: each fills, erases or copies to the history every cell of the screen.
pub const FLOODS: [Flood; 5] = [
    Flood { name: "text, 50×200", rows: 50, cols: 200, bytes: "\x1b[32mcompiling\x1b[m a crate\n" },
    Flood { name: "resets, 50×200", rows: 50, cols: 200, bytes: "\x1bc" },
    Flood { name: "fills and resets, 50×200", rows: 50, cols: 200, bytes: "\x1b#8\x1bc" },
    Flood { name: "fills and resets, 1000×1000", rows: 1000, cols: 1000, bytes: "\x1b#8\x1bc" },
    Flood { name: "coloured erases, 1000×1000", rows: 1000, cols: 1000, bytes: "\x1b[41m\x1b[2J\x1b[42m\x1b[999S" },
];
/// What runs on the terminal whose echo is timed, and the key that is typed.
const ECHO: &str = "stty raw -echo; printf ready; exec cat";
const KEY: &str = "%";

/// Where the results have some work's time beside a flood.
pub fn key(work: &str, flood: &str) -> String {
    format!("{work} beside/{flood}")
}

pub fn output_bytes(sizes: &Sizes) -> usize {
    (sizes.output_mib << 20) / 4
}

pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let site = rig.site("terminals")?;
    let vigil = Vigil::start(&site, "process")?;
    let bytes = output_bytes(&rig.sizes);
    output::write_source(&site, bytes)?;
    let echoing = vigil.connect()?.launch(&json!({"command": ["sh", "-c", ECHO], "tty": true}))?;
    let mut clients = vec![("vigil", Client::start(Vigil::command(&site).args(["attach", vigil::id(&echoing)?]))?)];
    if rig.peers.iter().any(|peer| peer.name == "tmux") {
        let tmux = ["-S", "socket", "-f", "/dev/null", "new-session", ECHO, ";", "set", "status", "off"];
        clients.push(("tmux", Client::start(site.confined("tmux").args(tmux))?));
    }
    let times = rig::interleave(&mut clients, rig.sizes.samples, |(_, client)| client.echo())?;
    clients.iter().zip(times).for_each(|((name, _), times)| results.time(format!("echo/{name}"), times));

    // A flood would slow a quiet vigil beside it too, so these take turns in one vigil instead of being interleaved.
    for flood in [None].into_iter().chain(FLOODS.iter().map(Some)) {
        let (name, samples) = (flood.map_or(QUIET, |flood| flood.name), rig.sizes.samples.div_ceil(5));
        let run = flood.map(|flood| flood.start(&vigil, &site)).transpose()?;
        let mut time = |work: &str, samples, sample: &mut dyn FnMut() -> Result<Duration>| {
            let times = rig::interleave(&mut [()], samples, |()| {
                rig::settle();
                sample()
            });
            times.map(|mut times| results.time(key(work, name), times.remove(0)))
        };
        time("launch", samples, &mut launch::through_vigil(&vigil)?)?;
        time("output", rig.sizes.rounds * 2, &mut || output::through_keeper(&vigil, &site, bytes))?;
        time("echo", samples, &mut || clients[0].1.echo())?;
        if let Some(run) = run {
            let path = format!("/v1/runs/{}", vigil::id(&run)?);
            ensure!(vigil.get(&path)["state"] == "running", "the flood ended");
            vigil.request("POST", &format!("{path}/kill")).send().expect(200);
        }
    }
    Ok(())
}

impl Flood {
    fn start(&self, vigil: &Vigil, site: &Site) -> Result<Value> {
        fs::write(site.dir.join("flood"), self.bytes.repeat((1 << 20) / self.bytes.len()))?;
        let (command, size) =
            (["sh", "-c", "while cat flood; do :; done"], json!({"rows": self.rows, "cols": self.cols}));
        let run =
            vigil.connect()?.launch(&json!({"command": command, "cwd": site.dir, "tty": true, "tty_size": size}))?;
        let path = format!("/v1/runs/{}/output", vigil::id(&run)?);
        common::until("the flood", || !vigil.request("GET", &path).send().body.is_empty());
        Ok(run)
    }
}

/// An attached client on a terminal of its own.
struct Client {
    process: Child,
    master: File,
}

impl Client {
    fn start(command: &Command) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        tcsetwinsize(&master, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 })?;
        let slave = || ioctl_tiocgptpeer(&master, flags);
        let mut leader = Command::new("setsid");
        leader.arg("--ctty").arg(command.get_program()).args(command.get_args());
        leader.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        leader.env("TERM", "xterm-256color").current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
        let process = leader.stdin(slave()?).stdout(slave()?).stderr(slave()?).spawn()?;
        let mut client = Self { process, master: master.into() };
        client.read_until("ready")?;
        Ok(client)
    }

    fn read_within(&mut self, limit: Duration) -> Result<Vec<u8>> {
        let mut bytes = vec![0; 4096];
        let ready = poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&limit.try_into()?))? > 0;
        let length = if ready { self.master.read(&mut bytes)? } else { 0 };
        bytes.truncate(length);
        Ok(bytes)
    }

    fn read_until(&mut self, text: &str) -> Result<()> {
        let mut shown = String::new();
        while !shown.contains(text) {
            let bytes = self.read_within(common::patience())?;
            ensure!(!bytes.is_empty(), "the client never showed {text:?}");
            shown += &String::from_utf8_lossy(&bytes);
        }
        Ok(())
    }

    /// From a key until the client has drawn it.
    fn echo(&mut self) -> Result<Duration> {
        // A redraw would have earlier keys in it. The pause also keeps tmux from taking the keys for a paste.
        while !self.read_within(Duration::from_millis(3))?.is_empty() {}
        let start = Instant::now();
        self.master.write_all(KEY.as_bytes())?;
        self.read_until(KEY)?;
        Ok(start.elapsed())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
