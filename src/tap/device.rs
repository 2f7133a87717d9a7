//! The open device, as the control thread changes it: carrier, offloads, the filter, and which
//! queues get frames.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use libc::{c_int, sock_filter};

use super::error::Error;
use super::filter::{self, EarlyDrop};
use super::history::{DropsAtStart, EarlyDrops, History};
use super::ioctl;
use super::monitor::{LinkState, Monitor};
use super::open::{self, Backpressure, Opened, Source};
use super::queueing::Queueing;
use super::send_buffer::SendBuffer;
use super::view::View;
use crate::netlink::{Kind, Link, Netlink, Qdisc};
use crate::packet::{HEADER_LEN, Offloads};
use crate::stats::{DeviceStats, LinkStats, TapStats};
use crate::sys::Inherited;

/// The most flows in the kernel's filter. Each costs every frame a few comparisons.
const MAX_FLOODS: usize = 16;

pub struct Tap {
    view: View,
    /// The device as it was found.
    link: Link,
    created: bool,
    backpressure: Backpressure,
    supported: Offloads,
    /// One for each pair.
    queues: Vec<Arc<File>>,
    /// The attached pairs, in the kernel's order.
    attached: Vec<usize>,
    /// What the kernel discards, by pair.
    early_drop: BTreeMap<usize, EarlyDrop>,
    early_drops: EarlyDrops,
    earlier_drops: DropsAtStart,
    /// The size that `--sndbuf` asks for, the one that the device had before, and each queue's now.
    wanted_sndbuf: Option<c_int>,
    found_sndbuf: Option<c_int>,
    send_buffers: Vec<SendBuffer>,
    /// The changes since `take_changes` that a guest can have caused.
    changes: u64,
}

impl Tap {
    /// `backpressure` is `None` for "if possible". A device that exists is left as it is.
    pub fn open(
        source: &Source,
        backpressure: Option<bool>,
        inherited: &mut Inherited,
    ) -> Result<Self, Error> {
        Self::new(|netlink| open::open(netlink, source, backpressure, inherited))
    }

    fn new(open: impl FnOnce(&Netlink) -> Result<Opened, Error>) -> Result<Self, Error> {
        let netlink = Netlink::open().map_err(Error::during("open", "a netlink socket"))?;
        let monitor = Monitor::open().map_err(Error::during("open", "a netlink socket"))?;
        let Opened { queues, link, created, backpressure } = open(&netlink)?;
        let queues = Vec::from_iter(queues.into_iter().map(Arc::new));
        Ok(Self {
            view: View::new(netlink, monitor, queues[0].clone(), link.clone()),
            earlier_drops: DropsAtStart { tx: link.stats.tx_dropped, rx: link.stats.rx_dropped },
            link,
            created,
            backpressure,
            supported: Offloads::empty(),
            wanted_sndbuf: None,
            found_sndbuf: ioctl::send_buffer(&queues[0]).ok(),
            send_buffers: queues.iter().map(|queue| SendBuffer::of(queue)).collect(),
            changes: 0,
            attached: (0..queues.len()).collect(),
            queues,
            early_drop: BTreeMap::new(),
            early_drops: EarlyDrops::default(),
        })
    }

    pub fn history(&self) -> History {
        History {
            attached: self.attached.clone(),
            supported: self.supported,
            early_drops: self.early_drops,
            earlier_drops: self.earlier_drops,
            found_sndbuf: self.found_sndbuf,
        }
    }

    /// Takes `queues` that are set up already, and changes nothing. Any filter stays until `refresh`.
    pub fn adopt(
        queues: Vec<File>,
        history: History,
        backpressure: Option<bool>,
    ) -> Result<Self, Error> {
        let History { attached, supported, early_drops, earlier_drops, found_sndbuf } = history;
        if attached.is_empty() || attached.iter().any(|pair| *pair >= queues.len()) {
            let invalid = io::Error::from(io::ErrorKind::InvalidData);
            return Err(Error::during("adopt the queues of", "the TAP")(invalid));
        }
        let tap = Self::new(|netlink| open::examine(netlink, queues, false, backpressure))?;
        let found_sndbuf = found_sndbuf.or(tap.found_sndbuf);
        Ok(Self { attached, supported, early_drops, earlier_drops, found_sndbuf, ..tap })
    }

    /// Without a size, the queues get the one that they had before any backend.
    pub fn choose_send_buffer(&mut self, bytes: Option<u32>) {
        self.wanted_sndbuf = bytes.map(u32::cast_signed).or(self.found_sndbuf);
    }

