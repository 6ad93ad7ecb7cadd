//! The connections on `keeper.sock`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::poller::{Interest, Poller, Wake, Watched, never_block};
use super::saved::{Keep, SavedPeers};
use crate::backoff::{insist, may_pass};
use crate::linux::reexec;
use crate::protocol::channel::{Channel, Frame, SharedFd};
use crate::protocol::keeper::{Notice, Reply, Request};

/// A peer that leaves more than this unread is disconnected. Only replies to its own calls can add up to it.
const UNSENT_MAX: usize = 64 << 20;

/// Numbers connections in the order in which they were made.
pub type PeerId = u64;

/// Whom a reply is owed to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub peer: PeerId,
    pub call: u64,
}

#[derive(Debug)]
pub struct Peers {
    poller: Poller,
    listener: Watched<UnixListener>,
    channels: BTreeMap<PeerId, Watched<Channel>>,
    next: PeerId,
    /// The latest connection to say `Hello`, which may be closed by now.
    pub daemon: Option<PeerId>,
}

impl Peers {
    pub fn new(poller: &Poller, listener: UnixListener) -> io::Result<Self> {
        insist(|| listener.set_nonblocking(true))?;
        let listener = poller.watch(listener, Wake::Listener);
        Ok(Self { poller: poller.clone(), listener, channels: BTreeMap::new(), next: 0, daemon: None })
    }

    pub fn listen_on(&mut self, listener: UnixListener) {
        tracing::warn!("keeper.sock was removed; listening on a new one");
        never_block(&listener);
        self.listener = self.poller.watch(listener, Wake::Listener);
    }

    /// The next connection, if it is from this user or from root.
    pub fn accept(&mut self) -> Option<OwnedFd> {
        self.listener.want(Interest::IN);
        let socket = match self.listener.accept() {
            Ok((socket, _)) => socket,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) => {
                self.listener.pause_and_retry(error);
                return None;
            }
        };
        let uid = insist(|| getsockopt(&socket, PeerCredentials)).ok()?.uid();
        if uid != 0 && uid != nix::unistd::geteuid().as_raw() {
            tracing::warn!(uid, "refused a connection from another user");
            return None;
        }
        Some(socket.into())
    }

    pub fn admit(&mut self, socket: OwnedFd) {
        self.next += 1;
        if let Err(error) = self.add(self.next, socket.into()) {
            tracing::warn!(%error, "cannot take a connection");
        }
    }

    /// The connections that are not the daemon's, oldest first.
    pub fn guests(&self) -> impl Iterator<Item = PeerId> {
        self.channels.keys().copied().filter(|id| Some(*id) != self.daemon)
    }

    pub fn is_open(&self, id: PeerId) -> bool {
        self.channels.contains_key(&id)
    }

    fn add(&mut self, id: PeerId, socket: UnixStream) -> io::Result<()> {
        self.channels.insert(id, self.poller.watch(Channel::new(socket)?, Wake::Peer(id)));
        Ok(())
    }

    /// The connections that were made before `id`.
    pub fn older_than(&self, id: PeerId) -> Vec<PeerId> {
        self.channels.range(..id).map(|(id, _)| *id).collect()
    }

    /// The process that made a connection, if it has a number in this pid namespace.
    pub fn pid(&self, id: PeerId) -> Option<u32> {
        let channel = self.channels.get(&id)?;
        let credentials = insist(|| getsockopt(&**channel, PeerCredentials)).ok()?;
        u32::try_from(credentials.pid()).ok().filter(|pid| *pid > 0)
    }

    pub fn has_daemon(&self) -> bool {
        self.daemon.is_some_and(|id| self.is_open(id))
    }

    /// Sleeps until the daemon sends something, or for `limit`. With no daemon it returns at once.
    pub fn await_daemon(&self, limit: Duration) {
        if let Some(channel) = self.daemon.and_then(|id| self.channels.get(&id)) {
            let _ = poll(&mut [PollFd::new(&**channel, PollFlags::IN)], Timespec::try_from(limit).ok().as_ref());
        }
    }

    pub fn close(&mut self, id: PeerId) {
        self.channels.remove(&id);
    }

    /// The next request. A connection is closed only once all that it had sent is read.
    pub fn receive(&mut self, id: PeerId) -> Option<Frame<Request>> {
        let channel = self.channels.get_mut(&id)?;
        // Putting a failed read off could let a new daemon's requests overtake its predecessor's.
        match insist(|| channel.receive()) {
            Ok(frame) => frame,
            Err(error) => {
                if !matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) {
                    tracing::warn!(%error, "closing a connection");
                }
                self.close(id);
                None
            }
        }
    }

    /// Notices leave in the order in which they are given, as fast as the peer reads them.
    pub fn send(&mut self, id: PeerId, notice: &Notice, fds: Vec<SharedFd>) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return;
        };
        let is_first = !channel.has_unsent();
        if channel.unsent_bytes() > UNSENT_MAX || channel.queue(notice, fds).is_err() {
            hang_up(channel);
        } else if is_first {
            self.flush(id);
        }
    }

    /// With no daemon there, the next one learns the same from `Holding`.
    pub fn tell_daemon(&mut self, notice: &Notice, fds: Vec<SharedFd>) {
        if let Some(id) = self.daemon {
            self.send(id, notice, fds);
        }
    }

    pub fn reply(&mut self, Call { peer, call }: Call, reply: Reply) {
        self.send(peer, &Notice::Reply { call, reply }, Vec::new());
    }

    pub fn flush(&mut self, id: PeerId) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return;
        };
        let mut interest = Interest::IN;
        match channel.flush() {
            Ok(()) => interest.set(Interest::OUT, channel.has_unsent()),
            Err(error) if may_pass(&error) => channel.retry(error),
            Err(_) => hang_up(channel),
        }
        channel.want(interest);
    }

    /// Whether every connection could pass to another program as it is.
    pub fn are_between_frames(&self) -> bool {
        self.channels.values().all(|channel| channel.is_between_frames())
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedPeers {
        let channels = self.channels.iter().map(|(id, channel)| (*id, keep.add(channel.as_fd()))).collect();
        SavedPeers { listener: keep.add(self.listener.as_fd()), channels, next: self.next, daemon: self.daemon }
    }

    pub fn restore(poller: &Poller, saved: SavedPeers) -> io::Result<Self> {
        let mut peers = Self::new(poller, reexec::inherit(saved.listener)?.into())?;
        (peers.next, peers.daemon) = (saved.next, saved.daemon);
        for (id, fd) in saved.channels {
            peers.add(id, reexec::inherit(fd)?.into())?;
        }
        Ok(peers)
    }
}

/// Makes a peer that has missed a message start over. What it had sent can still be read.
fn hang_up(channel: &Channel) {
    let _ = insist(|| rustix::net::shutdown(channel, rustix::net::Shutdown::Both));
}
