//! The file from which the next `wrap --keep` learns where a conversation stands, whenever this one is killed.
//!
//! It is `conversation` in the run's log directory, and holds lines of JSON: an [`Exchange`] with the format's
//! version, and then each [`Event`] since. It is never synced, since no agent outlives the kernel.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::adapters::takeover::{Event, Exchange};

const FILE: &str = "conversation";
const VERSION: u32 = 1;
/// The file is written anew once its events take this much more than its first line.
const SLACK: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Start<T> {
    version: u32,
    exchange: T,
}

pub struct Notes {
    path: PathBuf,
    /// With the bytes that may still be added. None after a failed write.
    file: Option<(File, usize)>,
}

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// The conversation of the run whose logs are in `dir`. None if it has not begun, or a host has had its end.
pub fn load(dir: &Path) -> io::Result<Option<Exchange>> {
    let stored = match fs::read(dir.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        stored => stored?,
    };
    let mut lines = stored.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let Start::<Exchange> { version, mut exchange } = serde_json::from_slice(lines.next().unwrap_or_default())?;
    if version != VERSION {
        return Err(io::Error::other(format!("it has version {version}, which takes a newer vigil")));
    }
    for line in lines {
        exchange.apply(&serde_json::from_slice(line)?);
        exchange.seen.clear();
    }
    Ok(Some(exchange))
}

impl Notes {
    pub fn begin(dir: &Path, exchange: &Exchange) -> io::Result<Self> {
        crate::logs::create_dir(dir)?;
        let mut notes = Self { path: dir.join(FILE), file: None };
        notes.rewrite(exchange).map(|()| notes)
    }

    /// Replaces the file with one that holds only what is still needed.
    pub fn rewrite(&mut self, exchange: &Exchange) -> io::Result<()> {
        let (start, new) = (line(&Start { version: VERSION, exchange })?, self.path.with_extension("new"));
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
        file.write_all(&start)?;
        fs::rename(&new, &self.path)?;
        self.file = Some((file, start.len() + SLACK));
        Ok(())
    }

    /// Adds an event that has led to `exchange`. On a full disk the conversation goes on, and each event tries again.
    pub fn add(&mut self, event: &Event, exchange: &Exchange) {
        self.file = self.file.take().and_then(|(mut file, room)| {
            let line = line(event).ok()?;
            let room = room.checked_sub(line.len())?;
            file.write_all(&line).ok().map(|()| (file, room))
        });
        if self.file.is_none() {
            let _ = self.rewrite(exchange);
        }
    }

    pub fn is_current(&self) -> bool {
        self.file.is_some()
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
}
