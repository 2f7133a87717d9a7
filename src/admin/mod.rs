//! The `.admin` socket, through which a running backend is changed or replaced.
//!
//! The `set` command and `take_over` ask; `daemon::requests` answers. Other releases ask for
//! take-overs too, so that request and the framing stay as they are.
//!
//! Invariant: only root and the backend's own user are served.

pub mod message;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use message::{FileRef, Files};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use crate::rate_limit::LimitChanges;
use crate::sys;

/// How long the backend waits for each step of whoever asks. Its control thread is held up
/// meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long the other side waits. The backend may first have to give up on another that has asked.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(20);

/// Why a request has failed, for whoever made it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no backend runs on {path}, or none with an admin socket: {source}")]
    NoBackend { path: PathBuf, source: io::Error },
    #[error("only its own user and root may change or replace the backend on {0}")]
    NotAdmin(PathBuf),
    #[error("the running backend refuses: {0}")]
    Refused(String),
    #[error("the talk with the running backend failed, and has changed nothing: {0}")]
    Io(#[from] io::Error),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Set(LimitChanges),
    /// The successor reads the versions up to this one.
    TakeOver {
        version: u32,
    },
}

/// The first answer to a request, or why it is refused.
pub type Answer<T> = Result<T, String>;

fn beside(socket: &Path, suffix: &str) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// The statistics socket beside a vhost-user socket.
pub fn stats_path(socket: &Path) -> PathBuf {
    beside(socket, ".stats")
}

/// The one through which the backend is changed or replaced.
pub fn admin_path(socket: &Path) -> PathBuf {
    beside(socket, ".admin")
}

/// The file that says whether a post-copy migration runs.
pub fn marker_path(socket: &Path) -> PathBuf {
    beside(socket, ".postcopy")
}

/// The one with what a card has set, and with its leases.
pub fn record_path(socket: &Path) -> PathBuf {
    beside(socket, ".card")
}

pub fn set_timeout(socket: &UnixStream, timeout: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))
}

pub fn peer(socket: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(socket, sockopt::PeerCredentials)?)
}

/// Reads a request from root or from `own_user`, and returns it with the id of its process.
pub fn read_request(socket: &UnixStream, own_user: Uid) -> io::Result<(Request, i32)> {
    set_timeout(socket, TIMEOUT)?;
    let peer = peer(socket)?;
    if peer.uid() != 0 && peer.uid() != own_user.as_raw() {
        return Err(io::Error::other("only its own user and root may ask"));
    }
    Ok((message::receive(socket)?, peer.pid()))
}

/// Never waits, since whoever asked may hang or have gone.
pub fn answer(socket: &UnixStream, answer: &Answer<()>) {
    let _ = socket.set_nonblocking(true).and_then(|()| message::send(socket, answer));
}

/// Sends a request to the backend that serves `socket_path`. Returns with that one's user.
pub fn ask(socket_path: &Path, request: &Request) -> Result<(UnixStream, Uid), Error> {
    let socket = sys::with_short_path(&admin_path(socket_path), |path| UnixStream::connect(path));
    let socket = socket.map_err(|source| match source.kind() {
        io::ErrorKind::PermissionDenied => Error::NotAdmin(socket_path.into()),
        _ => Error::NoBackend { path: socket_path.into(), source },
    })?;
    set_timeout(&socket, CLIENT_TIMEOUT)?;
    let user = peer(&socket)?.uid().into();
    match message::send(&socket, request) {
        // A refusal may come before the request has gone.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok((socket, user)),
    }
}

/// The `set` command.
pub fn set_limits(socket_path: &Path, changes: LimitChanges) -> Result<(), Error> {
    let (socket, _) = ask(socket_path, &Request::Set(changes))?;
    message::receive::<Answer<()>>(&socket)?.map_err(Error::Refused)
}
