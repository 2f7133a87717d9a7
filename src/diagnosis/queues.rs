//! What is amiss with the ring and the qdiscs of a TAP.

use netlink_packet_route::tc::TcHandle;

use super::finding::{Finding, advice, is_privileged, problem, quoted, tuning};
use crate::netlink::{Link, Qdisc};
use crate::tap::{FIFO_FRAMES, SHORT_RING, SOCKET_BYTES, SOCKET_FRAMES, STOCK_RING, is_stock};

/// A ring up to this long is not worth a remark: it hides no more than a guest's own ring does.
const LONG_RING: u32 = 256;
/// Linux 7.3 can wake the queue of such a ring while it is still full. See `docs/queues.md`.
const LOSSY_RINGS: [u32; 4] = [2, 3, 32, 33];
/// The queues that get a qdisc while no backend has shown how many it uses.
const LIKELY_QUEUES: u32 = 8;

/// For a TAP that has backpressure.
pub fn examine(link: &Link, qdiscs: &[Qdisc]) -> impl Iterator<Item = Finding> {
    let qdisc = noqueue(link, qdiscs).or_else(|| short_qdisc(link, qdiscs));
    [qdisc, shared_qdisc(link, qdiscs), ring(link, qdiscs)].into_iter().flatten()
}

/// For one that has none, whose ring must hold all that comes while the worker is not reading.
pub fn short_ring(link: &Link) -> Option<Finding> {
    let Link { name, txqueuelen, .. } = link;
    (1..=LONG_RING).contains(txqueuelen).then(|| {
        let message =
            format!("without backpressure, the ring of {txqueuelen} on {name} drops bursts");
        advice("short_ring", message, set_ring(link, STOCK_RING) + ", and pass no --txqueuelen")
    })
}

pub fn set_ring(link: &Link, frames: u32) -> String {
    format!("sudo ip link set {} txqueuelen {frames}", quoted(&link.name))
}

fn set_fifo(link: &Link, place: &str) -> String {
    format!("sudo tc qdisc replace dev {} {place} pfifo limit {FIFO_FRAMES}", quoted(&link.name))
}

/// The command that gives each queue a long fifo, in place of all qdiscs.
pub fn set_fifos(link: &Link) -> String {
    let root = set_fifo(link, "root");
    if !link.multi_queue {
        return root;
    }
    let queues = if link.open_queues == 0 { LIKELY_QUEUES } else { link.open_queues };
    // mq cannot take the place of a qdisc with its own handle, so the fifo comes first.
    format!(
        "{root} && sudo tc qdisc replace dev {} root handle 1: mq && for queue in $(seq {queues}); do {}; done",
        quoted(&link.name),
        set_fifo(link, "parent 1:$(printf %x $queue)"),
    )
}

/// Only a backend with privileges can do it itself.
fn or_with(command: String, option: &str) -> String {
    if is_privileged() { format!("{command}, or start the backend with {option}") } else { command }
}

fn noqueue(link: &Link, qdiscs: &[Qdisc]) -> Option<Finding> {
    qdiscs.iter().any(|qdisc| qdisc.stats.kind == "noqueue").then(|| {
        let message =
            format!("{} has the qdisc noqueue, so frames have nowhere to wait", link.name);
        problem("noqueue", message, or_with(set_fifos(link), "--qdisc"))
    })
}

/// What a qdisc holds, if it drops before a sender would block.
fn short_limit(link: &Link, qdisc: &Qdisc) -> Option<String> {
    let (limit, least, unit) = match &*qdisc.stats.kind {
        "pfifo_fast" if link.txqueuelen > 0 => (link.txqueuelen, STOCK_RING, "frames"),
        "bfifo" => (qdisc.limit?, SOCKET_BYTES, "bytes"),
        _ => (qdisc.limit?, SOCKET_FRAMES, "frames"),
    };
    (limit < least).then(|| format!("{limit} {unit}"))
}

fn short_qdisc(link: &Link, qdiscs: &[Qdisc]) -> Option<Finding> {
    let short =
        Vec::from_iter(qdiscs.iter().filter_map(|qdisc| Some((qdisc, short_limit(link, qdisc)?))));
    let ((first, limit), name) = (short.first()?, &link.name);
    if is_stock(qdiscs) {
        let message =
            format!("pfifo_fast on {name} shrank with the ring to {limit}, and drops bursts");
        return Some(advice("short_qdisc", message, or_with(set_fifos(link), "--qdisc")));
    }
    let place = |qdisc: &Qdisc| match qdisc.parent {
        TcHandle::ROOT => "root".into(),
        TcHandle { major, minor } => format!("parent {major:x}:{minor:x}"),
    };
    let others =
        if short.len() > 1 { format!(", as do {} more", short.len() - 1) } else { String::new() };
    let message = format!(
        "{} on {name} ({}) holds only {limit}, and drops bursts{others}",
        first.stats.kind,
        place(first)
    );
    let fixes = Vec::from_iter(short.iter().map(|(qdisc, _)| set_fifo(link, &place(qdisc))));
    Some(advice("short_qdisc", message, fixes.join(" && ")))
}

fn shared_qdisc(link: &Link, qdiscs: &[Qdisc]) -> Option<Finding> {
    let kind = &qdiscs.iter().find(|qdisc| qdisc.parent == TcHandle::ROOT)?.stats.kind;
    let per_queue = matches!(&**kind, "mq" | "mqprio" | "multiq" | "noqueue" | "noop");
    (link.multi_queue && link.open_queues != 1 && !per_queue).then(|| {
        let message = format!(
            "one {kind} serves all queues of {}, so a full queue holds up the others",
            link.name
        );
        tuning("shared_qdisc", message, or_with(set_fifos(link), "--qdisc"))
    })
}

fn ring(link: &Link, qdiscs: &[Qdisc]) -> Option<Finding> {
    let Link { name, txqueuelen, .. } = link;
    if LOSSY_RINGS.contains(txqueuelen) {
        let message = format!(
            "with a ring of {txqueuelen} frames, the kernel drops one now and then on {name}"
        );
        return Some(advice("lossy_ring", message, set_ring(link, SHORT_RING)));
    }
    (*txqueuelen > LONG_RING).then(|| {
        let message = format!(
            "up to {txqueuelen} frames wait in the ring of {name}, out of the qdisc's sight"
        );
        let mut commands = Vec::from_iter(is_stock(qdiscs).then(|| set_fifos(link)));
        commands.push(set_ring(link, SHORT_RING));
        tuning(
            "long_ring",
            message,
            or_with(commands.join(" && "), &format!("--txqueuelen {SHORT_RING}")),
        )
    })
}
