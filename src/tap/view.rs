//! What rtnetlink shows of the open device, which may be renamed or moved to another network
//! namespace at any time.
//!
//! Invariant: no other device is ever taken for it. Nothing here is worth the backend's end, so a
//! failure of netlink counts as a device that is out of sight.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use netlink_packet_route::tc::TcHandle;

use super::monitor::{LinkState, Monitor};
use super::queueing::{SOCKET_FRAMES, cannot_hold_backlog};
use super::{ioctl, open};
use crate::netlink::{Link, Netlink, Qdisc};

pub struct View {
    pub netlink: Netlink,
    monitor: Monitor,
    queue: Arc<File>,
    /// The device as it was last seen, and whether it has left this namespace since.
    last: Link,
    moved: bool,
    short_qdisc: bool,
}

impl View {
    /// `monitor` must be older than `link`, which is the device of `queue`.
    pub fn new(netlink: Netlink, monitor: Monitor, queue: Arc<File>, link: Link) -> Self {
        Self { netlink, monitor, queue, last: link, moved: false, short_qdisc: false }
    }

    /// What becomes readable when `handle_events` has work.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }

    pub fn handle_events(&mut self) {
        // It may come back with another index.
        if self.monitor.concerns(self.last.index) || self.moved {
            self.update();
        }
    }

    pub fn update(&mut self) {
        match self.find() {
            Ok(Some(link)) => {
                if let Ok(qdiscs) = self.netlink.qdiscs(link.index) {
                    self.short_qdisc = cannot_hold_backlog(&link, &qdiscs);
                }
                self.last = link;
                self.moved = false;
            }
            // A move takes all qdiscs away, and what the device gets there cannot be seen.
            Ok(None) => {
                self.short_qdisc = self.last.txqueuelen < SOCKET_FRAMES;
                self.moved = true;
            }
            Err(error) => log::debug!("cannot look at the TAP: {error}"),
        }
    }

    /// As it was last seen.
    pub fn link_state(&self) -> LinkState {
        LinkState::from(&self.last)
    }

    /// Whether some queue drops frames before their sender would block.
    pub fn has_short_qdisc(&self) -> bool {
        self.short_qdisc
    }

    /// The device as it is now. Asking also makes the kernel finish a pending change of carrier.
    pub fn link(&self) -> Option<Link> {
        self.find().inspect_err(|error| log::debug!("cannot look at the TAP: {error}")).ok()?
    }

    fn find(&self) -> io::Result<Option<Link>> {
        let (name, _) = ioctl::interface(&self.queue)?;
        let by_index = open::link_of(&self.queue, || self.netlink.link_in_sight(self.last.index))?;
        // A name that is not UTF-8 cannot be compared, or asked for.
        match by_index.filter(|link| link.name == name || link.name.is_empty()) {
            None => open::link_of(&self.queue, || self.netlink.link_named(&name)),
            found => Ok(found),
        }
    }

    /// The frames in the qdisc of the queue that the kernel counts as number `minor`, from 1. Other
    /// queues may share that.
    pub fn backlog(&self, minor: u16) -> u64 {
        let qdiscs = if self.moved { Ok(Vec::new()) } else { self.netlink.qdiscs(self.last.index) };
        let qdiscs: Vec<Qdisc> = qdiscs.unwrap_or_default();
        let root = qdiscs.iter().find(|qdisc| qdisc.parent == TcHandle::ROOT);
        let own = root.filter(|root| root.stats.kind == "mq").and_then(|root| {
            qdiscs.iter().find(|qdisc| qdisc.parent == TcHandle { minor, ..root.handle })
        });
        own.or(root).map_or(0, |qdisc| qdisc.stats.backlog_frames)
    }
}
