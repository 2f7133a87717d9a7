//! The open device, as the control thread changes it: carrier, offloads, and which queues get
//! frames.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use libc::sock_filter;
use netlink_packet_route::tc::TcHandle;

use super::diagnosis::{self, Finding};
use super::monitor::{LinkState, Monitor};
use super::netlink::{Kind, Link, Netlink};
use super::open::{self, Backpressure, Opened, Source};
use super::{Error, HEADER_LEN, Offloads, Queueing, Shedding, filter, ioctl};
use crate::inherited::Inherited;
use crate::stats::TapStats;

/// The most flows that the kernel thins. Each costs every frame a few comparisons.
const MAX_FLOODS: usize = 16;

pub struct Tap {
    netlink: Netlink,
    /// The device as it was found.
    link: Link,
    monitor: Monitor,
    link_state: LinkState,
    created: bool,
    backpressure: Backpressure,
    supported: Offloads,
    /// One for each pair.
    queues: Vec<Arc<File>>,
    /// The attached pairs, in the kernel's order.
    attached: Vec<usize>,
    /// What the kernel discards, by pair.
    shedding: BTreeMap<usize, Shedding>,
    /// The frames discarded in finished spells, and the device's drop count when this one began.
    shed: u64,
    drops_before: u64,
}

impl Tap {
    /// The device starts without carrier or offloads. `backpressure` is `None` for "if possible".
    pub fn open(
        source: &Source,
        backpressure: Option<bool>,
        inherited: &mut Inherited,
    ) -> Result<Self, Error> {
        let netlink = Netlink::open().map_err(Error::during("open", "a netlink socket"))?;
        let monitor = Monitor::open().map_err(Error::during("open", "a netlink socket"))?;
        let Opened { queues, link, created, backpressure } =
            open::open(&netlink, source, backpressure, inherited)?;
        let mut tap = Self {
            netlink,
            monitor,
            link_state: LinkState::from(&link),
            link,
            created,
            backpressure,
            supported: Offloads::empty(),
            attached: (0..queues.len()).collect(),
            queues: queues.into_iter().map(Arc::new).collect(),
            shedding: BTreeMap::new(),
            shed: 0,
            drops_before: 0,
        };
        tap.prepare().map_err(Error::during("set up", &tap.link.name))?;
        Ok(tap)
    }

    fn prepare(&mut self) -> io::Result<()> {
        for queue in &self.queues {
            ioctl::set_header_len(queue, HEADER_LEN)?;
        }
        if self.is_tap() {
            ioctl::set_filter(&self.queues[0], &[])?;
        }
        for queue in &self.queues {
            // An inherited queue may be detached. For the others this fails, and changes nothing.
            let _ = ioctl::set_attached(queue, true);
        }
        self.set_carrier(false)?;
        let tso = Offloads::TSO4 | Offloads::TSO6;
        for group in [Offloads::empty(), tso, tso | Offloads::ECN, Offloads::UFO, Offloads::USO] {
            if self.set_offloads(group | Offloads::CSUM).is_ok() {
                self.supported |= group | Offloads::CSUM;
            }
        }
        self.set_offloads(Offloads::empty())
    }

    /// Sets the ring and the qdisc, brings the link up, and detaches all queues but the first.
    /// With `short_ring`, a device that was just created gets one.
    pub fn configure(
        &mut self,
        queueing: &Queueing,
        short_ring: bool,
        bring_up: bool,
    ) -> Result<(), Error> {
        let name = &self.link.name.clone();
        if bring_up && !self.link.up {
            match self.netlink.set_up(self.link.index) {
                // The diagnosis says that it is down, and how to bring it up.
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
                result => result.map_err(Error::during("bring up", name))?,
            }
        }
        let queues = u16::try_from(self.queues.len()).unwrap_or(u16::MAX);
        queueing.apply(&self.netlink, &self.link, queues, short_ring && self.created)?;
        (1..self.queues.len())
            .rev()
            .try_for_each(|pair| self.set_attached(pair, false))
            .map_err(Error::during("detach a queue of", name))
    }

    pub fn name(&self) -> &str {
        &self.link.name
    }

    pub fn backpressure(&self) -> Backpressure {
        self.backpressure
    }

    pub fn supported_offloads(&self) -> Offloads {
        self.supported
    }

    pub fn queues(&self) -> &[Arc<File>] {
        &self.queues
    }

    pub fn mtu(&self) -> io::Result<u32> {
        Ok(self.netlink.link(self.link.index)?.mtu)
    }

    pub fn link_state(&self) -> LinkState {
        self.link_state
    }

    pub fn link_news(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }

    /// Takes the kernel's news. A link that is out of sight keeps its last state.
    pub fn follow_link(&mut self) -> LinkState {
        if self.monitor.concerns(self.link.index)
            && let Ok(link) = self.netlink.link(self.link.index)
        {
            self.link_state = LinkState::from(&link);
        }
        self.link_state
    }

    pub fn diagnose(&self) -> io::Result<Vec<Finding>> {
        let link = self.netlink.link(self.link.index)?;
        diagnosis::of_open_device(&self.netlink, link, self.queues.len(), self.backpressure)
    }

