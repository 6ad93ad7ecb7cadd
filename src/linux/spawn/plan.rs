//! All that a child needs between clone and exec, made beforehand so that it need not allocate.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::report::{Step, subject};
use super::{Command, Session};
use crate::lifecycle::LaunchFailure;
use crate::linux::attributes::Changes;
use crate::linux::signals;

/// Where `execvp` looks when there is no `PATH`.
const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";
/// What runs an executable file that the kernel does not recognise.
pub(super) const SHELL: &CStr = c"/bin/sh";

/// A null-terminated array of C strings, with a free slot before the first for a script's interpreter.
pub(super) struct Strings {
    _owned: Vec<CString>,
    pub pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(texts: &[&OsStr]) -> io::Result<Self> {
        let owned = texts.iter().map(|text| CString::new(text.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        let pointers = owned.iter().map(|text| text.as_ptr());
        let pointers = [SHELL.as_ptr()].into_iter().chain(pointers).chain([std::ptr::null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }

    pub fn as_ptr(&self) -> *const *const c_char {
        self.pointers[1..].as_ptr()
    }
}

pub(super) enum Target {
    /// Paths to try in turn.
    Search(Vec<CString>),
    /// An open executable.
    Open(RawFd),
}

/// A [`Session`] by descriptor numbers.
pub(super) struct Fresh {
    pub fds: Vec<Option<RawFd>>,
    pub controlling: Option<RawFd>,
    pub umask: u32,
    pub open_files: Option<(u64, u64)>,
    pub spare_readers: bool,
    /// Room for the sorted list of descriptors that the child keeps.
    pub kept: Vec<RawFd>,
}

/// Its descriptors are borrowed from the function that makes the child.
pub(super) struct Plan {
    pub target: Target,
    pub args: Strings,
    pub env: Strings,
    pub cwd: Option<CString>,
    pub cgroup: Option<RawFd>,
    /// The child was not born in `cgroup`.
    pub moves_itself: bool,
    pub writes_birth: bool,
    /// The end that the child waits on, and the parent's end.
    pub hold: Option<(RawFd, RawFd)>,
    pub ruleset: Option<RawFd>,
    pub reporter: RawFd,
    pub signals: signals::Settings,
    pub session: Option<Fresh>,
    pub changes: Changes,
    /// The program, the directory and the cgroup, for messages.
    subjects: [String; 3],
}

impl Plan {
    pub fn new(
        target: Target,
        args: &[&OsStr],
        env: &[&OsStr],
        cwd: Option<&Path>,
        cgroup: Option<&Path>,
    ) -> Result<Self, LaunchFailure> {
        let subjects = [args.first().map(Path::new), cwd, cgroup].map(|name| name.map(subject).unwrap_or_default());
        let cwd = cwd.map(|dir| CString::new(dir.as_os_str().as_bytes())).transpose();
        Ok(Self {
            target,
            args: Strings::new(args).map_err(|error| Step::Exec.failed(&subjects[0], &error))?,
            env: Strings::new(env).map_err(|error| Step::Exec.failed(&subjects[0], &error))?,
            cwd: cwd.map_err(|error| Step::Cwd.failed(&subjects[1], &error.into()))?,
            cgroup: None,
            moves_itself: false,
            writes_birth: false,
            hold: None,
            ruleset: None,
            reporter: -1,
            signals: signals::Settings::default(),
            session: None,
            changes: Changes::default(),
            subjects,
        })
    }

    pub fn of_command(command: &Command<'_>, ruleset: Option<BorrowedFd<'_>>) -> Result<Self, LaunchFailure> {
        let program = command.args.first().map_or(&[][..], |program| program.as_bytes());
        let path = command.env.iter().find_map(|entry| entry.as_bytes().strip_prefix(b"PATH="));
        let target = Target::Search(candidates(program, path.unwrap_or(DEFAULT_PATH)));
        let plan = Self::new(target, &command.args, &command.env, command.cwd, Some(command.cgroup))?;
        Ok(Self { ruleset: ruleset.map(|fd| fd.as_raw_fd()), ..plan })
    }

    pub fn enter(&mut self, session: &Session<'_>) {
        if session.ignore_hangup {
            self.signals.ignore(libc::SIGHUP);
        }
        self.session = Some(Fresh {
            fds: session.fds.iter().map(|fd| fd.map(|fd| fd.as_raw_fd())).collect(),
            controlling: session.controlling.map(|fd| fd.as_raw_fd()),
            umask: session.umask,
            open_files: session.open_files,
            spare_readers: session.spare_readers,
            kept: Vec::with_capacity(session.fds.len() + 5),
        });
    }

    /// The descriptors that a run's process needs, always in the same order.
    pub fn descriptors(&mut self) -> impl Iterator<Item = &mut RawFd> {
        let session = self.session.iter_mut().flat_map(|fresh| fresh.fds.iter_mut().chain([&mut fresh.controlling]));
        session.chain([&mut self.cgroup, &mut self.ruleset]).flatten().chain([&mut self.reporter])
    }

    pub fn subject(&self, step: Step) -> &str {
        match step {
            Step::Exec => &self.subjects[0],
            Step::Cwd => &self.subjects[1],
            Step::Cgroup => &self.subjects[2],
            Step::Clone | Step::Stdio | Step::Limits | Step::Isolate | Step::Interrupted => "",
        }
    }
}

/// The paths that `program` may mean. An empty entry of `path` is the current directory.
fn candidates(program: &[u8], path: &[u8]) -> Vec<CString> {
    if program.is_empty() {
        return Vec::new();
    }
    let dirs = if program.contains(&b'/') { &[] } else { path };
    dirs.split(|byte| *byte == b':')
        .filter_map(|dir| CString::new([dir, if dir.is_empty() { b"" } else { b"/" }, program].concat()).ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_name_is_looked_up_in_each_directory_and_a_path_is_not() {
        assert_eq!(candidates(b"ls", b"/a::b"), [c"/a/ls", c"ls", c"b/ls"].map(CString::from));
        assert_eq!(candidates(b"./ls", b"/a:/b"), [CString::from(c"./ls")]);
        assert!(candidates(b"", b"/a").is_empty());
    }
}
