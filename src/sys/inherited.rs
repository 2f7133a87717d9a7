//! The descriptors that the parent process left open for this one.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Owns each until it is handed out.
pub struct Inherited(BTreeMap<RawFd, io::Result<OwnedFd>>);

impl Inherited {
    /// Takes over the descriptors that the command line names.
    pub fn claim(numbers: impl IntoIterator<Item = RawFd>) -> Self {
        let mut claimed = BTreeMap::new();
        for number in numbers {
            // SAFETY: `run` takes over the process, so no code but ours owns a descriptor. Ours are
            // all close-on-exec, and `adopt` refuses those.
            claimed.entry(number).or_insert_with(|| unsafe { adopt(number) });
        }
        Self(claimed)
    }

    pub fn take(&mut self, number: RawFd) -> io::Result<OwnedFd> {
        self.0.remove(&number).unwrap_or_else(|| Err(io::Error::other("it was given twice")))
    }
}

/// Takes ownership of a descriptor that the parent process left open. One that is close-on-exec
/// cannot have been inherited, and is refused.
///
/// # Safety
///
/// If `fd` is open and not close-on-exec, nothing in this process may own it.
unsafe fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
    if fd == libc::STDERR_FILENO {
        return Err(io::Error::other("it is standard error"));
    }
    // SAFETY: F_GETFD and F_SETFD access no memory, and fail on a closed descriptor.
    let unowned = unsafe {
        libc::fcntl(fd, libc::F_GETFD) == 0 && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    if !unowned {
        return Err(io::Error::other("it is not open"));
    }
    // SAFETY: the descriptor is open, and the caller vouches that it has no owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
