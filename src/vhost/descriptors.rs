//! The descriptors through which the two sides wake each other. None of them may block.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileTypeExt;

use nix::sys::statfs::{FsType, fstatfs};

use super::error::ProtocolError;
use crate::sys;

/// Checks one that a worker polls and never reads.
pub fn event_fd(mut file: File) -> Result<File, ProtocolError> {
    const ANON_INODE_FS: u64 = 0x0904_1934;
    let anonymous = ANON_INODE_FS.try_into().map(FsType).ok();
    // Of the files without an inode of their own, only an eventfd takes a count of zero.
    let genuine = fstatfs(&file).ok().map(|system| system.filesystem_type()) == anonymous
        && sys::set_nonblocking(&file).is_ok()
        && file.write(&0_u64.to_ne_bytes()).is_ok();
    if genuine { Ok(file) } else { Err(ProtocolError::NotEventFd) }
}

/// Checks one that is only written. When it is full, its reader has a wake-up pending anyway.
pub fn notifier(file: File) -> Result<File, ProtocolError> {
    let kind = file.metadata().map(|metadata| metadata.file_type());
    if kind.is_ok_and(|kind| kind.is_fifo() || kind.is_socket()) {
        sys::set_nonblocking(&file).map(|()| file).map_err(|_| ProtocolError::NotNotifier)
    } else {
        event_fd(file).map_err(|_| ProtocolError::NotNotifier)
    }
}

/// Wakes the other side, unless that has a wake-up pending or has gone.
pub fn notify(mut file: &File) {
    let _ = file.write(&1_u64.to_ne_bytes());
}
