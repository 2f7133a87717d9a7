//! Reads a Unix stream socket, with the descriptors that come with its bytes.
//!
//! It uses rustix, since nix has FIONREAD only as an unsafe call, and does not show the
//! descriptors of a truncated message, which would then leak.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use vhost::vhost_user::message::MAX_ATTACHED_FD_ENTRIES as MAX_DESCRIPTORS;

/// What came from a stream socket.
pub struct Received {
    pub len: usize,
    /// `None` if there were more than `MAX_DESCRIPTORS`, or the process had no room for them.
    pub files: Option<Vec<File>>,
}

/// Takes the next bytes of a stream socket, with their descriptors.
pub fn receive(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<Received> {
    receive_with(socket, bytes, RecvFlags::empty())
}

/// The same, but it leaves them in the socket, and never waits.
pub fn peek(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<Received> {
    receive_with(socket, bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT)
}

/// The same, but it never waits.
pub fn try_receive(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<Received> {
    receive_with(socket, bytes, RecvFlags::DONTWAIT)
}

/// How many bytes the socket holds.
pub fn unread_bytes(socket: impl AsFd) -> io::Result<u64> {
    Ok(rustix::io::ioctl_fionread(socket)?)
}

fn receive_with(socket: impl AsFd, bytes: &mut [u8], flags: RecvFlags) -> io::Result<Received> {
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
