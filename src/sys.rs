//! Operations on descriptors and processes that the standard library lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use vhost::vhost_user::message::MAX_ATTACHED_FD_ENTRIES as MAX_DESCRIPTORS;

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

/// What came from a stream socket.
pub struct Received {
    pub len: usize,
    /// `None` if there were more than `MAX_DESCRIPTORS`, or the process had no room for them.
    pub files: Option<Vec<File>>,
}

/// Takes the next bytes of a stream socket, with their descriptors.
pub fn receive(socket: impl AsFd, bytes: &mut [u8], flags: RecvFlags) -> io::Result<Received> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(bytes)];
    let message = recvmsg(socket, buffers, &mut control, flags | RecvFlags::CMSG_CLOEXEC)?;
    let mut files = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = part {
            files.extend(descriptors.map(File::from));
        }
    }
    let whole = !message.flags.contains(ReturnFlags::CTRUNC) && files.len() <= MAX_DESCRIPTORS;
    Ok(Received { len: message.bytes, files: whole.then_some(files) })
}

pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?);
    fcntl(&fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(())
}

/// The 32 bits of an ioctl request that the kernel looks at. C libraries differ in its type.
pub fn request_number(request: libc::Ioctl) -> u64 {
    let [a, b, c, d, ..] = request.to_le_bytes();
    u32::from_le_bytes([a, b, c, d]).into()
}

/// Makes the descriptor that `owner` has refer to `file`.
pub fn redirect(owner: &mut impl AsRawFd, file: impl AsFd) -> io::Result<()> {
    // SAFETY: the descriptor stays open, and the caller has the only access to its owner.
    let result =
        unsafe { libc::dup3(file.as_fd().as_raw_fd(), owner.as_raw_fd(), libc::O_CLOEXEC) };
    nix::errno::Errno::result(result).map(drop).map_err(Into::into)
}

/// Starts `command` as an orphan in a session of its own, and returns its output if that is piped.
pub fn spawn_daemon(mut command: Command) -> io::Result<Option<ChildStdout>> {
    // SAFETY: with these arguments, daemon(3) calls only fork, _exit and setsid, which are
    // async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::daemon(true, true)?)) };
    let mut go_between = command.spawn()?;
    go_between.wait()?;
    Ok(go_between.stdout)
}
