//! The few operations on descriptors that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use vhost::vhost_user::message::MAX_ATTACHED_FD_ENTRIES as MAX_DESCRIPTORS;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

/// Takes ownership of a descriptor that the parent process left open. One that is close-on-exec
/// cannot have been inherited, and is refused.
///
/// # Safety
///
/// If `fd` is open and not close-on-exec, nothing in this process may own it.
pub unsafe fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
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

/// Copies the next bytes of a stream socket and leaves them there. Also returns whether the
/// descriptors that come with them can be received: there are at most `MAX_DESCRIPTORS`, and the
/// process has room for them.
pub fn peek(socket: impl AsFd, bytes: &mut [u8]) -> nix::Result<(usize, bool)> {
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        descriptors: [RawFd; MAX_DESCRIPTORS],
    }
    // SAFETY: both are C structures, for which all zeroes is valid.
    let (mut control, mut message): (Control, libc::msghdr) = unsafe { std::mem::zeroed() };
    let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut buffer, 1);
    (message.msg_control, message.msg_controllen) =
        ((&raw mut control).cast(), size_of::<Control>());
    let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: `message` points to `buffer` and `control`, with their sizes; all outlive the call.
    let len = Errno::result(unsafe {
        libc::recvmsg(socket.as_fd().as_raw_fd(), &raw mut message, flags)
    })?;
    if control.header.cmsg_type == libc::SCM_RIGHTS {
        let count = (control.header.cmsg_len - size_of::<libc::cmsghdr>()) / size_of::<RawFd>();
        for fd in &control.descriptors[..count] {
            // SAFETY: the kernel has just made this copy for us.
            drop(unsafe { OwnedFd::from_raw_fd(*fd) });
        }
    }
    Ok((len.cast_unsigned(), message.msg_flags & libc::MSG_CTRUNC == 0))
}

/// The bytes that can be read from a stream socket without waiting.
pub fn unread_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int, and `count` is one.
    if unsafe { ioctl_with_mut_ref(&socket.as_fd(), libc::FIONREAD, &mut count) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(usize::try_from(count).unwrap_or(0))
}

pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?);
    fcntl(&fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(())
}
