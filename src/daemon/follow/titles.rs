//! The titles that a run gives its terminal, read from its log.

use std::io;
use std::path::PathBuf;

use crate::adapters::agents::Title;
use crate::api::{Stream, Time};
use crate::logs::Reader;

/// The most output that one look reads, the newest.
const MOST_BYTES: u64 = 256 << 10;
/// A longer sequence is not taken for a title.
const TITLE_BYTES: usize = 1024;

/// Finds the moment at which an agent that was asking went back to work.
pub struct Titles {
    logs: PathBuf,
    since: Time,
    offset: Option<u64>,
    meaning: fn(&str) -> Title,
    /// The start of a sequence whose end has not been read yet.
    unfinished: Vec<u8>,
    has_asked: bool,
    resumed: Option<Time>,
}

impl Titles {
    pub fn since(logs: PathBuf, since: Time, meaning: fn(&str) -> Title) -> Self {
        Self { logs, since, offset: None, meaning, unfinished: Vec::new(), has_asked: false, resumed: None }
    }

    /// Reads what is new. It gives nothing unless the agent has asked, and has been working ever since.
    pub fn resumed_at(&mut self) -> io::Result<Option<Time>> {
        let mut reader = Reader::new(self.logs.clone(), Stream::Stdout);
        let (end, known) = (reader.end()?, self.offset.map_or_else(|| reader.offset_since(self.since), Ok)?);
        let mut offset = known.max(end.saturating_sub(MOST_BYTES));
        while offset < end
            && let Some((time, chunk)) = reader.read_timed(offset)?
        {
            offset = chunk.offset + chunk.bytes.len() as u64;
            self.feed(&chunk.bytes, time);
        }
        self.offset = Some(offset);
        Ok(self.resumed)
    }

    /// Begins to look for the next question.
    pub fn forget(&mut self) {
        (self.has_asked, self.resumed) = (false, None);
    }

    fn feed(&mut self, bytes: &[u8], time: Time) {
        let bytes = [&std::mem::take(&mut self.unfinished), bytes].concat();
        for (at, _) in bytes.iter().enumerate().filter(|(_, byte)| **byte == 0x1b) {
            let sequence = &bytes[at..bytes.len().min(at + TITLE_BYTES)];
            let Some(end) = sequence[1..].iter().position(|byte| matches!(byte, 0x07 | 0x1b)) else {
                self.unfinished = if sequence.len() < TITLE_BYTES { sequence.to_vec() } else { Vec::new() };
                continue;
            };
            if let [b']', b'0' | b'2', b';', title @ ..] = &sequence[1..=end] {
                match (self.meaning)(&String::from_utf8_lossy(title)) {
                    Title::Asking => (self.has_asked, self.resumed) = (true, None),
                    Title::Working => self.resumed = self.resumed.or(self.has_asked.then_some(time)),
                    Title::Other => self.forget(),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::agents::Agent;

    fn resumes(output: &str) -> bool {
        let (time, meaning) = (Time::from_micros(1), Agent::Gemini.habits().title.unwrap());
        let [whole, bytewise] = [output.len(), 1].map(|size| {
            let mut titles = Titles::since(PathBuf::new(), time, meaning);
            output.as_bytes().chunks(size).for_each(|piece| titles.feed(piece, time));
            titles.resumed.is_some()
        });
        assert_eq!(whole, bytewise, "{output:?}");
        whole
    }

    #[test]
    fn only_work_that_follows_a_question_and_goes_on_counts_however_the_output_is_cut() {
        let (asking, working, ready) =
            ("\x1b]0;✋ Action\x07text", "\x1b[1m\x1b]2;✦ Working\x1b\\", "\x1b]0;◇ Ready\x07");
        assert!(resumes(&[working, asking, working, working].concat()));
        assert!(!resumes(&[working, working].concat()));
        assert!(!resumes(&[asking, working, ready].concat()));
        assert!(!resumes(&[asking, working, asking].concat()));
        assert!(!resumes(&[asking, "✦ Working"].concat()));
    }
}
