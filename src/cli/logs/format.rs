//! Printing a log's records.

use std::io;

use crate::api::{LogRecord, Result, Stream, Time};
use crate::cli::context::to_json;
use crate::cli::{output, text};

pub enum Format {
    Raw,
    Stamped { mid_line: [bool; 2] },
    JsonLines,
    JsonArray { begun: bool },
}

impl Format {
    pub fn finish(&self) -> Result<()> {
        match self {
            Self::JsonArray { begun } => output::print(if *begun { "\n]\n" } else { "[]\n" }),
            _ => Ok(()),
        }
    }

    pub fn print(&mut self, record: &LogRecord) -> Result<()> {
        match (self, record) {
            (Self::JsonLines, _) => write(Stream::Stdout, (json(record)? + "\n").as_bytes()),
            (Self::JsonArray { begun }, _) => {
                let before = if std::mem::replace(begun, true) { ',' } else { '[' };
                write(Stream::Stdout, format!("{before}\n{}", json(record)?).as_bytes())
            }
            (Self::Raw, LogRecord::Output { stream, data, .. }) => write(*stream, data.as_bytes()),
            (Self::Stamped { mid_line }, LogRecord::Output { stream, time, data, .. }) => {
                write(*stream, &stamp(data.as_bytes(), *time, &mut mid_line[*stream as usize]))
            }
            (_, LogRecord::Dropped { stream, bytes, .. }) => {
                output::note(format_args!("{} of {stream} dropped from the log here", text::count(*bytes, "byte")));
                Ok(())
            }
            (_, LogRecord::Start { .. } | LogRecord::Resized { .. } | LogRecord::Failed { .. } | LogRecord::End) => {
                Ok(())
            }
        }
    }
}

fn stamp(bytes: &[u8], time: Time, mid_line: &mut bool) -> Vec<u8> {
    let (prefix, mut stamped) = (format!("{time} "), Vec::new());
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        if !std::mem::replace(mid_line, !line.ends_with(b"\n")) {
            stamped.extend_from_slice(prefix.as_bytes());
        }
        stamped.extend_from_slice(line);
    }
    stamped
}

fn write(stream: Stream, bytes: &[u8]) -> Result<()> {
    match stream {
        Stream::Stdout => output::stream(io::stdout(), bytes),
        Stream::Stderr => output::stream(io::stderr(), bytes),
    }
}

/// JSON may leave U+0080 to U+009F as they are, but a terminal takes them for control codes.
fn json(record: &LogRecord) -> Result<String> {
    let (mut json, is_c1) = (to_json(record)?, |it: &char| matches!(it, '\u{80}'..='\u{9f}'));
    if !json.is_ascii() && json.contains(|it| is_c1(&it)) {
        json = json.chars().map(|it| if is_c1(&it) { format!("\\u{:04x}", it as u32) } else { it.into() }).collect();
    }
    Ok(json)
}
