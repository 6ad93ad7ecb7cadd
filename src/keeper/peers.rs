//! The connections on `keeper.sock`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::poller::{Interest, Poller, RETRY, Token, Watched};
use super::room;
use super::saved::{Keep, SavedPeers};
use crate::lifecycle::Mono;
use crate::linux::{clock, reexec};
use crate::protocol::channel::{Channel, Frame};
use crate::protocol::keeper::{Notice, Reply, Request};

/// Numbers connections in the order in which they were made.
pub type PeerId = u64;

/// Whom a reply is owed to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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
        listener.set_nonblocking(true)?;
        let listener = poller.watch(listener, Token::Listener);
        Ok(Self { poller: poller.clone(), listener, channels: BTreeMap::new(), next: 0, daemon: None })
    }

    pub fn accept(&mut self) {
        self.listener.want(Interest::IN);
        let admitted = self.listener.accept().and_then(|(socket, _)| {
            let uid = getsockopt(&socket, PeerCredentials)?.uid();
            if uid != 0 && uid != nix::unistd::geteuid().as_raw() {
                tracing::warn!(uid, "refused a connection from another user");
                return Ok(());
            }
            if room::is_last_resort(&socket) {
                tracing::warn!("refused a connection at the descriptor limit");
                return Ok(());
            }
            self.next += 1;
            self.add(self.next, socket)
        });
        if let Some(error) = admitted.err().filter(|error| error.kind() != ErrorKind::WouldBlock) {
            tracing::warn!(%error, "cannot accept a connection");
            self.listener.want(Interest::empty());
            self.listener.wake_in(RETRY);
        }
    }

    fn add(&mut self, id: PeerId, socket: UnixStream) -> io::Result<()> {
        self.channels.insert(id, self.poller.watch(Channel::new(socket)?, Token::Peer(id)));
        Ok(())
    }

    /// The connections that were made before `id`.
    pub fn older_than(&self, id: PeerId) -> Vec<PeerId> {
        self.channels.range(..id).map(|(id, _)| *id).collect()
    }

    /// The process that made a connection, if it has a number in this pid namespace.
    pub fn pid(&self, id: PeerId) -> Option<u32> {
        let credentials = getsockopt(&**self.channels.get(&id)?, PeerCredentials).ok()?;
        u32::try_from(credentials.pid()).ok().filter(|pid| *pid > 0)
    }

    pub fn has_daemon(&self) -> bool {
        self.daemon.is_some_and(|id| self.channels.contains_key(&id))
    }

    pub fn close(&mut self, id: PeerId) {
        self.channels.remove(&id);
    }

    /// The next request. A connection is closed only once all that it had sent is read.
    pub fn receive(&mut self, id: PeerId) -> Option<Frame<Request>> {
        match self.channels.get_mut(&id)?.receive() {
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

    pub fn send(&mut self, id: PeerId, notice: &Notice, fds: &[BorrowedFd<'_>]) {
        self.write(id, |channel| channel.send(notice, &[], fds));
    }

    /// With no daemon there, the next one learns the same from `Holding`.
    pub fn tell_daemon(&mut self, notice: &Notice, fds: &[BorrowedFd<'_>]) {
        if let Some(id) = self.daemon {
            self.send(id, notice, fds);
        }
    }

    pub fn reply(&mut self, Call { peer, call }: Call, reply: Reply) {
        self.send(peer, &Notice::Reply { call, reply }, &[]);
    }

    pub fn flush(&mut self, id: PeerId) {
        self.write(id, Channel::flush);
    }

    /// Sleeps until the queue is sent, but not past `deadline`.
    pub fn flush_until(&mut self, id: PeerId, deadline: Mono) {
        while let Some(channel) = self.channels.get(&id).filter(|channel| channel.has_unsent()) {
            let left = Timespec::try_from(deadline.since(clock::mono())).unwrap_or_default();
            let mut fds = [PollFd::new(&**channel, PollFlags::OUT)];
            if poll(&mut fds, Some(&left)) != Ok(1) || fds[0].revents() != PollFlags::OUT {
                return;
            }
            self.flush(id);
        }
    }

    fn write(&mut self, id: PeerId, write: impl FnOnce(&mut Channel) -> io::Result<()>) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return;
        };
        if write(channel).is_err() {
            // A peer that missed a message must start over. What it had sent can still be read.
            let _ = rustix::net::shutdown(&**channel, rustix::net::Shutdown::Both);
        }
        let interest = if channel.has_unsent() { Interest::IN | Interest::OUT } else { Interest::IN };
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
