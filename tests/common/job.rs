//! Commands that a test runs. None can hang the test or outlive it.

use std::fmt;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use serde_json::Value;

use super::{Fields, Process, Signal, janitor, patience};

/// Ways to run a command with both outputs captured.
pub trait Run {
    /// Starts it with a pipe as its stdin.
    fn job(&mut self) -> Job;

    /// Runs it to its end with an empty stdin.
    #[track_caller]
    fn finish(&mut self) -> Output {
        self.job().finish()
    }
}

impl Run for Command {
    fn job(&mut self) -> Job {
        Job::start(self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }
}

/// What a stream has given so far, read by a thread of its own.
#[derive(Clone, Default)]
pub(super) struct Captured(Arc<(Mutex<Bytes>, Condvar)>);

#[derive(Default)]
struct Bytes {
    read: Vec<u8>,
    open: bool,
}

impl Captured {
    pub(super) fn from(mut stream: impl Read + Send + 'static) -> Self {
        let captured = Self::default();
        captured.0.0.lock().unwrap().open = true;
        let shared = captured.0.clone();
        thread::spawn(move || {
            let mut chunk = vec![0; 64 << 10];
            while let Ok(length @ 1..) = stream.read(&mut chunk) {
                shared.0.lock().unwrap().read.extend(&chunk[..length]);
                shared.1.notify_all();
            }
            shared.0.lock().unwrap().open = false;
            shared.1.notify_all();
        });
        captured
    }

    pub(super) fn so_far(&self) -> Vec<u8> {
        self.0.0.lock().unwrap().read.clone()
    }

    /// Waits until `enough` holds or the stream ends. The error is what a stream that hangs has given.
    pub(super) fn wait(&self, mut enough: impl FnMut(&[u8]) -> bool) -> Result<Vec<u8>, String> {
        let (bytes, changed) = &*self.0;
        let waiting = |bytes: &mut Bytes| bytes.open && !enough(&bytes.read);
        let (bytes, waited) = changed.wait_timeout_while(bytes.lock().unwrap(), patience(), waiting).unwrap();
        if waited.timed_out() { Err(excerpt(&bytes.read)) } else { Ok(bytes.read.clone()) }
    }

    #[track_caller]
    pub(super) fn expect(&self, text: &str) -> String {
        let has = |bytes: &[u8]| bytes.windows(text.len()).any(|window| window == text.as_bytes());
        match self.wait(has) {
            Ok(bytes) if has(&bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Ok(bytes) => panic!("the output ended without {text:?}: {}", excerpt(&bytes)),
            Err(seen) => panic!("gave up waiting for {text:?}: {seen}"),
        }
    }
}

/// The end of some output, for a failure's message.
fn excerpt(bytes: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(4096)..]))
}

/// A suite that was started with `&` or `nohup` ignores some signals, and its commands would too.
#[allow(unsafe_code)]
fn ignoring_nothing(command: &mut Command) -> &mut Command {
    // SAFETY: `signal` may be called between fork and exec, and no handler is installed.
    unsafe {
        command.pre_exec(|| {
            for signal in 1..=libc::SIGSYS {
                libc::signal(signal, libc::SIG_DFL);
            }
            Ok(())
        })
    }
}

/// A command that is running. Dropping it kills it.
pub struct Job {
    pub process: Process,
    child: Child,
    line: String,
    stdout: Captured,
    stderr: Captured,
}

impl Job {
    /// Starts `command` with the descriptors that it was given, and captures the outputs that are `piped`.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
        let line: String = format!("{words:?}").chars().take(1000).collect();
        janitor::mark(command);
        let mut child =
            ignoring_nothing(command).spawn().unwrap_or_else(|error| panic!("cannot start {line}: {error}"));
        let stdout = child.stdout.take().map(Captured::from).unwrap_or_default();
        let stderr = child.stderr.take().map(Captured::from).unwrap_or_default();
        Self { process: Process::open(child.id()), child, line, stdout, stderr }
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(bytes.as_ref()).unwrap();
    }

    /// Takes the writing end of its stdin. Dropping that ends the input.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Waits until its stdout contains `text`, and returns all of it so far.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        self.stdout.expect(text)
    }

    /// The same for its stderr.
    #[track_caller]
    pub fn expect_stderr(&self, text: &str) -> String {
        self.stderr.expect(text)
    }

    /// Waits for its end, and leaves its stdin as it is.
    #[track_caller]
    pub fn status(&mut self) -> ExitStatus {
        if !self.process.ends() {
            let (stdout, stderr) = (excerpt(&self.stdout.so_far()), excerpt(&self.stderr.so_far()));
            panic!("{} hangs\nstdout: {stdout}\nstderr: {stderr}", self.line);
        }
        self.child.wait().unwrap()
    }

    /// Ends its input, and waits for its end and for the end of both outputs.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.child.stdin = None;
        let status = self.status();
        match (self.stdout.wait(|_| false), self.stderr.wait(|_| false)) {
            (Ok(stdout), Ok(stderr)) => Output { status, stdout, stderr, line: self.line.clone() },
            (Err(seen), _) | (_, Err(seen)) => {
                panic!("{} ended, but something holds its output open: {seen}", self.line)
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.process.signal(Signal::KILL);
        if self.process.ends() {
            let _ = self.child.wait();
        }
    }
}

/// What a command left.
pub struct Output {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    line: String,
}

impl Output {
    /// The status as a shell gives it.
    pub fn code(&self) -> i32 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap()
    }

    /// Asserts the status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code(), code, "{self:?}");
        self
    }

    /// Asserts success.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    pub fn out(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub fn err(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    /// Stdout as one JSON document.
    #[track_caller]
    pub fn json(&self) -> Value {
        let Ok(json) = serde_json::from_slice(&self.stdout) else { panic!("stdout is not JSON: {self:?}") };
        json
    }

    /// Stdout as one JSON document a line.
    pub fn json_lines(&self) -> Vec<Value> {
        self.out().lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Asserts that a `--json` command failed with the error `code`, and returns the message.
    #[track_caller]
    pub fn refused(&self, code: &str) -> String {
        let body: Value = serde_json::from_slice(&self.stderr).unwrap_or_default();
        assert!(!self.status.success() && body["error"]["code"] == code, "expected {code}: {self:?}");
        body["error"].text("message").to_owned()
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stdout, stderr) = (excerpt(&self.stdout), excerpt(&self.stderr));
        write!(f, "{} gave {}\nstdout: {stdout}\nstderr: {stderr}", self.line, self.status)
    }
}
