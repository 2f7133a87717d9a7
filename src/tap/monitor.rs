//! Listens to rtnetlink for changes of the device's link, so that the guest can be told of them, and
//! of its qdiscs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::netlink::{Kind, Link};

/// Where a link's index is in a message about it or its qdisc: after the netlink header, and one word.
const INDEX: std::ops::Range<usize> = 20..24;
/// The most messages that are read in one go. The rest keep the socket readable.
const MESSAGES: usize = 64;

/// What a guest learns of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkState {
    pub up: bool,
    pub mtu: u16,
}

impl From<&Link> for LinkState {
    /// A TAP's carrier says whether the guest is there, and so tells the guest nothing.
    fn from(link: &Link) -> Self {
        let up = link.up && (link.carrier || link.kind == Kind::Tap);
        Self { up, mtu: link.mtu.try_into().unwrap_or(u16::MAX) }
    }
}

pub struct Monitor(Socket);

impl Monitor {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.add_membership(libc::RTNLGRP_LINK)?;
        socket.add_membership(libc::RTNLGRP_TC)?;
        Ok(Self(socket))
    }

    /// Reads the events that have come, and returns whether any may concern the link `index`.
    pub fn concerns(&self, index: u32) -> bool {
        let next = |_| {
            let mut start = [0; INDEX.end];
            match self.0.recv(&mut &mut start[..], libc::MSG_DONTWAIT) {
                Ok(_) => Some(start[INDEX] == index.to_ne_bytes()),
                // Any other error means that events were lost.
                Err(error) => (error.kind() != io::ErrorKind::WouldBlock).then_some(true),
            }
        };
        (0..MESSAGES).map_while(next).filter(|ours| *ours).count() > 0
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
