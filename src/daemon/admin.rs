//! What is said on a backend's `.admin` socket. Other versions speak it too, so it must stay.
//!
//! A take-over has two halves. In the first the workers go on, and only in the second are they paused:
//!
//! ```text
//! successor                       running backend
//! Request::TakeOver      ---->
//!                        <----    Setup, with all descriptors
//! (starts its workers, and enters its sandbox)
//! Step::Ready            ---->    (pauses)
//!                        <----    Remainder: counters, policies, and waiting frames
//! Step::Loaded           ---->
//!                        <----    Step::Go
//! (resumes)                       (exits)
//! ```
//!
//! Until `Go` the successor changes nothing, so on any failure the running backend carries on.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use super::socket::SavedSockets;
use super::{Error, admin_path, stats_path};
use crate::flow::{Bucket, Rate};
use crate::parcel;
use crate::vhost::{SavedConnection, SavedDevice};
use crate::worker::{Limits, Snapshot};

/// Of `Setup` and `Remainder`. A field may be added without a new version if it has a default.
pub const VERSION: u32 = 2;
/// How long one side waits for each step of the other.
pub const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RateSetting {
    Off,
    Limit(Rate),
}

/// A limit that is not named stays as it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LimitChanges {
    pub to_guest: Option<RateSetting>,
    pub from_guest: Option<RateSetting>,
}

impl LimitChanges {
    pub fn apply(&self, limits: &mut Limits) {
        for (limit, change) in
            [(&mut limits.to_guest, self.to_guest), (&mut limits.from_guest, self.from_guest)]
        {
            match change {
                Some(RateSetting::Limit(rate)) => *limit = Some(Bucket::new(rate, Instant::now())),
                Some(RateSetting::Off) => *limit = None,
                None => {}
            }
        }
    }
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

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub version: u32,
    pub uptime: Duration,
    pub sockets: SavedSockets,
    pub device: SavedDevice,
    pub connection: Option<SavedConnection>,
    pub limits: LimitChanges,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Remainder {
    pub pairs: Vec<Snapshot>,
    /// What the card owes its limits on rates: towards the guest, and from it.
    #[serde(default)]
    pub debts: [Duration; 2],
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Ready,
    Loaded,
    Go,
}

impl Step {
    pub fn expect(self, socket: &UnixStream) -> io::Result<()> {
        let due = parcel::receive::<Self>(socket)? == self;
        due.then_some(()).ok_or_else(|| io::Error::other("a step came out of turn"))
    }
}

/// Readies a connection, and returns the process at its other end, with that one's user.
pub fn greet(socket: &UnixStream, patience: Duration) -> io::Result<(i32, Uid)> {
    socket.set_read_timeout(Some(patience))?;
    socket.set_write_timeout(Some(patience))?;
    let peer = getsockopt(socket, sockopt::PeerCredentials)?;
    Ok((peer.pid(), peer.uid().into()))
}

/// Sends a request to the backend that serves `socket_path`. Returns with that one's user.
pub fn ask(
    socket_path: &Path,
    stats_socket: Option<&Path>,
    request: &Request,
) -> Result<(UnixStream, Uid), Error> {
    let socket = UnixStream::connect(admin_path(socket_path)).map_err(|source| {
        let (path, stats) =
            (socket_path.into(), stats_socket.map_or(stats_path(socket_path), Into::into));
        match source.kind() {
            io::ErrorKind::PermissionDenied => Error::NotAdmin(path),
            _ if UnixStream::connect(stats).is_ok() => Error::TooOld(path),
            _ => Error::NoBackend { path, source },
        }
    })?;
    // The backend may be waiting for another that has asked.
    let (_, user) = greet(&socket, 4 * PATIENCE).map_err(Error::Admin)?;
    match parcel::send(&socket, request) {
        // A refusal may come before the request has gone.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Admin(error)),
        _ => Ok((socket, user)),
    }
}

/// The `set` command.
pub fn set_limits(socket_path: &Path, changes: LimitChanges) -> Result<(), Error> {
    let (socket, _) = ask(socket_path, None, &Request::Set(changes))?;
    parcel::receive::<Answer<()>>(&socket).map_err(Error::Admin)?.map_err(Error::Refused)
}

#[cfg(test)]
mod tests {
    use ciborium::Value;

    use super::*;

    /// Whether `new` has all that `old` has. It may have more fields.
    fn keeps(new: &Value, old: &Value) -> bool {
        match (new, old) {
            (Value::Map(new), Value::Map(old)) => old
                .iter()
                .all(|(key, old)| new.iter().any(|(other, new)| other == key && keeps(new, old))),
            (Value::Array(new), Value::Array(old)) => {
                new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
            }
            _ => new == old,
        }
    }

    /// A sample is an array of the five values of a real take-over.
    #[test]
    fn the_state_of_each_version_is_read_whole() {
        for version in 1..=VERSION {
            let path =
                format!("{}/tests/samples/take-over-{version}.cbor", env!("CARGO_MANIFEST_DIR"));
            let bytes = std::fs::read(path).unwrap();
            let read: (Request, Answer<Setup>, Step, Remainder, Step) =
                ciborium::from_reader(&bytes[..]).unwrap();
            assert!(keeps(
                &Value::serialized(&read).unwrap(),
                &ciborium::from_reader(&bytes[..]).unwrap()
            ));
            let (_, Ok(setup), Step::Ready, remainder, Step::Loaded) = read else {
                panic!("{read:?}")
            };
            assert!(setup.version == version && setup.connection.is_some());
            assert!(!remainder.pairs[0].frames.is_empty());
        }
    }
}