    /// Sends one frame of the backend's own.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        (&*self.queues[0]).write_all(&[&[0; HEADER_LEN], frame].concat())
    }

    pub fn set_offloads(&self, offloads: Offloads) -> io::Result<()> {
        ioctl::set_offloads(&self.queues[0], offloads)
    }

    /// A macvtap has the carrier of its lower device.
    pub fn set_carrier(&self, on: bool) -> io::Result<()> {
        if self.is_tap() {
            ioctl::set_carrier(&self.queues[0], on)?;
            self.netlink.link(self.link.index)?;
        }
        Ok(())
    }

    pub fn is_attached(&self, pair: usize) -> bool {
        self.attached.contains(&pair)
    }

    /// The pair whose qdisc the kernel empties at the next detach, whichever pair is detached.
    pub fn last_attached(&self) -> usize {
        self.attached.last().copied().unwrap_or(0)
    }

    /// The frames in the qdisc of an attached pair, which other pairs may share.
    pub fn backlog(&self, pair: usize) -> io::Result<u64> {
        let Some((_, minor)) = self.attached.iter().zip(1..).find(|(other, _)| **other == pair)
        else {
            return Ok(0);
        };
        let qdiscs = self.netlink.qdiscs(self.link.index)?;
        let root = qdiscs.iter().find(|qdisc| qdisc.parent == TcHandle::ROOT);
        let own = root.filter(|root| root.stats.kind == "mq").and_then(|root| {
            qdiscs.iter().find(|qdisc| qdisc.parent == TcHandle { minor, ..root.handle })
        });
        Ok(own.or(root).map_or(0, |qdisc| qdisc.stats.backlog_frames))
    }

    /// Lets the kernel steer flows to a pair, or not.
    pub fn set_attached(&mut self, pair: usize, attached: bool) -> io::Result<()> {
        match self.attached.iter().position(|other| *other == pair) {
            None if attached => {
                self.set_filter(&[])?;
                ioctl::set_attached(&self.queues[pair], true)?;
                self.attached.push(pair);
            }
            Some(position) if !attached => {
                ioctl::set_attached(&self.queues[pair], false)?;
                // The kernel fills the gap with its last queue.
                self.attached.swap_remove(position);
            }
            _ => return Ok(()),
        }
        self.install_filter()
    }

    pub fn shedding(&self) -> &BTreeMap<usize, Shedding> {
        &self.shedding
    }

    /// Has the kernel discard frames of these pairs as they leave the qdisc, which releases
    /// their senders and costs the backend nothing.
    pub fn set_shedding(&mut self, pairs: BTreeMap<usize, Shedding>) -> io::Result<()> {
        if pairs == self.shedding {
            return Ok(());
        }
        if self.shedding.is_empty() {
            self.drops_before = self.netlink.link(self.link.index)?.stats.tx_dropped;
        }
        self.shedding = pairs;
        self.install_filter()?;
        if self.shedding.is_empty() {
            self.shed += self.netlink.link(self.link.index)?.stats.tx_dropped - self.drops_before;
        }
        Ok(())
    }

    pub fn stats(&self) -> io::Result<TapStats> {
        let Link { name, txqueuelen, stats, .. } = self.netlink.link(self.link.index)?;
        let qdiscs = self.netlink.qdiscs(self.link.index)?;
        let root = qdiscs.into_iter().find(|qdisc| qdisc.parent == TcHandle::ROOT);
        let this_spell =
            if self.shedding.is_empty() { 0 } else { stats.tx_dropped - self.drops_before };
        Ok(TapStats {
            name,
            txqueuelen,
            tx_packets: stats.tx_packets,
            tx_dropped: stats.tx_dropped,
            rx_packets: stats.rx_packets,
            rx_dropped: stats.rx_dropped,
            shed: self.shed + this_spell,
            thinned_flows: self.shedding.values().map(|shedding| shedding.floods().len()).sum(),
            qdisc: root.map(|qdisc| qdisc.stats).unwrap_or_default(),
            ..TapStats::default()
        })
    }

    fn is_tap(&self) -> bool {
        self.link.kind == Kind::Tap
    }

    fn install_filter(&self) -> io::Result<()> {
        let positions = self.attached.iter().zip(0..);
        let stalled = positions.filter_map(|(pair, position)| match self.shedding.get(pair)? {
            Shedding::LongerThan(len) => Some((position, *len)),
            Shedding::Floods(_) => None,
        });
        let stalled = Vec::from_iter(stalled);
        let mut floods = Vec::from_iter(self.shedding.values().flat_map(Shedding::floods));
        floods.sort_by_key(|flood| flood.keep);
        floods.truncate(MAX_FLOODS);
        loop {
            match self.set_filter(&filter::program(&stalled, &floods)) {
                // `net.core.optmem_max` limits a program's size. The fair queue drops the rest.
                Err(_) if !floods.is_empty() => floods.truncate(floods.len() / 2),
                result => return result,
            }
        }
    }

    /// A macvtap takes no filter. It never holds a sender back, so it can do without.
    fn set_filter(&self, program: &[sock_filter]) -> io::Result<()> {
        if self.is_tap() { ioctl::set_filter(&self.queues[0], program) } else { Ok(()) }
    }
}
