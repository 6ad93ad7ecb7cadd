//! What a helper process does between its fork and its exec.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Has the kernel give the child TERM when the thread that spawns it ends, however that happens.
pub fn end_with_parent(command: &mut Command) {
    let parent = getpid();
    let arrange = move || {
        set_parent_process_death_signal(Some(Signal::TERM))?;
        // The kernel sends nothing for a parent that died before the request.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arrange) };
}

/// Has the child write `bytes` at the start of `file`, which was just opened. If that is `needed` and fails, so does the spawn.
pub fn write_before_exec(command: &mut Command, file: File, bytes: Vec<u8>, needed: bool) {
    let write = move || match rustix::io::retry_on_intr(|| rustix::io::write(&file, &bytes)) {
        Err(errno) if needed => Err(errno.into()),
        _ => Ok(()),
    };
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(write) };
}
