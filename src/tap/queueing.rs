//! Sets the length of the TAP's ring, and the qdisc in front of it. `docs/queues.md` has the
//! reasons.

use std::io;

use netlink_packet_route::tc::TcHandle;

use super::error::Error;
use super::ioctl::{self, Flags};
use super::open::clone_device;
use crate::netlink::{Link, Netlink, Qdisc};

/// The ring of a TAP that is created with backpressure: one batch. See `docs/queues.md`.
pub const SHORT_RING: u32 = 64;
/// The kernel's default txqueuelen.
pub const STOCK_RING: u32 = 1000;
/// What a stock TAP can hold in its ring and its qdisc together.
pub const FIFO_FRAMES: u32 = 2 * STOCK_RING;
/// About what a socket with the default buffer can send before it blocks.
pub const SOCKET_FRAMES: u32 = 300;
pub const SOCKET_BYTES: u32 = 150_000;
const MQ_HANDLE: u16 = 1;

/// What the user asked for.
#[derive(Clone, Debug, Default)]
pub struct Queueing {
    pub txqueuelen: Option<u32>,
    pub qdisc: Option<String>,
}

impl Queueing {
    /// Tries the qdisc on a device of its own, since a failure on `link` would cost that its own.
    pub(super) fn dry_run(&self, netlink: &Netlink, link: &Link) -> Result<(), Error> {
        let Some(kind) = &self.qdisc else { return Ok(()) };
        let attempt = || {
            let queue = clone_device()?;
            ioctl::set_interface(&queue, "vut-probe%d", Flags::TAP | Flags::NO_CARRIER)?;
            let scratch = netlink.link_named(&ioctl::interface(&queue)?.0)?;
            scratch.map_or(Ok(()), |scratch| install(netlink, &scratch, 1, kind))
        };
        attempt().map_err(refusal(kind, link))
    }

    /// `shorten` gives the device a short ring unless another length was asked for.
    pub(super) fn apply(
        &self,
        netlink: &Netlink,
        link: &Link,
        queues: u16,
        shorten: bool,
    ) -> Result<(), Error> {
        let name = &link.name;
        let txqueuelen = self.txqueuelen.or(shorten.then_some(SHORT_RING));
        let install =
            |kind: &str| install(netlink, link, queues, kind).map_err(refusal(kind, link));

        if let Some(kind) = &self.qdisc {
            install(kind)?;
        } else if shorten
            || txqueuelen.is_some_and(|frames| frames < link.txqueuelen.max(SOCKET_FRAMES))
        {
            // pfifo_fast would shrink with the ring, and lose bursts that the device used to hold.
            let qdiscs =
                netlink.qdiscs(link.index).map_err(Error::during("read the qdisc of", name))?;
            if shorten || is_stock(&qdiscs) {
                install("fq_codel").or_else(|_| install("pfifo"))?;
            }
        }
        if self.qdisc.is_none() && txqueuelen.unwrap_or(link.txqueuelen) < STOCK_RING {
            match_siblings(netlink, link).map_err(Error::during("set the qdisc of", name))?;
        }
        if let Some(frames) = txqueuelen.filter(|frames| *frames != link.txqueuelen) {
            netlink
                .set_txqueuelen(link.index, frames)
                .map_err(Error::during("set the txqueuelen of", name))?;
        }
        Ok(())
    }

    /// Replaces the qdiscs that the kernel has put in front of a short ring by itself. Returns
    /// whether there were any.
    pub(super) fn repair(&self, netlink: &Netlink, link: &Link, queues: u16) -> io::Result<bool> {
        let qdiscs = netlink.qdiscs(link.index)?;
        let short = of_queues(&qdiscs).filter(|qdisc| has_shrunk(link, qdisc));
        let places = Vec::from_iter(short.map(|qdisc| qdisc.parent));
        let Some(first) = places.first() else { return Ok(false) };
        // Only an mq that has a handle lets its children be replaced one by one.
        let is_child = *first != TcHandle::ROOT && first.major != 0;
        let replace = |kind: &str| {
            if !is_child {
                return install(netlink, link, queues, kind);
            }
            places.iter().try_for_each(|place| {
                netlink.set_qdisc(link.index, *place, TcHandle::UNSPEC, kind, limit(kind, link))
            })
        };
        match self.qdisc.as_deref() {
            Some("pfifo_fast") => return Ok(false),
            Some(kind) => replace(kind)?,
            None => replace("fq_codel").or_else(|_| replace("pfifo"))?,
        }
        Ok(true)
    }
}

