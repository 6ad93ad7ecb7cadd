//! HTTP/1.1 on vigil's socket, written by hand so that a test controls every byte and every pause.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::Value;

use super::{Fields, patience};

/// A request that is not sent yet. Each has a connection of its own.
#[derive(Clone)]
pub struct Request {
    socket: PathBuf,
    head: String,
    body: Vec<u8>,
}

impl Request {
    pub fn new(socket: PathBuf, method: &str, path: &str) -> Self {
        let head = format!("{method} {path} HTTP/1.1\r\nHost: vigil\r\nConnection: close\r\n");
        Self { socket, head, body: Vec::new() }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.head += &format!("{name}: {value}\r\n");
        self
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub fn json(self, body: &Value) -> Self {
        self.header("Content-Type", "application/json").body(body.to_string())
    }

    /// Sends it, and does not wait for the answer.
    pub fn write(&self) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(patience()))?;
        stream.set_write_timeout(Some(patience()))?;
        let head = format!("{}Content-Length: {}\r\n\r\n", self.head, self.body.len());
        // A server that refuses a request may answer and close before it has read all of it.
        let _ = stream.write_all(&[head.as_bytes(), &self.body].concat());
        Ok(stream)
    }

    /// Sends it and reads the answer's head. The body is left to be read as it comes.
    pub fn try_stream(&self) -> io::Result<(Response, Body)> {
        Response::read_head(self.write()?)
    }

    /// Sends it and reads the whole answer.
    pub fn try_send(&self) -> io::Result<Response> {
        Response::read(self.write()?)
    }

    #[track_caller]
    pub fn stream(&self) -> (Response, Body) {
        self.try_stream().expect(&self.head)
    }

    #[track_caller]
    pub fn send(&self) -> Response {
        self.try_send().expect(&self.head)
    }

    /// Sends it, and follows the answer as server-sent events.
    #[track_caller]
    pub fn events(&self) -> Events {
        let (response, body) = self.stream();
        assert_eq!(response.status, 200, "{}{}", self.head, io::read_to_string(body).unwrap());
        Events::of(body)
    }
}

/// An answer.
pub struct Response {
    pub status: u16,
    pub body: Vec<u8>,
    headers: Vec<(String, String)>,
}

fn line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    line.strip_suffix("\r\n").map(str::to_owned).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

impl Response {
    /// Reads the answer to what was written on `stream`.
    pub fn read(stream: UnixStream) -> io::Result<Self> {
        let (mut response, mut body) = Self::read_head(stream)?;
        body.read_to_end(&mut response.body)?;
        Ok(response)
    }

    fn read_head(stream: UnixStream) -> io::Result<(Self, Body)> {
        stream.set_read_timeout(Some(patience()))?;
        let mut reader = BufReader::new(stream);
        let status = line(&mut reader)?.split(' ').nth(1).unwrap().parse().unwrap();
        let mut response = Self { status, body: Vec::new(), headers: Vec::new() };
        while let Some((name, value)) = line(&mut reader)?.split_once(':') {
            response.headers.push((name.to_owned(), value.trim().to_owned()));
        }
        let left = response.header("content-length").map_or(0, |length| length.parse().unwrap());
        let chunked = response.header("transfer-encoding") == Some("chunked");
        Ok((response, Body { reader, left, chunked }))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    /// The last event that the answer reflects.
    pub fn seq(&self) -> u64 {
        self.header("vigil-seq").expect("Vigil-Seq").parse().unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let Ok(json) = serde_json::from_slice(&self.body) else { panic!("{}: not JSON: {}", self.status, self.text()) };
        json
    }

    /// Asserts the status, and returns the JSON.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        self.json()
    }

    /// Asserts that the request failed with the error `code`, and returns the message.
    #[track_caller]
    pub fn refused(&self, code: &str) -> String {
        let error = &self.json()["error"];
        assert!(self.status >= 400 && error["code"] == code, "expected {code}: {} {}", self.status, self.text());
        error.text("message").to_owned()
    }
}

/// An answer's body. One that is cut short gives an error, and not an end.
pub struct Body {
    reader: BufReader<UnixStream>,
    /// The bytes left in this chunk, or in the body.
    left: usize,
    /// Whether another chunk follows.
    chunked: bool,
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 && self.chunked {
            let size = line(&mut self.reader)?;
            if !size.is_empty() {
                self.left = usize::from_str_radix(&size, 16).map_err(io::Error::other)?;
                self.chunked = self.left > 0;
            }
        }
        let wanted = self.left.min(buffer.len());
        if wanted == 0 {
            return Ok(0);
        }
        match self.reader.read(&mut buffer[..wanted])? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            length => {
                self.left -= length;
                Ok(length)
            }
        }
    }
}

/// Server-sent events. They end when the connection does, or is silent for longer than [`patience`].
pub struct Events {
    /// The `id:` of the last event.
    pub last_id: String,
    lines: io::Lines<BufReader<Body>>,
}

impl Events {
    pub fn of(body: Body) -> Self {
        Self { last_id: String::new(), lines: BufReader::new(body).lines() }
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut data = None;
        loop {
            match self.lines.next()?.ok()?.split_once(':') {
                Some(("id", id)) => id.trim().clone_into(&mut self.last_id),
                Some(("data", json)) => data = Some(serde_json::from_str(json).expect(json)),
                None if data.is_some() => return data,
                _ => {}
            }
        }
    }
}
