//! The end of a finished stream as JSON, made a chunk at a time so that its size costs no memory and delays nobody.

use std::str::from_utf8;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};

use super::source::Source;
use crate::api::{Code, Result, Stream};
use crate::logs::{Chunk, Reader};

pub struct Tail {
    source: Source,
    stream: Stream,
    reader: Reader,
    /// The next byte to read, and the stream's length.
    offset: u64,
    end: u64,
    is_utf8: bool,
    /// Read, and too little to encode: a part of a character, or of three bytes.
    rest: Vec<u8>,
}

/// How many of `bytes` are whole characters, if what follows them could be the start of another.
fn whole_characters(bytes: &[u8]) -> Option<usize> {
    from_utf8(bytes)
        .map_or_else(|error| error.error_len().is_none().then(|| error.valid_up_to()), |text| Some(text.len()))
}

impl Tail {
    /// Finds up to `most` bytes that reach `end` with no gap. Text that is cut begins at a whole character.
    pub async fn find(source: &Source, stream: Stream, end: u64, most: u64) -> Result<Self> {
        let (source, reader, offset) = (source.clone(), source.reader(stream), end.saturating_sub(most));
        let mut tail = Self { source, stream, reader, offset, end, is_utf8: true, rest: Vec::new() };
        let (mut start, mut torn) = (offset, 0);
        while tail.offset < end {
            let expected = tail.offset;
            let Some(Chunk { offset, mut bytes }) = tail.read().await? else {
                return Ok(Self { offset: end, is_utf8: true, rest: Vec::new(), ..tail });
            };
            if offset > expected || offset == start {
                let continues = |byte: &&u8| offset > 0 && **byte & 0xc0 == 0x80;
                (start, torn) = (offset, bytes.iter().take(3).take_while(continues).count());
                (tail.is_utf8, tail.rest) = (true, Vec::new());
                bytes.drain(..torn);
            }
            tail.rest.append(&mut bytes);
            let whole = whole_characters(&tail.rest);
            tail.is_utf8 &= whole.is_some();
            tail.rest.drain(..whole.unwrap_or(tail.rest.len()));
        }
        let is_utf8 = tail.is_utf8 && tail.rest.is_empty();
        Ok(Self { offset: start + if is_utf8 { torn as u64 } else { 0 }, is_utf8, rest: Vec::new(), ..tail })
    }

    /// `,"stdout_dropped":N,"stdout":TEXT`, to follow other fields of an object.
    pub fn fields(self) -> impl futures_util::Stream<Item = Result<Vec<u8>>> {
        let (open, close) = if self.is_utf8 { ("\"", "\"") } else { ("{\"base64\":\"", "\"}") };
        let head = format!(",\"{0}_dropped\":{1},\"{0}\":{open}", self.stream, self.offset);
        let pieces = stream::try_unfold(self, |mut tail| async { Ok(tail.piece().await?.map(|piece| (piece, tail))) });
        stream::iter([Ok(head.into_bytes())]).chain(pieces).chain(stream::iter([Ok(close.into())]))
    }

    async fn read(&mut self) -> Result<Option<Chunk>> {
        tokio::task::yield_now().await;
        let chunk = self.reader.read(self.offset).map_err(|error| self.source.unusable(&error))?;
        self.offset = chunk.as_ref().map_or(self.end, |chunk| chunk.offset + chunk.bytes.len() as u64);
        Ok(chunk)
    }

    async fn piece(&mut self) -> Result<Option<Vec<u8>>> {
        let expected = self.offset;
        if expected >= self.end {
            return Ok(None);
        }
        let gone = || Code::NotFound.error("the command's log was deleted while it was read");
        let mut chunk = self.read().await?.filter(|chunk| chunk.offset == expected).ok_or_else(gone)?;
        self.rest.append(&mut chunk.bytes);
        let whole = match self.is_utf8 {
            true => whole_characters(&self.rest).ok_or_else(gone)?,
            false if self.offset < self.end => self.rest.len() / 3 * 3,
            false => self.rest.len(),
        };
        let bytes: Vec<_> = self.rest.drain(..whole).collect();
        if !self.is_utf8 {
            return Ok(Some(STANDARD.encode(bytes).into_bytes()));
        }
        let quoted = serde_json::Value::from(String::from_utf8_lossy(&bytes)).to_string();
        Ok(Some(quoted.as_bytes()[1..quoted.len() - 1].to_vec()))
    }
}