/// The qdiscs that the device's queues take their frames from: the root, or the children of `mq`.
fn of_queues(qdiscs: &[Qdisc]) -> impl Iterator<Item = &Qdisc> {
    let mq = qdiscs.iter().find(|it| it.parent == TcHandle::ROOT && it.stats.kind == "mq");
    qdiscs.iter().filter(move |qdisc| match mq {
        Some(mq) => qdisc.parent != TcHandle::ROOT && qdisc.parent.major == mq.handle.major,
        None => qdisc.parent == TcHandle::ROOT,
    })
}

/// Whether `qdisc` has taken its limit from a short ring. The kernel's default has no handle, and
/// is whatever `net.core.default_qdisc` says.
fn has_shrunk(link: &Link, qdisc: &Qdisc) -> bool {
    let follows_ring = match &*qdisc.stats.kind {
        "pfifo_fast" => true,
        "pfifo" | "bfifo" | "pfifo_head_drop" => qdisc.handle == TcHandle::UNSPEC,
        _ => false,
    };
    follows_ring && link.txqueuelen < SOCKET_FRAMES
}

/// Whether some queue of `link` drops frames before their sender would block.
pub(super) fn cannot_hold_backlog(link: &Link, qdiscs: &[Qdisc]) -> bool {
    // So it is after `tc qdisc replace ... pfifo` without a limit.
    let is_as_short_as_ring = |qdisc: &Qdisc| {
        qdisc.stats.kind.starts_with("pfifo")
            && qdisc.limit == Some(link.txqueuelen)
            && link.txqueuelen < SOCKET_FRAMES
    };
    of_queues(qdiscs).any(|qdisc| has_shrunk(link, qdisc) || qdisc.stats.kind == "noqueue")
        || qdiscs.iter().any(is_as_short_as_ring)
}

fn refusal(kind: &str, link: &Link) -> impl FnOnce(io::Error) -> Error {
    move |error| match error.raw_os_error() {
        Some(libc::ENOENT) => Error::UnknownQdisc(kind.into()),
        _ => Error::during("set the qdisc of", &link.name)(error),
    }
}

/// Queues that an earlier backend did not have got `pfifo_fast`. They get what it gave the others.
fn match_siblings(netlink: &Netlink, link: &Link) -> io::Result<()> {
    let qdiscs = netlink.qdiscs(link.index)?;
    let ours = |qdisc: &&Qdisc| qdisc.parent == TcHandle::ROOT && qdisc.stats.kind == "mq";
    let Some(root) = qdiscs.iter().find(ours) else { return Ok(()) };
    let children = qdiscs.iter().filter(|qdisc| qdisc.parent.major == root.handle.major);
    let (stock, chosen): (Vec<_>, Vec<_>) =
        children.partition(|child| child.stats.kind == "pfifo_fast");
    let Some(sibling) = chosen.first().filter(|_| root.handle.major != 0) else { return Ok(()) };
    let kind = if sibling.stats.kind == "fq_codel" { "fq_codel" } else { "pfifo" };
    for child in stock {
        match netlink.set_qdisc(link.index, child.parent, TcHandle::UNSPEC, kind, limit(kind, link))
        {
            // The diagnosis names such a qdisc, with the command for root.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => break,
            result => result?,
        }
    }
    Ok(())
}

fn limit(kind: &str, link: &Link) -> Option<u32> {
    match kind {
        "pfifo" | "pfifo_head_drop" => Some(FIFO_FRAMES),
        "bfifo" => Some(FIFO_FRAMES * (link.mtu + 14)),
        _ => None,
    }
}

/// Whether the queues have `pfifo_fast`, whose limit is the txqueuelen, and nothing else.
pub fn is_stock(qdiscs: &[Qdisc]) -> bool {
    let mut kinds = qdiscs.iter().map(|qdisc| qdisc.stats.kind.as_str());
    kinds.clone().any(|kind| kind == "pfifo_fast")
        && kinds.all(|kind| matches!(kind, "pfifo_fast" | "mq" | "ingress" | "clsact"))
}

/// Gives each queue a qdisc of its own, so that a full queue does not hold up the others.
fn install(netlink: &Netlink, link: &Link, queues: u16, kind: &str) -> io::Result<()> {
    let limit = limit(kind, link);
    if !link.multi_queue || kind == "noqueue" {
        return netlink.set_qdisc(link.index, TcHandle::ROOT, TcHandle::UNSPEC, kind, limit);
    }
    // The kernel's own mq has no handle to hang children on. One with a handle cannot be changed
    // in place, so put something else there first.
    netlink.set_qdisc(link.index, TcHandle::ROOT, TcHandle::UNSPEC, "pfifo", None)?;
    let root = TcHandle { major: MQ_HANDLE, minor: 0 };
    netlink.set_qdisc(link.index, TcHandle::ROOT, root, "mq", None)?;
    (1..=queues).try_for_each(|minor| {
        netlink.set_qdisc(link.index, TcHandle { minor, ..root }, TcHandle::UNSPEC, kind, limit)
    })
}
