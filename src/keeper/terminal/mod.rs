//! A terminal's screen, the clients that are attached to it, and the program that reads it.

mod reader;
mod readiness;
mod schedule;
mod turns;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::reader::{Awaited, Reader, Shown};
pub use self::schedule::Schedule;
use super::input::{Input, Write};
use super::peers::{Call, Peers};
use super::poller::{Interest, Poller, Wake, Watched};
use super::saved::{Keep, SavedViewer};
use crate::api::{Text, TtySize};
use crate::backoff::may_pass;
use crate::lifecycle::{Mono, RunId};
use crate::linux::{clock, pty};
use crate::protocol::keeper::{Reply, Streams};
use crate::screen::attach::{Message, Viewer};
use crate::screen::{Done, SCROLLBACK, Screen, View};

/// The most messages that are taken from one client in one turn.
const TURN: usize = 64;
/// With this much output waiting to be drawn, no more is read, so that a program waits for its own terminal.
const BACKLOG: usize = 32 << 10;
/// For a reader of the log, it is read until this much waits.
const BACKLOG_MAX: usize = 1 << 20;
/// The longest capture. As JSON it must fit in a message.
const CAPTURE_MAX: usize = 16 << 20;

/// A `Capture` call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    pub call: Call,
    pub formatted: bool,
    pub history: u32,
}

/// What a view is for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Wanted {
    /// Viewers that want this many rows of scrollback.
    Redraw(usize),
    Capture(Capture),
}

/// What an upgrade passes on. The screen is not here: it is rebuilt from the log.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedTerminal {
    /// Output that is logged and not drawn, so that its questions are still to be answered.
    undrawn: Text,
    captures: Vec<Capture>,
    awaited: Vec<Awaited>,
}

pub struct Terminal {
    poller: Poller,
    run: RunId,
    screen: Screen<Wanted>,
    clients: Vec<Watched<Viewer>>,
    reader: Reader,
    /// The screen has a new size, which the kernel has not taken yet.
    resize_owed: bool,
    /// Whether it has asked for a turn at drawing, and when its earlier ones are paid for.
    wants_turn: bool,
    paid: Mono,
}

impl Terminal {
    pub fn open(poller: &Poller, run: RunId, dir: &Path, size: TtySize, streams: &Streams) -> Self {
        let mut terminal = Self {
            poller: poller.clone(),
            run,
            screen: Screen::open(dir, size, streams.scrollback.unwrap_or(SCROLLBACK), streams.log_max),
            clients: Vec::new(),
            reader: Reader::new(poller, run, streams.progress.input_bytes == 0),
            resize_owed: false,
            wants_turn: false,
            paid: Mono::default(),
        };
        terminal.ask_for_turn();
        terminal
    }

    pub fn size(&self) -> TtySize {
        self.screen.size()
    }

    pub fn scrollback(&self) -> u32 {
        self.screen.scrollback()
    }

    /// `history` is the rows of scrollback that the client gets first.
    pub fn attach(&mut self, socket: OwnedFd, read_only: bool, history: usize) {
        match Viewer::new(socket, read_only, history) {
            Ok(viewer) => self.clients.push(self.poller.watch(viewer, Wake::Viewers(self.run))),
            Err(error) => tracing::warn!(run = %self.run, %error, "cannot attach a client"),
        }
    }

    /// Disconnects the newest client to free its descriptor, and says whether there was one.
    pub fn drop_client(&mut self) -> bool {
        self.clients.pop().is_some()
    }

