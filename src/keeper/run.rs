//! One run that the keeper holds: its process and its streams together.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::input::{Input, Write};
use super::output::Output;
use super::peers::{Call, Peers};
use super::poller::{Poller, Wake};
use super::process::Process;
use super::saved::{Follower, Keep, SavedRun};
use super::terminal::{Capture, Terminal};
use crate::api::{Descriptor, Stream, TtySize, limits};
use crate::crash::crash_point;
use crate::home::Home;
use crate::lifecycle::RunId;
use crate::linux::{pty, reexec};
use crate::logs::{Room, Writer};
use crate::protocol::channel::SharedFd;
use crate::protocol::keeper::{Descriptors, Held, Notice, Progress, Reply, Streams};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// Enough turns to empty a pipe or a terminal. The bound keeps a run that goes on writing from holding the keeper.
const DRAIN_TURNS: usize = 6;

pub struct Run {
    id: RunId,
    pub process: Process,
    log: Writer,
    log_max: u64,
    lossless: bool,
    outputs: [Output; 2],
    input: Input,
    terminal: Option<Box<Terminal>>,
    followers: Vec<Follower>,
    /// `Sync` calls that wait for a delayed log.
    syncs: Vec<Call>,
    released: bool,
}

impl Run {
    /// Keeps the keeper's ends of `descriptors`, and closes the command's.
    pub fn new(
        poller: &Poller,
        home: &Home,
        room: &Room,
        id: RunId,
        process: Process,
        streams: &Streams,
        mut descriptors: Descriptors,
    ) -> Self {
        let outputs = STREAMS.map(|stream| Output::new(poller, id, stream, &mut descriptors));
        let (master, stdin) = (streams.terminal.and(outputs[0].source()), descriptors.remove(&Descriptor::Input));
        drop(descriptors);
        let input = master.cloned().or(stdin.map(Arc::new));
        let input = Input::new(poller, id, input, master.is_some(), streams.progress.input_bytes);
        let size = master.and_then(|master| pty::size(master.as_fd()).ok());
        let size = size.map(TtySize::from).or(streams.terminal);
        Self {
            id,
            process,
            log: Writer::open(home.logs(id), streams, room),
            log_max: streams.log_max,
            lossless: streams.lossless,
            outputs,
            input,
            terminal: size.map(|size| Box::new(Terminal::open(poller, id, &home.logs(id), size, streams))),
            followers: Vec::new(),
            syncs: Vec::new(),
            released: false,
        }
    }

    pub fn progress(&self) -> Progress {
        self.log.progress(self.input.written)
    }

    /// How far the streams will have come when the waiting writes are done.
    pub fn promised(&self) -> Progress {
        self.log.progress(self.input.promised())
    }

    fn streams(&self) -> Streams {
        let (terminal, scrollback) = self.terminal.as_ref().map(|it| (it.size(), it.scrollback())).unzip();
        Streams { log_max: self.log_max, lossless: self.lossless, terminal, scrollback, progress: self.progress() }
    }

    fn stream_descriptors(&self) -> impl Iterator<Item = (Descriptor, &Arc<OwnedFd>)> {
        let input = self.input.pipe().map(|fd| (Descriptor::Input, fd));
        self.outputs.iter().flat_map(Output::descriptors).chain(input)
    }

    /// Tells a new daemon all about the run.
    pub fn brief(&self, peers: &mut Peers) {
        let pidfd = self.process.shared_pidfd().map(|fd| (Descriptor::Pidfd, fd));
        let streams = self.stream_descriptors().map(|(purpose, fd)| (purpose, fd.clone() as SharedFd));
        let (descriptors, fds) = streams.chain(pidfd).unzip();
        let held = Held { pid: self.process.pid, phase: self.process.phase.clone(), streams: self.streams() };
        peers.tell_daemon(&Notice::Holding { run: self.id, held, descriptors }, fds);
    }

