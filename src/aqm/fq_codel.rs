//! FQ-CoDel (RFC 8290): the queue that stands in for the qdisc on kernels without backpressure.
//!
//! Flows take turns by deficit round robin, a flow that had no backlog goes first, and CoDel keeps
//! each flow's delay down. When the queue is full, the flow with the most bytes pays.

use std::collections::VecDeque;
use std::time::Instant;

use super::codel::Codel;
use super::pool::{Pool, Stored};
use crate::packet::mark_congestion;

/// RFC 8290, section 5.2: the defaults. The quantum is one full Ethernet frame.
const FLOWS: u16 = 1024;
const QUANTUM: isize = 1514;
/// The limits of Linux's fq_codel.
const MAX_FRAMES: usize = 10_240;
const MAX_BYTES: usize = 32 << 20;
/// The search for the fattest flow is slow, so one search drops up to this many frames, as in
/// Linux's `fq_codel_drop`.
const DROP_BATCH: usize = 64;

/// What the queue did about congestion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    pub overflowed: usize,
    pub delayed: usize,
    pub marked: usize,
}

#[derive(Debug)]
struct Entry {
    frame: Stored,
    arrived: Instant,
    next: Option<usize>,
}

#[derive(Clone, Debug, Default)]
struct Flow {
    /// The oldest and the newest entry.
    ends: Option<(usize, usize)>,
    frames: u64,
    bytes: usize,
    /// All frames that have had their turn.
    served: u64,
    /// It has paid for an overflow.
    overflowed: bool,
    deficit: isize,
    listed: bool,
    codel: Codel,
}

#[derive(Debug)]
pub struct FqCodel {
    /// The bytes in front of each frame's Ethernet header.
    prefix: usize,
    pool: Pool,
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    flows: Vec<Flow>,
    new_flows: VecDeque<usize>,
    old_flows: VecDeque<usize>,
    losses: Losses,
    /// When the frame came that was dequeued last.
    pub last_arrival: Option<Instant>,
}