    /// Gives the device its filter and its send buffers, whatever it has had.
    pub fn refresh(&mut self) -> io::Result<()> {
        let sized = (0..self.queues.len()).try_for_each(|pair| self.update_send_buffer(pair));
        self.install_filter().and(sized)
    }

    /// The kernel leaves out the queues that are detached, so each attach needs this again.
    fn update_send_buffer(&mut self, pair: usize) -> io::Result<()> {
        let queue = &self.queues[pair];
        self.wanted_sndbuf.map_or(Ok(()), |bytes| ioctl::set_send_buffer(queue, bytes))?;
        self.send_buffers[pair] = SendBuffer::of(queue);
        Ok(())
    }

    pub fn send_buffer(&self, pair: usize) -> SendBuffer {
        self.send_buffers[pair]
    }

    /// How often the offloads, the filter or the attached queues have changed since the last call.
    pub fn take_changes(&mut self) -> u64 {
        std::mem::take(&mut self.changes)
    }

    /// Fails if `configure` would, for all that can be known beforehand.
    pub fn dry_run(&self, queueing: &Queueing) -> Result<(), Error> {
        if self.created { Ok(()) } else { queueing.dry_run(&self.view.netlink, &self.link) }
    }

    /// Learns the kernel's offloads, and leaves the device without them and without carrier.
    pub fn prepare(&mut self, sndbuf: Option<u32>) -> Result<(), Error> {
        self.choose_send_buffer(sndbuf);
        self.reset().and_then(|()| self.refresh()).map_err(Error::during("set up", &self.link.name))
    }

    fn reset(&mut self) -> io::Result<()> {
        for queue in &self.queues {
            ioctl::set_header_len(queue, HEADER_LEN)?;
        }
        if self.created {
            open::claim(&self.view.netlink, &self.link, &self.queues[0])?;
        }
        self.set_filter(&[])?;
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
    /// With `short_ring`, a device that this process has made gets one.
    pub fn configure(
        &mut self,
        queueing: &Queueing,
        short_ring: bool,
        bring_up: bool,
    ) -> Result<(), Error> {
        let name = &self.link.name.clone();
        if bring_up && !self.link.up {
            match self.view.netlink.set_up(self.link.index) {
                // The diagnosis says that it is down, and how to bring it up.
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
                result => result.map_err(Error::during("bring up", name))?,
            }
        }
        // A macvtap would pass only the groups that the host has joined, and IPv6 needs the guest's.
        if self.link.kind == Kind::Macvtap && !self.link.all_multicast {
            match self.view.netlink.set_all_multicast(self.link.index) {
                // The diagnosis has the command for root.
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
                result => result.map_err(Error::during("allow all multicast on", name))?,
            }
        }
        // A TAP that exists keeps what it has, which may be the operator's.
        let shorten = short_ring && self.created;
        queueing.apply(&self.view.netlink, &self.link, self.queue_count(), shorten)?;
        self.view.update();
        (1..self.queues.len())
            .rev()
            .try_for_each(|pair| self.set_attached(pair, false))
            .map_err(Error::during("detach a queue of", name))
    }

    /// Gives a device whose qdisc has shrunk with its ring the one that `configure` would. Returns
    /// whether it had to.
    pub fn repair_qdisc(&mut self, queueing: &Queueing) -> Result<bool, Error> {
        let repaired = queueing.repair(&self.view.netlink, &self.link, self.queue_count());
        self.view.update();
        repaired.map_err(Error::during("set the qdisc of", &self.link.name))
    }

    fn queue_count(&self) -> u16 {
        u16::try_from(self.queues.len()).unwrap_or(u16::MAX)
    }

    pub fn name(&self) -> &str {
        &self.link.name
    }

    /// The device as it was found or made.
    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn was_created(&self) -> bool {
        self.created
    }

    /// Lets a device that this process has made outlive it.
    pub fn make_persistent(&self) -> Result<(), Error> {
        let result = if self.created { ioctl::set_persistent(&self.queues[0]) } else { Ok(()) };
        result.map_err(Error::during("set up", &self.link.name))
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

    /// The device as it is now, if it is in sight.
    pub fn current_link(&self) -> Option<Link> {
        self.view.link()
    }

    pub fn link_state(&self) -> LinkState {
        self.view.link_state()
    }

    /// Whether backpressure is set, and the qdisc cannot hold the backlog that it causes.
    pub fn has_short_qdisc(&self) -> bool {
        self.backpressure == Backpressure::On && self.view.has_short_qdisc()
    }

    /// What becomes readable when either of those may have changed.
    pub fn link_events(&self) -> BorrowedFd<'_> {
        self.view.events()
    }

    pub fn handle_link_events(&mut self) {
        self.view.handle_events();
    }

    /// Sends one frame of the backend's own.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        (&*self.queues[0]).write_all(&[&[0; HEADER_LEN], frame].concat())
    }

