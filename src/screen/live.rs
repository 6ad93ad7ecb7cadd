//! The screen of a live run, as the keeper holds it.
//!
//! Nothing here is done when it is asked for. Output and requests wait, and [`Screen::work`] deals with them for as
//! long as the keeper allows. A panic is kept in here too: the screen is then rebuilt from the log.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use super::emulator::{Emulator, Fed, emulated};
use super::steps;
use super::stored::{self, Place};
use crate::api::TtySize;
use crate::backoff::Backoff;
use crate::diagnostics::contain;
use crate::lifecycle::Mono;
use crate::linux::clock;

/// A checkpoint is written after this much output, or this much time spent on drawing. That bounds a rebuild.
const UNSAVED_BYTES: u64 = 1 << 20;
const UNSAVED_TIME: Duration = Duration::from_secs(1);
/// How long a request waits for the output that came before it. It then goes ahead of a flood.
const PATIENCE: Duration = Duration::from_secs(1);

/// What can be made of a screen. `history` is in rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Redraw { history: usize },
    Capture { formatted: bool, history: usize },
}

/// What came of [`Screen::work`].
#[derive(Debug)]
pub enum Done<T> {
    Drew(Fed),
    /// It has a new size or was rebuilt, so what viewers show no longer fits.
    Changed,
    /// A view, with the tag that it was asked for with. The error says why there is none.
    Viewed(T, Result<String, String>),
}

/// When a request's turn has come: after the output before `offset`, or at `latest`.
#[derive(Clone, Copy, Debug)]
struct Turn {
    offset: u64,
    latest: Mono,
}

enum Outcome {
    Rebuilt { saved: u64 },
    Resized,
    Saved,
    Viewed(String),
}

/// Work of many steps. It has the emulator until it is done.
type Job = Pin<Box<dyn Future<Output = io::Result<(Box<Emulator>, Outcome)>>>>;

enum State<T> {
    /// To be rebuilt from the log, and not before this time.
    Missing(Mono),
    Idle(Box<Emulator>),
    /// With the tag of the view that it makes.
    Busy(Job, Option<T>),
}

pub struct Screen<T> {
    dir: Rc<Path>,
    scrollback: u32,
    /// The size that it has, or will have after `resize`.
    size: TtySize,
    resize: Option<Turn>,
    /// The size at which a log with no checkpoint begins.
    first_size: TtySize,
    state: State<T>,
    views: VecDeque<(Turn, View, T)>,
    /// Output that is not drawn yet, and the offset after it.
    backlog: VecDeque<u8>,
    end: u64,
    /// The offset of the checkpoint, how far past it the log is sure to reach back, and the time spent since.
    saved: u64,
    log_keeps: u64,
    unsaved_time: Duration,
    save_owed: bool,
    /// Output that a rebuild must leave out, because the emulator panicked on it.
    poisoned: usize,
    bracketed_paste: bool,
    backoff: Backoff,
    /// The run is over, so its directory may be deleted at any time.
    closed: bool,
}

impl<T> Screen<T> {
    /// It goes on from the log in `dir`, which keeps at most `log_max` bytes.
    pub fn open(dir: &Path, size: TtySize, scrollback: u32, log_max: u64) -> Self {
        Self {
            dir: dir.into(),
            scrollback,
            size: emulated(size),
            resize: None,
            first_size: emulated(size),
            state: State::Missing(Mono::default()),
            views: VecDeque::new(),
            backlog: VecDeque::new(),
            end: 0,
            saved: 0,
            log_keeps: (log_max / 4).clamp(1, UNSAVED_BYTES),
            unsaved_time: Duration::ZERO,
            save_owed: false,
            poisoned: 0,
            bracketed_paste: false,
            backoff: Backoff::default(),
            closed: false,
        }
    }

    /// Takes output that ends at the offset `end`.
    pub fn push(&mut self, bytes: &[u8], end: u64) {
        self.backlog.extend(bytes);
        self.end = end;
    }

    pub fn backlog(&self) -> &VecDeque<u8> {
        &self.backlog
    }

    /// The offset of the first byte that is not drawn.
    fn drawn(&self) -> u64 {
        self.end.saturating_sub(self.backlog.len() as u64)
    }

    pub fn size(&self) -> TtySize {
        self.size
    }

    pub fn scrollback(&self) -> u32 {
        self.scrollback
    }

    /// Whether the program has asked for bracketed pastes, in the output that is drawn.
    pub fn bracketed_paste(&self) -> bool {
        self.bracketed_paste
    }

    fn turn(&self) -> Turn {
        Turn { offset: self.end, latest: clock::mono() + PATIENCE }
    }

