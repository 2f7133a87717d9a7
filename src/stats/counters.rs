//! The counters of a queue pair. Its worker writes them, and anyone may read them at any time.
//!
//! The field names are those of `stats --json`, and so must stay.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::counter::Counter;
use super::delay::DelayHistogram;

fn assign_each<K: Ord>(ours: &BTreeMap<K, Counter>, theirs: &BTreeMap<K, Counter>) {
    for (key, ours) in ours {
        ours.assign(&theirs.get(key).cloned().unwrap_or_default());
    }
}

/// Why the backend dropped a frame.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DropReason {
    /// Larger than the guest's buffers or MTU, or than any frame may be.
    TooBig,
    /// It needs an offload that the guest did not accept, or a tenant has misplaced its checksum.
    Offload,
    /// The guest took nothing for the stall timeout.
    Stalled,
    /// The guest or the front end disabled the queue pair.
    QueueDisabled,
    /// The front end went away.
    Disconnected,
    /// The built-in queue was full.
    AqmOverflow,
    /// CoDel found a standing queue.
    AqmDelay,
    /// Its descriptor chain was malformed.
    BadChain,
    /// Shorter than its headers.
    Runt,
    /// The TAP was down.
    LinkDown,
    /// The kernel refused to take it, or to hand it over.
    Refused,
    /// The rest are the refusals of a tenant's filter. These claim an address that is not its own.
    ForgedMac,
    ForgedIpv4,
    ForgedIpv6,
    ForgedArp,
    ForgedNeighbour,
    /// Only a router or a DHCP server may send it.
    Router,
    DhcpServer,
    /// The filter does not understand it.
    OtherProtocol,
}

/// Why frames for the guest have to wait.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum StopReason {
    /// The guest has as many frames as `--rx-limit` allows.
    InFlightLimit,
    /// It has posted too few buffers.
    NoBuffers,
    RateLimit,
    /// Its ring has not been started, is paused, or is out of service.
    NoRing,
    /// Its ring waits for a translation or a page.
    Blocked,
}

impl StopReason {
    pub const ALL: [Self; 5] =
        [Self::InFlightLimit, Self::NoBuffers, Self::RateLimit, Self::NoRing, Self::Blocked];
}

/// One direction of a pair. At rest, `taken` = `frames` + `held` + the sum of `drops`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueStats {
    /// Frames taken from their source: the TAP for RX, the guest for TX.
    pub taken: Counter,
    /// The part of `taken` that came of segmenting: all segments of each but one.
    pub segments_added: Counter,
    /// Reads or writes of the TAP that moved something. With coalescing, one moves many frames.
    pub trips: Counter,
    /// Frames delivered, and their bytes without the virtio-net header.
    pub frames: Counter,
    pub bytes: Counter,
    pub held: Counter,
    pub drops: BTreeMap<DropReason, Counter>,
    pub batches: Counter,
    /// Batches of up to 1, 2, 4 ... 64 frames.
    pub batch_sizes: [Counter; 7],
    pub kicks: Counter,
    pub interrupts: Counter,
    /// Times that the ring was put out of service.
    pub faults: Counter,
}

impl QueueStats {
    fn new(reasons: &[DropReason]) -> Self {
        let drops = reasons.iter().map(|reason| (*reason, Counter::default())).collect();
        Self { drops, ..Self::default() }
    }

    fn counters(&self) -> impl Iterator<Item = &Counter> {
        let Self {
            taken,
            segments_added,
            trips,
            frames,
            bytes,
            held,
            drops: _,
            batches,
            batch_sizes,
            kicks,
            interrupts,
            faults,
        } = self;
        [taken, segments_added, trips, frames, bytes, held, batches, kicks, interrupts, faults]
            .into_iter()
            .chain(batch_sizes)
    }

    fn assign(&self, other: &Self) {
        self.counters().zip(other.counters()).for_each(|(ours, theirs)| ours.assign(theirs));
        assign_each(&self.drops, &other.drops);
    }

    /// Counts the frames that one batch took from their source.
    pub fn took_batch(&self, frames: usize) {
        if frames > 0 {
            let bucket = frames.next_power_of_two().ilog2() as usize;
            self.batch_sizes[bucket.min(self.batch_sizes.len() - 1)].add(1);
            self.batches.add(1);
            self.taken.add(frames);
        }
    }

    pub fn segmented(&self, frames: usize) {
        self.taken.add(frames);
        self.segments_added.add(frames);
    }

    /// The frames in all batches.
    pub fn batched(&self) -> u64 {
        self.taken.get().saturating_sub(self.segments_added.get())
    }

