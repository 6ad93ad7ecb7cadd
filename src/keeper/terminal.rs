//! A terminal's screen and the clients that are attached to it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::input::{Input, Write};
use super::poller::{Interest, Poller, Wake, Watched};
use super::saved::{Keep, SavedViewer};
use crate::api::TtySize;
use crate::backoff::may_pass;
use crate::lifecycle::RunId;
use crate::linux::pty;
use crate::screen::Screen;
use crate::screen::attach::{Message, Viewer};

/// The most messages that are taken from one client in one turn.
const TURN: usize = 64;

pub struct Terminal {
    pub screen: Screen,
    clients: Vec<Watched<Viewer>>,
    /// The screen has a new size, which the kernel has not taken yet.
    resize_owed: bool,
}

impl Terminal {
    pub fn new(screen: Screen) -> Self {
        Self { screen, clients: Vec::new(), resize_owed: false }
    }

    pub fn attach(&mut self, poller: &Poller, run: RunId, socket: OwnedFd, read_only: bool) {
        match Viewer::new(socket, read_only) {
            Ok(viewer) => self.clients.push(poller.watch(viewer, Wake::Viewers(run))),
            Err(error) => tracing::warn!(%run, %error, "cannot attach a client"),
        }
    }

    /// Disconnects the newest client to free its descriptor, and says whether there was one.
    pub fn drop_client(&mut self) -> bool {
        self.clients.pop().is_some()
    }

    /// The program learns of it at the next [`Self::apply_size`].
    pub fn resize(&mut self, size: TtySize) {
        self.screen.resize(size);
        self.resize_owed = true;
        self.clients.iter_mut().for_each(|client| client.redraw());
    }

    /// Gives the kernel the screen's size if that has changed. After an error it must be called again.
    pub fn apply_size(&mut self, master: BorrowedFd<'_>) -> io::Result<()> {
        if self.resize_owed {
            match pty::resize(master, self.screen.size().into()) {
                Err(error) if may_pass(&error) => return Err(error),
                Err(error) => tracing::warn!(%error, "cannot resize a terminal"),
                Ok(()) => {}
            }
        }
        self.resize_owed = false;
        Ok(())
    }

    /// Reads the screen from the log if a fault kept that from being done. After an error it must be called again.
    pub fn rebuild_screen(&mut self) -> io::Result<()> {
        let size = self.screen.size();
        if self.screen.rebuild()? {
            self.resize(size);
        }
        Ok(())
    }

    /// Takes in output. The keeper alone answers the program's queries, so each is answered once.
    pub fn show(&mut self, bytes: &[u8], input: &mut Input) {
        let fed = self.screen.feed(bytes);
        self.clients.iter_mut().for_each(|client| client.show(&fed.shown));
        if !fed.answers.is_empty() && !input.is_busy() {
            input.queue.push_back(Write::uncounted(fed.answers));
        }
    }

    /// Takes the clients' keys and sizes, and lets go of those that left.
    pub fn listen(&mut self, input: &mut Input) {
        let mut resized = None;
        self.clients.retain_mut(|client| {
            // A resize may have keys behind it that were read from the socket already. epoll would not report
            // those, so the turn never ends on a resize.
            let (mut taken, mut after_resize) = (0, false);
            while after_resize || (taken < TURN && !input.is_busy()) {
                after_resize = match client.receive() {
                    Ok(Some(Message::Input(keys))) => {
                        input.queue.push_back(Write::uncounted(keys));
                        false
                    }
                    Ok(Some(Message::Resize(size))) => {
                        resized = Some(size);
                        !after_resize
                    }
                    Ok(None) => break,
                    Err(_) => return false,
                };
                taken += 1;
            }
            true
        });
        if let Some(size) = resized {
            self.resize(size);
        }
    }

    /// Sends each client what its socket takes. Their keys wait in the sockets unless `listening`.
    pub fn flush(&mut self, listening: bool) {
        self.clients.retain_mut(|viewer| {
            let connected = viewer.flush(&self.screen).is_ok();
            let mut interest = if listening { Interest::IN } else { Interest::empty() };
            interest.set(Interest::OUT, viewer.has_unsent());
            viewer.want(interest);
            connected
        });
    }

    /// After the run's end: closes each client that has all the output, and says whether any is left.
    pub fn part(&mut self) -> bool {
        self.flush(false);
        self.clients.retain(|client| client.has_unsent());
        !self.clients.is_empty()
    }

    /// A client in mid-message is left out, and attaches again by itself.
    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> Vec<SavedViewer> {
        let whole = self.clients.iter().filter(|client| client.is_between_frames());
        whole.map(|client| SavedViewer { fd: keep.add(client.as_fd()), read_only: client.read_only() }).collect()
    }
}
