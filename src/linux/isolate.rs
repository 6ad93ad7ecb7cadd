//! Landlock's signal scope (Linux 6.12): a process and its descendants can signal only each other.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use landlock::{CompatLevel, Compatible, CreateRulesetError, Ruleset, RulesetAttr, RulesetError, Scope};
use rustix::io::Errno;

/// Whether this kernel can enforce it. A lack of descriptors or memory says nothing about that, so it is a failure.
pub fn supported() -> io::Result<bool> {
    match ruleset() {
        Err(error) if error.raw_os_error().is_some() => Err(error),
        made => Ok(made.is_ok()),
    }
}

pub(super) fn ruleset() -> io::Result<OwnedFd> {
    let scoped = Ruleset::default().set_compatibility(CompatLevel::HardRequirement).scope(Scope::Signal);
    let created = scoped.and_then(Ruleset::create).map_err(|error| match error {
        RulesetError::CreateRuleset(CreateRulesetError::CreateRulesetCall { source, .. }) => source,
        other => io::Error::other(other),
    })?;
    Option::from(created).ok_or_else(|| io::ErrorKind::Unsupported.into())
}

/// Restricts this process. It allocates nothing, so a child can call it between clone and exec.
pub(super) fn enter(ruleset: BorrowedFd<'_>) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer.
    let restrict = || match unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) } {
        0 => Ok(()),
        _ => Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())),
    };
    match restrict() {
        // Without CAP_SYS_ADMIN the kernel wants no_new_privs, which also disables set-user-id programs.
        Err(Errno::PERM) => rustix::thread::set_no_new_privs(true).and_then(|()| restrict()),
        result => result,
    }
}