    /// Tells the daemon of the process's next phase, if that has come.
    pub fn observe(&mut self, peers: &mut Peers) {
        match self.process.advance() {
            Some(notice @ Notice::Started { .. }) => {
                crash_point!("keeper.launch.executed");
                peers.tell_daemon(&notice, Vec::from_iter(self.process.shared_pidfd()));
                crash_point!("keeper.launch.told");
            }
            Some(notice) => {
                crash_point!("keeper.exit.seen");
                peers.tell_daemon(&notice, Vec::new());
                crash_point!("keeper.exit.told");
            }
            None => {}
        }
    }

    pub fn terminal(&mut self) -> Option<&mut Terminal> {
        self.terminal.as_deref_mut()
    }

    /// The offset after the terminal's output that has been read.
    fn terminal_end(&self) -> u64 {
        self.log.len(Stream::Stdout) + self.log.unwritten(Stream::Stdout).len() as u64
    }

    /// Gives a stream one turn, and says whether it may have more. It is `urgent` when somebody waits for the log.
    fn pump(&mut self, stream: Stream, urgent: bool, peers: &mut Peers) -> bool {
        let output = &mut self.outputs[stream as usize];
        let is_full = self.terminal.as_ref().is_some_and(|terminal| !terminal.has_room(urgent));
        if is_full && stream == Stream::Stdout && !self.released {
            output.pause();
            return false;
        }
        let mut shown = Vec::new();
        let more = output.pump(&mut self.log, |bytes| shown.extend_from_slice(bytes));
        if !shown.is_empty() {
            let end = self.terminal_end();
            self.terminal.iter_mut().for_each(|terminal| terminal.show(&shown, end));
        }
        let (length, progress) = (self.log.len(stream), self.progress());
        for follower in self.followers.extract_if(.., |follower| follower.stream == stream && follower.offset < length)
        {
            peers.reply(follower.call, Reply::Progress(progress));
        }
        if self.terminal.is_some() {
            self.flush(peers);
        }
        more
    }

    /// Logs a stream that was reported ready or is due for a retry.
    pub fn serve_output(&mut self, stream: Stream, peers: &mut Peers) {
        if self.syncs.is_empty() {
            self.pump(stream, false, peers);
        } else {
            self.sync(None, peers);
        }
    }

    /// Answers `call`, and earlier ones, once all the output that can be read now is logged.
    pub fn sync(&mut self, call: Option<Call>, peers: &mut Peers) {
        self.syncs.extend(call);
        self.drain(peers);
        if !self.is_delayed() {
            self.answer_syncs(peers);
        }
    }

    fn answer_syncs(&mut self, peers: &mut Peers) {
        for call in std::mem::take(&mut self.syncs) {
            peers.reply(call, Reply::Progress(self.progress()));
        }
    }

    /// Whether a fault that should pass keeps some output out of the log.
    pub fn is_delayed(&self) -> bool {
        self.outputs.iter().any(|output| output.is_delayed)
    }

    /// Logs all the output that can be read now.
    fn drain(&mut self, peers: &mut Peers) {
        for stream in STREAMS {
            let _ = (0..DRAIN_TURNS).all(|_| self.pump(stream, true, peers));
        }
    }

    pub fn follow(&mut self, follower: Follower, peers: &mut Peers) {
        if self.log.len(follower.stream) > follower.offset {
            peers.reply(follower.call, Reply::Progress(self.progress()));
        } else {
            self.followers.push(follower);
        }
        // The daemon does not say when a follower leaves, so the oldest call is answered to bound the list.
        if self.followers.len() > 2 * limits::CONNECTIONS {
            peers.reply(self.followers.remove(0).call, Reply::Progress(self.progress()));
        }
    }

    /// Drops the calls of daemons that are gone.
    pub fn forget_calls(&mut self) {
        (self.followers, self.syncs) = Default::default();
        self.terminal.iter_mut().for_each(|terminal| terminal.forget_calls());
    }

    pub fn taken(&mut self, stream: Stream, offset: u64, peers: &mut Peers) {
        self.log.taken(stream, offset);
        self.serve_output(stream, peers);
    }

    pub fn close_output(&mut self, stream: Stream, peers: &mut Peers) {
        self.outputs[stream as usize].close_source();
        // A retry for this source may have been all that a call waited for.
        if self.is_delayed() {
            self.sync(None, peers);
        }
    }

