//! Reading the new lines of a transcript, each of which is a JSON object.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::adapters::mirror::{Fields, Sign};

/// How much is read at a first look. What ends a turn is among the last things that are written.
const FIRST_BYTES: u64 = 256 << 10;
/// The most that is read later. If more than this is new, the older part is passed over.
const MOST_BYTES: u64 = 4 << 20;
/// The most signs that one look gives, the newest.
const SIGNS: usize = 256;

/// The signs in the whole lines from `offset` on, and the offset after those lines. This may block.
pub fn read(path: &Path, offset: Option<u64>, meaning: fn(&Fields) -> Vec<Sign>) -> io::Result<(Vec<Sign>, u64)> {
    let mut file = match File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok((Vec::new(), 0)),
        opened => opened?,
    };
    let found = file.metadata()?;
    if !found.is_file() {
        return Ok((Vec::new(), 0));
    }
    // A file that has become shorter was written anew. Half a line is not JSON, so it does no harm to begin in one.
    let start = match offset.filter(|offset| *offset <= found.len()) {
        Some(offset) => offset.max(found.len().saturating_sub(MOST_BYTES)),
        None => found.len().saturating_sub(FIRST_BYTES),
    };
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(start))?;
    file.take(found.len() - start).read_to_end(&mut bytes)?;
    bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
    let lines = bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
    let mut signs: Vec<_> = lines.flat_map(|line| meaning(&line)).collect();
    signs.drain(..signs.len().saturating_sub(SIGNS));
    Ok((signs, start + bytes.len() as u64))
}
