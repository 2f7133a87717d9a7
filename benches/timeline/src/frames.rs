//! Follows each frame through the qdisc and the TAP's ring, by the address of its buffer.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use crate::perf::Event;

/// When a frame reached each place, as far as that was recorded.
#[derive(Debug, Default)]
pub struct Frame<'a> {
    /// The handle and the parent.
    qdisc: Option<(&'a str, &'a str)>,
    pub enqueued: Option<f64>,
    pub dequeued: Option<f64>,
    /// It was handed to the TAP, by this CPU.
    pub sent: Option<(f64, u32)>,
    pub read: Option<f64>,
    pub dropped: Option<f64>,
}

/// The frames of the recorded queue, and the process and thread that read most of them.
pub fn follow<'a>(events: &[Event<'a>]) -> (Vec<Frame<'a>>, Option<(u32, u32)>) {
    let (mut frames, mut places) = (Vec::<Frame<'_>>::new(), HashMap::new());
    let (mut readers, mut early_reads) = (Vec::new(), Vec::new());
    for event in events {
        let Some(address) = event.field("skbaddr").filter(|_| event.field("packets") != Some("0"))
        else {
            continue;
        };
        let (time, reader) = (Some(event.time), (event.pid, event.tid));
        // An address is soon used again.
        let known = places.get(address).copied().filter(|place: &usize| {
            let frame = &frames[*place];
            let ended = frame.read.or(frame.dropped).is_some();
            match event.name {
                "qdisc_enqueue" => false,
                "qdisc_dequeue" | "net_dev_start_xmit" => !ended && frame.sent.is_none(),
                "kfree_skb" => !ended && (frame.sent.is_some() || frame.dequeued.is_none()),
                _ => !ended && frame.sent.is_some(),
            }
        });
        let place = match (known, event.name) {
            (Some(place), _) => place,
            (None, "kfree_skb") => continue,
            (None, "skb_copy_datagram_iovec") => {
                early_reads.extend(readers.is_empty().then_some((reader, time)));
                continue;
            }
            (None, _) => {
                places.insert(address, frames.len());
                frames.push(Frame::default());
                frames.len() - 1
            }
        };
        let frame = &mut frames[place];
        frame.qdisc = frame.qdisc.or(event.field("handle").zip(event.field("parent")));
        match event.name {
            "qdisc_enqueue" => frame.enqueued = time,
            "qdisc_dequeue" => frame.dequeued = time,
            "net_dev_start_xmit" => frame.sent = Some((event.time, event.cpu)),
            "kfree_skb" => frame.dropped = time,
            _ => {
                frame.read = time;
                readers.push(reader);
            }
        }
    }
    // The device's other queues have qdiscs too, and so has its namesake in another namespace.
    let ours: HashSet<_> = frames
        .iter()
        .filter(|frame| frame.sent.is_some())
        .filter_map(|frame| frame.qdisc)
        .collect();
    frames.retain(|frame| {
        frame.sent.is_some() || frame.qdisc.is_some_and(|qdisc| ours.contains(&qdisc))
    });

    // The ring keeps its order, so what the reader took before the first known frame was in it.
    let reader = readers
        .into_iter()
        .counts()
        .into_iter()
        .max_by_key(|(_, reads)| *reads)
        .map(|(reader, _)| reader);
    let earlier = early_reads.into_iter().filter(|(thread, _)| Some(*thread) == reader);
    frames.extend(earlier.map(|(_, read)| Frame { read, ..Frame::default() }));
    (frames, reader)
}
