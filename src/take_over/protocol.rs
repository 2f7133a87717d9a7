//! The steps of a take-over on the `.admin` socket, from each side. Other releases speak them too,
//! so they stay as they are.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use ciborium::Value;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use super::state::{ControlState, DataState};
use super::versions::{self, Half, VERSION};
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

/// The first half, as it is sent.
#[derive(Serialize)]
struct Versioned {
    version: u32,
    #[serde(flatten)]
    state: ControlState,
}

/// The process that has asked to take over, as the running backend sees it.
pub struct Successor<'s>(&'s UnixStream);

impl<'s> Successor<'s> {
    /// It has asked on `socket`, and reads the versions up to `version`.
    pub fn accept(socket: &'s UnixStream, version: u32) -> Answer<Self> {
        if version < VERSION {
            return Err(format!("its state has version {VERSION}, which is too new"));
        }
        Ok(Self(socket))
    }

    /// Returns once the successor has set itself up.
    pub fn send_control_state(&self, state: ControlState, files: &Files) -> io::Result<()> {
        message::send_with(self.0, &Answer::Ok(Versioned { version: VERSION, state }), files)?;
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
    version: u32,
    pub user: Uid,
}

impl Predecessor {
    /// Asks the backend that serves `socket_path` to hand over. Its workers go on.
    pub fn ask(socket_path: &Path) -> Result<(Self, ControlState, Files), Error> {
        let request = Request::TakeOver { version: VERSION };
        let (socket, user) = admin::ask(socket_path, &request)?;
        let (answer, files) = message::receive_with::<Answer<Value>>(&socket)?;
        let mut state = answer.map_err(Error::Refused)?;
        let version = versions::version_of(&mut state)?;
        let state = versions::read(version, Half::Control, state)?;
        Ok((Self { socket, version, user }, state, files))
    }

    /// Has it pause its workers.
    pub fn receive_data_state(&self) -> Result<DataState, Error> {
        message::send(&self.socket, &Step::Ready)?;
        // No frame moves meanwhile, so the waiting ones are not copied again without need.
        if self.version == VERSION {
            return Ok(message::receive(&self.socket)?);
        }
        Ok(versions::read(self.version, Half::Data, message::receive(&self.socket)?)?)
    }

    /// After a success it exits, and this process must serve.
    pub fn commit(self) -> Result<(), Error> {
        message::send(&self.socket, &Step::Loaded)?;
        Ok(Step::Go.expect(&self.socket)?)
    }
}