    /// Says whether the size changes.
    pub fn resize(&mut self, size: TtySize) -> bool {
        let before = std::mem::replace(&mut self.size, emulated(size));
        if self.size != before {
            // Without this note, only `logs --plain` wraps lines in the wrong place.
            let end = stored::log_end(&self.dir).unwrap_or(0).max(self.end);
            let _ = stored::add_size(&self.dir, before, Place { offset: end, size: self.size });
            self.resize = self.resize.or(Some(self.turn()));
        }
        self.size != before
    }

    /// Asks for a view of the screen as the output so far leaves it.
    pub fn ask(&mut self, view: View, tag: T) {
        self.views.push_back((self.turn(), view, tag));
    }

    /// The tags of the views that are owed.
    pub fn asked(&self) -> impl Iterator<Item = &T> {
        let begun = if let State::Busy(_, tag) = &self.state { tag.as_ref() } else { None };
        begun.into_iter().chain(self.views.iter().map(|(_, _, tag)| tag))
    }

    /// Nothing more is stored, and only the views that are `still_wanted` are made.
    pub fn close(&mut self, still_wanted: impl Fn(&T) -> bool) {
        self.closed = true;
        self.views.retain(|(_, _, tag)| still_wanted(tag));
        if let State::Busy(_, tag) = &mut self.state {
            tag.take_if(|tag| !still_wanted(tag));
        }
    }

    /// From when there is something for [`Self::work`] to do.
    pub fn due(&self) -> Option<Mono> {
        match self.state {
            State::Missing(due) => Some(due),
            State::Idle(_) if self.is_current() && self.views.is_empty() && !self.must_save() => None,
            State::Idle(_) | State::Busy(..) => Some(Mono::default()),
        }
    }

    /// Whether all the output is drawn, at the right size.
    pub fn is_current(&self) -> bool {
        matches!(self.state, State::Idle(_)) && self.backlog.is_empty() && self.resize.is_none()
    }

    fn must_save(&self) -> bool {
        let unsaved = self.drawn().saturating_sub(self.saved);
        let enough = if self.backlog.is_empty() { self.log_keeps } else { UNSAVED_BYTES };
        let owed = self.save_owed && self.end > 0 && self.backlog.is_empty() || unsaved >= enough;
        !self.closed && (owed || self.unsaved_time >= UNSAVED_TIME)
    }

    /// Takes at least one step, and more until `deadline` or until there is something to tell.
    pub fn work(&mut self, deadline: Mono) -> Option<Done<T>> {
        match std::mem::replace(&mut self.state, State::Missing(Mono::default())) {
            State::Missing(due) if due > clock::mono() => self.state = State::Missing(due),
            State::Missing(_) => match self.rebuild() {
                Ok(job) => self.state = State::Busy(job, None),
                Err(error) => return self.failed(&error),
            },
            State::Idle(emulator) => return self.begin(emulator, deadline),
            State::Busy(job, tag) => return self.resume(job, tag, deadline),
        }
        None
    }

    fn rebuild(&mut self) -> io::Result<Job> {
        if self.backlog.is_empty() {
            self.end = self.end.max(stored::log_end(&self.dir)?);
        }
        let (dir, size, scrollback) = (self.dir.clone(), self.first_size, self.scrollback);
        let until = self.drawn().saturating_sub(self.poisoned as u64);
        Ok(Box::pin(async move {
            let (emulator, saved) = stored::rebuild(&dir, size, scrollback, until).await?;
            Ok((Box::new(emulator), Outcome::Rebuilt { saved }))
        }))
    }

    /// A rebuild met a fault. It is tried again, and a request does not wait for that for ever.
    fn failed(&mut self, error: &io::Error) -> Option<Done<T>> {
        let now = clock::mono();
        self.state = State::Missing(now + self.backoff.failed());
        self.views.front().filter(|(turn, ..)| turn.latest <= now)?;
        let (.., tag) = self.views.pop_front()?;
        Some(Done::Viewed(tag, Err(format!("cannot read the screen from the log: {error}"))))
    }