    pub fn delivered(&self, frames: usize, bytes: usize) {
        self.frames.add(frames);
        self.bytes.add(bytes);
    }

    pub fn dropped(&self, reason: DropReason, frames: usize) {
        self.drops[&reason].add(frames);
    }

    pub fn total_drops(&self) -> u64 {
        self.drops.values().map(Counter::get).sum()
    }
}

/// The direction from the TAP to the guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RxStats {
    #[serde(flatten)]
    pub queue: QueueStats,
    /// Times that intake from the TAP stopped and woke, and the time between the two.
    pub stops: Counter,
    pub wakes: Counter,
    pub stopped_ns: Counter,
    /// The time for which frames have waited, by the reason.
    pub stop_reasons_ns: BTreeMap<StopReason, Counter>,
    /// The limit on frames in flight; 0 if there is none.
    pub limit: Counter,
    pub stalls: Counter,
    /// Times that the guest was found too slow for backpressure.
    pub slow_spells: Counter,
    pub ecn_marks: Counter,
    /// Frames read straight into the guest's buffers.
    pub direct_frames: Counter,
    #[serde(flatten)]
    pub delay: DelayHistogram,
}

impl RxStats {
    fn counters(&self) -> [&Counter; 8] {
        let Self {
            queue: _,
            stops,
            wakes,
            stopped_ns,
            stop_reasons_ns: _,
            limit,
            stalls,
            slow_spells,
            ecn_marks,
            direct_frames,
            delay: _,
        } = self;
        [stops, wakes, stopped_ns, limit, stalls, slow_spells, ecn_marks, direct_frames]
    }
}

/// The direction from the guest to the TAP.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TxStats {
    #[serde(flatten)]
    pub queue: QueueStats,
    /// Times that the TAP's send buffer was full, and the time until it had room again.
    pub sndbuf_waits: Counter,
    pub sndbuf_wait_ns: Counter,
}

impl TxStats {
    fn counters(&self) -> [&Counter; 2] {
        let Self { queue: _, sndbuf_waits, sndbuf_wait_ns } = self;
        [sndbuf_waits, sndbuf_wait_ns]
    }
}

/// The worker's busy polls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PollStats {
    /// Those that found work, and so saved a sleep.
    pub hits: Counter,
    /// Those that ended without.
    pub misses: Counter,
}

/// Aligned so that two workers share no cache line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[repr(align(128))]
pub struct PairStats {
    pub rx: RxStats,
    pub tx: TxStats,
    pub busy_poll: PollStats,
    /// The time for which its two rings have waited for translations or pages, added up.
    pub blocked_ns: Counter,
}

impl Default for PairStats {
    fn default() -> Self {
        use DropReason::*;
        let rx =
            [TooBig, Offload, Stalled, QueueDisabled, Disconnected, AqmOverflow, AqmDelay, Refused];
        let rx = [&rx[..], &[OtherProtocol]].concat();
        let tx = [TooBig, Offload, QueueDisabled, BadChain, Runt, LinkDown, Refused];
        let forged = [ForgedMac, ForgedIpv4, ForgedIpv6, ForgedArp, ForgedNeighbour];
        let tx = [&tx[..], &forged, &[Router, DhcpServer, OtherProtocol]].concat();
        let stop_reasons_ns = StopReason::ALL.map(|reason| (reason, Counter::default())).into();
        Self {
            rx: RxStats { queue: QueueStats::new(&rx), stop_reasons_ns, ..RxStats::default() },
            tx: TxStats { queue: QueueStats::new(&tx), ..TxStats::default() },
            busy_poll: PollStats::default(),
            blocked_ns: Counter::default(),
        }
    }
}

impl PairStats {
    fn counters(&self) -> impl Iterator<Item = &Counter> {
        let Self { rx, tx, busy_poll: PollStats { hits, misses }, blocked_ns } = self;
        let own = [hits, misses, blocked_ns];
        rx.counters().into_iter().chain(rx.delay.counters()).chain(tx.counters()).chain(own)
    }

    /// Goes on from the counts of `other`.
    pub fn assign(&self, other: &Self) {
        self.counters().zip(other.counters()).for_each(|(ours, theirs)| ours.assign(theirs));
        assign_each(&self.rx.stop_reasons_ns, &other.rx.stop_reasons_ns);
        self.rx.queue.assign(&other.rx.queue);
        self.tx.queue.assign(&other.tx.queue);
    }

    pub fn queues(&self) -> [(&'static str, &QueueStats); 2] {
        [("rx", &self.rx.queue), ("tx", &self.tx.queue)]
    }
}