    pub fn set_offloads(&mut self, offloads: Offloads) -> io::Result<()> {
        self.changes += 1;
        ioctl::set_offloads(&self.queues[0], offloads)
    }

    /// A macvtap has the carrier of its lower device.
    pub fn set_carrier(&self, on: bool) -> io::Result<()> {
        if self.is_tap() {
            ioctl::set_carrier(&self.queues[0], on)?;
            self.view.link();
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
    pub fn backlog(&self, pair: usize) -> u64 {
        let position = self.attached.iter().zip(1..).find(|(other, _)| **other == pair);
        position.map_or(0, |(_, minor)| self.view.backlog(minor))
    }

    /// Lets the kernel steer flows to a pair, or not.
    pub fn set_attached(&mut self, pair: usize, attached: bool) -> io::Result<()> {
        match self.attached.iter().position(|other| *other == pair) {
            None if attached => {
                self.changes += 1;
                self.set_filter(&[])?;
                ioctl::set_attached(&self.queues[pair], true)?;
                self.attached.push(pair);
                self.update_send_buffer(pair)?;
            }
            Some(position) if !attached => {
                self.changes += 1;
                ioctl::set_attached(&self.queues[pair], false)?;
                // The kernel's `__tun_detach` fills the gap with its last queue.
                self.attached.swap_remove(position);
            }
            _ => return Ok(()),
        }
        self.install_filter()
    }

    pub fn early_drop(&self) -> &BTreeMap<usize, EarlyDrop> {
        &self.early_drop
    }

    /// Has the kernel discard frames of these pairs as they leave the qdisc, which releases
    /// their senders and costs the backend nothing.
    pub fn set_early_drop(&mut self, pairs: BTreeMap<usize, EarlyDrop>) -> io::Result<()> {
        if pairs == self.early_drop {
            return Ok(());
        }
        self.changes += 1;
        if self.early_drop.is_empty() && self.early_drops.drops_before.is_none() {
            self.early_drops.drops_before = self.drops();
        }
        self.early_drop = pairs;
        self.install_filter()
    }

    fn drops(&self) -> Option<u64> {
        self.view.link().map(|link| link.stats.tx_dropped)
    }

    pub fn stats(&self) -> TapStats {
        let link = self.view.link();
        let name = link.as_ref().map(|link| &link.name).filter(|name| !name.is_empty());
        TapStats {
            name: name.unwrap_or(&self.link.name).clone(),
            device: link.and_then(|link| self.device_stats(&link).ok()),
            thinned_flows: self
                .early_drop
                .values()
                .map(|early_drop| early_drop.floods().len())
                .sum(),
            ..TapStats::default()
        }
    }

    fn device_stats(&self, link: &Link) -> io::Result<DeviceStats> {
        let &Link { up, carrier, mtu, txqueuelen, ref stats, .. } = link;
        Ok(DeviceStats {
            txqueuelen,
            tx_packets: stats.tx_packets,
            tx_dropped: stats.tx_dropped,
            rx_packets: stats.rx_packets,
            rx_dropped: stats.rx_dropped,
            shed: self.early_drops.total(Some(stats.tx_dropped)),
            tx_dropped_earlier: self.earlier_drops.tx,
            rx_dropped_earlier: self.earlier_drops.rx,
            qdisc: Qdisc::total(&self.view.netlink.qdiscs(link.index)?),
            link: Some(LinkStats {
                up,
                carrier,
                mtu,
                bridge: self.view.netlink.controller_of(link)?.map(|bridge| bridge.name),
                port_state: link.port_state_name(),
            }),
        })
    }

    fn is_tap(&self) -> bool {
        self.link.kind == Kind::Tap
    }

    fn install_filter(&mut self) -> io::Result<()> {
        self.load_program()?;
        if self.early_drop.is_empty() && self.early_drops.drops_before.is_some() {
            self.early_drops =
                EarlyDrops { past: self.early_drops.total(self.drops()), drops_before: None };
        }
        Ok(())
    }

    fn load_program(&self) -> io::Result<()> {
        let positions = self.attached.iter().zip(0..);
        let stalled = positions.filter_map(|(pair, position)| match self.early_drop.get(pair)? {
            EarlyDrop::LongerThan(len) => Some((position, *len)),
            EarlyDrop::Floods(_) => None,
        });
        let stalled = Vec::from_iter(stalled);
        let mut floods = Vec::from_iter(self.early_drop.values().flat_map(EarlyDrop::floods));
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