    /// Writes what waits for the run, and what waits for its attached clients.
    pub fn flush(&mut self, peers: &mut Peers) {
        if let Some((terminal, master)) = self.terminal.as_mut().zip(self.input.fd()) {
            terminal.look_at_reader(master, peers);
            terminal.apply_size(master).unwrap_or_else(|error| self.input.retry(error));
        }
        let may_enter = |master: BorrowedFd<'_>| self.terminal.as_mut().is_none_or(|it| it.may_enter(master));
        self.input.flush(may_enter, |written| self.log.progress(written), |call, reply| peers.reply(call, reply));
        if let Some(terminal) = &mut self.terminal {
            terminal.flush(!self.input.is_busy());
        }
    }

    /// Passes on what came of the terminal's turn at drawing, and reads on if that made room.
    pub fn after_drawing(&mut self, answers: Vec<u8>, peers: &mut Peers) {
        self.input.answer(answers);
        self.flush(peers);
        if self.outputs[0].is_paused && self.terminal.as_ref().is_some_and(|terminal| terminal.has_room(false)) {
            self.serve_output(Stream::Stdout, peers);
        }
    }

    pub fn await_reader(&mut self, call: Call, within: Option<Duration>, peers: &mut Peers) {
        self.pump(Stream::Stdout, false, peers);
        match self.terminal.as_mut().filter(|_| self.input.fd().is_some()) {
            Some(terminal) => terminal.await_reader(call, within),
            None => peers.reply(call, Reply::Reader { ready: true }),
        }
        self.flush(peers);
    }

    pub fn write(&mut self, call: Call, bytes: Vec<u8>, offset: Option<u64>, close: bool, peers: &mut Peers) {
        // Closing a master would hang the terminal up, so its input ends with a key.
        let keys = (close && self.terminal.is_some()).then(|| Write::uncounted(self.input.end_of_file(&bytes)));
        let write = Write { bytes: bytes.into(), offset, counted: true, call: Some(call), ..Write::default() };
        match keys {
            Some(keys) => self.enqueue(call, [write, keys], peers),
            None => self.enqueue(call, [Write { close, ..write }], peers),
        }
    }

    /// Writes `text` as a person would paste it, and submits it.
    pub fn send(&mut self, call: Call, mut text: Vec<u8>, peers: &mut Peers) {
        let Some(terminal) = &self.terminal else {
            text.push(b'\n');
            return self.write(call, text, None, false, peers);
        };
        let paste = Write { bytes: terminal.paste(&text).into(), counted: true, ..Write::default() };
        let enter = Write { bytes: "\r".into(), counted: true, pause: true, call: Some(call), ..Write::default() };
        self.enqueue(call, [paste, enter], peers);
    }

    fn enqueue<const N: usize>(&mut self, call: Call, writes: [Write; N], peers: &mut Peers) {
        match self.input.refusal(writes.iter().map(|write| write.bytes.as_bytes().len()).sum()) {
            Some(refusal) => peers.reply(call, refusal),
            None => self.input.queue.extend(writes),
        }
        self.flush(peers);
    }

    pub fn attach(
        &mut self,
        socket: OwnedFd,
        size: Option<TtySize>,
        read_only: bool,
        history: Option<u32>,
        peers: &mut Peers,
    ) {
        let Some(terminal) = &mut self.terminal else {
            return;
        };
        if let Some(size) = size.filter(|_| !read_only) {
            terminal.resize(size);
        }
        terminal.attach(socket, read_only, history.map_or(usize::MAX, |rows| rows as usize));
        self.flush(peers);
    }

    pub fn drop_viewer(&mut self) -> bool {
        self.terminal.as_mut().is_some_and(|terminal| terminal.drop_client())
    }

    pub fn serve_viewers(&mut self, peers: &mut Peers) {
        if let Some(terminal) = &mut self.terminal {
            terminal.listen(&mut self.input);
        }
        self.flush(peers);
    }

