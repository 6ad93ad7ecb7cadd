//! Writing to a run's stdin or terminal, in order, as fast as the run reads.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::termios::{SpecialCodeIndex, tcgetattr};
use serde::{Deserialize, Serialize};

use super::peers::Call;
use super::poller::{Interest, Poller, Wake, Watched, never_block};
use crate::api::Text;
use crate::backoff::may_pass;
use crate::lifecycle::RunId;
use crate::protocol::keeper::{Progress, Reply};

/// The most bytes that wait for one run. Calls past it are refused.
const QUEUE_MAX: usize = 64 << 20;
/// With this much waiting, attached clients are not read and the terminal's answers are dropped.
const BUSY: usize = 64 << 10;

/// Bytes that wait their turn. An upgrade passes this on as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Write {
    pub bytes: Text,
    /// How many of them are written or skipped.
    pub done: usize,
    /// The position in the run's input at which `bytes` begin. When the write's turn comes, it is used to
    /// skip what an earlier try has written already.
    pub offset: Option<u64>,
    /// Whether they count towards `input_bytes`, which keystrokes and the terminal's answers do not.
    pub counted: bool,
    /// They are the Enter after a paste, and wait until the program has taken that in.
    pub pause: bool,
    pub close: bool,
    pub call: Option<Call>,
}

impl Write {
    pub fn uncounted(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), ..Self::default() }
    }

    fn rest(&self) -> &[u8] {
        self.bytes.as_bytes().get(self.done..).unwrap_or_default()
    }
}

#[derive(Debug)]
pub struct Input {
    poller: Poller,
    wake: Wake,
    fd: Option<Arc<OwnedFd>>,
    /// `fd` is a terminal's master, which the run's output is read from too.
    is_terminal: bool,
    /// Set while a write waits for the run to read.
    blocked: Option<Watched<Arc<OwnedFd>>>,
    pub queue: VecDeque<Write>,
    /// `input_bytes`.
    pub written: u64,
}

impl Input {
    pub fn new(poller: &Poller, run: RunId, fd: Option<Arc<OwnedFd>>, is_terminal: bool, written: u64) -> Self {
        fd.iter().for_each(never_block);
        let (poller, wake, queue) = (poller.clone(), Wake::Input(run), VecDeque::new());
        Self { poller, wake, fd, is_terminal, blocked: None, queue, written }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(|fd| fd.as_fd())
    }

    /// The run's stdin, unless that is a terminal.
    pub fn pipe(&self) -> Option<&Arc<OwnedFd>> {
        self.fd.as_ref().filter(|_| !self.is_terminal)
    }

    fn waiting(&self) -> usize {
        self.queue.iter().map(|write| size_of::<Write>() + write.rest().len()).sum()
    }

    /// What `written` will be when the queue is empty.
    pub fn promised(&self) -> u64 {
        self.queue.iter().filter(|write| write.counted).fold(self.written, |end, write| match write.offset {
            Some(offset) if offset > end => end,
            Some(offset) => end.max(offset + write.rest().len() as u64),
            None => end + write.rest().len() as u64,
        })
    }

    pub fn is_busy(&self) -> bool {
        self.waiting() >= BUSY
    }

    /// Why `count` more bytes cannot be queued.
    pub fn refusal(&self, count: usize) -> Option<Reply> {
        let waiting = self.waiting();
        let reason = || format!("the run is not reading its input, of which {waiting} bytes are waiting already");
        (waiting + count > QUEUE_MAX).then(|| Reply::Refused { reason: reason() })
    }

    /// The keys that end a terminal's input after `text`. The first only submits an unfinished line.
    pub fn end_of_file(&self, text: &[u8]) -> Vec<u8> {
        let modes = self.fd().and_then(|fd| tcgetattr(fd).ok());
        let key = modes.map_or(0x04, |modes| modes.special_codes[SpecialCodeIndex::VEOF]);
        vec![key; if matches!(text.last(), None | Some(b'\n' | b'\r')) { 1 } else { 2 }]
    }

    /// Queues the terminal's answers. They pass an Enter that waits, since the program may need them first.
    pub fn answer(&mut self, answers: Vec<u8>) {
        if !answers.is_empty() && !self.is_busy() {
            let place = if self.queue.front().is_some_and(|write| write.pause) { 0 } else { self.queue.len() };
            self.queue.insert(place, Write::uncounted(answers));
        }
    }

    /// Has the run flushed again after a backoff.
    pub fn retry(&self, error: impl std::fmt::Display) {
        self.poller.retry(self.wake, error);
    }

    /// Nothing more is written. The next [`Self::flush`] answers what waits.
    pub fn close(&mut self) {
        (self.fd, self.blocked) = (None, None);
    }

    /// Writes what the run takes now, and answers each call that is settled.
    pub fn flush(
        &mut self,
        mut may_enter: impl FnMut(BorrowedFd<'_>) -> bool,
        progress: impl Fn(u64) -> Progress,
        mut answer: impl FnMut(Call, Reply),
    ) {
        while let Some(mut write) = self.queue.pop_front() {
            write.pause = write.pause && self.fd().is_some_and(|fd| !may_enter(fd));
            if write.pause {
                self.blocked = None;
                return self.queue.push_front(write);
            }
            let Some(result) = self.attempt(&mut write) else {
                return self.queue.push_front(write);
            };
            if result.is_ok() && write.close {
                self.close();
            }
            if let Some(call) = write.call {
                answer(call, result.err().unwrap_or_else(|| Reply::Progress(progress(self.written))));
            }
        }
        self.queue.shrink_to_fit();
        self.blocked = None;
    }

    /// None means that it has to wait.
    fn attempt(&mut self, write: &mut Write) -> Option<Result<(), Reply>> {
        if let Some(offset) = write.offset.take() {
            let Some(repeated) = self.written.checked_sub(offset) else {
                let reason = format!("offset {offset} would leave a gap; the input is at {}", self.written);
                return Some(Err(Reply::Refused { reason }));
            };
            write.done = usize::try_from(repeated).unwrap_or(usize::MAX);
        }
        while !write.rest().is_empty() {
            let Some(fd) = self.fd.clone() else {
                return Some(Err(Reply::InputClosed));
            };
            match rustix::io::write(&fd, write.rest()) {
                Ok(count) => {
                    write.done += count;
                    self.written += if write.counted { count as u64 } else { 0 };
                }
                Err(Errno::AGAIN) => {
                    self.watch_for_room(fd);
                    return None;
                }
                Err(errno) if may_pass(&errno.into()) => {
                    self.blocked = None;
                    self.retry(errno);
                    return None;
                }
                Err(Errno::PIPE) => self.close(),
                Err(_) => return Some(Err(Reply::InputClosed)),
            }
        }
        Some(Ok(()))
    }

    fn watch_for_room(&mut self, fd: Arc<OwnedFd>) {
        if self.blocked.is_none() {
            // epoll takes each descriptor once, and has a master already for its output.
            match if self.is_terminal { fd.try_clone().map(Arc::new) } else { Ok(fd) } {
                Ok(fd) => self.blocked = Some(self.poller.adopt(fd, self.wake)),
                Err(error) => self.retry(error),
            }
        }
        // Edge-triggered, since a full terminal whose slave is closed reports its hang-up for ever.
        self.blocked.iter_mut().for_each(|fd| fd.want(Interest::OUT | Interest::ET));
    }
}