    /// The program learns of it at the next [`Self::apply_size`].
    pub fn resize(&mut self, size: TtySize) {
        if self.screen.resize(size) {
            self.resize_owed = true;
            self.clients.iter_mut().for_each(|client| client.redraw());
        }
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

    /// Whether more output may be read. It is `urgent` when somebody waits for the log.
    pub fn has_room(&self, urgent: bool) -> bool {
        self.screen.backlog().len() < if urgent { BACKLOG_MAX } else { BACKLOG }
    }

    /// Takes output that ends at the offset `end`.
    pub fn show(&mut self, bytes: &[u8], end: u64) {
        self.screen.push(bytes, end);
        self.reader.last_output = clock::mono();
    }

    fn ask_for_turn(&mut self) {
        if let Some(due) = self.screen.due().filter(|_| !self.wants_turn) {
            self.wants_turn = true;
            self.poller.wake_in(due.since(clock::mono()), Wake::Screen(self.run));
        }
    }

    /// Takes a turn at drawing, and gives the answers to the program's questions.
    /// The keeper alone answers those, so each is answered once.
    fn draw(&mut self, deadline: Mono, peers: &mut Peers) -> Vec<u8> {
        let mut answers = Vec::new();
        self.wants_turn = false;
        loop {
            match self.screen.work(deadline) {
                Some(Done::Drew(fed)) => {
                    self.clients.iter_mut().for_each(|client| client.show(&fed.shown));
                    answers.extend(fed.answers);
                }
                Some(Done::Changed) => self.clients.iter_mut().for_each(|client| client.redraw()),
                Some(Done::Viewed(Wanted::Redraw(history), Ok(redraw))) => {
                    self.clients.iter_mut().for_each(|client| client.offer_redraw(history, &redraw));
                }
                Some(Done::Viewed(Wanted::Capture(Capture { call, .. }), text)) => peers.reply(call, captured(text)),
                Some(Done::Viewed(Wanted::Redraw(_), Err(_))) | None => {}
            }
            let now = clock::mono();
            if deadline <= now || self.screen.due().is_none_or(|due| now < due) {
                return answers;
            }
        }
    }

    pub fn capture(&mut self, capture: Capture) {
        let view = View::Capture { formatted: capture.formatted, history: capture.history as usize };
        self.screen.ask(view, Wanted::Capture(capture));
    }

    fn captures(&self) -> impl Iterator<Item = Capture> {
        self.screen.asked().filter_map(|wanted| if let Wanted::Capture(it) = wanted { Some(*it) } else { None })
    }

    fn shown(&self) -> Shown {
        Shown { is_current: self.screen.is_current(), takes_pastes: self.screen.bracketed_paste() }
    }

    pub fn await_reader(&mut self, call: Call, within: Option<Duration>) {
        self.reader.awaited.push(Awaited { call, began: clock::mono(), within });
    }

    /// Drops the waits of daemons that are gone.
    pub fn forget_calls(&mut self) {
        self.reader.awaited.clear();
    }

    /// Answers the calls that wait for the program to take input, if it does.
    pub fn look_at_reader(&mut self, master: BorrowedFd<'_>, peers: &mut Peers) {
        self.reader.answer(master, self.shown(), peers);
    }

    /// Whether the Enter after a paste may be written.
    pub fn may_enter(&mut self, master: BorrowedFd<'_>) -> bool {
        self.reader.may_enter(master, self.shown())
    }

    /// What a terminal sends when `text` is pasted into it.
    pub fn paste(&self, text: &[u8]) -> Vec<u8> {
        paste(text, self.screen.bracketed_paste())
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

    /// Sends each client what its socket takes, and has what is left to do done.
    /// Their keys wait in the sockets unless `listening`.
    pub fn flush(&mut self, listening: bool) {
        self.clients.retain_mut(|viewer| {
            let connected = viewer.flush(self.screen.size()).is_ok();
            let mut interest = if listening { Interest::IN } else { Interest::empty() };
            interest.set(Interest::OUT, viewer.has_unsent());
            viewer.want(interest);
            connected
        });
        for history in self.clients.iter().filter_map(|viewer| viewer.wants_redraw()) {
            if !self.screen.asked().any(|wanted| *wanted == Wanted::Redraw(history)) {
                self.screen.ask(View::Redraw { history }, Wanted::Redraw(history));
            }
        }
        self.ask_for_turn();
    }

    /// The run is over. Its last screen is now read from the log.
    pub fn close(&mut self, peers: &mut Peers) {
        let awaited = self.reader.awaited.drain(..).map(|awaited| awaited.call).collect::<Vec<_>>();
        let calls = self.captures().map(|capture| capture.call).chain(awaited);
        calls.for_each(|call| peers.reply(call, Reply::NotHeld));
        self.screen.close(|wanted| matches!(wanted, Wanted::Redraw(_)));
    }

    /// After the run's end: closes each client that has all the output, and says whether any is left.
    pub fn part(&mut self) -> bool {
        self.flush(false);
        self.clients.retain(|client| !(client.is_current() && self.screen.is_current()));
        !self.clients.is_empty()
    }

    /// A client in mid-message is left out, and attaches again by itself.
    pub fn save_viewers<'a>(&'a self, keep: &mut Keep<'a>) -> Vec<SavedViewer> {
        let whole = self.clients.iter().filter(|client| client.is_between_frames());
        whole.map(|client| SavedViewer { fd: keep.add(client.as_fd()), read_only: client.read_only() }).collect()
    }

    pub fn save(&self) -> SavedTerminal {
        SavedTerminal {
            undrawn: Vec::from(self.screen.backlog().clone()).into(),
            captures: self.captures().collect(),
            awaited: self.reader.awaited.clone(),
        }
    }

    /// `end` is the offset after the output that has been read.
    pub fn restore(&mut self, saved: SavedTerminal, end: u64) {
        self.screen.push(saved.undrawn.as_bytes(), end);
        saved.captures.into_iter().for_each(|capture| self.capture(capture));
        self.reader.awaited = saved.awaited;
    }
}

fn captured(text: Result<String, String>) -> Reply {
    match text {
        Ok(text) if text.len() > CAPTURE_MAX => {
            let reason = format!("it has {} bytes, and the limit is {CAPTURE_MAX}; ask for less", text.len());
            Reply::Refused { reason }
        }
        Ok(text) => Reply::Screen { text },
        Err(reason) => Reply::Refused { reason },
    }
}

/// One character is typed instead of pasted, so that it can answer a menu.
fn paste(text: &[u8], bracketed: bool) -> Vec<u8> {
    let lines = text.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let mut typed = lines.collect::<Vec<_>>().join(&b'\r');
    if typed.len() < 2 || !bracketed {
        return typed;
    }
    // With an ESC, the text could end the paste and go on as keys.
    typed.retain(|&byte| byte != 0x1b);
    [b"\x1b[200~", typed.as_slice(), b"\x1b[201~"].concat()
}

#[cfg(test)]
mod tests {
    use super::paste;

    #[test]
    fn a_paste_is_bracketed_on_request_and_cannot_end_itself() {
        assert_eq!(paste(b"a\nb\r\nc", false), b"a\rb\rc");
        assert_eq!(paste(b"a\n\x1b[201~b", true), b"\x1b[200~a\r[201~b\x1b[201~");
        assert_eq!(paste(b"y", true), b"y");
    }
}