    pub fn capture(&mut self, capture: Capture, peers: &mut Peers) {
        let _ = (0..DRAIN_TURNS).all(|_| self.pump(Stream::Stdout, false, peers));
        match &mut self.terminal {
            Some(terminal) => terminal.capture(capture),
            None => peers.reply(capture.call, Reply::Refused { reason: "the run has no terminal".into() }),
        }
        self.flush(peers);
    }

    /// The run's end is committed, so the zombie that kept its status can go.
    pub fn release(&mut self, poller: &Poller, peers: &mut Peers) {
        crash_point!("keeper.release.received");
        self.released = true;
        self.process.reap(poller);
        crash_point!("keeper.release.reaped");
        self.log.lift_cap();
        self.drain(peers);
    }

    /// Logs what a released run has left, and says whether its log is now complete.
    pub fn finish(&mut self, peers: &mut Peers) -> bool {
        // A foreground client may have more to log.
        if !self.released || self.outputs.iter().any(Output::is_relayed) {
            return false;
        }
        self.drain(peers);
        !self.is_delayed()
    }

    /// Settles every call and closes every stream. Attached clients may still be owed output.
    pub fn close(mut self, peers: &mut Peers) -> Option<Box<Terminal>> {
        self.input.close();
        self.flush(peers);
        self.answer_syncs(peers);
        let progress = self.progress();
        crash_point!("keeper.release.logged");
        drop(self.outputs);
        peers.tell_daemon(&Notice::Closed { run: self.id, progress }, Vec::new());
        self.followers.iter().for_each(|follower| peers.reply(follower.call, Reply::Progress(progress)));
        self.terminal.iter_mut().for_each(|terminal| terminal.close(peers));
        self.terminal
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedRun {
        SavedRun {
            id: self.id,
            process: self.process.save(keep),
            streams: self.streams(),
            descriptors: self.stream_descriptors().map(|(purpose, fd)| (purpose, keep.add(fd.as_fd()))).collect(),
            writes: self.input.queue.iter().cloned().collect(),
            viewers: self.terminal.as_ref().map(|terminal| terminal.save_viewers(keep)).unwrap_or_default(),
            followers: self.followers.clone(),
            released: self.released,
            syncs: self.syncs.clone(),
            unwritten: STREAMS.map(|stream| self.log.unwritten(stream).to_vec().into()),
            terminal: self.terminal.as_ref().map(|terminal| terminal.save()),
        }
    }

    pub fn restore(poller: &Poller, home: &Home, room: &Room, saved: SavedRun, peers: &mut Peers) -> io::Result<Self> {
        let descriptors = saved.descriptors.into_iter().map(|(purpose, fd)| Ok((purpose, reexec::inherit(fd)?)));
        let process = Process::restore(poller, saved.id, saved.process)?;
        let mut run =
            Self::new(poller, home, room, saved.id, process, &saved.streams, descriptors.collect::<io::Result<_>>()?);
        (run.input.queue, run.followers, run.syncs) = (saved.writes.into(), saved.followers, saved.syncs);
        let is_awaited = saved.released || run.terminal.is_some() || !run.syncs.is_empty() || !run.followers.is_empty();
        for (stream, bytes) in STREAMS.into_iter().zip(saved.unwritten) {
            if !bytes.as_bytes().is_empty() {
                run.log.append(stream, bytes.as_bytes());
            }
            // The previous binary's retries ended with it. A pipe that still has output reports that by itself.
            if is_awaited || !bytes.as_bytes().is_empty() {
                poller.wake_in(Duration::ZERO, Wake::Output(run.id, stream));
            }
        }
        let end = run.terminal_end();
        if let Some((terminal, saved)) = run.terminal.as_mut().zip(saved.terminal) {
            terminal.restore(saved, end);
        }
        for viewer in saved.viewers {
            run.attach(reexec::inherit(viewer.fd)?, None, viewer.read_only, Some(0), peers);
        }
        if saved.released {
            run.released = true;
            run.log.lift_cap();
        }
        run.observe(peers);
        run.flush(peers);
        Ok(run)
    }
}
