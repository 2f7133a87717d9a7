//! Why the backend does not start, or ends.

use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;

use crate::{admin, card, tap, worker};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is in use by a running process; stop that one, or choose another path")]
    SocketInUse(PathBuf),
    #[error("{0} exists and is not a socket; remove it, or choose another path")]
    NotASocket(PathBuf),
    #[error(
        "cannot listen on {path}: {source}; choose a path of up to 107 bytes in a directory that this user may write to"
    )]
    Listen { path: PathBuf, source: io::Error },
    #[error(
        "cannot give {path} to the group: {source}; choose a --socket-group that this user is in"
    )]
    SocketGroup { path: PathBuf, source: io::Error },
    #[error(
        "cannot use --fd {fd}: {source}; pass a Unix stream socket that listens or is connected"
    )]
    BadSocket { fd: RawFd, source: io::Error },
    #[error(
        "cannot use {path}, which says whether a post-copy migration runs: {source}; run as its owner, or remove it once no guest migrates here"
    )]
    Marker { path: PathBuf, source: io::Error },
    #[error("--io uring cannot be met: {0}; allow io_uring, use a newer kernel, or pass --io auto")]
    NoUring(io::Error),
    #[error("--offloads cannot be met: this kernel's TAP lacks {0}; leave that out")]
    NoOffload(String),
    #[error("cannot enter the sandbox: {0}; --sandbox off runs without it")]
    Sandbox(Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "the running backend has {tap} with {pairs} queue pair(s); pass the same --tap and --queue-pairs"
    )]
    OtherDevice { tap: String, pairs: usize },
    #[error("a signal has ended the take-over, and the running backend carries on")]
    Interrupted,
    #[error("the front end broke the protocol")]
    FrontEnd,
    #[error(transparent)]
    Admin(#[from] admin::Error),
    #[error(transparent)]
    Card(#[from] card::Error),
    #[error(transparent)]
    Tap(#[from] tap::Error),
    #[error(transparent)]
    Worker(#[from] worker::Error),
    #[error("a system call failed: {0}")]
    System(#[from] io::Error),
}