impl FqCodel {
    pub fn new(prefix: usize) -> Self {
        Self {
            prefix,
            pool: Pool::new(MAX_BYTES),
            entries: Vec::with_capacity(MAX_FRAMES),
            vacant: Vec::with_capacity(MAX_FRAMES),
            flows: vec![Flow::default(); FLOWS.into()],
            new_flows: VecDeque::with_capacity(FLOWS.into()),
            old_flows: VecDeque::with_capacity(FLOWS.into()),
            losses: Losses::default(),
            last_arrival: None,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    /// Whether `count` more frames of up to `len` bytes would push none out.
    pub fn has_room(&self, count: usize, len: usize) -> bool {
        self.len() + count <= MAX_FRAMES && self.pool.fits(count, len)
    }

    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().flatten().map(|entry| entry.frame.len())
    }

    /// The frames that wait in a flow's queue, which other flows may share.
    pub fn backlog(&self, flow_hash: u64) -> u64 {
        self.flows[index(flow_hash)].frames
    }

    /// The frames that have ever left that queue in their turn.
    pub fn served(&self, flow_hash: u64) -> u64 {
        self.flows[index(flow_hash)].served
    }

    /// Whether that queue has paid for an overflow since the last call.
    pub fn take_overflowed(&mut self, flow_hash: u64) -> bool {
        std::mem::take(&mut self.flows[index(flow_hash)].overflowed)
    }

    /// Drops the oldest frames of that queue until at most `frames` are left.
    pub fn trim(&mut self, flow_hash: u64, frames: u64) {
        (frames..self.backlog(flow_hash)).for_each(|_| self.drop_oldest(index(flow_hash)));
    }

    /// The losses since the last call.
    pub fn take_losses(&mut self) -> Losses {
        std::mem::take(&mut self.losses)
    }

    pub fn enqueue(&mut self, flow_hash: u64, frame: &[u8], now: Instant) {
        while self.len() > 0 && !self.has_room(1, frame.len()) {
            self.drop_from_fattest();
        }
        let Some(stored) = self.pool.store(frame) else {
            self.losses.overflowed += 1;
            return;
        };
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.entries[slot] = Some(Entry { frame: stored, arrived: now, next: None });

        let index = index(flow_hash);
        let flow = &mut self.flows[index];
        if let Some(newest) = flow.ends.and_then(|(_, newest)| self.entries[newest].as_mut()) {
            newest.next = Some(slot);
        }
        flow.ends = Some((flow.ends.map_or(slot, |(oldest, _)| oldest), slot));
        flow.frames += 1;
        flow.bytes += frame.len();
        if !flow.listed {
            flow.listed = true;
            flow.deficit = QUANTUM;
            self.new_flows.push_back(index);
        }
    }

    /// Moves the frame whose turn it is to `buffer`, and returns its length. Without the time,
    /// CoDel leaves all frames alone.
    pub fn dequeue(&mut self, buffer: &mut [u8], now: Option<Instant>) -> Option<usize> {
        loop {
            let is_new = !self.new_flows.is_empty();
            let index = *self.new_flows.front().or(self.old_flows.front())?;
            let mut keep = true;
            if self.flows[index].deficit <= 0 {
                self.flows[index].deficit += QUANTUM;
            } else if let Some(len) = self.dequeue_from(index, buffer, now) {
                self.flows[index].deficit -= (len - self.prefix).cast_signed();
                self.flows[index].served += 1;
                return Some(len);
            } else {
                // An emptied new flow passes through the old list, or it could starve that list.
                keep = is_new;
            }
            if is_new { &mut self.new_flows } else { &mut self.old_flows }.pop_front();
            self.flows[index].listed = keep;
            self.old_flows.extend(keep.then_some(index));
        }
    }

    fn dequeue_from(
        &mut self,
        index: usize,
        buffer: &mut [u8],
        now: Option<Instant>,
    ) -> Option<usize> {
        loop {
            let entry = self.pop(index)?;
            let len = entry.frame.len();
            self.last_arrival = Some(entry.arrived);
            self.pool.load(&entry.frame, buffer);
            self.pool.free(entry.frame);
            let Some(now) = now else { return Some(len) };
            let flow = &mut self.flows[index];
            let delay = now.saturating_duration_since(entry.arrived);
            if !flow.codel.signals(delay, flow.ends.is_none(), now) {
                return Some(len);
            }
            if mark_congestion(&mut buffer[self.prefix..len]) {
                self.losses.marked += 1;
                return Some(len);
            }
            self.losses.delayed += 1;
        }
    }

    fn pop(&mut self, index: usize) -> Option<Entry> {
        let flow = &mut self.flows[index];
        let (oldest, newest) = flow.ends?;
        let entry = self.entries[oldest].take()?;
        self.vacant.push(oldest);
        flow.ends = entry.next.map(|next| (next, newest));
        flow.frames -= 1;
        flow.bytes -= entry.frame.len();
        Some(entry)
    }

    fn drop_from_fattest(&mut self) {
        let listed = self.new_flows.iter().chain(&self.old_flows).copied();
        let size = |flow: &Flow| (flow.bytes, flow.ends.is_some());
        let Some(index) = listed.max_by_key(|index| size(&self.flows[*index])) else { return };
        let half = self.flows[index].bytes / 2;
        self.flows[index].overflowed = true;
        for _ in 0..DROP_BATCH {
            self.drop_oldest(index);
            if self.flows[index].bytes <= half {
                break;
            }
        }
    }

    fn drop_oldest(&mut self, index: usize) {
        if let Some(entry) = self.pop(index) {
            self.pool.free(entry.frame);
            self.losses.overflowed += 1;
        }
    }
}

fn index(flow_hash: u64) -> usize {
    usize::try_from(flow_hash % u64::from(FLOWS)).expect("below FLOWS")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use etherparse::IpEcn;
    use proptest::prelude::*;

    use super::*;
    use crate::packet::udp;
    use crate::testing::seeded;

    fn dequeue(queue: &mut FqCodel, now: Instant) -> Option<Vec<u8>> {
        let mut buffer = vec![0; 70_000];
        let len = queue.dequeue(&mut buffer, Some(now))?;
        buffer.truncate(len);
        Some(buffer)
    }

    #[test]
    fn a_sparse_flow_passes_a_flood_that_overflows() {
        let (mut queue, now) = (FqCodel::new(0), Instant::now());
        for _ in 0..2 * MAX_FRAMES {
            queue.enqueue(1, &[1; 100], now);
        }
        for _ in 0..20 {
            dequeue(&mut queue, now);
        }
        queue.enqueue(2, &[2; 100], now);
        for _ in 0..2 * MAX_FRAMES {
            queue.enqueue(1, &[1; 100], now);
        }
        assert_eq!(dequeue(&mut queue, now).unwrap(), [2; 100]);
        assert_eq!(queue.take_losses().overflowed, 4 * MAX_FRAMES - 20 - queue.len());
    }

    #[test]
    fn flows_share_by_bytes() {
        let (mut queue, now) = (FqCodel::new(0), Instant::now());
        for _ in 0..1000 {
            queue.enqueue(1, &[1; 1500], now);
            queue.enqueue(2, &[2; 300], now);
        }
        let mut bytes = [0_usize; 3];
        for _ in 0..600 {
            let frame = dequeue(&mut queue, now).unwrap();
            bytes[usize::from(frame[0])] += frame.len();
        }
        assert!(bytes[1].abs_diff(bytes[2]) <= 3000, "{bytes:?}");
    }

    #[test]
    fn a_standing_queue_is_marked_if_it_can_be_and_else_dropped() {
        for (ecn, expected) in [(IpEcn::ONE, (0, 5)), (IpEcn::ZERO, (5, 0))] {
            let (mut queue, start) = (FqCodel::new(0), Instant::now());
            for _ in 0..1000 {
                queue.enqueue(1, &udp(true, 1, 1, ecn, b""), start);
            }
            for ms in 10..410 {
                dequeue(&mut queue, start + Duration::from_millis(ms)).unwrap();
            }
            let losses = queue.take_losses();
            assert_eq!((losses.delayed, losses.marked), expected);
        }
    }

    proptest! {
        #![proptest_config(seeded(40))]

        #[test]
        fn keeps_each_flow_in_order_and_accounts_for_every_frame(
            steps in prop::collection::vec((0..8_u8, prop_oneof![4..2000_usize, 4..65_000_usize]), 0..3000),
        ) {
            let (mut queue, mut now) = (FqCodel::new(0), Instant::now());
            let (mut sent, mut received, mut last) = (0_u16, 0, [None; 8]);
            for (flow, len) in steps {
                now += Duration::from_millis(1);
                if flow < 6 {
                    let mut frame = vec![flow; len];
                    frame[1..3].copy_from_slice(&sent.to_be_bytes());
                    queue.enqueue(flow.into(), &frame, now);
                    sent += 1;
                } else if let Some(frame) = dequeue(&mut queue, now) {
                    let number = Some(u16::from_be_bytes([frame[1], frame[2]]));
                    prop_assert!(frame[3..].iter().all(|byte| *byte == frame[0]));
                    prop_assert!(std::mem::replace(&mut last[usize::from(frame[0])], number) < number);
                    received += 1;
                }
            }
            received += std::iter::from_fn(|| dequeue(&mut queue, now)).count();
            let losses = queue.take_losses();
            prop_assert_eq!(received + losses.overflowed + losses.delayed, usize::from(sent));
            prop_assert!(queue.len() == 0 && queue.pool.fits(1, MAX_BYTES));
        }
    }
}
