//! Pseudo-terminals.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    InputModes, LocalModes, OptionalActions, Winsize, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr, tcsetwinsize,
};

use super::process;
use super::terminal::WindowSize;

/// The most processes of a foreground group that are looked at, and the most descriptors of each.
const GROUP_MAX: usize = 16;
const DESCRIPTORS_MAX: usize = 64;

/// A new terminal's master and slave. Both block, and neither is this process's controlling terminal.
pub fn open(size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    // Without this, erasing in a line takes back one byte of a character.
    let mut modes = tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size)?;
    Ok((master, slave))
}

/// Sets the size. If it changed, the kernel sends SIGWINCH to the foreground process group.
pub fn resize(terminal: impl AsFd, size: WindowSize) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}

pub fn size(terminal: impl AsFd) -> io::Result<WindowSize> {
    let size = tcgetwinsize(terminal)?;
    Ok(WindowSize { rows: size.ws_row, cols: size.ws_col })
}

/// How the programs on a terminal stand towards its input. What cannot be found out reads as an idle program's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// The kernel collects whole lines, as it does until a program asks for single keys.
    pub edits_lines: bool,
    /// There is input that could be read.
    pub unread: bool,
    /// No main thread in the foreground group runs, or waits for a core or a disk.
    pub asleep: bool,
    /// A process waits in a read of the terminal, or has the terminal in an epoll set while it edits lines.
    pub reads: bool,
    /// A process waits in `poll` or `select`, which may be for the terminal.
    pub polls: bool,
}

pub fn reading(master: BorrowedFd<'_>) -> Reading {
    let edits_lines = tcgetattr(master).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON));
    let slave = ioctl_tiocgptpeer(master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).ok();
    let slave = slave.filter(|slave| rustix::io::ioctl_fionbio(slave, true).is_ok());
    // This comes first, so that a program that reads just now is not then taken for one that has read and slept.
    let unread = slave.as_ref().is_some_and(|slave| {
        poll(&mut [PollFd::new(slave, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    });
    // A read of no bytes takes nothing, and fails only if another reader holds the terminal's lock.
    let blocked = slave.as_ref().is_some_and(|slave| rustix::io::read(slave, &mut [0; 0]) == Err(Errno::AGAIN));
    let group = tcgetpgrp(master).map(|leader| group(leader.as_raw_nonzero().get())).unwrap_or_default();
    let any = |test: &dyn Fn(u32) -> bool| edits_lines && group.iter().any(|(pid, _)| test(*pid));
    Reading {
        edits_lines,
        unread,
        asleep: group.iter().all(|(_, state)| !"RD".contains(*state)),
        reads: blocked || any(&|pid| slave.as_ref().is_some_and(|slave| is_in_epoll_set(pid, slave))),
        polls: any(&|pid| {
            let place = fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap_or_default();
            ["do_select", "do_poll", "do_sys_poll", "poll_schedule"].iter().any(|call| place.starts_with(call))
        }),
    }
}

/// The pid and state of a process group's leader, and of its descendants in the group.
fn group(leader: i32) -> Vec<(u32, char)> {
    let (mut found, mut candidates, mut looks) = (Vec::new(), vec![leader as u32], 0..4 * GROUP_MAX);
    while let Some(pid) = candidates.pop().filter(|_| found.len() < GROUP_MAX && looks.next().is_some()) {
        if let Some(stat) = process::stat(pid).ok().flatten().filter(|stat| stat.pgrp == leader) {
            found.push((pid, stat.state));
            let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
            candidates.extend(children.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
        }
    }
    found
}

/// An epoll descriptor's `fdinfo` has a line for each file in the set, with the events wanted and the file's identity.
fn is_in_epoll_set(pid: u32, terminal: &OwnedFd) -> bool {
    let Ok(stat) = rustix::fs::fstat(terminal) else { return false };
    let device = rustix::fs::major(stat.st_dev) << 20 | rustix::fs::minor(stat.st_dev);
    let identity = format!(" ino:{:x} sdev:{device:x}", stat.st_ino);
    let wants_input = |line: &str| {
        let events = line.split_whitespace().nth(3).and_then(|events| u32::from_str_radix(events, 16).ok());
        line.ends_with(&identity) && events.is_some_and(|events| events & libc::EPOLLIN as u32 != 0)
    };
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    descriptors
        .take(DESCRIPTORS_MAX)
        .any(|it| fs::read_to_string(it.path()).is_ok_and(|it| it.lines().any(wants_input)))
}
