//! What a process says to systemd, and is given by it. Outside a unit, all of this does nothing.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use sd_notify::NotifyState;

/// Whether systemd manages this host.
pub fn is_booted() -> bool {
    sd_notify::booted().unwrap_or(false)
}

pub fn has_oomd() -> bool {
    ["/usr/lib", "/lib", "/run/current-system/systemd/lib"]
        .into_iter()
        .any(|dir| std::path::Path::new(dir).join("systemd/systemd-oomd").exists())
}

/// The socket of `vigil.socket`, if systemd passed it. The original stays open across `execve`,
/// so an upgraded daemon finds it again.
pub fn listener() -> Option<UnixListener> {
    let passed = sd_notify::listen_fds().ok()?.next()?;
    // SAFETY: systemd passed the descriptor to this process, and nothing here ever closes it.
    let passed = unsafe { BorrowedFd::borrow_raw(passed) };
    fcntl_setfd(passed, FdFlags::empty()).ok()?;
    passed.try_clone_to_owned().ok().map(UnixListener::from)
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// The process serves now, at its start or after [`reloading`].
pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// The process is about to execute its new binary.
pub fn reloading() {
    let states: Vec<_> = [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect();
    notify(&states);
}

/// The process is leaving on request.
pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// How often to call [`pet_watchdog`], if the unit has one: half of its time-out.
pub fn watchdog() -> Option<Duration> {
    sd_notify::watchdog_enabled().map(|timeout| timeout / 2).filter(|period| !period.is_zero())
}

pub fn pet_watchdog() {
    notify(&[NotifyState::Watchdog]);
}
