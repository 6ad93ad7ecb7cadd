//! Seccomp user notification: the kernel holds each chosen system call of a process and of its descendants until the
//! test lets it go on or gives it an error. It needs no registers, so it is the same on every architecture.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{c_long, seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

/// Marks the `sendmsg` that passes the listener to the test, which nobody could answer yet.
const UNHELD: SendFlags = SendFlags::DONTROUTE;
/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`, of Linux 6.6: the caller and the test take turns on one core, which is faster.
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// A call that is being held.
pub struct Held {
    id: u64,
    pub thread: u32,
    pub number: c_long,
    pub args: [u64; 6],
}

/// The test's end of a filter.
pub struct Listener(OwnedFd);

/// Puts `command` under a filter that holds the calls with these `numbers`, its own `execve` first. Before starting
/// it, give the returned socket to [`Listener::receive`] on another thread. This needs `CAP_SYS_ADMIN`, which the
/// namespaces of the tests give.
pub fn filter(command: &mut Command, numbers: impl Iterator<Item = c_long>) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let program = program(numbers);
    // SAFETY: `install` only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(move || install(&program, &theirs)) };
    ours
}

fn program(numbers: impl Iterator<Item = c_long>) -> Vec<sock_filter> {
    let step = |code: u32, k: u32, skip: u8| sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
    let unless_equal = |value: u32, skip: u8| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, skip);
    let give = |verdict: u32| step(libc::BPF_RET | libc::BPF_K, verdict, 0);
    let (number, third) = (load(offset_of!(seccomp_data, nr)), load(offset_of!(seccomp_data, args) + 16));
    let (allow, hold) = (give(libc::SECCOMP_RET_ALLOW), give(libc::SECCOMP_RET_USER_NOTIF));

    let mut program = Vec::new();
    // An agent's shell reads its orders one byte at a time, and holding each read would be slow.
    for (call, argument) in [(libc::SYS_sendmsg, UNHELD.bits()), (libc::SYS_read, 1)] {
        program.extend([number, unless_equal(call as u32, 3), third, unless_equal(argument, 1), allow]);
    }
    program.push(number);
    program.extend(numbers.flat_map(|call| [unless_equal(call as u32, 1), hold]));
    program.push(allow);
    program
}

fn install(program: &[sock_filter], to_test: &UnixStream) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads the program, which outlives the call.
    let fd = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has just made this descriptor.
    let listener = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    let (fds, mut space) = ([listener.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    sendmsg(to_test, &[IoSlice::new(&[0])], &mut control, UNHELD)?;
    Ok(())
}

impl Listener {
    /// Waits until the command has its filter.
    pub fn receive(socket: &UnixStream) -> Self {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
            panic!("the command got no seccomp filter");
        };
        let listener = fds.next().unwrap();
        // SAFETY: this request takes a number. An older kernel refuses it, which only costs time.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(listener)
    }

    /// The next call, or None once no process has the filter.
    pub fn next_call(&self) -> Option<Held> {
        loop {
            let mut polled = [PollFd::new(&self.0, PollFlags::IN)];
            retry_on_intr(|| poll(&mut polled, None)).unwrap();
            if polled[0].revents().contains(PollFlags::HUP) {
                return None;
            }
            // SAFETY: it holds only integers, and the kernel wants it zeroed.
            let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: this request fills a `seccomp_notif`. It fails if a signal has taken the call back.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } == 0 {
                return Some(Held { id: call.id, thread: call.pid, number: call.data.nr.into(), args: call.data.args });
            }
        }
    }

    /// Fails the call without making it, or else lets it go on. False means that a signal took it back first.
    pub fn answer(&self, call: &Held, failure: Option<Errno>) -> bool {
        let (error, flags) = match failure {
            Some(errno) => (-errno.raw_os_error(), 0),
            None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let answer = seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: this request reads a `seccomp_notif_resp`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) == 0 }
    }
}
