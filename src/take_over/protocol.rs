//! The steps of a take-over on the `.admin` socket, from each side. Other releases speak them too,
//! so they stay as they are.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use super::state::{ControlState, DataState, VERSION};
use crate::admin::{self, Answer, Error, Files, Request, message};

/// How long the successor may take over each step while no frame moves. It needs a few
/// milliseconds.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Ready,
    Loaded,
    Go,
}

impl Step {
    fn expect(self, socket: &UnixStream) -> io::Result<()> {
        let due = message::receive::<Self>(socket)? == self;
        due.then_some(()).ok_or_else(|| io::Error::other("a step came out of turn"))
    }
}

/// The process that has asked to take over, as the running backend sees it.
pub struct Successor<'s>(pub &'s UnixStream);

impl Successor<'_> {
    /// Returns once the successor has set itself up.
    pub fn send_control_state(&self, state: ControlState, files: &Files) -> io::Result<()> {
        message::send_with(self.0, &Answer::Ok(state), files)?;
        Step::Ready.expect(self.0)
    }

    /// After a success the successor owns the card, and this backend must move no further frame.
    pub fn send_data_state(&self, state: &DataState) -> io::Result<()> {
        admin::set_timeout(self.0, PAUSE_TIMEOUT)?;
        message::send(self.0, state)?;
        Step::Loaded.expect(self.0)?;
        message::send(self.0, &Step::Go)
    }
}

/// The running backend, as its successor sees it.
pub struct Predecessor {
    socket: UnixStream,
    pub user: Uid,
}

impl Predecessor {
    /// Asks the backend that serves `socket_path` to hand over. Its workers go on.
    pub fn ask(
        socket_path: &Path,
        stats_socket: Option<&Path>,
    ) -> Result<(Self, ControlState, Files), Error> {
        let request = Request::TakeOver { version: VERSION };
        let (socket, user) = admin::ask(socket_path, stats_socket, &request)?;
        let (answer, files) = message::receive_with::<Answer<ControlState>>(&socket)?;
        Ok((Self { socket, user }, answer.map_err(Error::Refused)?, files))
    }

    /// Has it pause its workers.
    pub fn receive_data_state(&self) -> Result<DataState, Error> {
        message::send(&self.socket, &Step::Ready)?;
        Ok(message::receive(&self.socket)?)
    }

    /// After a success it exits, and this process must serve.
    pub fn commit(self) -> Result<(), Error> {
        message::send(&self.socket, &Step::Loaded)?;
        Ok(Step::Go.expect(&self.socket)?)
    }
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
            let read: (Request, Answer<ControlState>, Step, DataState, Step) =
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