    fn begin(&mut self, mut emulator: Box<Emulator>, deadline: Mono) -> Option<Done<T>> {
        let (drawn, now) = (self.drawn(), clock::mono());
        if emulator.is_mid_sequence() {
            return self.draw(emulator, now, deadline);
        }
        let has_come = |turn: &Turn| turn.offset <= drawn || turn.latest <= now;
        let (job, tag): (Job, _) = if self.resize.take_if(|turn| has_come(turn)).is_some() {
            let size = self.size;
            let job = async move {
                emulator.resize(size).await;
                Ok((emulator, Outcome::Resized))
            };
            (Box::pin(job), None)
        } else if self.views.front().is_some_and(|(turn, ..)| has_come(turn))
            && let Some((_, view, tag)) = self.views.pop_front()
        {
            let job = async move {
                let text = match view {
                    View::Redraw { history } => emulator.redraw(history).await,
                    View::Capture { formatted, history } => emulator.capture(formatted, history).await,
                };
                Ok((emulator, Outcome::Viewed(text)))
            };
            (Box::pin(job), Some(tag))
        } else if self.must_save() {
            let dir = self.dir.clone();
            let job = async move {
                // On a full disk the older checkpoint stays, and a rebuild replays more.
                let _ = stored::save(&dir, &emulator, drawn).await;
                Ok((emulator, Outcome::Saved))
            };
            (Box::pin(job), None)
        } else {
            return self.draw(emulator, now, deadline);
        };
        self.resume(job, tag, deadline)
    }

    fn draw(&mut self, mut emulator: Box<Emulator>, began: Mono, deadline: Mono) -> Option<Done<T>> {
        let (drawn, mut fed, mut taken) = (self.drawn(), Fed::default(), 0);
        // Output that came after a resize is drawn at the new size.
        let most = self.resize.map_or(usize::MAX, |turn| turn.offset.saturating_sub(drawn).max(1) as usize);
        let bytes = self.backlog.as_slices().0;
        let bytes = &bytes[..bytes.len().min(most)];
        let survived = contain(|| {
            while taken < bytes.len() {
                let was_mid_sequence = emulator.is_mid_sequence();
                taken += emulator.step(&bytes[taken..], &mut fed);
                // In a flood of long sequences, the end of one is the only chance for other work.
                if was_mid_sequence && !emulator.is_mid_sequence() || deadline <= clock::mono() {
                    break;
                }
            }
        });
        if survived.is_some() {
            self.bracketed_paste = emulator.bracketed_paste();
            self.state = State::Idle(emulator);
        } else {
            // The step that failed went no further than the next sequence.
            let rest = &bytes[taken..];
            self.poisoned = rest.iter().skip(1).position(|&byte| byte == 0x1b).map_or(rest.len(), |before| before + 1);
            taken += self.poisoned;
        }
        self.backlog.drain(..taken);
        if self.backlog.is_empty() {
            self.backlog.shrink_to(256);
        }
        self.unsaved_time += clock::mono().since(began);
        Some(Done::Drew(fed))
    }

    fn resume(&mut self, mut job: Job, tag: Option<T>, deadline: Mono) -> Option<Done<T>> {
        let stepped = contain(|| {
            loop {
                match steps::step(job.as_mut()) {
                    None if clock::mono() < deadline => {}
                    finished => return finished,
                }
            }
        });
        let (mut emulator, outcome) = match stepped {
            Some(Some(Ok(finished))) => finished,
            Some(Some(Err(error))) => return self.failed(&error),
            Some(None) => {
                self.state = State::Busy(job, tag);
                return None;
            }
            // The log would lead to the same panic, so the screen begins again, blank.
            None => {
                self.state = State::Idle(Box::new(Emulator::new(self.size, self.scrollback)));
                (self.save_owed, self.poisoned) = (true, 0);
                return Some(tag.map_or(Done::Changed, |tag| Done::Viewed(tag, Err("its emulator failed".into()))));
            }
        };
        let done = match outcome {
            Outcome::Rebuilt { saved } => {
                // The first checkpoint has the size, and one after a panic keeps the next keeper from meeting it.
                (self.saved, self.save_owed) = (saved, saved == 0);
                if std::mem::take(&mut self.poisoned) > 0 {
                    emulator.skip();
                    self.unsaved_time = UNSAVED_TIME;
                }
                if emulator.size() != self.size {
                    self.resize = self.resize.or(Some(Turn { offset: self.drawn(), ..self.turn() }));
                }
                self.bracketed_paste = emulator.bracketed_paste();
                self.backoff.reset();
                Some(Done::Changed)
            }
            // The log does not replay resizes, so a checkpoint comes before any more of it is drawn.
            Outcome::Resized => {
                self.unsaved_time = UNSAVED_TIME;
                Some(Done::Changed)
            }
            Outcome::Saved => {
                (self.saved, self.unsaved_time, self.save_owed) = (self.drawn(), Duration::ZERO, false);
                None
            }
            Outcome::Viewed(text) => tag.map(|tag| Done::Viewed(tag, Ok(text))),
        };
        self.state = State::Idle(emulator);
        done
    }
}
