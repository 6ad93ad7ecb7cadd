//! What a keeper leaves for the binary that replaces it, as JSON with descriptors by number.
//!
//! A field is added with a default. Any other change raises [`FORMAT`], and keeps the older one readable.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write as _};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::input::Write;
use super::peers::{Call, PeerId};
use super::revival::DaemonState;
use super::terminal::SavedTerminal;
use crate::api::{Descriptor, Stream, Text};
use crate::backoff::insist;
use crate::lifecycle::{LaunchFailure, RunId};
use crate::protocol::keeper::{Phase, Streams};

pub const FORMAT: u32 = 1;

/// The descriptors that must stay open across the `exec`.
#[derive(Debug, Default)]
pub struct Keep<'a>(pub Vec<BorrowedFd<'a>>);

impl<'a> Keep<'a> {
    pub fn add(&mut self, fd: BorrowedFd<'a>) -> RawFd {
        self.0.push(fd);
        fd.as_raw_fd()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    pub format: u32,
    pub lock: RawFd,
    /// The request to upgrade, which the new binary answers.
    pub call: Call,
    pub peers: SavedPeers,
    pub revival: SavedRevival,
    pub runs: Vec<SavedRun>,
}

impl Saved {
    /// Puts it in memory, where a full disk cannot refuse it.
    pub fn to_file(&self) -> io::Result<File> {
        let mut file = File::from(memfd_create("vigil-keeper-state", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(self)?)?;
        file.rewind()?;
        Ok(file)
    }

    pub fn read(mut file: impl Read) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let mut json = Vec::new();
        insist(|| file.read_to_end(&mut json))?;
        match serde_json::from_slice::<Header>(&json)?.format {
            ..=FORMAT => Ok(serde_json::from_slice(&json)?),
            newer => Err(io::Error::other(format!("it has format {newer}, and this binary reads up to {FORMAT}"))),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPeers {
    pub listener: RawFd,
    pub channels: Vec<(PeerId, RawFd)>,
    pub next: PeerId,
    pub daemon: Option<PeerId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedRevival {
    #[serde(rename = "standing")]
    pub state: DaemonState,
    /// Its pid and pidfd.
    pub daemon: Option<(u32, RawFd)>,
    pub child: Option<SavedHelper>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedHelper {
    pub pid: u32,
    pub pidfd: RawFd,
    pub report: RawFd,
    #[serde(rename = "words")]
    pub output: RawFd,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedRun {
    pub id: RunId,
    pub process: SavedProcess,
    pub streams: Streams,
    pub descriptors: BTreeMap<Descriptor, RawFd>,
    pub writes: Vec<Write>,
    pub viewers: Vec<SavedViewer>,
    pub followers: Vec<Follower>,
    pub released: bool,
    /// `Sync` calls that wait for a delayed log.
    #[serde(default)]
    pub syncs: Vec<Call>,
    /// Of stdout and stderr, what was read and is not in the log yet.
    #[serde(default)]
    pub unwritten: [Text; 2],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<SavedTerminal>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedProcess {
    pub pid: Option<u32>,
    pub phase: Phase,
    pub pidfd: Option<RawFd>,
    pub report: Option<RawFd>,
    pub failure: Option<LaunchFailure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedViewer {
    pub fd: RawFd,
    pub read_only: bool,
}

/// A call that waits for a stream to grow past `offset`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Follower {
    pub call: Call,
    pub stream: Stream,
    pub offset: u64,
}
