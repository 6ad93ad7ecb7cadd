//! A log as text that cannot harm the terminal that it is printed on.

mod filter;
mod transcript;

use std::collections::VecDeque;
use std::time::Duration;

use self::filter::Filter;
pub use self::filter::at_character;
use self::transcript::Transcript;
use crate::api::{LogRecord, Stream, Text, Time, TtySize};
use crate::diagnostics::contain;

/// How often a follower should call [`Plain::settle`], while that holds lines back.
pub const SETTLE: Duration = Duration::from_millis(100);
/// The most bytes of lines that are held for a tail.
const TAIL_BYTES: usize = 64 << 20;

/// What becomes of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It stays byte for byte.
    Raw,
    /// Only its text and colours stay.
    Styled,
    /// Only its text stays.
    Text,
    /// It is a terminal's, and becomes the lines that were drawn.
    Drawn,
}

enum Lane {
    Raw,
    Filtered(Filter),
    Drawn(Box<Transcript>),
}

/// Turns a log's records into records of text. It is an iterator over those that are ready.
pub struct Plain {
    lanes: [Lane; 2],
    size: TtySize,
    /// A terminal's output that is being drawn, and how much of it has been.
    drawing: Option<(Time, Text, usize)>,
    /// The offset after a terminal's output so far, and whether a gap comes next.
    offset: u64,
    cut: bool,
    ready: VecDeque<LogRecord>,
    /// While it is set, only this many of the last lines are kept, and none is given out.
    tail: Option<u64>,
    held_lines: u64,
    held_bytes: usize,
}

impl Plain {
    /// `tail` is the number of drawn lines to keep of all that comes before [`Self::flush`].
    pub fn new(treatments: [Treatment; 2], tail: Option<u64>) -> Self {
        let size = TtySize::default();
        let lanes = treatments.map(|treatment| match treatment {
            Treatment::Raw => Lane::Raw,
            Treatment::Styled | Treatment::Text => Lane::Filtered(Filter::new(treatment == Treatment::Styled)),
            Treatment::Drawn => Lane::Drawn(Box::new(Transcript::new(size))),
        });
        let ready = VecDeque::new();
        Self { lanes, size, drawing: None, offset: 0, cut: false, ready, tail, held_lines: 0, held_bytes: 0 }
    }

    /// Takes the next record. All that is ready must be taken before another is pushed.
    pub fn push(&mut self, record: LogRecord) {
        match record {
            LogRecord::Output { stream, offset, time, data } => match &mut self.lanes[stream as usize] {
                Lane::Raw => self.ready.push_back(LogRecord::Output { stream, offset, time, data }),
                Lane::Filtered(filter) => {
                    let data = filter.feed(data.as_bytes()).into_bytes().into();
                    self.ready.push_back(LogRecord::Output { stream, offset, time, data });
                }
                Lane::Drawn(_) => {
                    let bytes = data.as_bytes();
                    let skipped = if self.cut { bytes.len() - at_character(bytes).len() } else { 0 };
                    (self.offset, self.cut) = (offset + bytes.len() as u64, skipped == bytes.len());
                    self.drawing = Some((time, data, skipped));
                }
            },
            LogRecord::Resized { size, .. } => {
                self.size = size;
                self.transcribe(|transcript| transcript.resize(size));
            }
            LogRecord::Dropped { stream, .. } => {
                self.transcribe(|transcript| transcript.flush(true));
                self.note_gap(stream);
                self.ready.push_back(record);
            }
            _ => self.ready.push_back(record),
        }
    }

    /// The next bytes of a stream do not follow on from the last, and may begin in mid-character.
    pub fn note_gap(&mut self, stream: Stream) {
        match &mut self.lanes[stream as usize] {
            Lane::Raw => {}
            Lane::Filtered(filter) => filter.skip(),
            Lane::Drawn(transcript) => {
                transcript.skip();
                self.cut = true;
            }
        }
    }

    /// How many of a terminal's lines have left its screen.
    pub fn retired(&self) -> u64 {
        if let Lane::Drawn(transcript) = &self.lanes[0] { transcript.retired } else { 0 }
    }

    /// Gives the lines that stayed on a terminal's screen since the last call. Says whether none is held back.
    pub fn settle(&mut self) -> bool {
        self.transcribe(Transcript::settle).unwrap_or(true)
    }

    /// Gives what is on a terminal's screen, and the tail. `is_last` says that no more records come.
    pub fn flush(&mut self, is_last: bool) {
        self.transcribe(|transcript| transcript.flush(is_last));
        self.tail = None;
    }

    /// A panic costs what was on the screen, and the transcript goes on from a blank one.
    fn transcribe<T>(&mut self, act: impl FnOnce(&mut Transcript) -> T) -> Option<T> {
        let Lane::Drawn(transcript) = &mut self.lanes[0] else { return None };
        let result = contain(|| act(transcript));
        let lines = std::mem::take(&mut transcript.lines);
        if result.is_none() {
            **transcript = Transcript::new(self.size);
        }
        for (time, text) in lines {
            let (stream, offset, is_whole) = (Stream::Stdout, self.offset, text.ends_with('\n'));
            (self.held_lines, self.held_bytes) = (self.held_lines + u64::from(is_whole), self.held_bytes + text.len());
            self.ready.push_back(LogRecord::Output { stream, offset, time, data: text.into_bytes().into() });
            self.keep_tail(self.held_lines + u64::from(!is_whole));
        }
        result
    }

    /// Drops what comes before the tail, of the `lines` that are held or begun.
    fn keep_tail(&mut self, mut lines: u64) {
        while self.tail.is_some_and(|tail| lines > tail || self.held_bytes > TAIL_BYTES)
            && let Some(oldest) = self.ready.pop_front()
        {
            if let LogRecord::Output { data, .. } = oldest {
                let ended = u64::from(data.as_bytes().ends_with(b"\n"));
                (lines, self.held_lines) = (lines - ended, self.held_lines - ended);
                self.held_bytes -= data.as_bytes().len();
            }
        }
    }
}

impl Iterator for Plain {
    type Item = LogRecord;

    /// A few bytes can draw a whole screen, so output is drawn only as its lines are taken.
    fn next(&mut self) -> Option<LogRecord> {
        while (self.tail.is_some() || self.ready.is_empty())
            && let Some((time, data, done)) =
                self.drawing.take().filter(|(_, data, done)| *done < data.as_bytes().len())
        {
            let taken = self.transcribe(|transcript| transcript.step(&data.as_bytes()[done..], time));
            self.drawing = Some((time, data, done + taken.unwrap_or(1)));
        }
        if self.tail.is_some() { None } else { self.ready.pop_front() }
    }
}
