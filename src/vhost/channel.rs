//! The socket on which the backend makes requests of the front end ("Back-end message types").
//!
//! Invariant: no request asks for an answer, and none waits for room.

use std::fs::File;
use std::io::Write;

use vhost::vhost_user::message::BackendReq;

use super::message::VERSION;

#[derive(Default)]
pub struct Channel(pub Option<File>);

impl Channel {
    /// Returns false if the channel is full, closed or not there. So short a write is never cut.
    pub fn send(&self, request: BackendReq, body: &[u8]) -> bool {
        let header = [request.into(), VERSION, body.len().try_into().expect("a short body")];
        let bytes = [header.map(u32::to_ne_bytes).as_flattened(), body].concat();
        self.0.as_ref().is_some_and(|mut socket| socket.write(&bytes).is_ok())
    }
}
