//! The fuzz target for a connection's messages.

use std::fs::File;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use arbitrary::Unstructured;
use nix::sys::eventfd::EventFd;
use nix::sys::memfd::{MFdFlags, memfd_create};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::connection::DeviceControl;
use super::message::Scope;
use super::session::Session;
use super::{Card, Connection, Fatal, OffloadSet, Progress};
use crate::fuzzing::{Number, next};
use crate::packet::Offloads;
use crate::tap::LinkState;

const MEMORY: u64 = 1 << 16;

/// Stands in for the TAP and the workers.
struct NoDevice;

impl DeviceControl for NoDevice {
    fn pause(&mut self, _: Scope) -> Result<(), Fatal> {
        Ok(())
    }

    fn apply_session(&mut self, session: &Session) -> Result<(), Fatal> {
        (0..session.pairs()).for_each(|pair| drop(session.pair_config(pair)));
        Ok(())
    }

    fn announce(&mut self, frame: &[u8]) {
        assert_eq!(frame.len(), 60);
    }

    fn check_mtu(&mut self, _: u16) {}

    fn warn(&self, _: std::fmt::Arguments<'_>) {}
}

/// Sends the messages that `input` describes. No call may block, and the connection must end.
pub fn messages(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let card = Card { pairs: 2, offloads: OffloadSet::both(Offloads::all()), mac: None };
    let session = Session::new(&card, LinkState { up: true, mtu: 1500 });
    let mut connection = Connection::new(theirs, session).unwrap();
    let memory = File::from(memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap());
    memory.set_len(MEMORY).unwrap();
    let event = OwnedFd::from(EventFd::new().unwrap());

    let mut sent = 0;
    while !input.is_empty() {
        let (code, shape) = (next::<u8>(&mut input) % 48, next::<u8>(&mut input));
        let mut bytes = vec![0; 12];
        (0..shape % 8)
            .for_each(|_| bytes.extend(u64::from(next::<Number>(&mut input)).to_ne_bytes()));
        let flags = 1 | u32::from(shape & 8);
        let header = [code.into(), flags, 8 * u32::from(shape % 8)].map(u32::to_ne_bytes);
        bytes[..12].copy_from_slice(header.as_flattened());
        if shape & 0x80 != 0 {
            let len = next::<u8>(&mut input);
            bytes = input.bytes(input.len().min(usize::from(len % 32))).unwrap().to_vec();
        }
        let fd = if shape & 0x40 == 0 { memory.as_raw_fd() } else { event.as_raw_fd() };
        let Ok(len) = ours.send_with_fds(&[&bytes[..]], &vec![fd; usize::from(shape >> 4 & 3)])
        else {
            break;
        };
        sent += len;
        if matches!(
            connection.serve(&mut NoDevice).unwrap(),
            Progress::Broken(_) | Progress::Closed
        ) {
            return;
        }
        connection.serve_command(&mut NoDevice).unwrap();
        let _ = ours.read(&mut [0; 256]);
    }
    ours.shutdown(Shutdown::Both).unwrap();
    let mut outcomes = (0..=sent / 12 + 1).map(|_| connection.serve(&mut NoDevice).unwrap());
    assert!(outcomes.any(|progress| matches!(progress, Progress::Broken(_) | Progress::Closed)));
}
